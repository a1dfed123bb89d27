"""Plan the teardown of an SF Compute cluster. The pool is kept, because it holds the paid time."""

from functools import partial

from ....module_utils.common.names import listed, natural_key
from ...ansible_ext.front_end import command_name
from ..base import Resource
from ..http import if_readable, segment
from ..request import TeardownPlan
from ..waiting import by_state, raise_errors
from . import api as sf
from . import schemas
from .cluster import PARTITION_FIELD, ClusterResources
from .market import CLOSED, has_just_filled
from .schedules import format_time, from_now, node_hours

SELL_ORDER_DOCS = "https://docs.sfcompute.com/preview/orders#sell-orders"


def plan_teardown(cluster: ClusterResources) -> TeardownPlan:
    pools = [
        pool
        for pool in cluster.pools
        if pool is cluster.pool or any(sf.refers_to(instance.get("pool"), pool) for instance in cluster.members)
    ]
    plan = TeardownPlan()
    for pool in pools:
        orders = _buy_orders(cluster, pool)
        plan.warnings += _buyers(pool, orders)
        plan.final_notes.append(_paid_time(cluster, pool, orders))
    api, partition, waiter = cluster.api, cluster.partition, cluster.waiter
    own = [instance for instance in cluster.members if not instance.get("managed_by")]
    live = [instance for instance in cluster.live if instance in own]
    managed = [instance for instance in cluster.live if instance not in own]
    names = {instance["id"]: sf.name_of(instance) for instance in own}
    not_terminated: set[str] = set()

    def terminate() -> None:
        request = partial(api.request, "POST", idempotent=True, missing_ok=True)
        errors = waiter.for_each(
            {
                instance["id"]: partial(request, f"/v2/instances/{segment(instance['id'])}/terminate")
                for instance in live
            }
        )
        not_terminated.update(errors)
        raise_errors(errors, names)

    def free_names() -> None:
        ending = {instance["id"]: instance for instance in own if instance["id"] not in not_terminated}
        waiter.until("the instances to end", lambda: _states([item for item in _live(cluster) if item["id"] in ending]))
        raise_errors(waiter.for_each({key: partial(cluster.free_name, item) for key, item in ending.items()}), names)

    def delete_partition(partition: Resource) -> None:
        if _live(cluster):
            return
        waiter.until("the instances to leave the partition", lambda: _names(sf.members(api, partition)))
        path = f"{sf.PARTITIONS}/{segment(partition['id'])}"
        waiter.retry(lambda: api.request("DELETE", path, idempotent=True, missing_ok=True))

    def leftovers() -> list[str]:
        running = _live(cluster)
        if unmanaged := [instance for instance in running if not instance.get("managed_by")]:
            return [f"Still using paid time: {_states(unmanaged)}.", *_managed(running)]
        if running:
            return _managed(running)
        stays = partition and cluster.name != "default" and sf.find_partition(sf.partitions(api, None), partition["id"])
        return [f"The partition {cluster.name} is still there. It costs nothing."] if stays else []

    plan.leftovers = leftovers
    plan.notes += _managed(managed)
    if live:
        plan.add(f"Terminate {_names(live)}, with all that is on their disks", terminate)
    if own:
        plan.add(f"Free the names {_names(own)}", free_names)
    if not partition:
        plan.notes.append(cluster.not_found_message)
    elif cluster.name == "default":
        plan.notes.append("The partition stays: SF Compute does not delete one that is named default.")
    elif not managed:
        plan.add(f"Delete the InfiniBand partition {cluster.name}", lambda: delete_partition(partition))
    return plan


def _live(cluster: ClusterResources) -> list[Resource]:
    """Read the members that are not terminated, including any that were created after the plan."""
    ids = {instance["id"] for instance in cluster.members}
    return [
        instance
        for instance in cluster.instances()
        if (instance["id"] in ids or sf.refers_to(instance.get(PARTITION_FIELD), cluster.partition))
        and sf.state_of(instance) != sf.InstanceState.TERMINATED
    ]


def _names(instances: list[Resource]) -> str:
    names = sorted(map(sf.name_of, instances), key=natural_key)
    return listed(names, len(names))


def _states(instances: list[Resource]) -> str:
    return by_state({sf.name_of(instance): sf.state_of(instance) for instance in instances}, len(instances))


def _managed(instances: list[Resource]) -> list[str]:
    return [
        f"{sf.name_of(instance)} keeps running, because the deployment {sf.label(instance['managed_by'])} "
        "manages it and "
        "would replace it. Delete or scale down the deployment."
        for instance in instances
        if instance.get("managed_by")
    ]


def _buy_orders(cluster: ClusterResources, pool: Resource) -> list[Resource]:
    with if_readable():
        return list(sf.paged(cluster.api, "/v2/orders", schemas.ORDER, pool=pool["id"], side="buy"))
    return []


def _buyers(pool: Resource, orders: list[Resource]) -> list[str]:
    """Describe what can still spend money on a pool once the instances are gone."""
    warnings = []
    if buyers := sf.automatic_buyers(pool):
        warnings.append(
            f"Buying goes on for the pool {pool['name']}, by {buyers}. Muster leaves that alone: delete it to stop "
            "the spending."
        )
    if open_orders := {order["id"]: order["state"] for order in orders if order["state"] not in CLOSED}:
        warnings.append(
            f"The pool {pool['name']} has buy orders that may still fill: {by_state(open_orders)}. Cancel those that "
            "you do not want."
        )
    return warnings


def _paid_time(cluster: ClusterResources, pool: Resource, orders: list[Resource]) -> str:
    # A pool may show an order late, and it was read before the orders.
    spans = from_now(pool["allocation_schedule"]["total"]) or [
        span for order in orders if has_just_filled(order) for span in from_now(order["allocation_schedule_delta"])
    ]
    if not spans:
        return f"The pool {pool['name']} has no paid time left."
    end = max(span["end_at"] for span in spans)
    users = [
        sf.name_of(instance)
        for instance in cluster.other_instances
        if sf.state_of(instance) != sf.InstanceState.TERMINATED and sf.refers_to(instance.get("pool"), pool)
    ]
    return (
        f"The pool {pool['name']} still has {node_hours(spans):.2f} paid node-hours, until "
        f"{format_time(end)}{f', some of them in use by {listed(users)}' if users else ''}. "
        f"Terminating refunds nothing. {command_name('provision')} can use them again, or place a sell order on the "
        f"pool to get credit back: {SELL_ORDER_DOCS}"
    )
