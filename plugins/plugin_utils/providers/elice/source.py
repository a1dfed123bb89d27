"""Provider for `source: elice`: the VMs of a virtual cluster."""

from dataclasses import replace

from ....module_utils.common.errors import MusterError
from ...ansible_ext.front_end import command_name
from ...ansible_ext.next_command import next_command
from ..base import CloudProvider, Listing, Machine, Resource
from ..hosts import is_host
from ..request import ProvisionPlan, ProvisionRequest, TeardownPlan
from ..waiting import Waiter
from . import allocations
from .allocations import VM_STARTING, AllocationState
from .api import SERVICE, Zone
from .cluster import Attachments, VirtualCluster
from .provisioning import plan_provision
from .removal import plan_teardown

LOGIN = "ubuntu"


class Elice(CloudProvider):
    SERVICE = SERVICE
    OPTIONS = ("cluster", "subnet", "api_url")
    VARIABLES = tuple(f"provision_{name}" for name in ("nodes", "type", "image", "disk_size", "ssh_keys"))
    UNREACHABLE_ADVICE = "A VM takes some minutes to boot. The network's firewall must let SSH in."
    LOGIN_REFUSED_ADVICE = (
        "A VM from Elice's portal has a password and no key. Add yours once with `ssh-copy-id`, and check `user`."
    )

    def list_cluster(self) -> Listing:
        cluster = self._cluster()
        if not cluster.resource:
            advice = f"Check `cluster`, or create it: {next_command('provision')}"
            return Listing([], warnings=[f"{cluster.not_found_message} {advice}"])
        vms, attached = cluster.uniquely_named_vms(), Attachments(cluster.zone)
        running = {allocation["machine_id"]: allocation for allocation in allocations.of_vms(cluster, vms)}
        machines = [
            self._machine(vm, running.get(vm["id"]), _ip(attached.public_ips_of(vm)), _ip(attached.interfaces_of(vm)))
            for vm in vms
        ]
        warnings = (
            [] if vms else [f"The virtual cluster {cluster.name} has no VMs. Create them: {next_command('provision')}"]
        )
        if running and not allocations.of_cluster(cluster):
            warnings.append(
                f"The virtual cluster {cluster.name} is not started, so its VMs' InfiniBand ports are down. "
                f"To start it and restart them: {next_command('provision')}"
            )
        return Listing(machines, f"elice-{cluster.resource['id']}", warnings)

    def plan_provision(self, request: ProvisionRequest, waiter: Waiter) -> ProvisionPlan:
        request = replace(request, login=request.login or self.options["user"] or LOGIN)
        return plan_provision(self._cluster(), request, self.options["subnet"], waiter)

    def plan_teardown(self, waiter: Waiter) -> TeardownPlan:
        return plan_teardown(self._cluster(), waiter)

    def _cluster(self) -> VirtualCluster:
        if not self.options["cluster"]:
            raise MusterError("`source: elice` needs `cluster`, the name of the virtual cluster.")
        return VirtualCluster(Zone(self.options["api_url"]), self.options["cluster"])

    def _machine(self, vm: Resource, allocation: Resource | None, public: str | None, private: str | None) -> Machine:
        state = allocation["status"] if allocation else "stopped"
        details = {"id": vm["id"], "state": state, "private_ip": private, "tags": vm.get("tags") or {}}
        user = self.options["user"] or vm.get("username") or LOGIN
        machine = Machine(vm["name"], user=user, instance_id=vm["id"], details=details)
        if state in ("stopped", AllocationState.TERMINATING, *VM_STARTING):
            return replace(
                machine, unavailable=f"The VM is {state}. {command_name('provision')} starts it and waits for it."
            )
        if not public or not is_host(public):
            return replace(machine, unavailable="The VM has no public IP. Attach one, or set its ansible_host.")
        return replace(machine, host=public)


def _ip(resources: list[Resource]) -> str | None:
    return next((resource["ip"] for resource in resources if resource.get("ip")), None)
