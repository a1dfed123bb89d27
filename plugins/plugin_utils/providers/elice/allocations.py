"""Start and stop a virtual cluster and its VMs. Each runs, and is billed, while it has an allocation."""

from collections.abc import Collection
from enum import StrEnum
from functools import partial

from ....module_utils.common.errors import MusterError
from ....module_utils.common.names import listed
from ..base import Resource
from ..http import CONFLICT, ApiError
from ..waiting import Waiter, by_state, raise_errors
from .api import CLUSTER_ALLOCATIONS, VM_ALLOCATIONS, VMS, Kind
from .cluster import VirtualCluster


class AllocationState(StrEnum):
    """The allocation states that Muster acts on. A cluster's is only ever queued, assigned or terminated."""

    QUEUED = "queued"
    ASSIGNED = "assigned"
    TAKEN = "taken"
    TERMINATING = "terminating"
    TERMINATED = "terminated"


VM_STARTING = (AllocationState.QUEUED, AllocationState.ASSIGNED, AllocationState.TAKEN)
NO_CAPACITY = "The zone may have no capacity: try later."


def of_vms(cluster: VirtualCluster, vms: list[Resource]) -> list[Resource]:
    """Return the VMs' allocations that have not ended. Each also gets the `name` of its VM."""
    names = {vm["id"]: vm["name"] for vm in vms}
    allocations = cluster.zone.items(VM_ALLOCATIONS) if vms else []
    return [
        item | {"name": names[item["machine_id"]]}
        for item in allocations
        if item["machine_id"] in names and _is_live(item)
    ]


def of_cluster(cluster: VirtualCluster) -> list[Resource]:
    allocations = cluster.zone.items(CLUSTER_ALLOCATIONS, cluster_id=cluster.resource["id"]) if cluster.resource else []
    return [allocation | {"name": cluster.name} for allocation in allocations if _is_live(allocation)]


def states(allocations: list[Resource]) -> str:
    return by_state({item["name"]: item.get("status") or "allocated" for item in allocations}, len(allocations))


def wait_for_earlier_stops(
    cluster: VirtualCluster, kind: Kind, allocations: list[Resource], waiter: Waiter
) -> list[Resource]:
    """Wait for the allocations that are ending, and return the others."""
    ending = [allocation for allocation in allocations if allocation.get("status") == AllocationState.TERMINATING]
    _wait(cluster, kind, ending, "an earlier stop", waiter)
    return [allocation for allocation in allocations if allocation not in ending]


def start_cluster(cluster: VirtualCluster) -> None:
    if not of_cluster(cluster):
        _allocate(cluster, CLUSTER_ALLOCATIONS, {"cluster_id": cluster.resource["id"]})


def start_vms(cluster: VirtualCluster, names: list[str], waiter: Waiter) -> None:
    """Start the VMs once the cluster is up. One that starts before has no InfiniBand."""
    allocations = of_cluster(cluster)
    if not allocations or _wait(
        cluster, CLUSTER_ALLOCATIONS, allocations, "the cluster", waiter, [AllocationState.QUEUED]
    ):
        raise MusterError(f"Elice ended the cluster before the start. {NO_CAPACITY}")
    vms = [vm for vm in cluster.vms() if vm["name"] in names]
    running = {allocation["machine_id"] for allocation in of_vms(cluster, vms)}
    for vm in vms:
        if vm["id"] not in running:
            waiter.end_if_orphaned()
            _allocate(cluster, VM_ALLOCATIONS, {"machine_id": vm["id"]})


def wait_for_vms(cluster: VirtualCluster, names: list[str], waiter: Waiter) -> None:
    allocations = of_vms(cluster, cluster.vms())
    starting = [allocation for allocation in allocations if allocation["status"] in VM_STARTING]
    ended = _wait(cluster, VM_ALLOCATIONS, starting, "the VMs", waiter, VM_STARTING)
    up = [allocation["name"] for allocation in allocations if allocation["name"] not in ended]
    if down := [name for name in names if name not in up]:
        billed = f" Billed until you finish or tear down: {listed(up, len(up))}." if up else ""
        raise MusterError(f"Elice ended {listed(down)} before the start. {NO_CAPACITY}{billed}")


def stop_vms(cluster: VirtualCluster, vms: list[Resource], waiter: Waiter) -> None:
    """Stop each VM that can be stopped, and then raise the errors of the others."""
    names = {vm["id"]: vm["name"] for vm in vms}
    # Elice starts a VM with `always_on` again, some time after it has stopped.
    errors = waiter.for_each(
        {vm["id"]: partial(cluster.zone.change, VMS, vm, always_on=False) for vm in vms if vm.get("always_on")}
    )
    allocations = waiter.retry(lambda: of_vms(cluster, vms))
    errors |= waiter.for_each({item["id"]: partial(_release, cluster, VM_ALLOCATIONS, item) for item in allocations})
    _wait(
        cluster, VM_ALLOCATIONS, [item for item in allocations if item["id"] not in errors], "the VMs to stop", waiter
    )
    raise_errors(errors, names | {allocation["id"]: allocation["name"] for allocation in allocations})


def stop_cluster(cluster: VirtualCluster, waiter: Waiter) -> None:
    allocations = waiter.retry(lambda: of_cluster(cluster))
    for allocation in allocations:
        waiter.retry(partial(_release, cluster, CLUSTER_ALLOCATIONS, allocation))
    _wait(cluster, CLUSTER_ALLOCATIONS, allocations, "the cluster to stop", waiter)


def _is_live(allocation: Resource) -> bool:
    return allocation.get("status") != AllocationState.TERMINATED and not allocation.get("terminated")


def _wait(
    cluster: VirtualCluster,
    kind: Kind,
    allocations: list[Resource],
    what: str,
    waiter: Waiter,
    waiting: Collection[str] = (),
) -> list[str]:
    """Poll each allocation until it has left the `waiting` states, or without any has ended. Name those that ended."""
    pending, ended = {allocation["id"]: allocation for allocation in allocations}, []

    def poll() -> str:
        for key, allocation in list(pending.items()):
            current = cluster.zone.read(kind, allocation)
            if not (current and _is_live(current)):
                ended.append(pending.pop(key)["name"])
            elif waiting and current.get("status") not in waiting:
                del pending[key]
            else:
                pending[key] = current | {"id": key, "name": allocation["name"]}
        return states(list(pending.values()))

    waiter.until(what, poll)
    return ended


def _allocate(cluster: VirtualCluster, kind: Kind, target: dict[str, str]) -> None:
    try:
        cluster.zone.create(kind, target)
    except ApiError as error:
        # Another run may have just started it.
        if error.status != CONFLICT or not any(map(_is_live, cluster.zone.items(kind, **target))):
            raise


def _release(cluster: VirtualCluster, kind: Kind, allocation: Resource) -> None:
    try:
        cluster.zone.delete(kind, allocation)
    except ApiError as error:
        if error.status != CONFLICT:
            raise
        # Elice refuses to end an allocation that is already ending.
        current = cluster.zone.read(kind, allocation)
        if current and _is_live(current) and current.get("status") != AllocationState.TERMINATING:
            raise
