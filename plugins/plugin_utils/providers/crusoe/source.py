"""`source: crusoe`: the VMs of an InfiniBand partition. VMs have no tags, so the partition is the cluster."""

from collections.abc import Mapping
from dataclasses import replace

from ....module_utils.common.errors import MusterError
from ...ansible_ext.next_command import next_command
from ...text.names import counted, listed, natural_key
from ..base import CloudProvider, Listing, Machine, Resource, new_names
from ..hosts import is_host
from ..http import segment
from ..keys import public_keys, startup_script
from ..request import ProvisionPlan, ProvisionRequest
from ..waiting import Waiter, by_state
from .api import PARTITIONS, SERVICE, VMS, Project, partitions_of, state_of
from .instance_types import choose_network, choose_type, default_image

LOGIN = "ubuntu"
STOPPED = ("stopped", "shutoff")


class Crusoe(CloudProvider):
    SERVICE = SERVICE
    OPTIONS = ("partition", "project", "profile", "api_url")
    WISHES = tuple(f"provision_{name}" for name in ("nodes", "type", "location", "image", "ssh_keys", "fleet"))
    NO_ANSWER = "A new VM takes some minutes to boot. Crusoe's firewall must let SSH in."

    def rented(self) -> Listing:
        project = self._project()
        partition, absence = self._partition(project)
        if not partition:
            return Listing([], warnings=[f"{absence} Check `partition`, or create it: {next_command('provision')}"])
        machines = [self._machine(vm) for vm in _members(project.vms(), partition) if state_of(vm) != "deleting"]
        empty = f"The partition {partition['name']} has no VMs. Create them: {next_command('provision')}"
        return Listing(machines, f"crusoe-{partition['id']}", [] if machines else [empty])

    def plan_provision(self, wish: ProvisionRequest, waiter: Waiter) -> ProvisionPlan:
        project = self._project()
        found = self._partition(project)[0]
        vms = _settled_vms(project, found, waiter)
        members = _members(vms, found)
        vm_type = choose_type(project, wish, members)
        network = choose_network(project, wish, vm_type, found)
        cluster = found["name"] if found else self.options["partition"]
        present = [vm["name"] for vm in members]
        names = new_names(cluster, present, wish.nodes)
        if taken := [vm["name"] for vm in vms if vm["name"] in names]:
            raise MusterError(f"The project has {listed(taken)} outside this cluster. Choose another `partition`.")
        plan = ProvisionPlan(nodes=sorted(present + names, key=natural_key))
        plan.notes.append(
            f"Crusoe's API gives no price. The project {project.name} is billed for {len(plan.nodes)} x {vm_type} in "
            f"{network['location']} until teardown.yml deletes them."
        )
        partition = dict(found or {})
        if not found:
            body = {"name": cluster, "ib_network_id": network["id"]}
            plan.add(
                f"Create the InfiniBand partition {cluster} on {network['name']}",
                lambda: partition.update(project.request("POST", PARTITIONS, body=body)),
            )
        if stopped := [vm for vm in members if state_of(vm) in STOPPED]:
            starts = {vm["name"]: ("PATCH", f"{VMS}/{segment(vm['id'])}", {"action": "START"}) for vm in stopped}
            plan.add(f"Start {listed(starts)}", lambda: _operate(project, starts, "started", waiter))
        if names:
            login, keys = wish.login or self._login, public_keys(wish.key_files, project.public_key_file)
            template = {
                "type": vm_type,
                "location": network["location"],
                "image": wish.image or default_image(vm_type),
                "ssh_public_key": keys[0],  # it takes one, and only for its own login
                "startup_script": startup_script(login, keys),
            }

            def create() -> None:
                adapters = {"host_channel_adapters": [{"transport_partition_id": partition["id"]}]}
                requests = {name: ("POST", VMS, {"name": name, **template, **adapters}) for name in names}
                _operate(project, requests, "created", waiter)

            plan.add(f"Create {listed(names)} from {template['image']}, with your public keys for {login}", create)
        return plan

    def plan_teardown(self, waiter: Waiter) -> ProvisionPlan:
        project = self._project()
        partition, absence = self._partition(project)
        if not partition:
            return ProvisionPlan(notes=[absence])
        plan = ProvisionPlan()
        if members := _members(_settled_vms(project, partition, waiter), partition):
            deletions = {vm["name"]: ("DELETE", f"{VMS}/{segment(vm['id'])}", None) for vm in members}
            plan.add(
                f"Delete {listed(deletions, len(deletions))}, with all that is on their own disks",
                lambda: _operate(project, deletions, "deleted", waiter),
            )
        if disks := sum(disk.get("attachment_type") == "data" for vm in members for disk in vm.get("disks") or ()):
            plan.closing.append(f"Crusoe goes on billing for {counted(disks, 'data disk')} that the VMs had attached.")

        def delete_partition() -> None:
            waiter.until("the VMs to leave the partition", lambda: _states(_members(project.vms(), partition)))
            project.request("DELETE", f"{PARTITIONS}/{segment(partition['id'])}", idempotent=True, missing_ok=True)

        plan.add(f"Delete the InfiniBand partition {partition['name']} of the project {project.name}", delete_partition)
        return plan

    @property
    def _login(self) -> str:
        return self.options["user"] or LOGIN

    def _project(self) -> Project:
        if not self.options["partition"]:
            raise MusterError("`source: crusoe` needs `partition`, the name of the InfiniBand partition.")
        return Project(self.options)

    def _partition(self, project: Project) -> tuple[Resource | None, str]:
        """Also returns what to say if there is none."""
        wanted, visible = self.options["partition"], project.items(PARTITIONS)
        found = [own for own in visible if wanted in (own["name"], own["id"])]
        if len(found) > 1:
            ids = listed(own["id"] for own in found)
            raise MusterError(
                f"Crusoe has several partitions named {wanted}. Set `partition` to one of their ids: {ids}."
            )
        others = f" It has {listed(own['name'] for own in visible)}." if visible else ""
        return next(iter(found), None), f"The Crusoe project {project.name} has no partition {wanted}.{others}"

    def _machine(self, vm: Resource) -> Machine:
        ips: Resource = next((own["ips"][0] for own in vm.get("network_interfaces") or () if own.get("ips")), {})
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
            return replace(machine, unavailable="The VM is stopped. provision.yml starts it.")
        if not public or not is_host(public):
            return replace(machine, unavailable=f"The VM is {state}, but has no public address yet.")
        return replace(machine, host=public)


def _members(vms: list[Resource], partition: Resource | None) -> list[Resource]:
    members = [vm for vm in vms if partition and partition["id"] in partitions_of(vm)]
    return sorted(members, key=lambda vm: natural_key(vm["name"]))


def _states(vms: list[Resource]) -> str:
    return by_state({vm["name"]: state_of(vm) for vm in vms})


def _settled_vms(project: Project, partition: Resource | None, waiter: Waiter) -> list[Resource]:
    """The project's VMs, once what a run that was cut off set going has ended.

    A VM that is being made may be missing from the list or lack its adapters, and would then be made twice or left
    running. Only an operation on a VM of another partition is surely none of ours.
    """
    if not partition:
        return project.vms()
    under_way = project.request("GET", f"{VMS}/operations", {"state": "IN_PROGRESS"}, missing_ok=True) or {}
    vms = project.vms()
    foreign = {vm["id"] for vm in vms if partitions_of(vm) - {partition["id"]}}
    operations = {
        own["operation_id"]: own
        for own in under_way.get("items") or ()
        if (own.get("metadata") or {}).get("id") not in foreign
    }
    project.finish(operations, "earlier operations", waiter)

    def leaving() -> str:
        vms[:] = project.vms()
        return _states([vm for vm in _members(vms, partition) if state_of(vm) == "deleting"])

    waiter.until("earlier deletions", leaving)
    return vms


def _operate(
    project: Project, requests: Mapping[str, tuple[str, str, Resource | None]], outcome: str, waiter: Waiter
) -> None:
    """Send each VM's method, path and body, then wait for them all. An accepted request can still fail."""
    operations = {}
    for name, (method, path, body) in requests.items():
        waiter.end_if_orphaned()
        if answer := project.request(method, path, body=body, missing_ok=method == "DELETE"):
            operations[name] = answer["operation"]
    if failed := project.finish(operations, f"the VMs to be {outcome}", waiter):
        result = next(iter(failed.values()))
        advice = " Crusoe has no capacity: try later, or tear down and choose another provision_location."
        raise MusterError(
            f"{listed(failed)} could not be {outcome}: {result.get('message')} ({result.get('code')})."
            f"{advice if result.get('code') == 'out_of_stock' else ''}"
        )
