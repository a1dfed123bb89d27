"""Plan the teardown of a virtual cluster at Elice. It stops the VMs and the cluster, and deletes nothing."""

import contextlib

from ....module_utils.common.errors import MusterError
from ....module_utils.common.names import listed
from ..base import Resource
from ..request import TeardownPlan
from ..waiting import Waiter
from . import allocations
from .api import DISKS, PUBLIC_IPS, names_of
from .cluster import Attachments, VirtualCluster
from .prices import PriceList


def plan_teardown(cluster: VirtualCluster, waiter: Waiter) -> TeardownPlan:
    plan = TeardownPlan(leftovers=lambda: _leftovers(cluster))
    vms = cluster.vms()
    running = {allocation["machine_id"] for allocation in allocations.of_vms(cluster, vms)}
    if up := [vm for vm in vms if vm["id"] in running or vm.get("always_on")]:
        always_on = names_of([vm for vm in up if vm.get("always_on")])
        first = f", after switching off always_on of {always_on}, with which Elice would start them again"
        plan.add(f"Stop {names_of(up)}{first if always_on else ''}", lambda: allocations.stop_vms(cluster, up, waiter))
    if allocations.of_cluster(cluster):
        plan.add(f"Stop the virtual cluster {cluster.name}", lambda: allocations.stop_cluster(cluster, waiter))
    if cluster.resource:
        plan.final_notes += _storage_and_addresses(cluster, vms)
    else:
        plan.notes.append(cluster.not_found_message)
    with contextlib.suppress(MusterError):  # this must not keep the VMs running, and it is read again at the end
        plan.notes += _detached(cluster)
    return plan


def _leftovers(cluster: VirtualCluster) -> list[str]:
    vms, sentences = cluster.vms(), []
    if running := allocations.of_vms(cluster, vms):
        sentences.append(f"Still billed: {allocations.states(running)}.")
    if always_on := [vm for vm in vms if vm.get("always_on")]:
        sentences.append(f"Elice will start {names_of(always_on)} again. Switch always_on off in the portal.")
    if allocations.of_cluster(cluster):
        sentences.append(f"The virtual cluster {cluster.name} is still started.")
    return sentences + _detached(cluster)


def _detached(cluster: VirtualCluster) -> list[str]:
    """Name the detached VMs that cost money. They are not stopped, since someone may have taken them for other work."""
    vms = cluster.detached_vms()
    running = {allocation["machine_id"] for allocation in allocations.of_vms(cluster, vms)}
    return [
        f"{'Still billed' if vm['id'] in running else 'Billed again soon, because of always_on'}: {vm['name']}, "
        f"{PriceList(cluster.zone).per_hour([vm])}. Muster built it, but it is no longer attached to {cluster.name}, "
        "so Muster does not stop it. Stop it in the portal, with always_on off."
        for vm in vms
        if vm["id"] in running or vm.get("always_on")
    ]


def _storage_and_addresses(cluster: VirtualCluster, vms: list[Resource]) -> list[str]:
    """Name what is billed while the VMs are stopped, including what an interrupted run did not attach."""
    attached = Attachments(cluster.zone)
    try:
        in_use = {item["id"] for vm in vms for item in attached.disks_of(vm) + attached.public_ips_of(vm)}
        disks, addresses = (
            [item for item in items if item["id"] in in_use or cluster.node_of(item)]
            for items in (attached.all(DISKS), attached.all(PUBLIC_IPS))
        )
        price = PriceList(cluster.zone).per_hour(disks + addresses)
    except MusterError as error:  # this must not keep the VMs running
        return [f"The VMs' disks and public addresses stay and are billed. They could not be listed: {error}"]
    names = [f"the disk {disk.get('name') or disk['id']}" for disk in disks]
    names += [f"the address {address.get('ip') or address['id']}" for address in addresses]
    if not names:
        return []
    return [f"These stay, and are billed {price} until you delete them in the portal: {listed(names, len(names))}."]
