"""What sysfs says about how to drive one RDMA port at its best."""

from __future__ import annotations

import ipaddress
import os
from pathlib import Path

from ..probe import kernel
from ..probe.gpus import PCI
from ..probe.programs import Program
from ..probe.rdma import DEVICES

GID_KINDS = ("ipv4", "ipv6", "link-local")  # the best first


def roce_gids(device: str, port: str) -> dict[str, int]:
    """A RoCE v2 GID index for each kind of address. Older perftest takes index 0, which no router passes on."""
    folder = DEVICES / device / "ports" / port
    found: dict[str, int] = {}
    if kernel.text(folder / "link_layer") == "Ethernet":
        for index in sorted(map(int, kernel.names(folder / "gids"))):
            if kernel.text(folder / "gid_attrs" / "types" / str(index)) == "RoCE v2":
                gid = ipaddress.IPv6Address(kernel.text(folder / "gids" / str(index)) or "::")
                if not gid.is_unspecified:
                    found.setdefault(
                        "ipv4" if gid.ipv4_mapped else "link-local" if gid.is_link_local else "ipv6", index
                    )
    return found


def local_cpus(device: str) -> set[int]:
    mask = int((kernel.text(DEVICES / device / "device" / "local_cpus") or "0").replace(",", ""), 16)
    return {cpu for cpu in os.sched_getaffinity(0) if mask >> cpu & 1}


def nearest_gpu(device: str, rail: int) -> int:
    """The GPU that shares most of its PCI path with the adapter. Of equals, as in a flat VM, rails take turns."""
    _, listing = Program(["nvidia-smi", "--query-gpu=pci.bus_id", "--format=csv,noheader"], 30).result()
    adapter = (DEVICES / device / "device").resolve()
    # nvidia-smi pads the PCI domain to eight digits, and sysfs to four.
    paths = [(PCI / slot.lower()[-12:]).resolve() for slot in listing.split() if slot.count(":") == 2]
    shared = [len(Path(os.path.commonpath([adapter, path])).parts) for path in paths]
    nearest = [index for index, depth in enumerate(shared) if depth == max(shared)]
    return nearest[rail % len(nearest)] if nearest else 0
