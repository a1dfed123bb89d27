"""Detect Crusoe's VM image and choose its NCCL settings. This runs on the node, so it works with any inventory."""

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
    """Return the NCCL_TOPO_FILE and tuning variables for a Crusoe image, or none for other images."""
    image: Image = {"env": {}, "warning": None}
    gpus = facts["gpus"]["devices"]
    ports = [port for device in facts["rdma"]["devices"] for port in device["ports"]]
    # VM types without a fabric use the same image, but the topology files describe HCAs that they lack.
    if not (gpus and (root / TOPOLOGIES).is_dir() and len(ports) > 1):
        return image
    image["env"].update(TUNING)
    files = sorted((root / TOPOLOGIES).glob("*-cloud-hypervisor.xml"))
    matches = [path for path in files if _describes(path.name, gpus[0]["name"], gpus[0]["memory_mib"])]
    if len(matches) > 1:
        fabric = "-ib-" if any(port["link_layer"] == "InfiniBand" for port in ports) else "-roce-"
        matches = [path for path in matches if fabric in path.name]
    if len(matches) == 1:
        image["env"]["NCCL_TOPO_FILE"] = str(matches[0])
    else:
        image["warning"] = (
            f"No one file in /{TOPOLOGIES} fits {gpus[0]['name']}, and NCCL may be slow without it. "
            "Set NCCL_TOPO_FILE in launch_env."
        )
    return image


def _describes(file: str, gpu: str, memory_mib: int | None) -> bool:
    """Return whether a topology file fits the GPU, from a name such as a100-80gb-sxm-ib-cloud-hypervisor.xml."""
    words = re.findall(r"[a-z0-9]+", gpu.lower())
    size = re.search(r"-([0-9]+)gb-", file)
    # The name has the advertised size. The driver reports up to a tenth less.
    same_size = not (size and memory_mib) or abs(memory_mib / 1024 / int(size[1]) - 1) < 0.12
    return file.partition("-")[0] in words and same_size and not ("pcie" in words and "-sxm-" in file)
