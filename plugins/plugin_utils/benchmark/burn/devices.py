"""Read the output of a node's burn-in, and match each worker to the GPU that it ran on."""

import contextlib
import json
import statistics
from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from ....module_utils.benchmark.burn import PEERS, SENSORS
from ....module_utils.benchmark.burn_sensors import GpuReadings, SensorReport
from ....module_utils.benchmark.model import ProgramResult, TestResult
from ..nodes import BenchmarkNode
from .data_sheets import DataSheet, data_sheet

Event = dict[str, Any]  # a line that roles/benchmark/files/burn.py printed


class WorkerOutput:
    def __init__(self, program: ProgramResult) -> None:
        self.program = program
        self.events: dict[str, list[Event]] = defaultdict(list)  # by kind
        self.other_lines: list[str] = []
        for line in program["output"].splitlines():
            # A library's warning may lack its newline, and a killed worker's last line may be cut short.
            before, marker, rest = line.partition('burn: {"event"')
            self.other_lines += [before] if before.strip() else []
            with contextlib.suppress(ValueError):
                if marker and (event := json.loads('{"event"' + rest)):
                    self.events[event["event"]].append(event)

    def last(self, kind: str) -> Event:
        """Empty if the worker did not get that far."""
        return self.events[kind][-1] if self.events[kind] else {}

    @property
    def times(self) -> list[float]:
        return sorted(event["time"] for events in self.events.values() for event in events)


@dataclass(eq=False)
class BurnedDevice:
    """A GPU, or the CPU of a node that has none."""

    node: BenchmarkNode
    output: WorkerOutput
    readings: GpuReadings | None

    @property
    def index(self) -> int | None:
        """As torch counts. None for a CPU."""
        return _torch_index(self.output)

    @property
    def is_gpu(self) -> bool:
        return self.index is not None

    @property
    def identity(self) -> Event:
        return self.output.last("device")

    @property
    def model(self) -> str:
        return self.identity.get("name") or self.node.gpu_name

    @property
    def driver(self) -> str | None:
        devices = self.node.facts["probe"]["gpus"]["devices"]
        return devices[0]["driver"] if devices and self.is_gpu else None

    @property
    def peer_group(self) -> tuple[object, ...]:
        """Equal for devices that should be equally fast."""
        return self.model, *(self.identity.get(key) for key in ("units", "variant", "software"))

    @property
    def sheet(self) -> DataSheet | None:
        return data_sheet(self.model, self.identity.get("units", 0))

    @property
    def name(self) -> str:
        """With the index that the vendor's tools show, if it is known."""
        if not self.is_gpu:
            return "the CPU"
        return f"GPU {self.readings['index']}" if self.readings else f"cuda:{self.index}"

    @property
    def serial(self) -> str | None:
        return self.readings["serial"] if self.readings else None

    @property
    def uuid(self) -> str | None:
        return self.readings["uuid"] if self.readings else self.identity.get("uuid")

    @property
    def pci(self) -> str | None:
        slot = (self.readings and self.readings["slot"]) or self.identity.get("slot")
        return f"{slot}.0" if slot else None

    @property
    def full_name(self) -> str:
        known = {"serial": self.serial, "PCI": self.pci, "UUID": self.uuid}
        details = ", ".join(f"{kind} {value}" for kind, value in known.items() if value)
        return f"{self.name} ({details})" if details else self.name

    @property
    def tflops(self) -> float | None:
        """The median of the second half of the load, when the GPU is hot."""
        windows = self.output.events["window"]
        return statistics.median(window["tflops"] for window in windows[len(windows) // 2 :]) if windows else None


class BurnedNode:
    def __init__(self, node: BenchmarkNode, result: TestResult) -> None:
        self.name, self.error = node.name, result["node_error"]
        programs = {program["label"]: program for program in result["programs"]}
        sensors, peers = programs.pop(SENSORS, None), programs.pop(PEERS, None)
        self.sensors: SensorReport | None = json.loads(sensors["output"]) if sensors else None
        self.peer_copies = WorkerOutput(peers) if peers else None
        outputs = [WorkerOutput(program) for program in programs.values()]
        readings = _match(outputs, self.sensors["gpus"] if self.sensors else [])
        self.devices = [BurnedDevice(node, output, readings.get(output)) for output in outputs]

    def device(self, index: int) -> BurnedDevice:
        return next(device for device in self.devices if device.index == index)


def _torch_index(output: WorkerOutput) -> int | None:
    number = output.program["label"].partition(":")[2]
    return int(number) if number else None


def _match(outputs: list[WorkerOutput], gpus: list[GpuReadings]) -> dict[WorkerOutput, GpuReadings]:
    """torch may number the GPUs differently from the driver. A wrong serial number would be worse than none."""
    matched: dict[WorkerOutput, GpuReadings] = {}
    free = list(gpus)
    for output in outputs:
        identity = output.last("device")
        by_uuid = [gpu for gpu in free if gpu["uuid"].removeprefix("GPU-") == identity.get("uuid")]
        by_slot = [gpu for gpu in free if gpu["slot"] and gpu["slot"] == identity.get("slot")]
        if found := by_uuid or by_slot:
            matched[output] = found[0]
            free.remove(found[0])
    others = [output for output in outputs if output not in matched]
    if len(others) == len(free) == 1:
        return matched | {others[0]: free[0]}
    # These died before they said where they ran, or their torch is too old to say.
    renumbered = {output.last("device")["renumbered"] for output in outputs if output.last("device").get("units")}
    if renumbered == {False}:
        matched |= {output: gpu for output in others for gpu in free if gpu["index"] == _torch_index(output)}
    return matched


def utc(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
