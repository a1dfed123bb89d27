"""Sample a node's GPUs and kernel log, and notice what is wrong with them."""

from __future__ import annotations

import os
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from ..common import processes
from ..common.units import duration
from ..probe import amd, gpus, kernel, nvidia
from ..probe.deep import amd as amd_sensors
from ..probe.deep.nvidia import RENAMED_IN
from ..probe.deep.software import start
from ..probe.deep.xids import kernel_log, read_xids
from .rows import Row, rounded

TIMEOUT = 30
GPU_FIELDS = (
    "uuid",
    "utilization.gpu",
    "memory.used",
    "power.draw",
    "temperature.gpu",
    "clocks.current.sm",
    "clocks.max.sm",
    "clocks_event_reasons.active",
)
# NVML's clock event reasons, most specific first. Idling, the power cap and clocks that the user set are not faults.
THROTTLE_REASONS = {
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
    0x20: "software thermal slowdown",
    0x08: "hardware slowdown",
}
IDLE_USE, IDLE_SECONDS = 1, 300
BUSY_USE = 50  # an idle GPU lowers its clock by design
LOW_AMONG_PEERS, LOW_OF_MAXIMUM = 0.8, 0.6


class GpuSample(NamedTuple):
    use: float | None
    memory_mib: float | None
    power_w: float | None
    temperature_c: float | None
    clock_mhz: float | None
    max_clock_mhz: float | None
    reasons: int


class GpuSampler:
    """Each `sample` runs nvidia-smi once, or reads AMD's files, and leaves what it found in `notes` and `warnings`."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._indices: dict[str, int] = {}  # by UUID
        self._query = ""
        self._amd_devices = [node.device for node in amd.usable_nodes()]
        self._visible: set[int] | None = None
        self._idle_since: dict[int, float] = {}
        self._is_stuck = False
        self.notes: list[str] = []
        self.warnings: dict[str, str] = {}

    def sample(self, now: float) -> Row:
        found = self.read()
        if self._visible is None:
            self._visible = _gpus_of_job(self._workers)
        found = {index: gpu for index, gpu in found.items() if not self._visible or index in self._visible} or found
        self.notes = _gpu_notes(found)
        self._check_idle(found, now)
        columns = {key: [rounded(getattr(gpu, key)) for gpu in found.values()] for key in GpuSample._fields[:4]}
        return {"gpus": list(found), **columns} if found else {}

    def read(self) -> dict[int, GpuSample]:
        if self._amd_devices:
            return dict(enumerate(map(_amd_sample, self._amd_devices)))
        if self._is_stuck:  # asking a hung driver again would only leave more stuck processes
            return {}
        if not self._query:
            listing = gpus.gpus(TIMEOUT)
            self._check_answer(listing["error"] or "")
            if not (devices := listing["devices"]):
                return {}
            self._indices = {gpu["uuid"]: gpu["index"] for gpu in devices}
            is_old = (kernel.whole_number(devices[0]["driver"].partition(".")[0]) or RENAMED_IN) < RENAMED_IN
            self._query = "--query-gpu=" + ",".join(GPU_FIELDS).replace(
                "_event_", "_throttle_" if is_old else "_event_"
            )
        # The supervisor reaps every child, so the exit code is not reliable.
        output = start("nvidia-smi", self._query, nvidia.FORMAT, timeout=TIMEOUT).result()[1]
        self._check_answer(output)
        found = {}
        for line in output.splitlines():
            uuid, *cells = (cell.strip() for cell in line.split(","))
            if uuid in self._indices and len(cells) == len(GpuSample._fields):
                use, memory, power, heat, clock, most = (_decimal(cell) for cell in cells[:-1])
                reasons = int(cells[-1], 16) if re.fullmatch("0x[0-9a-fA-F]+", cells[-1]) else 0
                found[self._indices[uuid]] = GpuSample(use, memory, power, heat, clock, most, reasons)
        return found

    def _check_answer(self, output: str) -> None:
        if "did not answer within" in output:
            self._is_stuck = True
            self.warnings["nvidia-smi"] = f"{output}, so its GPUs are not sampled. The driver may be stuck."

    def _check_idle(self, found: dict[int, GpuSample], now: float) -> None:
        idle_now = [index for index, gpu in found.items() if gpu.use is not None and gpu.use <= IDLE_USE]
        self._idle_since = {index: self._idle_since.get(index, now) for index in idle_now}
        idle = [index for index, since in self._idle_since.items() if now - since >= IDLE_SECONDS]
        # A job may have fewer workers than it sees GPUs.
        if idle and len(found) - len(idle) < self._workers:
            which = f"GPU {idle[0]} was" if len(idle) == 1 else f"GPUs {', '.join(map(str, idle))} were"
            self.warnings["idle"] = (
                f"{which} idle for {duration(IDLE_SECONDS)} or more. "
                "Check that every worker uses its own GPU, and that the job is not waiting for data."
            )


class IdleTimer:
    """Finds a GPU of the job whose use has been below `percent` in every sample for `seconds`."""

    def __init__(self, percent: float, seconds: float, gpus: list[int] | None) -> None:
        self._percent, self._seconds, self._gpus = percent, seconds, gpus
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")  # Slurm's choice
        if gpus is None and all(name.isdecimal() for name in visible):
            self._gpus = list(map(int, visible))
        self._low_since: dict[int, float] = {}

    def expired(self, sample: Row, now: float) -> int | None:
        """A GPU that gives no reading starts again, since it may have been busy."""
        uses = zip(sample.get("gpus", ()), sample.get("use", ()))
        low = [index for index, use in uses if use is not None and use < self._percent]
        own = [index for index in low if self._gpus is None or index in self._gpus]
        self._low_since = {index: self._low_since.get(index, now) for index in own}
        return next((index for index, since in self._low_since.items() if now - since >= self._seconds), None)


def _amd_sample(device: Path) -> GpuSample:
    used = kernel.number(device / "mem_info_vram_used")
    microwatts = amd_sensors.sensor(device, "power1_input", "power1_average")
    hertz = amd_sensors.sensor(device, "freq1_input")
    return GpuSample(
        use=kernel.number(device / "gpu_busy_percent"),
        memory_mib=None if used is None else used >> 20,
        power_w=None if microwatts is None else microwatts / 1e6,
        temperature_c=amd_sensors.temperature(device),
        clock_mhz=None if hertz is None else hertz / 1e6,
        max_clock_mhz=None,
        reasons=0,
    )


def _decimal(cell: str) -> float | None:
    return float(cell) if re.fullmatch(r"\d+(\.\d+)?", cell) else None


def _gpus_of_job(workers: int) -> set[int] | None:
    """The GPUs that the workers may see, or an empty set for all. None until the workers have started."""
    found = [each.pid for each in processes.descendants([os.getpid()]) if processes.variable(each.pid, "RANK")]
    if len(found) < workers:
        return None
    names = {name for pid in found for name in (processes.variable(pid, "CUDA_VISIBLE_DEVICES") or "").split(",")}
    return {int(name) for name in names} if all(name.isdecimal() for name in names) else set()


def _gpu_notes(found: dict[int, GpuSample]) -> list[str]:
    clocks = {index: gpu.clock_mhz for index, gpu in found.items() if gpu.clock_mhz and (gpu.use or 0) >= BUSY_USE}
    usual = sorted(clocks.values())[len(clocks) // 2] if clocks else 0
    notes = []
    for index, gpu in found.items():
        if reason := next((text for bit, text in THROTTLE_REASONS.items() if bit & gpu.reasons), None):
            notes.append(f"GPU {index} is throttled ({reason})")
        if (clock := clocks.get(index)) and clock < LOW_AMONG_PEERS * usual:
            notes.append(f"GPU {index} runs at {clock:g} MHz, the others at {usual:g} MHz")
        elif clock and clock < LOW_OF_MAXIMUM * (gpu.max_clock_mhz or 0):
            notes.append(f"GPU {index} runs at {clock:g} of {gpu.max_clock_mhz:g} MHz")
    return notes


class XidWatcher:
    """Notices the Xids that the kernel logs after the first `check`."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str, int, bool]] | None = None
        self._is_readable = True
        self.warnings: dict[str, str] = {}

    def check(self) -> None:
        if not self._is_readable:
            return
        succeeded, log = kernel_log(TIMEOUT)
        if succeeded and not log and self._counts is None:  # the end of a very short attempt may have killed dmesg
            succeeded, log = kernel_log(TIMEOUT)
        if not succeeded:
            self._is_readable = self._counts is not None
            return
        if not log:
            self._counts = self._counts or Counter()
            return
        xids = read_xids(log)
        counts: Counter[tuple[str, int, bool]] = Counter()
        for xid in xids:
            counts[xid["slot"], xid["code"], xid["switch"]] += xid["count"]
        new = counts - self._counts if self._counts is not None else Counter()
        for xid in xids:
            if (xid["slot"], xid["code"], xid["switch"]) in new:
                name = f"{'SXid' if xid['switch'] else 'Xid'} {xid['code']}"
                self.warnings.setdefault(
                    name, f"The kernel logged {name} in this run: {xid['line']} The health playbook says what it means."
                )
        self._counts = counts
