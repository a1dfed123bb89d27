"""Plan a virtual cluster at Elice: build what is missing, start the cluster, and then start its VMs."""

from ....module_utils.common.errors import MusterError
from ....module_utils.common.names import listed, natural_key
from ...ansible_ext.front_end import command_name
from ..base import Resource, new_names
from ..http import if_readable
from ..request import ProvisionPlan, ProvisionRequest
from ..waiting import Waiter
from . import allocations
from .api import CLUSTER_ALLOCATIONS, INSTANCE_TYPES, VM_ALLOCATIONS, names_of
from .building import ClusterBuilder
from .cluster import Attachments, VirtualCluster
from .prices import PriceList

MIN_VMS = 2


def plan_provision(
    cluster: VirtualCluster, request: ProvisionRequest, subnet: str | None, waiter: Waiter
) -> ProvisionPlan:
    vms = cluster.uniquely_named_vms()
    present = [vm["name"] for vm in vms]
    names = new_names(cluster.name, present, request.nodes)
    if len(present + names) < MIN_VMS:
        raise MusterError(f"A virtual cluster needs two VMs to start. Set provision_nodes to {MIN_VMS} or more.")
    attached = Attachments(cluster.zone)
    _check_portal_vms([vm for vm in vms if not cluster.is_own(vm)], attached, request)
    # The VMs are read first. Otherwise those that another run starts in between would seem to precede their cluster.
    up = allocations.wait_for_earlier_stops(cluster, VM_ALLOCATIONS, allocations.of_vms(cluster, vms), waiter)
    running = {allocation["name"] for allocation in up}
    started = allocations.wait_for_earlier_stops(cluster, CLUSTER_ALLOCATIONS, allocations.of_cluster(cluster), waiter)
    instance_type, prices = _instance_type(cluster, vms, request), PriceList(cluster.zone)

    plan = ProvisionPlan(
        nodes=sorted(present + names, key=natural_key), lock_name=f"elice {cluster.zone.id} {cluster.name}"
    )
    builder = ClusterBuilder(cluster, request, prices, waiter)
    new_vms = [builder.add_vm_steps(plan, names, instance_type)] * len(names) if names else []
    plan.notes.append(
        f"You are billed for {len(plan.nodes)} x {instance_type['name']} {prices.per_hour(vms + new_vms)}, until "
        f"{command_name('teardown')} stops them."
    )
    builder.add_attachment_steps(plan, vms, names, attached, subnet)
    if not cluster.resource:
        plan.notes.append(cluster.not_found_message)

    # Stop these first. Once the cluster runs, a later run cannot tell that they were started before it.
    if early := [vm for vm in vms if vm["name"] in running and not started]:

        def check_still_stopped() -> None:
            if allocations.of_cluster(cluster):
                raise MusterError(f"Someone else has started {cluster.name} since the plan was made. Run this again.")

        plan.check_before_start = check_still_stopped
        flag = ", which switches always_on off" if any(vm.get("always_on") for vm in early) else ""
        plan.add(
            f"Stop {names_of(early)} and all that runs there{flag}: a VM started before its cluster has no InfiniBand",
            lambda: allocations.stop_vms(cluster, early, waiter),
        )
    if not started:
        plan.add(f"Start the virtual cluster {cluster.name}", lambda: allocations.start_cluster(cluster))
    if idle := [name for name in plan.nodes if not started or name not in running]:
        plan.add(f"Start {listed(idle, len(idle))}", lambda: allocations.start_vms(cluster, idle, waiter))
    plan.wait_until_done = lambda: allocations.wait_for_vms(cluster, plan.nodes, waiter)
    return plan


def _check_portal_vms(vms: list[Resource], attached: Attachments, request: ProvisionRequest) -> None:
    """Refuse VMs that could not start or could not be reached. Muster adds nothing to those that it did not build."""
    problems = []
    with if_readable():
        if without_disk := [vm for vm in vms if not attached.disks_of(vm)]:
            problems.append(f"No disk is attached to {names_of(without_disk)}. Attach a boot disk in the portal.")
    if without_interface := [vm for vm in vms if not attached.interfaces_of(vm)]:
        problems.append(f"No network interface is attached to {names_of(without_interface)}. Attach one in the portal.")
    if unreachable := [vm for vm in vms if not (attached.public_ips_of(vm) or request.has_own_address(vm["name"]))]:
        problems.append(
            f"There is no public IP and no ansible_host for {names_of(unreachable)}. Attach a public IP in the portal. "
            "If you use a VPN or a jump host, set ansible_host to the private address."
        )
    if problems:
        raise MusterError("\n".join(["The cluster could not become ready, so nothing was started.", *problems]))


def _instance_type(cluster: VirtualCluster, vms: list[Resource], request: ProvisionRequest) -> Resource:
    types, wanted = cluster.zone.items(INSTANCE_TYPES), request.types[0].lower() if request.types else None
    if type_id := cluster.resource.get("instance_type_id") or next((vm["instance_type_id"] for vm in vms), None):
        own = next((item for item in types if item["id"] == type_id), {"id": type_id, "name": type_id})
        if wanted not in (None, own["name"].lower(), own["id"]):
            raise MusterError(
                f"The virtual cluster {cluster.name} is of the type {own['name']}. Leave out provision_type, or choose "
                "another `cluster`."
            )
        return own
    usable = [item for item in types if item.get("devices") and item.get("activated") is not False]
    if chosen := next((item for item in usable if wanted in (item["name"].lower(), item["id"])), None):
        return chosen
    problem = f"Elice offers no GPU type {request.types[0]}." if wanted else cluster.not_found_message
    raise MusterError(
        f"{problem} To create the cluster, set provision_type to one of these: {names_of(usable) or 'none'}."
    )
