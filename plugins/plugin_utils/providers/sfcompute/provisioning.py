"""Plan an SF Compute cluster: create the partition, the pool and the instances, and buy node time."""

import base64
import re
from decimal import Decimal
from functools import partial

from ....module_utils.common.errors import MusterError
from ....module_utils.common.names import counted, listed, natural_key
from ...ansible_ext.front_end import command_name
from ..base import Resource, new_names
from ..http import if_readable, segment
from ..keys import public_keys, startup_script
from ..request import ProvisionPlan, ProvisionRequest
from ..waiting import by_state
from . import api as sf
from . import schemas
from .cluster import PARTITION_FIELD, ClusterResources
from .market import Market
from .schedules import describe, format_time

PUBLIC_IMAGES = "sfc:image:sfcompute:public:"
IMAGE = "ubuntu-24.04-cuda-13.2"
NAME = re.compile(r"(?!ibpart_|pool_)[A-Za-z0-9][A-Za-z0-9._-]{0,249}")
MAX_USER_DATA = 64_000


def plan_provision(cluster: ClusterResources, request: ProvisionRequest) -> ProvisionPlan:
    """Plan the steps. The orders come last: all else is free, and an instance waits until its pool has a node."""
    sku = _sku(cluster, request)
    present = [sf.name_of(instance) for instance in cluster.live]
    names = new_names(cluster.name, present, request.nodes)
    _check(cluster, sku, names)
    old = [instance for instance in cluster.members if sf.name_of(instance) in names]
    image = user_data = ""
    if names:
        image, user_data = _image(cluster, request.image or IMAGE), _user_data(request)
        _check_instance_limit(cluster, len(names) - len(old))
    plan = ProvisionPlan(nodes=sorted(present + names, key=natural_key))
    sharing = [
        instance
        for instance in cluster.other_instances
        if sf.state_of(instance) not in (sf.InstanceState.TERMINATED, sf.InstanceState.FAILED)
        and sf.refers_to(instance.get("pool"), cluster.pool)
        and sf.refers_to(instance.get("sku"), sku)
    ]
    needed = len(plan.nodes) + len(sharing)
    market = Market(cluster.api, cluster.waiter, sku, cluster.pool)
    purchase = market.purchase(needed, request)

    if purchase:
        plan.notes += purchase.notes
        plan.warnings += purchase.notices
        plan.check_before_start = lambda: market.check(purchase)
    else:
        plan.notes.append(f"The pool {cluster.pool_name} has enough paid time, so nothing is bought.")
    if sharing:
        plan.notes.append(f"The pool also pays for {listed(map(sf.name_of, sharing))}, of no or another partition.")
    plan.final_notes.append(_paid_time({market.paid_until(count, purchase): count for count in range(1, needed + 1)}))

    workspace = cluster.workspace["id"]
    pool, partition = cluster.pool or {}, cluster.partition or {}

    def create(resource: Resource, path: str, **body: str) -> None:
        resource.update(
            cluster.api.request("POST", path, body={"workspace": workspace, **body}, schema=schemas.CREATED)
        )

    if not partition:
        fabric = sku["infiniband_fabric"]
        plan.add(
            f"Create the InfiniBand partition {cluster.name} on {fabric}",
            lambda: create(partition, sf.PARTITIONS, name=cluster.name, fabric=fabric),
        )
    if not pool:
        plan.add(f"Create the pool {cluster.pool_name}", lambda: create(pool, "/v2/pools", name=cluster.pool_name))

    def free_names() -> None:
        for instance in old:
            cluster.free_name(instance)

    if old:
        plan.add(f"Free the names of the terminated {listed(map(sf.name_of, old))}", free_names)
    ids = [instance["id"] for instance in cluster.live]

    def create_instances() -> None:
        body = {"pool": pool["id"], "sku": sku["id"], "image": image, PARTITION_FIELD: partition["id"]}
        for name in names:
            cluster.waiter.end_if_orphaned()
            instance = {**body, "name": name, "cloud_init_user_data": user_data}
            ids.append(cluster.api.request("POST", "/v2/instances", body=instance, schema=schemas.CREATED)["id"])

    if names:
        plan.add(f"Create {listed(names)} from {image}, with your public keys for {request.login}", create_instances)
    for quote in purchase.quotes if purchase else ():
        plan.add(f"Buy {sf.label(sku)}: {describe(quote.span)}", partial(market.buy, pool, quote))
    plan.wait_until_done = lambda: cluster.waiter.until("the instances", lambda: _not_running(cluster, ids))
    return plan


def _paid_time(nodes_until: dict[int, int]) -> str:
    """`nodes_until` has each time at which the pool shrinks, with the number of nodes that it pays for until then."""
    if len(nodes_until) == 1:
        return (
            f"They are paid until {format_time(min(nodes_until))}. SF Compute then terminates them, with their disks."
        )
    spans = [f"{counted(count, 'node')} until {format_time(end)}" for end, count in sorted(nodes_until.items())]
    return (
        f"The pool pays for {', then for '.join(spans)}. At each of these times SF Compute terminates the instances "
        "that are no longer paid for, with their disks. Muster does not choose which."
    )


def _sku(cluster: ClusterResources, request: ProvisionRequest) -> Resource:
    usable = [sku for sku in sf.paged(cluster.api, "/v2/skus", schemas.SKU) if sku.get("infiniband_fabric")]
    if request.types:
        matches = [sku for sku in usable if request.types[0].lower() in map(str.lower, sf.labels(sku))]
    elif cluster.live:
        matches = [sku for sku in usable if sf.refers_to(cluster.live[0].get("sku"), sku)]
    else:
        matches = [sku for sku in usable if _fits(cluster, sku)]
    if len(matches) != 1:
        problem = (
            f"provision_type is {request.types[0]}, which is not one SKU with InfiniBand. " if request.types else ""
        )
        choices = listed((f"{sku['id']} ({sf.label(sku)}, {sku['infiniband_fabric']})" for sku in usable), 20)
        raise MusterError(
            f"{problem}Set provision_type to one of these: {choices}."
            if usable
            else "SF Compute offers no SKU with InfiniBand. Enrol with `sf preview set infiniband-preview=true`."
        )
    return matches[0]


def _fits(cluster: ClusterResources, sku: Resource) -> bool:
    return not cluster.partition or cluster.partition["fabric"] == sku["infiniband_fabric"]


def _check(cluster: ClusterResources, sku: Resource, names: list[str]) -> None:
    """Refuse names, SKUs and pools that do not fit what exists."""
    for kind, name, existing in (
        ("partition", cluster.name, cluster.partition),
        ("pool", cluster.pool_name, cluster.pool),
    ):
        if not existing and not NAME.fullmatch(name):
            raise MusterError(
                f"There is no {kind} {name}. To create one, set `{kind}` to a name of letters, digits and -._"
            )
    if cluster.partition and not _fits(cluster, sku):
        raise MusterError(
            f"The partition {cluster.name} is on {cluster.partition['fabric']}, and {sf.label(sku)} on "
            f"{sku['infiniband_fabric']}. Choose another provision_type or another `partition`."
        )
    for instance in cluster.live:
        if sf.state_of(instance) == sf.InstanceState.FAILED:
            raise MusterError(_failure_message(instance))
        if not (sf.refers_to(instance.get("sku"), sku) and sf.refers_to(instance.get("pool"), cluster.pool)):
            raise MusterError(
                f"{sf.name_of(instance)} is a {sf.label(instance.get('sku'))} in the pool "
                f"{sf.label(instance.get('pool'))}, not a {sf.label(sku)} in {cluster.pool_name}. "
                "Change provision_type or `pool`, or tear the cluster down."
            )
    if taken := [sf.name_of(instance) for instance in cluster.other_instances if sf.name_of(instance) in names]:
        raise MusterError(
            f"The workspace has {counted(len(taken), 'instance')} outside this cluster with a name that it needs: "
            f"{listed(taken)}. Choose another `partition`, or rename or delete what is in the way."
        )


def _image(cluster: ClusterResources, wanted: str) -> str:
    """Return the image's id or path. The API takes no bare name, so one stands for the public image of that name."""
    image = wanted if wanted.startswith(("sfc:", "image_", "vmi_")) else PUBLIC_IMAGES + wanted
    with if_readable():
        found = cluster.api.request("GET", f"/v2/images/{segment(image)}", schema=schemas.IMAGE, missing_ok=True)
        state = "not found" if found is None else found.get("upload_status")
        if state in ("not found", "started", "uploading", "failed", "revoked"):
            raise MusterError(
                f"The image {image} cannot be used ({state}). Nothing was bought. Set provision_image to the name of a "
                "public image, or to the id or sfc:image: path of your own."
            )
    return image


def _check_instance_limit(cluster: ClusterResources, more: int) -> None:
    with if_readable():
        for limit in cluster.api.request("GET", "/preview/v2/limits", schema=schemas.LIMITS)["data"]:
            if limit["name"] == "max_instances" and limit.get("value") is not None and more > 0:
                used, allowed = Decimal(str(limit.get("usage") or 0)), Decimal(str(limit["value"]))
                if used + more > allowed:
                    raise MusterError(
                        f"The account may hold {allowed:f} instances (max_instances) and has {used:f}, so "
                        "there is no room "
                        f"for {more} more. Nothing was bought. Delete some, or ask SF Compute to raise the limit."
                    )


def _user_data(request: ProvisionRequest) -> str:
    data = base64.b64encode(startup_script(str(request.login), public_keys(request.key_files)).encode()).decode()
    if len(data) > MAX_USER_DATA:
        raise MusterError(
            "The public keys do not fit in SF Compute's 64 kB of start-up data. Shorten provision_ssh_keys."
        )
    return data


def _not_running(cluster: ClusterResources, ids: list[str]) -> str:
    """Describe the instances that are not running yet. Unknown states count as running; the SSH wait decides."""
    by_id = {instance["id"]: instance for instance in cluster.instances()}
    for instance in (by_id[instance_id] for instance_id in ids if instance_id in by_id):
        if sf.state_of(instance) in (sf.InstanceState.FAILED, sf.InstanceState.TERMINATED):
            raise MusterError(_failure_message(instance))
    states = {
        sf.name_of(by_id[instance_id]): sf.state_of(by_id[instance_id]) for instance_id in ids if instance_id in by_id
    }
    unseen = {instance_id: "not listed yet" for instance_id in ids if instance_id not in by_id}
    return by_state(
        {name: state for name, state in states.items() if state == sf.InstanceState.AWAITING_ALLOCATION} | unseen
    )


def _failure_message(instance: Resource) -> str:
    name = sf.name_of(instance)
    if sf.state_of(instance) == sf.InstanceState.TERMINATED:
        return f"{name} was terminated before it came up. Check the pool's allocation with `sf pools list`."
    return (
        f"The hardware of {name} has failed. End it with `sf instances terminate {name}`; "
        f"{command_name('provision')} replaces it."
    )
