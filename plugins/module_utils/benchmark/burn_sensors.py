"""Read the GPUs' identities, error counts and throttling before, during and after a burn-in."""

from __future__ import annotations

import statistics
import time
from collections import Counter, defaultdict
from typing import TypedDict

from ..metrics.hardware import THROTTLE_REASONS, TIMEOUT, GpuSample, GpuSampler
from ..probe import gpus, kernel, nvidia, pci
from ..probe.deep.facts import GpuDetail, KernelEvent, Vitals, Xid
from ..probe.deep.gpus import gpu_detail
from ..probe.deep.kernel_events import read_events
from ..probe.deep.software import start
from ..probe.deep.xids import kernel_log
from ..probe.facts import Gpu

POWER_CAP = 0x04  # every healthy GPU reaches it under this load
REASONS = {**THROTTLE_REASONS, POWER_CAP: "power cap"}


class Throttle(TypedDict):
    bit: int  # NVML's
    reason: str
    samples: int
    first: float  # the time at which it was first seen


class LoadReadings(TypedDict):
    samples: int
    max_temperature_c: float | None
    power_w: float | None  # the median
    clock_mhz: float | None  # the median
    throttles: list[Throttle] | None  # None if the GPU does not report them


class GpuReadings(TypedDict):
    index: int
    uuid: str
    slot: str | None  # as the kernel log spells it: "0000:9b:00"
    serial: str | None
    before: Vitals | None
    after: Vitals | None
    load: LoadReadings | None


class SensorReport(TypedDict):
    gpus: list[GpuReadings]
    xids: list[Xid]  # those that were logged during the burn-in
    kernel_events: list[KernelEvent]  # the same for other faults, such as all of AMD's
    unreadable: dict[str, str]  # why, by the name of the deep probe's query
    driver_error: str | None  # of a driver that worked before the burn-in
    ended: float


class BurnSensors:
    """Its methods, and making one, block while nvidia-smi runs."""

    def __init__(self) -> None:
        listing, log = gpus.gpus(TIMEOUT), kernel_log(TIMEOUT)
        self._devices = listing["devices"]
        self._before, self._events = gpu_detail(listing, TIMEOUT, log), read_events(log[1])
        self._serials = _amd_serials(self._devices) if listing["vendor"] == "amd" else _nvidia_serials()
        self._sampler = GpuSampler(len(self._devices))
        self._samples: dict[int, list[tuple[float, GpuSample]]] = defaultdict(list)

    def sample(self) -> None:
        for index, sample in self._sampler.read().items():
            self._samples[index].append((time.time(), sample))

    def finish(self) -> SensorReport:
        listing, log = gpus.gpus(TIMEOUT), kernel_log(TIMEOUT)
        detail = gpu_detail(listing, TIMEOUT, log)
        before, after = _by_index(self._before), _by_index(detail)
        # The indices shift when a GPU is lost.
        index_now = {gpu["uuid"]: gpu["index"] for gpu in listing["devices"]}
        readings: list[GpuReadings] = []
        for gpu in self._devices:
            index, uuid = gpu["index"], gpu["uuid"]
            readings.append(
                {
                    "index": index,
                    "uuid": uuid,
                    "slot": before[index]["slot"] if index in before else None,
                    "serial": self._serials.get(uuid),
                    "before": before.get(index),
                    "after": after.get(index_now.get(uuid, -1)),
                    "load": _summarise(self._samples[index], before.get(index)),
                }
            )
        unreadable = {name: why for each in (self._before, detail) if each for name, why in each["errors"].items()}
        can_compare = "xids" not in unreadable
        return {
            "gpus": readings,
            "xids": new_xids(self._before["xids"], detail["xids"]) if can_compare and self._before and detail else [],
            "kernel_events": new_events(self._events, read_events(log[1])) if can_compare else [],
            "unreadable": unreadable,
            "driver_error": listing["error"],
            "ended": time.time(),
        }


def new_xids(before: list[Xid], after: list[Xid]) -> list[Xid]:
    counts: Counter[tuple[str, int, bool]] = Counter()
    for sign, xids in ((-1, before), (1, after)):
        for xid in xids:
            counts[xid["slot"], xid["code"], xid["switch"]] += sign * xid["count"]
    # The log is a ring buffer, so a count may stay level although there is a new line.
    old_lines = {xid["line"] for xid in before}
    return [xid for xid in after if counts[xid["slot"], xid["code"], xid["switch"]] > 0 or xid["line"] not in old_lines]


def new_events(before: list[KernelEvent], after: list[KernelEvent]) -> list[KernelEvent]:
    old = {(event["kind"], event["slot"], event["line"]): event["count"] for event in before}
    return [event for event in after if event["count"] > old.get((event["kind"], event["slot"], event["line"]), 0)]


def _by_index(detail: GpuDetail | None) -> dict[int, Vitals]:
    return {vitals["index"]: vitals for vitals in detail["vitals"]} if detail else {}


def _nvidia_serials() -> dict[str, str]:
    """By UUID. GeForce cards have none."""
    output = start("nvidia-smi", "--query-gpu=uuid,serial", nvidia.FORMAT, timeout=TIMEOUT).result()[1]
    rows = (line.partition(", ") for line in output.splitlines())
    return {uuid: serial.strip() for uuid, __, serial in rows if serial.strip().isalnum()}


def _amd_serials(devices: list[Gpu]) -> dict[str, str]:
    serials = {gpu["uuid"]: kernel.text(pci.DEVICES / str(gpu["pci"]) / "serial_number") for gpu in devices}
    return {uuid: serial for uuid, serial in serials.items() if serial}


def _summarise(samples: list[tuple[float, GpuSample]], vitals: Vitals | None) -> LoadReadings | None:
    if not samples:
        return None

    def known(field: str) -> list[float]:
        return [value for __, sample in samples if (value := getattr(sample, field)) is not None]

    throttles: list[Throttle] = []
    for bit, reason in REASONS.items():
        if times := [when for when, sample in samples if sample.reasons & bit]:
            throttles.append({"bit": bit, "reason": reason, "samples": len(times), "first": times[0]})
    return {
        "samples": len(samples),
        "max_temperature_c": max(known("temperature_c"), default=None),
        "power_w": statistics.median_low(power) if (power := known("power_w")) else None,
        "clock_mhz": statistics.median_low(clocks) if (clocks := known("clock_mhz")) else None,
        "throttles": throttles if throttles or (vitals and vitals["slowdown_reasons"] is not None) else None,
    }
