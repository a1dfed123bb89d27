"""Read the health of AMD Instinct GPUs from sysfs: RAS error counts, bad pages, XGMI links and PCIe width."""

from __future__ import annotations

import re
from pathlib import Path

from .. import amd, kernel, pci
from .facts import GpuDetail, Vitals
from .ports import MAX_PCIE_WIDTH

XGMI = 11  # the type of an io_link


def gpu_detail() -> GpuDetail:
    return {
        "vitals": read_vitals(),
        "errors": {},
        "xids": [],
        "module_version": None,
        "open_module": False,
        "cuda_library_version": None,
        "peer_memory_module": False,
        "switches": 0,
        "fabric_manager": None,
    }


def read_vitals() -> list[Vitals]:
    addresses = {int(node.folder.name): node.address for node in amd.all_nodes()}
    return [_vitals(index, node, addresses) for index, node in enumerate(amd.usable_nodes())]


def sensor(device: Path, *names: str) -> int | None:
    """Read the first of these hwmon files that the GPU has."""
    values = (kernel.number(folder / name) for folder in device.glob("hwmon/*") for name in names)
    return next((value for value in values if value is not None), None)


def temperature(device: Path) -> int | None:
    millidegrees = sensor(device, "temp2_input", "temp1_input")  # the hot spot, or else the edge
    return None if millidegrees is None else millidegrees // 1000


def _vitals(index: int, node: amd.KfdNode, addresses: dict[int, str]) -> Vitals:
    ras = node.device / "ras"
    # Newer drivers name a block's file aca_umc, in place of umc_err_count or beside it.
    paths = (*ras.glob("aca_*"), *ras.glob("*_err_count"))
    files = {path.name.removeprefix("aca_").removesuffix("_err_count"): path for path in paths}.values()
    counts = re.findall(r"^(ue|ce): (\d+)", "\n".join(kernel.text(file) or "" for file in files), re.MULTILINE)
    has_pages = (ras / "gpu_vram_bad_pages").exists()
    pages = re.findall(r": ([RPF])$", kernel.text(ras / "gpu_vram_bad_pages") or "", re.MULTILINE)
    width = kernel.number(node.device / "current_link_width")
    links = (amd.read_properties(folder) for folder in (node.folder / "io_links").glob("*"))
    peers = {addresses.get(link.get("node_to", -1)) for link in links if link.get("type") == XGMI}
    return {
        "index": index,
        "slot": pci.slot_of(node.address),
        "ecc_enabled": True if counts else None,
        "ecc_corrected": sum(int(count) for kind, count in counts if kind == "ce") if counts else None,
        "ecc_uncorrected": sum(int(count) for kind, count in counts if kind == "ue") if counts else None,
        "retirement_pending": "P" in pages if has_pages else None,
        "remap_pending": None,
        "remap_failed": "F" in pages if has_pages else None,
        "pcie_width": width if width and width <= MAX_PCIE_WIDTH else None,
        "temperature": temperature(node.device),
        "slowdown_reasons": None,
        "fabric_state": None,
        "fabric_status": None,
        "nvlinks_up": None,
        "xgmi_peers": len(peers - {node.address, None}),
        "recovery_action": None,
    }
