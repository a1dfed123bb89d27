"""Judge the faults of GPUs and adapters that the kernel logs without an Xid."""

from typing import NamedTuple

from ...module_utils.common.names import listed
from ...module_utils.common.units import duration
from ...module_utils.preflight.model import CheckedNode, Cluster, Outcome, Verdict
from ...module_utils.probe.deep.facts import KernelEvent
from ...module_utils.probe.pci import slot_of
from .gpu_condition import RESET, vitals
from .xids import unreadable_log


class Fault(NamedTuple):
    verdict: Verdict
    what: str
    advice: str


REBOOT = "Reboot the node. If the error returns, have the node replaced."
REPORT = "If it keeps coming, report it to the provider."
GPU_FAULTS = {
    "reset_required": Fault(
        Verdict.FAIL, "needs a reset", f"{RESET['nvidia']} If the error returns, have it replaced."
    ),
    "uncorrected_error": Fault(Verdict.FAIL, "had an uncorrectable error", REBOOT),
    "start_failed": Fault(Verdict.FAIL, "failed to start or to reset", REBOOT),
    "deferred_error": Fault(Verdict.WARN, "found bad data that no program has read yet", REPORT),
    "reset": Fault(Verdict.WARN, "hung or was reset", f"A program's own fault can cause that. {REPORT}"),
}
ADAPTER_FAULTS = {
    "adapter_fatal": Fault(Verdict.FAIL, "had a fatal firmware error", REBOOT),
    "adapter_heat": Fault(Verdict.WARN, "has an overheated transceiver", "Have the node's cooling checked."),
    "adapter_power": Fault(Verdict.WARN, "gets too little power from its slot", "Report it to the provider."),
}


def gpus(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    if not node.deep["gpus"]:
        return None
    if reason := node.deep["kernel_log_error"]:  # for NVIDIA, gpu_xid says so
        return unreadable_log(reason) if node.facts["gpus"]["vendor"] == "amd" else None
    names = {gpu["slot"]: f"GPU {gpu['index']}" for gpu in reversed(vitals(node))}
    found = []
    for event in node.deep["kernel_events"]:
        if fault := GPU_FAULTS.get(event["kind"]):
            # As with Xids, a reset since then would not show in the log.
            is_old = (event["age"] or 0) > node.expected["gpu_xid"]
            if fault.verdict == Verdict.FAIL or not is_old:
                name = names.get(event["slot"]) or f"the GPU at {event['slot']}" if event["slot"] else "a GPU"
                found.append((_milder(fault) if is_old else fault, name, event))
    return _outcome(found, "no other GPU fault in the kernel log")


def adapters(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    """A fault fails the node unless the driver recovered from it, or the adapter is known to be off the fabric."""
    devices, used = node.facts["rdma"]["devices"], {rail.port["device"] for rail in node.rails}
    if reason := node.deep["kernel_log_error"]:
        return unreadable_log(reason) if used and node.placement.gpu_count else None
    found = []
    for event in node.deep["kernel_events"]:
        if fault := ADAPTER_FAULTS.get(event["kind"]):
            names = [device["name"] for device in devices if slot_of(device["pci"] or "") == event["slot"]]
            is_mild = event["recovered"] or (names and used.isdisjoint(names))
            found.append((_milder(fault) if is_mild else fault, listed(names) or f"the adapter {event['slot']}", event))
    return _outcome(found, "no adapter fault in the kernel log") if found or used else None


def _milder(fault: Fault) -> Fault:
    return fault._replace(verdict=Verdict.WARN)


def _outcome(found: list[tuple[Fault, str, KernelEvent]], if_none: str) -> Outcome:
    if not found:
        return Outcome(Verdict.PASS, if_none)
    found.sort(key=lambda row: row[0].verdict != Verdict.FAIL)
    fault, __, event = found[0]
    what = listed(dict.fromkeys(f"{name} {each.what}" for each, name, __ in found), 4)
    when = "" if event["age"] is None else f", {duration(event['age'])} ago"
    return Outcome(fault.verdict, f'{what}: "{event["line"]}"{when}', fault.advice)
