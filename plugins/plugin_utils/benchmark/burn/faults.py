"""Find the burn-in's workers that died, hung or gave wrong results."""

import signal
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from ....module_utils.benchmark.output_common import first_match, quoted
from ....module_utils.common.names import counted, listed
from ....module_utils.common.units import size
from ....module_utils.preflight.model import Verdict
from ..verdicts import SEE_LOGS
from .devices import BurnedDevice, BurnedNode, Event, WorkerOutput
from .model import REPLACE, RUN_AGAIN, Observation

# Signals that someone else sent. A crash gives another one.
SENT_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
LAST_HEARD = "last heard from"


def workers(node: BurnedNode) -> Iterator[Observation]:
    for device in node.devices:
        yield _ending(device, device.output, node.error) or Observation(device, Verdict.PASS, "ran to the end")
    if node.peer_copies and (phase := node.peer_copies.last("phase")).get("target") is not None:
        for own, other in (("source", "target"), ("target", "source")):
            partner = f" with {node.device(phase[other]).name}, and either may be at fault"
            if ending := _ending(node.device(phase[own]), node.peer_copies, node.error, partner):
                yield ending


def _ending(
    device: BurnedDevice, output: WorkerOutput, node_error: str | None, partner: str = ""
) -> Observation | None:
    """None if the worker ended well."""
    code, timed_out = output.program["code"], output.program["timed_out"]
    if output.last("done") and not timed_out and not code:
        return None
    last_line = quoted(output.other_lines[-1]) if output.other_lines else "it printed no error"
    if line := first_match(output.other_lines, "^cannot run: "):
        advice = "Give the job's environment a torch that suits the GPU and the driver, and free the GPU's memory."
        return Observation(device, Verdict.UNKNOWN, line, advice)
    if code is None and not timed_out:
        return Observation(device, Verdict.UNKNOWN, f"did not finish: {node_error}", RUN_AGAIN)
    if not output.last("phase"):  # the GPU has not been touched
        why = "it took longer than benchmark_timeout" if timed_out else last_line
        return Observation(device, Verdict.UNKNOWN, f"was not tested, since torch did not load: {why}", RUN_AGAIN)
    where, when = f"{output.last('phase')['name']}{partner}", output.times[-1]
    if timed_out:
        return Observation(device, Verdict.FAIL, f"hung during {where}", REPLACE, when, LAST_HEARD)
    if code and code < 0:
        evidence = f"lost its worker to signal {-code} ({signal.strsignal(-code)}) during {where}"
        advice = "Look in `dmesg` for the out-of-memory killer, and run the burn-in again."
        return Observation(
            device, Verdict.FAIL, evidence, advice if -code in SENT_SIGNALS else REPLACE, when, LAST_HEARD
        )
    error = last_line.removeprefix("failed: ")
    return Observation(
        device, Verdict.FAIL, f'failed during {where}: "{error}"', f"{REPLACE} {SEE_LOGS}", when, LAST_HEARD
    )


def results(devices: Sequence[BurnedDevice]) -> Iterator[Observation]:
    """A device that contradicts itself or the known product is at fault. The others' hashes are then compared."""
    groups: dict[object, list[BurnedDevice]] = defaultdict(list)
    for device in devices:
        if faults := list(_wrong_results(device)):
            yield from faults
        if (reference := device.output.last("reference")) and not _has_wrong_products(device):
            groups[device.peer_group, device.driver, reference["inputs"]].append(device)
    for group in groups.values():
        yield from _compare_hashes(group)


def _has_wrong_products(device: BurnedDevice) -> bool:
    return any(event["test"] in ("product", "exact") for event in device.output.events["mismatch"])


def _wrong_results(device: BurnedDevice) -> Iterator[Observation]:
    first_of_each = {event["test"]: event for event in reversed(device.output.events["mismatch"])}
    for test, event in reversed(first_of_each.items()):
        if test == "product":
            window = device.output.last("window")
            shown = sum(each["test"] == test for each in device.output.events["mismatch"])
            wrong, total = max(window.get("wrong", 0), shown), max(window.get("products", 0), event["product"], shown)
            what = f"gave different bits for the same matrix product, {wrong} of {total} times"
        elif test == "memory":
            what = f"read back other data than it wrote, in block {event['block']} of its memory"
        elif test == "exact":
            what = "gave a wrong result for a matrix product of whole numbers"
        else:
            what = "changed data in a copy to the host and back"
        yield Observation(device, Verdict.FAIL, f"{what}: {_difference(event)}", REPLACE, event["time"])


def _difference(mismatch: Event) -> str:
    if not (example := mismatch["example"]):
        return "the difference was gone when the data was read again"
    bits = (int(example["actual"], 16) ^ int(example["expected"], 16)).bit_count()
    others = f", as were {mismatch['values'] - 1} more" if mismatch["values"] > 1 else ""
    return (
        f"value {example['index']} was wrong{others}, {example['actual']} instead of {example['expected']} "
        f"({counted(bits, 'bit')})"
    )


def _compare_hashes(group: list[BurnedDevice]) -> Iterator[Observation]:
    votes = Counter(device.output.last("reference")["result"] for device in group)
    (usual, most), *others = votes.most_common()
    for device in group:
        reference, window = device.output.last("reference"), device.output.last("window")
        own = reference["result"]
        if own == usual and not (others and others[0][1] == most):
            if window:
                tested = device.output.last("memory").get("tested_bytes")
                memory = f", and {size(tested)} of memory held its patterns" if tested else ""
                yield Observation(device, Verdict.PASS, f"repeated the same bits in every product{memory}")
        elif votes[own] == 1 < most:
            evidence = f"gave a matrix product with the hash {own}, where {most} others of its model gave {usual}"
            yield Observation(device, Verdict.FAIL, evidence, REPLACE, reference["time"])
        else:  # two faulty GPUs would hardly be wrong in the same way, and one against one has no majority
            evidence = f"gave a matrix product with the hash {own}; others gave {listed(sorted(set(votes) - {own}), 3)}"
            advice = (
                "The nodes may load different builds of cuBLAS or rocBLAS. "
                "If they do not, run the burn-in with more GPUs of this model to see which is wrong."
            )
            yield Observation(device, Verdict.WARN, evidence, advice, reference["time"])


def peer_results(node: BurnedNode) -> Iterator[Observation]:
    events = node.peer_copies.events["mismatch"] if node.peer_copies else []
    for device, own, partners in blame_pairs(node, events):
        evidence = f"changed data in copies with {partners}: {_difference(own[0])}"
        yield Observation(device, Verdict.FAIL, evidence, REPLACE, own[0]["time"])


def blame_pairs(node: BurnedNode, events: list[Event]) -> Iterator[tuple[BurnedDevice, list[Event], str]]:
    """Each GPU that explains these bad copies, with its copies and its partners. One pair alone names both ends."""
    while events:
        counts = Counter(event[end] for event in events for end in ("source", "target"))
        index = max(sorted(counts), key=counts.__getitem__)
        own = [event for event in events if index in (event["source"], event["target"])]
        events = [event for event in events if event not in own]
        partners = sorted({event[end] for event in own for end in ("source", "target")} - {index})
        if len(partners) > 1:
            yield node.device(index), own, listed((node.device(each).name for each in partners), 8)
            continue
        for one, other in ((index, partners[0]), (partners[0], index)):
            yield node.device(one), own, f"{node.device(other).name} (either end may be at fault)"
