"""Choose the Crusoe VM type, InfiniBand network and image for a provisioning request."""

import re

from ....module_utils.common.errors import MusterError
from ....module_utils.common.names import counted, listed
from ...config.dstack_resources import Hardware
from ..base import Resource
from ..http import if_readable
from ..request import ProvisionRequest
from . import schemas
from .api import CrusoeProject

# By the GPU at the start of a type's name. Each Blackwell GPU has an image of its own.
IMAGES = {
    **dict.fromkeys(("a100", "h100", "h200"), "ubuntu22.04-nvidia-sxm-docker:latest"),
    "b200": "ubuntu24.04-nvidia-sxm-docker-b200",
    "b300": "ubuntu24.04-nvidia-sxm-docker-b300",
    "gb200": "ubuntu24.04-nvidia-nvl-arm64-gb200",
}
OVERRIDE = "If you have a reservation that is not listed, set provision_check_capacity=false."


def choose_type(project: CrusoeProject, request: ProvisionRequest, members: list[Resource]) -> str:
    """Return the one VM type that matches the request. The API has no prices, so the user chooses among several."""
    usable = [
        candidate
        for candidate in project.items("/compute/vms/types", schemas.VM_TYPE)
        if re.search(r"-(ib|roce)\.", candidate["product_name"])
    ]
    matches = [
        candidate["product_name"]
        for candidate in usable
        if (not request.types or candidate["product_name"] in map(str.lower, request.types))
        and _meets_requirements(candidate, request.hardware)
    ]
    if present := sorted({vm["type"] for vm in members}):
        if len(present) > 1 or present[0] not in matches:
            raise MusterError(
                f"The cluster's VMs are of the type {listed(present)}, which is not what was asked for. Change "
                "provision_type, or tear the cluster down."
            )
        return present[0]
    if len(matches) != 1:
        problem = "Several types fit" if matches else "No type with InfiniBand or RoCE fits"
        choices = listed(matches or [candidate["product_name"] for candidate in usable], 20) or "Crusoe offers none"
        raise MusterError(f"{problem} what was asked for. Set provision_type to one of these: {choices}.")
    return matches[0]


def choose_network(
    project: CrusoeProject, request: ProvisionRequest, vm_type: str, partition: Resource | None, vms: int
) -> Resource:
    """Return the partition's network or the emptiest one, if it has room for so many more running VMs."""
    networks = project.items("/networking/ib-networks", schemas.NETWORK)
    allowed = [network for network in networks if not request.locations or network["location"] in request.locations]
    if partition:
        network = next((network for network in networks if network["id"] == partition["ib_network_id"]), None)
        if network is None:
            raise MusterError(
                f"Crusoe does not list the network in the `ib_network_id` of the partition {partition['name']}. "
                "Choose another `partition`, or tear the cluster down."
            )
        if network not in allowed:
            raise MusterError(
                f"The partition {partition['name']} is in {network['location']}, not in {listed(request.locations)}. "
                "Change provision_location or `partition`, or tear the cluster down."
            )
        allowed = [network]

    def room(network: Resource) -> int:
        """Return the number of VMs that fit, or -1 if the network does not list the type."""
        counts = [entry["quantity"] for entry in network.get("capacities") or () if entry["slice_type"] == vm_type]
        return int(max(map(float, counts), default=-1) // _slices(vm_type))

    best = max(allowed, key=room, default=None)
    chosen_by_user = bool(partition or (request.locations and len(allowed) == 1))
    if best and (not vms or room(best) >= vms or (not request.check_capacity and (room(best) >= 0 or chosen_by_user))):
        return best
    others = listed(sorted({network["location"] for network in networks if room(network) >= max(vms, request.nodes)}))
    if not best:
        where = f" in {listed(request.locations)}" if request.locations else ""
        raise MusterError(
            f"Crusoe lists no InfiniBand network for {vm_type}{where}. Set provision_location"
            f"{f' to one that has room: {others}' if others else ', or choose another provision_type'}."
        )
    move = (
        f"{'Tear the cluster down and set' if partition else 'Set'} provision_location to one that has room: {others}."
    )
    raise MusterError(
        f"Crusoe has no capacity for {counted(vms, 'VM')} of {vm_type}: {best['name']} in {best['location']} has room "
        f"for {max(room(best), 0)}. Nothing was created. {move if others else 'Try later, or ask for less.'} {OVERRIDE}"
    )


def check_quota(project: CrusoeProject, vm_type: str, vms: int) -> None:
    """Refuse what the project's quota does not cover. Only a quota with exactly the type's name is proof."""
    with if_readable():
        for quota in project.request("GET", "/quotas", schema=schemas.QUOTAS).get("quotas") or ():
            name, available = quota.get("programmatic_name") or "", quota.get("available")
            needed = vms * _slices(vm_type)
            if (
                name.lower().replace("_", "-") == vm_type.rpartition(".")[0]
                and available is not None
                and available < needed
            ):
                raise MusterError(
                    f"{counted(vms, 'VM')} of {vm_type} would take {needed} of the quota {name}, and the project "
                    f"{project.name} has {available} left. Nothing was created. Ask Crusoe to raise it. {OVERRIDE}"
                )


def default_image(vm_type: str) -> str:
    gpu = vm_type.partition("-")[0]
    if gpu not in IMAGES or not re.search("-(sxm|nvl)", vm_type):
        raise MusterError(
            f"Muster knows no image for {vm_type}. Name one of `crusoe compute images list` with provision_image."
        )
    return IMAGES[gpu]


def _slices(vm_type: str) -> int:
    """Capacities and quotas count slices, and a type such as h100-80gb-sxm-ib.8x takes 8."""
    size = re.search(r"\.([1-9][0-9]*)x$", vm_type)
    return int(size[1]) if size else 1


def _meets_requirements(vm_type: Resource, wanted: Hardware) -> bool:
    """Return whether a VM type meets the requirements. A name such as a100-80gb-sxm-ib.8x gives the GPU."""
    gpu = vm_type["product_name"].partition("-")[0]
    memory = re.search(r"-([0-9]+)gb", vm_type["product_name"])
    return (
        (not wanted.gpu_names or gpu in wanted.gpu_names)
        and wanted.gpu_vendor in (None, "amd" if gpu.startswith("mi") else "nvidia")
        and wanted.gpus.contains(vm_type.get("num_gpu"))
        and wanted.gpu_memory.contains(int(memory[1]) if memory else None)
        and wanted.cpus.contains(vm_type.get("cpu_cores"))
        and wanted.cpu_architecture in (None, "arm" if gpu.startswith(("gb", "gh")) else "x86")
        and wanted.memory.contains(vm_type.get("memory_gb"))
    )
