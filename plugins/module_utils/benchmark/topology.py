"""Choose the GID, the CPUs and the GPU for an RDMA port, from sysfs."""

from __future__ import annotations

import ipaddress
import os
from pathlib import Path

from ..probe import kernel, pci
from ..probe.rdma import DEVICES

GID_KINDS = ("ipv4", "ipv6", "link-local")  # in order of preference


def roce_gids(device: str, port: str) -> dict[str, int]:
    """A RoCE v2 GID index for each kind of address. Older perftest takes index 0, which is not routable."""
    folder = DEVICES / device / "ports" / port
    indices: dict[str, int] = {}
    if kernel.text(folder / "link_layer") == "Ethernet":
        for index in sorted(map(int, kernel.names(folder / "gids"))):
            if kernel.text(folder / "gid_attrs" / "types" / str(index)) == "RoCE v2":
                gid = ipaddress.IPv6Address(kernel.text(folder / "gids" / str(index)) or "::")
                if not gid.is_unspecified:
                    indices.setdefault(_gid_kind(gid), index)
    return indices


def _gid_kind(gid: ipaddress.IPv6Address) -> str:
    if gid.ipv4_mapped:
        return "ipv4"
    return "link-local" if gid.is_link_local else "ipv6"


def local_cpus(device: str) -> set[int]:
    mask = int((kernel.text(DEVICES / device / "device" / "local_cpus") or "0").replace(",", ""), 16)
    return {cpu for cpu in os.sched_getaffinity(0) if mask >> cpu & 1}


def nearest_gpu(device: str, rail: int, gpu_addresses: list[str | None], data_direct: Path | None = None) -> int:
    """The GPU that shares most of its PCI path with the adapter. Ties, as in a VM, are spread over the rails."""
    adapter = (data_direct or DEVICES / device / "device").resolve()
    paths = [(pci.DEVICES / (address or "")).resolve() for address in gpu_addresses]
    shared = [len(Path(os.path.commonpath([adapter, path])).parts) for path in paths]
    nearest = [index for index, depth in enumerate(shared) if depth == max(shared)]
    return nearest[rail % len(nearest)] if nearest else 0
