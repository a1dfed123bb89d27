"""From an account with credit to running instances in one partition."""

import base64
import re

from ....module_utils.common.errors import MusterError
from ...text.names import counted, listed, natural_key
from ..base import Resource, new_names
from ..keys import public_keys, startup_script
from ..request import ProvisionPlan, ProvisionRequest
from ..waiting import by_state
from . import api as sf
from .cluster import PARTITION_FIELD, ClusterResources
from .market import Market
from .schedules import moment

IMAGE = "sfc:image:sfcompute:public:ubuntu-24.04-cuda-13.2"
NAME = re.compile(r"(?!ibpart_|pool_)[A-Za-z0-9][A-Za-z0-9._-]{0,249}")
MAX_USER_DATA = 64_000


def plan_provision(cluster: ClusterResources, wish: ProvisionRequest) -> ProvisionPlan:
    """The partition comes before the order: it is free, and fails for an account that is not enrolled."""
    sku = _sku(cluster, wish)
    present = [sf.name_of(own) for own in cluster.live]
    names = new_names(cluster.name, present, wish.nodes)
    _check(cluster, sku, names)
    user_data = _user_data(wish) if names else ""
    plan = ProvisionPlan(nodes=sorted(present + names, key=natural_key))
    sharing = [
        own
        for own in cluster.strangers
        if sf.state_of(own) not in ("terminated", "failed")
        and sf.refers_to(own.get("pool"), cluster.pool)
        and sf.refers_to(own.get("sku"), sku)
    ]
    needed = len(plan.nodes) + len(sharing)
    market = Market(cluster.api, cluster.waiter, sku, cluster.pool)
    purchase = market.purchase(needed, wish)

    if purchase:
        plan.notes.append(purchase.cost)
    else:
        plan.notes.append(f"The pool {cluster.pool_name} has enough paid time, so nothing is bought.")
    if sharing:
        plan.notes.append(f"The pool also pays for {listed(map(sf.name_of, sharing))}, of no or another partition.")
    until = market.paid_until(needed, purchase)
    plan.closing.append(f"They are paid until {moment(until)}. SF Compute then terminates them, with their disks.")

    workspace = cluster.workspace["id"]
    pool, partition = cluster.pool or {}, cluster.partition or {}

    def create(resource: Resource, path: str, **body: str) -> None:
        resource.update(cluster.api.request("POST", path, body={"workspace": workspace, **body}))

    if not partition:
        fabric = sku["infiniband_fabric"]
        plan.add(
            f"Create the InfiniBand partition {cluster.name} on {fabric}",
            lambda: create(partition, sf.PARTITIONS, name=cluster.name, fabric=fabric),
        )
    if not pool:
        plan.add(f"Create the pool {cluster.pool_name}", lambda: create(pool, "/v2/pools", name=cluster.pool_name))
    if purchase:
        plan.add(f"Buy {sf.label(sku)}: {purchase}", lambda: market.buy(pool, purchase))
    if old := [own for own in cluster.own if sf.name_of(own) in names]:
        plan.add(f"Free the names of the terminated {listed(map(sf.name_of, old))}", lambda: cluster.free_names(old))
    image = wish.image or IMAGE
    ids = [own["id"] for own in cluster.live]

    def create_instances() -> None:
        body = {"pool": pool["id"], "sku": sku["id"], "image": image, PARTITION_FIELD: partition["id"]}
        for name in names:
            cluster.waiter.end_if_orphaned()
            request = {**body, "name": name, "cloud_init_user_data": user_data}
            ids.append(cluster.api.request("POST", "/v2/instances", body=request)["id"])

    if names:
        plan.add(f"Create {listed(names)} from {image}, with your public keys for {wish.login}", create_instances)
    plan.settle = lambda: cluster.waiter.until("the instances", lambda: _not_running(cluster, ids))
    return plan


def _sku(cluster: ClusterResources, wish: ProvisionRequest) -> Resource:
    usable = [own for own in sf.paged(cluster.api, "/v2/skus") if own.get("infiniband_fabric")]
    if wish.types:
        found = [own for own in usable if wish.types[0].lower() in map(str.lower, sf.labels(own))]
    elif cluster.live:
        found = [own for own in usable if sf.refers_to(cluster.live[0].get("sku"), own)]
    else:
        found = [own for own in usable if _fits(cluster, own)]
    if len(found) != 1:
        fault = f"provision_type is {wish.types[0]}, which is not one SKU with InfiniBand. " if wish.types else ""
        choices = listed((f"{own['id']} ({sf.label(own)}, {own['infiniband_fabric']})" for own in usable), 20)
        raise MusterError(
            f"{fault}Set provision_type to one of these: {choices}."
            if usable
            else "SF Compute offers no SKU with InfiniBand. Enrol with `sf preview set infiniband-preview=true`."
        )
    return found[0]


def _fits(cluster: ClusterResources, sku: Resource) -> bool:
    return not cluster.partition or cluster.partition["fabric"] == sku["infiniband_fabric"]


def _check(cluster: ClusterResources, sku: Resource, names: list[str]) -> None:
    """All that would otherwise fail after the money is spent."""
    for kind, name, found in (
        ("partition", cluster.name, cluster.partition),
        ("pool", cluster.pool_name, cluster.pool),
    ):
        if not found and not NAME.fullmatch(name):
            raise MusterError(
                f"There is no {kind} {name}. To create one, set `{kind}` to a name of letters, digits and -._"
            )
    if cluster.partition and not _fits(cluster, sku):
        raise MusterError(
            f"The partition {cluster.name} is on {cluster.partition['fabric']}, and {sf.label(sku)} on "
            f"{sku['infiniband_fabric']}. Choose another provision_type or another `partition`."
        )
    for own in cluster.live:
        if sf.state_of(own) == "failed":
            raise MusterError(_lost(own))
        if not (sf.refers_to(own.get("sku"), sku) and sf.refers_to(own.get("pool"), cluster.pool)):
            raise MusterError(
                f"{sf.name_of(own)} is a {sf.label(own.get('sku'))} in the pool {sf.label(own.get('pool'))}, not a "
                f"{sf.label(sku)} in {cluster.pool_name}. Change provision_type or `pool`, or tear the cluster down."
            )
    if taken := [sf.name_of(own) for own in cluster.strangers if sf.name_of(own) in names]:
        raise MusterError(
            f"The workspace has {counted(len(taken), 'instance')} outside this cluster with a name that it needs: "
            f"{listed(taken)}. Choose another `partition`, or rename or delete what is in the way."
        )


def _user_data(wish: ProvisionRequest) -> str:
    data = base64.b64encode(startup_script(str(wish.login), public_keys(wish.key_files)).encode()).decode()
    if len(data) > MAX_USER_DATA:
        raise MusterError(
            "The public keys do not fit in SF Compute's 64 kB of start-up data. Shorten provision_ssh_keys."
        )
    return data


def _not_running(cluster: ClusterResources, ids: list[str]) -> str:
    """A state that Muster does not know may be a running one, so the wait for SSH decides."""
    found = {own["id"]: own for own in cluster.instances()}
    for own in (found[each] for each in ids if each in found):
        if sf.state_of(own) in ("failed", "terminated"):
            raise MusterError(_lost(own))
    states = {sf.name_of(found[each]): sf.state_of(found[each]) for each in ids if each in found}
    unseen = {each: "not listed yet" for each in ids if each not in found}
    return by_state({name: state for name, state in states.items() if state == "awaiting_allocation"} | unseen)


def _lost(instance: Resource) -> str:
    name = sf.name_of(instance)
    if sf.state_of(instance) == "terminated":
        return f"{name} was terminated before it came up. Check the pool's allocation with `sf pools list`."
    return f"The hardware of {name} has failed. End it with `sf instances terminate {name}`; provision.yml replaces it."
