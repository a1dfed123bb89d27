"""What Crusoe's images hold for a job, found on the node so that it works with any source of hosts."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TypedDict

from .facts import Facts

TOPOLOGIES = "etc/crusoe/nccl_topo"

# As in all of Crusoe's own examples.
TUNING = {"NCCL_IB_MERGE_VFS": "0", "NCCL_SOCKET_NTHREADS": "4", "NCCL_NSOCKS_PERTHREAD": "8"}


class Image(TypedDict):
    env: dict[str, str]  # defaults for a job's environment; empty on other images
    warning: str | None


def discover(facts: Facts, root: Path = Path("/")) -> Image:
    """The rest needs nothing special: mpi/installs.py finds HPC-X, and `ib_devices` has only the fastest ports."""
    image: Image = {"env": {}, "warning": None}
    gpus = facts["gpus"]["devices"]
    ports = [port for device in facts["rdma"]["devices"] for port in device["ports"]]
    # Types without a fabric boot the same image, and a topology that shows HCAs would be false for them.
    if not (gpus and (root / TOPOLOGIES).is_dir() and len(ports) > 1):
        return image
    image["env"].update(TUNING)
    files = sorted((root / TOPOLOGIES).glob("*-cloud-hypervisor.xml"))
    found = [path for path in files if _describes(path.name, gpus[0]["name"], gpus[0]["memory_mib"])]
    if len(found) > 1:
        fabric = "-ib-" if any(port["link_layer"] == "InfiniBand" for port in ports) else "-roce-"
        found = [path for path in found if fabric in path.name]
    if len(found) == 1:
        image["env"]["NCCL_TOPO_FILE"] = str(found[0])
    else:
        image["warning"] = (
            f"No one file in /{TOPOLOGIES} fits {gpus[0]['name']}, and NCCL may be slow without it. "
            "Set NCCL_TOPO_FILE in launch_env."
        )
    return image


def _describes(file: str, gpu: str, memory_mib: int | None) -> bool:
    """A file's name starts with the GPU and its memory, as in a100-80gb-sxm-ib-cloud-hypervisor.xml."""
    words = re.findall(r"[a-z0-9]+", gpu.lower())
    size = re.search(r"-([0-9]+)gb-", file)
    # The name has the advertised size, of which the driver shows up to a tenth less.
    same_size = not (size and memory_mib) or abs(memory_mib / 1024 / int(size[1]) - 1) < 0.12
    return file.partition("-")[0] in words and same_size and not ("pcie" in words and "-sxm-" in file)
