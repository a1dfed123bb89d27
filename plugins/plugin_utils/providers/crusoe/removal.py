"""Plan the teardown of a Crusoe cluster: delete its VMs, and then the partition."""

from functools import partial

from ....module_utils.common.errors import MusterError
from ....module_utils.common.names import counted, listed
from ..base import Resource
from ..request import TeardownPlan
from ..waiting import Waiter, raise_errors
from .api import VmState, describe_failures, state_of, target_of
from .cluster import CrusoeCluster, labels, names_and_states


def plan_teardown(cluster: CrusoeCluster, waiter: Waiter) -> TeardownPlan:
    """Nothing is waited for here, since the VMs are billed meanwhile."""
    if not cluster.partitions:
        return TeardownPlan(notes=[cluster.not_found_message], warnings=_strays(cluster))
    operations = cluster.read_with_operations()
    members, name = cluster.members, cluster.name
    own = _unmanaged(members)
    plan = TeardownPlan(notes=_managed(members), warnings=_strays(cluster), leftovers=lambda: _leftovers(cluster))

    # An interrupted run may still be creating VMs. Crusoe shows only one's own operations in full.
    member_ids = {vm["id"] for vm in members}
    unknown = {item["operation_id"]: item for item in operations if target_of(item) not in member_ids}
    earlier = {key: operation for key, operation in unknown.items() if cluster.project.read_operation(operation)}
    if foreign := [key for key in unknown if key not in earlier]:
        plan.warnings.append(
            "Another user's operations are in progress on VMs that Crusoe does not list yet: "
            f"{listed(foreign)}. If they "
            f"are creating VMs for {name}, tear down again when they have ended."
        )
    unfinished = set(earlier)

    def delete_late_vms() -> None:
        cluster.project.wait_for_operations(earlier, "earlier operations", waiter)
        cluster.vms = waiter.retry(cluster.project.vms)
        targets = set(map(target_of, earlier.values()))
        late = [
            vm
            for vm in _unmanaged(cluster.members)
            if vm["id"] not in member_ids and (None in targets or vm["id"] in targets)
        ]
        unfinished.clear()
        _delete_vms(cluster, late, waiter)

    def delete_partition() -> None:
        waiter.retry(cluster.read)
        for partition in [] if cluster.members or unfinished else cluster.partitions:
            waiter.retry(partial(cluster.delete_partition, partition))

    if own:
        names = listed(labels(own).values(), len(own))
        plan.add(f"Delete {names}, with all that is on their own disks", lambda: _delete_vms(cluster, own, waiter))
    if earlier:
        plan.add(
            f"Wait for {counted(len(earlier), 'operation')} of yours, and delete the VMs that appear in the partition",
            delete_late_vms,
        )
    if len(own) == len(members):
        plan.add(f"Delete the InfiniBand partition {name} of the project {cluster.project.name}", delete_partition)
    if disks := {
        disk.get("name") or disk.get("id") or "one without a name"
        for vm in own
        for disk in vm.get("disks") or ()
        if disk.get("attachment_type") == "data"
    }:
        plan.final_notes.append(
            f"Crusoe goes on billing for the data disks that the VMs had: {listed(sorted(disks), len(disks))}."
        )
    return plan


def _delete_vms(cluster: CrusoeCluster, vms: list[Resource], waiter: Waiter) -> None:
    """Delete each VM that can be deleted, and then raise the errors of the others."""
    project, names, operations = cluster.project, labels(vms), {}

    def delete(vm_id: str) -> None:
        if operation := project.change_vm("DELETE", vm_id):
            operations[names[vm_id]] = operation

    def send(ids: list[str]) -> dict[str, MusterError]:
        return waiter.for_each({vm_id: partial(delete, vm_id) for vm_id in ids})

    errors = send([vm["id"] for vm in vms if state_of(vm) != VmState.DELETING])
    if errors:
        # Crusoe may refuse a VM that is already going, or one that another operation is working on.
        def busy() -> str:
            targets = set(map(target_of, cluster.read_with_operations()))
            return listed(names[vm_id] for vm_id in errors if vm_id in targets)

        waiter.until("operations on VMs that could not be deleted", busy)
        errors = send([vm["id"] for vm in cluster.members if vm["id"] in errors and state_of(vm) != VmState.DELETING])
    failed = project.wait_for_operations(operations, "the VMs to be deleted", waiter)
    errors |= {
        key: MusterError(describe_failures({"It": failed[name]}, "deleted"))
        for key, name in names.items()
        if name in failed
    }
    going = names.keys() - errors.keys()
    waiter.until("the VMs to go", lambda: names_and_states([vm for vm in project.vms() if vm["id"] in going]))
    raise_errors(errors, names)


def _leftovers(cluster: CrusoeCluster) -> list[str]:
    known = {partition["id"]: partition for partition in cluster.partitions}
    cluster.read_partitions()
    remaining = bool(cluster.partitions)
    cluster.partitions = list((known | {partition["id"]: partition for partition in cluster.partitions}).values())
    operations = cluster.read_with_operations()
    sentences = _managed(cluster.members)
    if own := _unmanaged(cluster.members):
        sentences.insert(0, f"Still billed: {names_and_states(own)}.")
    if remaining and not sentences:
        ids = listed(operation["operation_id"] for operation in operations)
        pending = f"These operations may still add billed VMs to it: {ids}." if ids else "It costs nothing."
        sentences.append(f"The partition {cluster.name} is still there. {pending}")
    return sentences


def _unmanaged(vms: list[Resource]) -> list[Resource]:
    return [vm for vm in vms if not vm.get("instance_group_id")]


def _managed(vms: list[Resource]) -> list[str]:
    return [
        f"{vm['name']} stays and is billed, because the instance group {vm['instance_group_id']} manages it and would "
        "replace it. Delete or scale down the group."
        for vm in vms
        if vm.get("instance_group_id")
    ]


def _strays(cluster: CrusoeCluster) -> list[str]:
    if not cluster.strays:
        return []
    return [
        f"These VMs are named like the cluster's but are in no partition, so they stay and are billed: "
        f"{names_and_states(cluster.strays)}."
    ]
