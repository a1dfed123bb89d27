"""List AMD Instinct GPUs from the kernel driver's files, which needs no ROCm on the node."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from . import kernel, pci
from .facts import Gpu, GpuProcess, Gpus

KFD = Path("/sys/class/kfd/kfd")
DRM = Path("/sys/class/drm")
DEVICE_FILES = Path("/dev")
MODULE_VERSION = Path("/sys/module/amdgpu/version")

# Radeon cards and the graphics of Ryzen processors use the same driver. They are left out by their instruction set.
INSTINCT = ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx125")
MODELS = {
    0x738C: "MI100",
    0x7408: "MI250X",
    0x740C: "MI250",
    0x740F: "MI210",
    0x74A0: "MI300A",
    0x74A1: "MI300X",
    0x74A5: "MI325X",
    0x74B5: "MI300X VF",
    0x75A0: "MI350X",
    0x75A3: "MI355X",
}
MIB = 1 << 20


class KfdNode(NamedTuple):
    """A GPU, or one partition of a GPU, in the driver's topology."""

    folder: Path
    properties: dict[str, int]

    @property
    def target(self) -> str:
        version = self.properties.get("gfx_target_version", 0)
        return f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"

    @property
    def address(self) -> str:
        """The PCI address of the whole GPU. Partitions count up in the function's bits."""
        location = self.properties.get("location_id", 0)
        return f"{self.properties.get('domain', 0):04x}:{location >> 8:02x}:{location >> 3 & 31:02x}.0"

    @property
    def render_name(self) -> str:
        return f"renderD{self.properties.get('drm_render_minor', 0)}"

    @property
    def device(self) -> Path:
        """The GPU's folder in sysfs. Of its partitions, only the first has these files under its own name."""
        folder = pci.DEVICES / self.address
        return folder if (folder / "mem_info_vram_total").exists() else DRM / self.render_name / "device"


def read_properties(folder: Path) -> dict[str, int]:
    rows = (line.split() for line in (kernel.text(folder / "properties") or "").splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) == 2 and row[1].isdecimal()}


def all_nodes() -> list[KfdNode]:
    """Return the Instinct GPUs in the driver's order, which is also torch's."""
    root = KFD / "topology" / "nodes"
    folders = [root / name for name in sorted(filter(str.isdecimal, kernel.names(root)), key=int)]
    nodes = (KfdNode(folder, read_properties(folder)) for folder in folders)
    return [node for node in nodes if node.properties.get("simd_count") and node.target.startswith(INSTINCT)]


def usable_nodes() -> list[KfdNode]:
    """A container sees all GPUs in sysfs, and has the device files of its own."""
    return [node for node in all_nodes() if _opens(f"dri/{node.render_name}")] if _opens("kfd") else []


def gpus() -> Gpus | None:
    """None if the node has no Instinct GPU."""
    found: Gpus = {"vendor": "amd", "devices": [], "error": None, "without_driver": 0, "gpudirect": None}
    if not (nodes := all_nodes()):
        ids = (pci.device_id(address) or "0" for address in pci.find(pci.AMD, pci.DISPLAY, pci.ACCELERATOR))
        found["without_driver"] = sum(int(number, 16) in MODELS for number in ids)
        return found if found["without_driver"] else None
    found["devices"] = [_gpu(index, node, nodes) for index, node in enumerate(usable_nodes())]
    if not found["devices"]:
        found["error"] = f"this login cannot open /dev/{f'dri/{nodes[0].render_name}' if _opens('kfd') else 'kfd'}"
    return found


def _opens(name: str) -> bool:
    return os.access(DEVICE_FILES / name, os.R_OK | os.W_OK)


def _gpu(index: int, node: KfdNode, nodes: list[KfdNode]) -> Gpu:
    parts = [other for other in nodes if other.address == node.address]
    device_id = node.properties.get("device_id", 0)
    total, used = (kernel.number(node.device / f"mem_info_vram_{name}") for name in ("total", "used"))
    compute, memory = (kernel.text(node.device / f"current_{name}_partition") for name in ("compute", "memory"))
    is_whole = len(parts) == 1 and compute in (None, "SPX") and memory in (None, "NPS1")
    unique = f"{node.properties['unique_id']:016x}" if node.properties.get("unique_id") else node.address
    return {
        "index": index,
        "uuid": f"GPU-{unique}" + (f"-{parts.index(node)}" if len(parts) > 1 else ""),
        "name": f"AMD Instinct {MODELS.get(device_id, f'{node.target} ({device_id:#x})')}",
        "driver": kernel.text(MODULE_VERSION) or os.uname().release,  # only AMD's own module has a version
        "pci": node.address,
        "compute_cap": node.target,
        "partition": None if is_whole else "/".join(filter(None, [compute, memory])) or f"{len(parts)} parts",
        "memory_mib": None if total is None else total // MIB,
        "memory_used_mib": None if used is None else used // MIB,
        "processes": _processes(node),
    }


def _processes(node: KfdNode) -> list[GpuProcess]:
    """A process has a file for every GPU that it sees, and holds those on which it has memory."""
    name = f"vram_{kernel.text(node.folder / 'gpu_id')}"
    return [
        {"pid": int(pid), "name": kernel.text(Path("/proc", pid, "comm")) or "a process", "used_mib": used // MIB}
        for pid in filter(str.isdecimal, kernel.names(KFD / "proc"))
        if (used := kernel.number(KFD / "proc" / pid / name))
    ]
