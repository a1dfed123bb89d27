"""List RDMA devices and ports from sysfs, which needs neither root nor the diagnostic tools."""

from __future__ import annotations

import os
import re
import shutil
from pathlib import Path

from . import kernel
from .facts import Adapter, Port, Rdma

DEVICES = Path("/sys/class/infiniband")
VERBS = Path("/sys/class/infiniband_verbs")


def rdma() -> Rdma:
    devices = adapters(DEVICES)
    return {
        "devices": devices,
        "verbs_error": _verbs_error() if devices else None,
        "vendor_stack": shutil.which("ofed_info") is not None,
    }


def adapters(root: Path) -> list[Adapter]:
    files = {kernel.text(VERBS / name / "ibdev"): f"/dev/infiniband/{name}" for name in kernel.names(VERBS)}
    return [_adapter(root / name, files.get(name)) for name in kernel.names(root) if (root / name).is_dir()]


def _adapter(folder: Path, device_file: str | None) -> Adapter:
    numbers = sorted(int(name) for name in kernel.names(folder / "ports") if name.isdecimal())
    return {
        "name": folder.name,
        "model": kernel.text(folder / "hca_type"),
        "firmware": kernel.text(folder / "fw_ver"),
        "interfaces": kernel.names(folder / "device" / "net"),
        "device_file": device_file,
        "device_file_usable": os.access(device_file, os.R_OK | os.W_OK) if device_file else None,
        "ports": [_port(folder, number) for number in numbers],
    }


def _port(device: Path, number: int) -> Port:
    folder = device / "ports" / str(number)
    rate = re.match(r"\d+(\.\d+)?(?= Gb)", kernel.text(folder / "rate") or "")
    return {
        "device": device.name,
        "number": number,
        "state": _label(folder / "state"),
        "physical_state": _label(folder / "phys_state"),
        "link_layer": kernel.text(folder / "link_layer"),
        "rate_gbps": float(rate[0]) if rate else None,
    }


def _label(path: Path) -> str | None:
    """Read a value such as `4: ACTIVE` and return `ACTIVE`."""
    value = kernel.text(path)
    return value and value.rpartition(": ")[2]


def _verbs_error() -> str | None:
    """Load libibverbs as NCCL does, and return the error if any. Without it NCCL silently falls back to TCP."""
    import ctypes  # slow to import, and needed only on nodes with RDMA devices

    try:
        ctypes.CDLL("libibverbs.so.1")
    except OSError as error:
        return str(error)
    return None
