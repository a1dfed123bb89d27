"""List the NVIDIA GPUs and their compute processes with nvidia-smi."""

from __future__ import annotations

import os
import re
import shutil
from pathlib import Path

from . import kernel, pci
from .facts import Gpu, GpuDirect, GpuProcess, Gpus
from .programs import Program

# One unknown name fails a whole query, so the first has only the fields that every supported driver knows.
GPU_FIELDS = ("index", "uuid", "name", "driver_version", "memory.total", "memory.used")
NEWER_FIELDS = ("uuid", "compute_cap", "mig.mode.current", "pci.bus_id")
PROCESS_FIELDS = ("gpu_uuid", "pid", "process_name")  # the name is last because it may hold commas
MEMORY_FIELDS = ("gpu_uuid", "pid", "used_memory")
FORMAT = "--format=csv,noheader,nounits"
LOST_GPU = re.compile(r"Unable to determine the device handle|GPU is lost|GPU requires reset")
MODULES = Path("/sys/module")
MODULE_VERSION = Path("/proc/driver/nvidia/version")
DMA_BUF_SINCE = (5, 12)


def gpus(timeout: float) -> Gpus | None:
    """None if the node has neither nvidia-smi nor an NVIDIA GPU."""
    found: Gpus = {"vendor": "nvidia", "devices": [], "error": None, "without_driver": 0, "gpudirect": None}
    if not shutil.which("nvidia-smi"):
        found["without_driver"] = len(pci.find(pci.NVIDIA, pci.DISPLAY))
        return found if found["without_driver"] else None
    listing, newer = (_query("gpu", fields, timeout) for fields in (GPU_FIELDS, NEWER_FIELDS))
    holders = _query("compute-apps", PROCESS_FIELDS, timeout)
    succeeded, output = listing.result()
    if not succeeded and '"driver_version" is not a valid field' in output:  # driver 610 deprecates that name
        renamed = tuple(field.replace("driver_version", "kmd_version") for field in GPU_FIELDS)
        succeeded, output = _query("gpu", renamed, timeout).result()
    details = {cells[0]: dict(zip(NEWER_FIELDS, cells)) for cells in _rows(newer.result()[1], NEWER_FIELDS)}
    processes = _processes(*holders.result(), timeout)
    errors = []
    for line in output.splitlines():
        cells = [cell.strip() for cell in line.split(",")]
        if len(cells) == len(GPU_FIELDS) and cells[0].isdecimal() and not LOST_GPU.search(line):
            found["devices"].append(_gpu(dict(zip(GPU_FIELDS, cells)) | details.get(cells[1], {}), processes))
        elif line.strip() and (not succeeded or LOST_GPU.search(line)):
            errors.append(line.strip())
    # nvidia-smi may exit with 14 for a corrupt infoROM, and the GPU still works.
    if not (found["devices"] and errors and all("infoROM" in error for error in errors)):
        found["error"] = " ".join(errors)[:500] or (None if succeeded else "nvidia-smi listed the GPUs and then failed")
    found["gpudirect"] = _gpudirect()
    return found


def _query(kind: str, fields: tuple[str, ...], timeout: float) -> Program:
    return Program(["nvidia-smi", f"--query-{kind}={','.join(fields)}", FORMAT], timeout)


def _rows(output: str, fields: tuple[str, ...]) -> list[list[str]]:
    rows = ([cell.strip() for cell in line.split(",", len(fields) - 1)] for line in output.splitlines())
    return [cells for cells in rows if len(cells) == len(fields)]


def _gpu(row: dict[str, str], processes: dict[str, list[GpuProcess]] | None) -> Gpu:
    capability = re.fullmatch(r"\d+\.\d+", row.get("compute_cap", ""))
    return {
        "index": int(row["index"]),
        "uuid": row["uuid"],
        "name": row["name"],
        "driver": row["driver_version"],
        "pci": pci.address_in(row.get("pci.bus_id")),
        "compute_cap": capability[0] if capability else None,
        "partition": "MIG" if row.get("mig.mode.current") == "Enabled" else None,
        "memory_mib": kernel.whole_number(row["memory.total"]),
        "memory_used_mib": kernel.whole_number(row["memory.used"]),
        "processes": None if processes is None else processes.get(row["uuid"], []),
    }


def _processes(succeeded: bool, output: str, timeout: float) -> dict[str, list[GpuProcess]] | None:
    if not succeeded:
        return None
    holders = _rows(output, PROCESS_FIELDS)
    sizes = _rows(_query("compute-apps", MEMORY_FIELDS, timeout).result()[1], MEMORY_FIELDS) if holders else []
    used = {(uuid, pid): kernel.whole_number(mib) for uuid, pid, mib in sizes}
    by_gpu: dict[str, list[GpuProcess]] = {}
    for uuid, pid, name in holders:
        process: GpuProcess = {"pid": kernel.whole_number(pid), "name": name, "used_mib": used.get((uuid, pid))}
        by_gpu.setdefault(uuid, []).append(process)
    return by_gpu


def has_peer_memory() -> bool:
    return any((MODULES / name).exists() for name in ("nvidia_peermem", "nv_peer_mem"))


def module_banner() -> str:
    return (kernel.text(MODULE_VERSION) or "").partition("\n")[0]


def is_open_module() -> bool:
    return "Open Kernel Module" in module_banner()


def _gpudirect() -> GpuDirect | None:
    if has_peer_memory():
        return "peer_memory"
    if is_open_module() and tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= DMA_BUF_SINCE:
        return "dma_buf"
    return "off" if module_banner() else None
