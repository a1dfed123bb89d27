"""Which type of VM a wish means, and on which InfiniBand network it goes."""

import re

from ....module_utils.common.errors import MusterError
from ...text.names import listed
from ..base import Resource
from ..fleet_file import Hardware
from ..request import ProvisionRequest
from .api import Project


def choose_type(project: Project, wish: ProvisionRequest, members: list[Resource]) -> str:
    """With no prices to go by, a choice among several is the user's."""
    usable = [own for own in project.items("/compute/vms/types") if re.search(r"-(ib|roce)\.", own["product_name"])]
    found = [
        own["product_name"]
        for own in usable
        if (not wish.types or own["product_name"] in map(str.lower, wish.types)) and _has(own, wish.hardware)
    ]
    if present := sorted({own["type"] for own in members}):
        if len(present) > 1 or present[0] not in found:
            raise MusterError(
                f"The cluster's VMs are of the type {listed(present)}, which is not what was asked for. Change "
                "provision_type, or tear the cluster down."
            )
        return present[0]
    if len(found) != 1:
        fault = "Several types fit" if found else "No type with InfiniBand or RoCE fits"
        choices = listed(found or [own["product_name"] for own in usable], 20) or "Crusoe offers none"
        raise MusterError(f"{fault} what was asked for. Set provision_type to one of these: {choices}.")
    return found[0]


def choose_network(project: Project, wish: ProvisionRequest, vm_type: str, partition: Resource | None) -> Resource:
    networks = project.items("/networking/ib-networks")
    allowed = [own for own in networks if not wish.locations or own["location"] in wish.locations]
    if partition:
        [network] = [own for own in networks if own["id"] == partition["ib_network_id"]]
        if network not in allowed:
            raise MusterError(
                f"The partition {partition['name']} is in {network['location']}, not in {listed(wish.locations)}. "
                "Change provision_location or `partition`, or tear the cluster down."
            )
        return network

    def room(network: Resource) -> int:
        counts = [own["quantity"] for own in network.get("capacities") or () if own["slice_type"] == vm_type]
        return max(map(int, counts), default=-1)

    best = max(allowed, key=room, default=None)
    # Crusoe's sources disagree on whether `slice_type` is a type's name, so a location's only network will do.
    if best and (room(best) >= 0 or (wish.locations and len(allowed) == 1)):
        return best
    where = f" in {listed(wish.locations)}" if wish.locations else ""
    places = listed(sorted({own["location"] for own in networks if room(own) >= 0}))
    raise MusterError(
        f"Crusoe lists no InfiniBand network for {vm_type}{where}. Set provision_location"
        f"{f' to one that has it: {places}' if places else ', or choose another provision_type'}."
    )


def default_image(vm_type: str) -> str:
    if "-sxm" not in vm_type:
        raise MusterError(f"Muster knows no image for {vm_type}. Name one with provision_image.")
    return "ubuntu22.04-nvidia-sxm-docker:latest"


def _has(vm_type: Resource, wanted: Hardware) -> bool:
    """A name such as a100-80gb-sxm-ib.8x starts with the GPU and its memory."""
    gpu = vm_type["product_name"].partition("-")[0]
    memory = re.search(r"-([0-9]+)gb", vm_type["product_name"])
    return (
        (not wanted.gpu_names or gpu in wanted.gpu_names)
        and wanted.gpu_vendor in (None, "amd" if gpu.startswith("mi") else "nvidia")
        and wanted.gpus.admits(vm_type.get("num_gpu"))
        and wanted.gpu_memory.admits(int(memory[1]) if memory else None)
        and wanted.cpus.admits(vm_type.get("cpu_cores"))
        and wanted.memory.admits(vm_type.get("memory_gb"))
    )
