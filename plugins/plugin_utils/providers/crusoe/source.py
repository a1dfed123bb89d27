"""Provider for `source: crusoe`. VMs have no tags, so a cluster is the VMs of one InfiniBand partition."""

from collections import Counter
from dataclasses import replace

from ....module_utils.common.errors import MusterError
from ...ansible_ext.front_end import command_name
from ...ansible_ext.next_command import next_command
from ..base import CloudProvider, Listing, Machine, Resource
from ..hosts import is_host
from ..request import ProvisionPlan, ProvisionRequest, TeardownPlan
from ..waiting import Waiter
from .api import SERVICE, STOPPED, CrusoeProject, VmState, state_of
from .cluster import CrusoeCluster
from .provisioning import plan_provision
from .removal import plan_teardown

LOGIN = "ubuntu"


class Crusoe(CloudProvider):
    SERVICE = SERVICE
    OPTIONS = ("partition", "project", "profile", "api_url")
    VARIABLES = tuple(
        f"provision_{name}" for name in ("nodes", "type", "location", "image", "ssh_keys", "fleet", "check_capacity")
    )
    UNREACHABLE_ADVICE = "A new VM takes some minutes to boot. Crusoe's firewall must let SSH in."

    def list_cluster(self) -> Listing:
        cluster = self._cluster()
        if not (partition := cluster.partition):
            advice = f"Check `partition`, or create it: {next_command('provision')}"
            return Listing([], warnings=[f"{cluster.not_found_message} {advice}"])
        machines = [self._machine(vm) for vm in cluster.members if state_of(vm) != VmState.DELETING]
        names = Counter(machine.name for machine in machines)
        machines = [
            machine if names[machine.name] == 1 else replace(machine, name=f"{machine.name}-{machine.instance_id}")
            for machine in machines
        ]
        empty = f"The partition {partition['name']} has no VMs. Create them: {next_command('provision')}"
        return Listing(machines, f"crusoe-{partition['id']}", [] if machines else [empty])

    def plan_provision(self, request: ProvisionRequest, waiter: Waiter) -> ProvisionPlan:
        return plan_provision(self._cluster(), replace(request, login=request.login or self._login), waiter)

    def plan_teardown(self, waiter: Waiter) -> TeardownPlan:
        return plan_teardown(self._cluster(), waiter)

    @property
    def _login(self) -> str:
        return self.options["user"] or LOGIN

    def _cluster(self) -> CrusoeCluster:
        if not self.options["partition"]:
            raise MusterError("`source: crusoe` needs `partition`, the name of the InfiniBand partition.")
        return CrusoeCluster(CrusoeProject(self.options), self.options["partition"])

    def _machine(self, vm: Resource) -> Machine:
        ips: Resource = next((nic["ips"][0] for nic in vm.get("network_interfaces") or () if nic.get("ips")), {})
        public, private = ((ips.get(kind) or {}).get("address") for kind in ("public_ipv4", "private_ipv4"))
        state = state_of(vm)
        details = {
            "id": vm["id"],
            "state": state,
            "type": vm["type"],
            "location": vm["location"],
            "private_ip": private,
        }
        machine = Machine(vm["name"], user=self._login, instance_id=vm["id"], details=details)
        if state in STOPPED:
            return replace(machine, unavailable=f"The VM is stopped. {command_name('provision')} starts it.")
        if not public or not is_host(public):
            return replace(machine, unavailable=f"The VM is {state}, but has no public address yet.")
        return replace(machine, host=public)
