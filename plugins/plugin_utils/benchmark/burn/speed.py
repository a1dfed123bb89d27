"""Judge the burn-in's speeds: against peers first, and then against the data sheet."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ....module_utils.common.units import figure
from ....module_utils.preflight.model import Verdict
from ...ansible_ext.front_end import command_name
from ..options import Thresholds
from ..verdicts import Baseline
from .data_sheets import DataSheet
from .devices import BurnedDevice, BurnedNode, Event
from .faults import blame_pairs
from .model import RUN_AGAIN, Observation

SLOW = "The slowest GPU sets the pace of a job. Send the provider report.html, and ask about cooling and the power cap."
SLOW_CPU = "Look for a CPU limit or a low clock on the node."
SLOW_HOST_COPY = f"Run {command_name('health')} for the PCIe link's width. Other load on the host also slows copies."
SLOW_PEER_COPY = f"Run {command_name('health')} for the links between the GPUs, and send the provider report.html."


class Rate(NamedTuple):
    """One of the rates that each GPU is judged by."""

    verb: str
    unit: str
    event: str  # the one that reports it
    value: Callable[[BurnedDevice], float | None]
    expected: Callable[[DataSheet], float | None]
    verdict: Verdict  # for a GPU that is too slow
    advice: str


def memory_rate(device: BurnedDevice) -> float | None:
    return device.output.last("memory").get("rate")


def host_copy_rate(device: BurnedDevice) -> float | None:
    event = device.output.last("host_copy")
    return min(event["to_host"], event["to_device"]) if event else None


MATMUL = Rate(
    "sustained", "TFLOP/s", "window", lambda gpu: gpu.tflops, lambda row: row.expected_tflops, Verdict.FAIL, SLOW
)
MEMORY = Rate(
    "copied in its memory at", "GB/s", "memory", memory_rate, lambda row: row.expected_memory_rate, Verdict.FAIL, SLOW
)
# The host's CPUs, memory and NUMA layout count here too, so this cannot rule out a node.
HOST_COPY = Rate(
    "copied to and from the host at",
    "GB/s",
    "host_copy",
    host_copy_rate,
    lambda row: row.host_copy_rate,
    Verdict.WARN,
    SLOW_HOST_COPY,
)


def gpu_rates(devices: Sequence[BurnedDevice], rate: Rate, thresholds: Thresholds) -> Iterator[Observation]:
    for values in _by_peer_group([device for device in devices if device.is_gpu], rate.value):
        first, *__ = values
        expected = first.sheet and rate.expected(first.sheet)
        typical = _typical(list(values.values()))
        for device, value in values.items():
            measured, when = f"{rate.verb} {figure(value)} {rate.unit}", device.output.last(rate.event)["time"]
            by_peers = f"{measured}, where peers reach {figure(typical)}"
            if value < typical * thresholds.peers:
                yield Observation(device, rate.verdict, by_peers, rate.advice, when)
            elif expected and value < expected * thresholds.published:
                evidence = f"{measured}, where a healthy {device.model} reaches {figure(expected)} or more"
                yield Observation(device, rate.verdict, evidence, rate.advice, when)
            elif rate is MATMUL and thresholds.peers and value < typical * (1 + thresholds.peers) / 2:
                yield Observation(device, Verdict.WARN, by_peers, rate.advice, when)
            elif len(values) > 1 or expected:
                yield Observation(device, Verdict.PASS, measured)
            else:
                yield _incomparable(device, measured)


def cpu_speeds(devices: Sequence[BurnedDevice], thresholds: Thresholds) -> Iterator[Observation]:
    """Other processes can slow any product on a CPU, so its fastest one is compared with its peers' best windows.

    Waiting for a busy CPU counts as being runnable, so a worker that was not was held up by something else.
    """
    for values in _by_peer_group([device for device in devices if not device.is_gpu], MATMUL.value):
        typical = _typical([max(window["tflops"] for window in peer.output.events["window"]) for peer in values])
        shares = {device: device.output.last("runnable").get("share", 1) for device in values}
        typical_share = _typical(list(shares.values()))
        for device, value in values.items():
            windows = device.output.events["window"]
            best, measured = (
                max(window["best_tflops"] for window in windows),
                f"sustained {figure(value * 1000)} GFLOP/s",
            )
            if best < typical * thresholds.cpu_peers:
                evidence = (
                    f"{measured} and never passed {figure(best * 1000)}, where peers reach {figure(typical * 1000)}"
                )
                yield Observation(device, Verdict.FAIL, evidence, SLOW_CPU, windows[-1]["time"])
            elif shares[device] < typical_share * thresholds.cpu_peers:
                evidence = f"was paused or throttled for {1 - shares[device]:.0%} of the time, unlike its peers"
                yield Observation(device, Verdict.FAIL, evidence, SLOW_CPU, windows[-1]["time"])
            else:
                yield (
                    Observation(device, Verdict.PASS, measured) if len(values) > 1 else _incomparable(device, measured)
                )


def peer_copies(nodes: Sequence[BurnedNode], thresholds: Thresholds) -> Iterator[Observation]:
    """Pairs differ by design on PCIe, so a pair is compared with the same pair on other nodes.

    Only a board whose GPUs are all linked alike has an expected rate, and there all pairs are peers.
    """

    def group(node: BurnedNode, copy: Event) -> object:
        pair = None if expected(node, copy) else (copy["source"], copy["target"])
        return node.device(copy["source"]).peer_group, len(node.devices), pair

    def expected(node: BurnedNode, copy: Event) -> float | None:
        sheet = node.device(copy["source"]).sheet
        return sheet.peer_copy_rate if sheet and len(node.devices) == 8 else None

    copies = {node: node.peer_copies.events["peer_copy"] for node in nodes if node.peer_copies}
    rates = defaultdict(list)
    for node, events in copies.items():
        for copy in events:
            rates[group(node, copy)].append(copy["rate"])
    typical = {key: _typical(values) for key, values in rates.items()}
    for node, events in copies.items():
        if not events:
            yield Observation(node.devices[0], Verdict.UNKNOWN, "was not tested in copies between GPUs", RUN_AGAIN)
            continue
        healthy, slow = expected(node, events[0]) or 0, []
        for copy in events:
            usual = typical[group(node, copy)]
            if copy["rate"] < max(usual * thresholds.peers, healthy * thresholds.published):
                slow.append(copy | {"usual": max(usual, healthy)})
        for device, own, partners in blame_pairs(node, slow):
            worst = min(own, key=lambda copy: copy["rate"])
            evidence = (
                f"copied at {figure(worst['rate'])} GB/s with {partners}, where {figure(worst['usual'])} is usual"
            )
            # Without NVLink or XGMI, the copies cross the host, as host copies do.
            yield Observation(
                device, Verdict.FAIL if healthy else Verdict.WARN, evidence, SLOW_PEER_COPY, worst["time"]
            )
        if not slow:
            worst = min(events, key=lambda copy: copy["rate"])
            device, measured = (
                node.device(worst["source"]),
                f"copied to other GPUs at {figure(worst['rate'])} GB/s or more",
            )
            has_baseline = healthy or len(rates[group(node, worst)]) > 1
            yield Observation(device, Verdict.PASS, measured) if has_baseline else _incomparable(device, measured)


def _by_peer_group(
    devices: Sequence[BurnedDevice], measure: Callable[[BurnedDevice], float | None]
) -> list[dict[BurnedDevice, float]]:
    groups: dict[object, dict[BurnedDevice, float]] = defaultdict(dict)
    for device in devices:
        # A worker that ended early was measured while its GPU was cool, and has a finding already.
        if device.output.last("done") and (value := measure(device)) is not None:
            groups[device.peer_group][device] = value
    return list(groups.values())


def _typical(values: list[float]) -> float:
    return Baseline.of(values, required=0, share_of_peers=0).typical


def _incomparable(device: BurnedDevice, measured: str) -> Observation:
    evidence = f"{measured}, with no peer or published figure to compare"
    return Observation(device, Verdict.UNKNOWN, evidence, "Run the burn-in on two or more nodes of this kind.")
