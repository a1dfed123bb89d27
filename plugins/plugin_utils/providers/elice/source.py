"""`source: elice`: the VMs of a virtual cluster in Elice Cloud Infrastructure.

A cluster or a VM runs while it has an allocation. No source shows the call that attaches a VM to a cluster, so
Muster starts and stops clusters and does not build them.
"""

from dataclasses import replace

from ....module_utils.common.errors import MusterError
from ...ansible_ext.next_command import next_command
from ...text.names import listed
from ..base import CloudProvider, Listing, Machine, Resource
from ..hosts import is_host
from ..request import ProvisionPlan, ProvisionRequest
from ..waiting import Waiter
from .api import SERVICE, STARTING, Zone, names_of

BUILD_BY_HAND = (
    "Muster cannot build one. In the portal, create a virtual cluster with InfiniBand and two or more VMs of its "
    "instance type from an image with OFED, and attach them while they are stopped. provision.yml then starts it."
)


class Elice(CloudProvider):
    SERVICE = SERVICE
    OPTIONS = ("cluster", "api_url")
    NO_ANSWER = "A VM takes some minutes to boot. The network's firewall must let SSH in."
    KEY_REFUSED = "Elice gives a VM a password and no key. Add yours once with `ssh-copy-id`, and check `user`."

    def rented(self) -> Listing:
        zone = Zone(self.options)
        if not zone.cluster:
            return Listing([], warnings=[f"{zone.absence} {BUILD_BY_HAND}"])
        vms, running = zone.vms(), zone.vm_allocations()
        nics = zone.items("/user/resource/network/network_interface")
        public = {
            own.get("attached_network_interface_id"): own.get("ip")
            for own in zone.items("/user/resource/network/public_ip")
        }
        machines = []
        for vm in vms:
            own = [nic for nic in nics if nic.get("attached_machine_id") == vm["id"]]
            address = next(filter(None, (public.get(nic["id"]) for nic in own)), None)
            machines.append(self._machine(vm, running.get(vm["id"]), address, own[0].get("ip") if own else None))
        warnings = [] if vms else [f"The virtual cluster {zone.cluster['name']} has no VMs. {BUILD_BY_HAND}"]
        if any(vm["id"] in running for vm in vms) and not zone.cluster_allocation():
            warnings.append(
                f"The virtual cluster {zone.cluster['name']} is not started, so its VMs' InfiniBand ports are down. "
                f"To start it and restart them: {next_command('provision')}"
            )
        return Listing(machines, f"elice-{zone.cluster['id']}", warnings)

    def plan_provision(self, wish: ProvisionRequest, waiter: Waiter) -> ProvisionPlan:
        zone = Zone(self.options)
        if not zone.cluster:
            raise MusterError(f"{zone.absence} {BUILD_BY_HAND}")
        name, vms = zone.cluster["name"], zone.vms()
        if len(vms) < 2:
            raise MusterError(f"The virtual cluster {name} needs two VMs to start, and has {len(vms)}. {BUILD_BY_HAND}")
        waiter.until("an earlier stop", lambda: zone.stopping(vms))
        started, running = zone.cluster_allocation(), zone.vm_allocations()
        types = {own["id"]: own["name"] for own in zone.items("/user/infra/instance_type")}
        kinds = listed(sorted({str(types.get(vm["instance_type_id"], vm["instance_type_id"])) for vm in vms}))
        plan = ProvisionPlan(nodes=[vm["name"] for vm in vms])
        plan.notes.append(
            f"Muster gets no price from Elice. You are billed for {len(vms)} x {kinds} until teardown.yml stops them."
        )
        # Stopped first: once the cluster ran, a later run could not tell these from VMs that started after it.
        if early := [vm for vm in vms if vm["id"] in running and not started]:
            plan.add(
                f"Stop {names_of(early)} and all that runs there: a VM started before its cluster has no InfiniBand",
                lambda: zone.stop_vms(early, waiter),
            )
        if not started:
            plan.add(f"Start the virtual cluster {name}", zone.start_cluster)
        if idle := [vm for vm in vms if not started or vm["id"] not in running]:
            plan.add(f"Start {names_of(idle)}", lambda: zone.start_vms(idle, waiter))
        plan.settle = lambda: waiter.until("the VMs", lambda: zone.starting(vms))
        return plan

    def plan_teardown(self, waiter: Waiter) -> ProvisionPlan:
        zone = Zone(self.options)
        if not zone.cluster:
            return ProvisionPlan(notes=[zone.absence])
        plan = ProvisionPlan(
            closing=["The VMs, their disks and their public addresses stay, and Elice may bill for those."]
        )
        running = zone.vm_allocations()
        if up := [vm for vm in zone.vms() if vm["id"] in running]:
            plan.add(f"Stop {names_of(up)}", lambda: zone.stop_vms(up, waiter))
        if zone.cluster_allocation():
            plan.add(f"Stop the virtual cluster {zone.cluster['name']}", lambda: zone.stop_cluster(waiter))
        return plan

    def _machine(self, vm: Resource, allocation: Resource | None, public: str | None, private: str | None) -> Machine:
        state = allocation["status"] if allocation else "stopped"
        details = {"id": vm["id"], "state": state, "private_ip": private, "tags": vm.get("tags") or {}}
        user = self.options["user"] or vm.get("username") or "ubuntu"
        machine = Machine(vm["name"], user=user, instance_id=vm["id"], details=details)
        if state in ("stopped", "terminating", *STARTING):
            return replace(machine, unavailable=f"The VM is {state}. provision.yml starts it and waits for it.")
        if not public or not is_host(public):
            return replace(machine, unavailable="The VM has no public IP. Attach one, or set its ansible_host.")
        return replace(machine, host=public)
