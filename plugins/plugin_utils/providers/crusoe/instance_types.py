"""Choose the Crusoe VM type, InfiniBand network and image for a provisioning request."""

import re

from ....module_utils.common.errors import MusterError
from ...config.dstack_resources import Hardware
from ...text.names import listed
from ..base import Resource
from ..request import ProvisionRequest
from . import schemas
from .api import CrusoeProject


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
    project: CrusoeProject, request: ProvisionRequest, vm_type: str, partition: Resource | None
) -> Resource:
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
        return network

    def capacity(network: Resource) -> float:
        counts = [entry["quantity"] for entry in network.get("capacities") or () if entry["slice_type"] == vm_type]
        return max(map(float, counts), default=-1)

    best = max(allowed, key=capacity, default=None)
    # Crusoe's sources disagree on whether `slice_type` is a type's name, so accept a location's only network.
    if best and (capacity(best) >= 0 or (request.locations and len(allowed) == 1)):
        return best
    where = f" in {listed(request.locations)}" if request.locations else ""
    locations = listed(sorted({network["location"] for network in networks if capacity(network) >= 0}))
    raise MusterError(
        f"Crusoe lists no InfiniBand network for {vm_type}{where}. Set provision_location"
        f"{f' to one that has it: {locations}' if locations else ', or choose another provision_type'}."
    )


def default_image(vm_type: str) -> str:
    if "-sxm" not in vm_type:
        raise MusterError(f"Muster knows no image for {vm_type}. Name one with provision_image.")
    return "ubuntu22.04-nvidia-sxm-docker:latest"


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
