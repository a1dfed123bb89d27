"""Read the resource limits that a job started from this login would have. They can differ from limits.conf."""

from __future__ import annotations

import os
import re
import resource
from pathlib import Path

from . import kernel
from .facts import UNLIMITED, ResourceLimits

CAP_IPC_LOCK = 14


def limits() -> ResourceLimits:
    return {
        "memlock_bytes": _hard(resource.RLIMIT_MEMLOCK),
        "memlock_exempt": _may_lock_memory(),
        "open_files": _hard(resource.RLIMIT_NOFILE),
        "shared_memory_bytes": _shared_memory(),
    }


def _hard(limit: int) -> int:
    value = resource.getrlimit(limit)[1]
    return UNLIMITED if value == resource.RLIM_INFINITY else value


def _may_lock_memory() -> bool:
    granted = re.search(r"^CapEff:\s*([0-9a-f]+)", kernel.text(Path("/proc/self/status")) or "", re.MULTILINE)
    # The kernel honours the capability only outside user namespaces, as in rootless containers.
    real_ids = (kernel.text(Path("/proc/self/uid_map")) or "0 0 4294967295").split() == ["0", "0", "4294967295"]
    return bool(granted and real_ids and int(granted[1], 16) >> CAP_IPC_LOCK & 1)


def _shared_memory() -> int | None:
    try:
        usage = os.statvfs("/dev/shm")
    except OSError:
        return None
    return usage.f_blocks * usage.f_frsize or UNLIMITED
