"""Turn the results of a burn-in into findings for each node, and a record for each GPU."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from ....module_utils.common.names import counted, listed
from ....module_utils.common.units import figure
from ....module_utils.preflight.model import Finding, Verdict
from ...reports.measurements import BurnRecord
from ...reports.report import worst
from ..nodes import BenchmarkNode
from ..options import Thresholds
from ..verdicts import CompletedTest
from . import condition, faults, speed
from .devices import BurnedDevice, BurnedNode, utc
from .model import RUN_AGAIN, Observation

WORKER_CHECK = "burn_worker"


def why_not_burned(node: BenchmarkNode) -> str | None:
    if node.driver and node.driver.verdict != Verdict.PASS and not node.gpu_count:
        return node.driver.detail  # its CPU would pass in place of its GPUs
    return node.unavailable.get("torch")


def judge_burn(
    tests: Sequence[CompletedTest], reachable: Sequence[BenchmarkNode], thresholds: Thresholds
) -> tuple[dict[str, list[Finding]], list[BurnRecord]]:
    results = {name: result for test in tests for name, result in test.results.items()}
    findings: dict[str, list[Finding]] = defaultdict(list)
    nodes = []
    for node in reachable:
        burned = BurnedNode(node, results[node.name]) if node.name in results else None
        if burned and burned.devices:
            nodes.append(burned)
        else:
            reason = burned.error if burned else why_not_burned(node)
            findings[node.name].append(Finding(WORKER_CHECK, Verdict.UNKNOWN, f"not tested ({reason})", RUN_AGAIN))
    by_device: dict[BurnedDevice, list[Observation]] = {device: [] for node in nodes for device in node.devices}
    for check, observations in _checks(nodes, thresholds):
        by_node = defaultdict(list)
        for observation in observations:
            by_node[observation.device.node.name].append(observation)
            by_device[observation.device].append(observation)
        for name, own in by_node.items():
            findings[name] += _findings(check, own)
    return findings, [_record(node, device, by_device[device]) for node in nodes for device in node.devices]


def _checks(nodes: list[BurnedNode], thresholds: Thresholds) -> Iterator[tuple[str, Iterable[Observation]]]:
    devices = [device for node in nodes for device in node.devices]
    yield WORKER_CHECK, chain(*map(faults.workers, nodes))
    yield "burn_results", chain(faults.results(devices), *map(faults.peer_results, nodes))
    yield "burn_speed", chain(speed.gpu_rates(devices, speed.MATMUL, thresholds), speed.cpu_speeds(devices, thresholds))
    yield "burn_memory", speed.gpu_rates(devices, speed.MEMORY, thresholds)
    yield "burn_host_copy", speed.gpu_rates(devices, speed.HOST_COPY, thresholds)
    yield "burn_peer_copy", speed.peer_copies(nodes, thresholds)
    yield "burn_errors", chain(*map(condition.errors, nodes))
    yield "burn_throttling", chain(*map(condition.throttling, nodes))


def _findings(check: str, observations: list[Observation]) -> Iterator[Finding]:
    """One node's findings: one for each fault, with all that identifies the GPU, and else one for the whole node."""
    unknown = defaultdict(list)
    for each in observations:
        if each.verdict in (Verdict.FAIL, Verdict.WARN):
            yield Finding(check, each.verdict, f"{each.device.full_name} {_dated(each)}", each.advice)
        elif each.verdict == Verdict.UNKNOWN:
            unknown[each.evidence, each.advice].append(each.device.name)
    for (evidence, advice), names in unknown.items():
        subject = names[0] if len(names) == 1 else f"each of {listed(names, 8)}"
        yield Finding(check, Verdict.UNKNOWN, f"{subject} {evidence}", advice)
    if all(each.verdict == Verdict.PASS for each in observations):
        first = observations[0]
        others = f"; {counted(len(observations) - 1, 'other')} passed too" if len(observations) > 1 else ""
        yield Finding(check, Verdict.PASS, f"{first.device.name} {first.evidence}{others}")


def _dated(observation: Observation) -> str:
    when = f"; {observation.time_label} at {utc(observation.time)}" if observation.time else ""
    return observation.evidence + when


def _record(node: BurnedNode, device: BurnedDevice, observations: list[Observation]) -> BurnRecord:
    output, load = device.output, device.readings["load"] if device.readings else None
    throttles = load["throttles"] if load else None
    copies = node.peer_copies.events["peer_copy"] if node.peer_copies else []
    return {
        "node": node.name,
        "hostname": device.node.facts["probe"]["hostname"],
        "device": device.name,
        "model": device.model,
        "serial": device.serial,
        "uuid": device.uuid,
        "pci": device.pci,
        "driver": device.driver,
        "software": device.identity.get("software"),
        "began": utc(output.times[0]) if output.times else None,
        "ended": utc(output.times[-1]) if output.times else None,
        "verdict": worst(each.verdict for each in observations),
        "evidence": [_dated(each) for each in observations if each.verdict in (Verdict.FAIL, Verdict.WARN)],
        "dtype": output.last("reference").get("dtype"),
        "hash": output.last("reference").get("result"),
        "products": output.last("window").get("products", 0),
        "tflops": device.tflops,
        "tflops_over_time": [window["tflops"] for window in output.events["window"]],
        "data_sheet_tflops": device.sheet.tflops if device.sheet else None,
        "memory_tested_bytes": output.last("memory").get("tested_bytes"),
        "memory_rate": speed.memory_rate(device),
        "to_host_rate": output.last("host_copy").get("to_host"),
        "to_device_rate": output.last("host_copy").get("to_device"),
        "peer_copy_rate": min((copy["rate"] for copy in copies if copy["source"] == device.index), default=None),
        "ecc_corrected": condition.growth(device, "ecc_corrected"),
        "ecc_uncorrected": condition.growth(device, "ecc_uncorrected"),
        "max_temperature_c": load["max_temperature_c"] if load else None,
        "power_w": load["power_w"] if load else None,
        "clock_mhz": load["clock_mhz"] if load else None,
        "throttle_reasons": None if throttles is None else [throttle["reason"] for throttle in throttles],
    }


def summary(records: Sequence[BurnRecord]) -> Iterator[str]:
    """A line for each model, with the range of its speeds."""
    by_model = defaultdict(list)
    for record in records:
        if record["tflops"]:
            by_model[record["model"]].append(record["tflops"])
    for model, speeds in by_model.items():
        figures = " to ".join(dict.fromkeys(map(figure, (min(speeds), max(speeds)))))
        yield f"{len(speeds)} x {model} sustained {figures} TFLOP/s."
