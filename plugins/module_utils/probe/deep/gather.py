"""Run the deep probe."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import Any

from ...common.errors import MusterError
from ...common.home import Home
from .. import kernel, rdma
from ..facts import Facts
from .facts import Deep, Disk
from .gpus import gpu_detail
from .kernel_events import read_events
from .ports import port_details
from .software import one_line, rdma_software
from .sweep import sweeps
from .xids import kernel_log


def deepen(facts: Facts, began: float, params: dict[str, Any]) -> Deep:
    """Collect the deep facts. `params` are the options of the probe module."""
    timeout, adapters = params["timeout"], facts["rdma"]["devices"]
    home = Home(params["home"] or "~", params["scratch"], params["node"] or facts["hostname"])
    ports = port_details(rdma.DEVICES, adapters)
    readable, log = kernel_log(timeout) if facts["gpus"]["vendor"] or adapters else (True, "")
    balancing = kernel.number(Path("/proc/sys/kernel/numa_balancing"))
    return {
        "boot_id": kernel.text(Path("/proc/sys/kernel/random/boot_id")),
        "kernel": os.uname().release,
        "disks": disks([home.root, home.scratch]),
        "ports": ports,
        "software": rdma_software(timeout) if adapters else None,
        "sweeps": sweeps(adapters, ports, timeout) if params["sweep"] else [],
        "gpus": gpu_detail(facts["gpus"], timeout, (readable, log)),
        "kernel_events": read_events(log) if readable else [],
        "kernel_log_error": None if readable else one_line(log),
        "numa_balancing": None if balancing is None else balancing > 0,
        "jobs": _jobs(facts, home),
        "clock": [began, time.time()],
    }


def disks(folders: list[Path]) -> list[Disk]:
    """Describe the file systems that hold these directories, or will hold them once they are created."""
    by_device: dict[int, Disk] = {}
    for folder in folders:
        nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
        usage = os.statvfs(nearest)
        writable = not usage.f_flag & os.ST_RDONLY and bool(usage.f_favail or not usage.f_files)
        disk: Disk = {"path": str(folder), "free_bytes": usage.f_bavail * usage.f_frsize, "writable": writable}
        by_device.setdefault(nearest.stat().st_dev, disk)
    return list(by_device.values())


def _jobs(facts: Facts, home: Home) -> dict[str, str]:
    pids = {process["pid"] for gpu in facts["gpus"]["devices"] for process in gpu["processes"] or () if process["pid"]}
    if not pids:
        return {}
    from ...common import processes, run_model
    from ...runs.status import read_statuses

    try:
        views = read_statuses(home)
    except (MusterError, OSError):
        views = {}  # unreadable run state must not hide the hardware facts
    live = {
        run_model.job_id(view["state"]["run"], home.node): name for name, view in views.items() if view["supervised"]
    }
    jobs = {}
    for pid in pids:
        if (marker := processes.variable(pid, run_model.MARKER)) in live:
            jobs[str(pid)] = f"the run {live[marker]}"
        elif number := processes.variable(pid, "SLURM_JOB_ID"):
            jobs[str(pid)] = f"Slurm job {number}"
    return jobs
