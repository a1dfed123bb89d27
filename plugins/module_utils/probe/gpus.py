"""List the NVIDIA GPUs and their compute processes with nvidia-smi."""

from __future__ import annotations

import re
import shutil
from pathlib import Path

from . import kernel
from .facts import Gpu, GpuProcess, Gpus
from .programs import Program

# Only fields that every supported driver knows: one unknown name fails the whole query.
GPU_FIELDS = ("index", "uuid", "name", "driver_version", "memory.total", "memory.used")
PROCESS_FIELDS = ("gpu_uuid", "pid", "process_name")  # the name is last because it may hold commas
FORMAT = "--format=csv,noheader,nounits"
LOST_GPU = re.compile(r"Unable to determine the device handle|GPU is lost|GPU requires reset")
PCI = Path("/sys/bus/pci/devices")
DISPLAY = "0x03"


def gpus(timeout: float) -> Gpus:
    program = shutil.which("nvidia-smi")
    if program is None:
        return {"devices": [], "error": None, "without_driver": nvidia_devices(DISPLAY)}
    listing = Program([program, f"--query-gpu={','.join(GPU_FIELDS)}", FORMAT], timeout)
    holders = Program([program, f"--query-compute-apps={','.join(PROCESS_FIELDS)}", FORMAT], timeout)
    succeeded, output = listing.result()
    processes = _processes(*holders.result())
    devices: list[Gpu] = []
    errors = []
    for line in output.splitlines():
        cells = [cell.strip() for cell in line.split(",")]
        if len(cells) == len(GPU_FIELDS) and cells[0].isdecimal() and not LOST_GPU.search(line):
            devices.append(_gpu(dict(zip(GPU_FIELDS, cells)), processes))
        # A healthy run can print warnings too, such as the one about the infoROM.
        elif line.strip() and (not succeeded or LOST_GPU.search(line)):
            errors.append(line.strip())
    error = " ".join(errors)[:500] or (None if succeeded else "nvidia-smi listed the GPUs and then failed")
    return {"devices": devices, "error": error, "without_driver": 0}


def _gpu(row: dict[str, str], processes: dict[str, list[GpuProcess]] | None) -> Gpu:
    return {
        "index": int(row["index"]),
        "uuid": row["uuid"],
        "name": row["name"],
        "driver": row["driver_version"],
        "memory_mib": kernel.whole_number(row["memory.total"]),
        "memory_used_mib": kernel.whole_number(row["memory.used"]),
        "processes": None if processes is None else processes.get(row["uuid"], []),
    }


def _processes(succeeded: bool, output: str) -> dict[str, list[GpuProcess]] | None:
    if not succeeded:
        return None
    by_gpu: dict[str, list[GpuProcess]] = {}
    for line in output.splitlines():
        cells = [cell.strip() for cell in line.split(",", len(PROCESS_FIELDS) - 1)]
        if len(cells) == len(PROCESS_FIELDS):
            by_gpu.setdefault(cells[0], []).append({"pid": kernel.whole_number(cells[1]), "name": cells[2]})
    return by_gpu


def nvidia_devices(kind: str) -> int:
    """Count the NVIDIA devices of a PCI class."""
    return sum(
        kernel.text(PCI / slot / "vendor") == "0x10de" and (kernel.text(PCI / slot / "class") or "").startswith(kind)
        for slot in kernel.names(PCI)
    )


def has_peer_memory() -> bool:
    return any(Path("/sys/module", name).exists() for name in ("nvidia_peermem", "nv_peer_mem"))
