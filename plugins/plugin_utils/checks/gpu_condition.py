"""Checks of each GPU's memory, links and clocks."""

from collections.abc import Hashable
from dataclasses import replace

from ...module_utils.probe.deep.facts import Vitals
from ..text.names import counted, listed
from . import gpus
from .model import CheckedNode, Cluster, Outcome, Verdict, usual_by_kind
from .pcie import Lanes, judge_widths, widest

RESET = "Reset the GPU with `nvidia-smi -r`, or reboot."
# NVML's bits. Idling, a power cap and clocks that someone set are no faults.
SLOWDOWNS: dict[int, tuple[Verdict, str]] = {
    0x40: ("fail", "its hardware's heat protection"),
    0x80: ("fail", "the power supply's brake"),
    0x20: ("warn", "the driver's heat protection"),
    0x08: ("warn", "a hardware slowdown"),
}


def count(subject: CheckedNode, cluster: Cluster) -> Outcome | None:
    """A launch only warns of a GPU fewer than peers have. Where they have the same model, it is a fault."""
    own = subject.facts["gpus"]
    if own["error"] or gpus.wants_none(subject):
        return None
    stated = "gpu_count" in subject.placement.overridden
    usual = 0 if stated or not own["devices"] else cluster.once(_usual_counts)[_model(subject)] or 0
    if len(own["devices"]) < (wanted := subject.wanted.get("gpu_count", usual)):
        source = "you expect" if "gpu_count" in subject.wanted else "peers have"
        return Outcome(
            "fail",
            f"the node has {counted(len(own['devices']), 'NVIDIA GPU')}; {source} {wanted}",
            "Look for Xid 79 in `dmesg` and power-cycle the node. If it was built so, set gpu_count for this host.",
        )
    if own["devices"] and not stated:
        return Outcome("pass", f"the node has {counted(len(own['devices']), 'NVIDIA GPU')}")
    return gpus.count(subject, cluster)


def busy(subject: CheckedNode, cluster: Cluster) -> Outcome | None:
    """A live job is as it should be. Any other process may be a leftover, though it harms no hardware."""
    jobs, own = subject.deep["jobs"], subject.facts["gpus"]
    others = [
        gpu
        for gpu in own["devices"]
        if not gpu["processes"] or any(str(process["pid"]) not in jobs for process in gpu["processes"])
    ]
    outcome = gpus.busy(replace(subject, facts={**subject.facts, "gpus": {**own, "devices": others}}), cluster)
    if outcome and outcome.verdict == "fail":
        return Outcome("warn", outcome.detail, "If they are left over from a job, end them: they would block a launch.")
    if jobs and (outcome is None or outcome.verdict == "pass"):
        return Outcome("pass", f"in use by {listed(sorted(set(jobs.values())))}")
    return outcome


def ecc(subject: CheckedNode, cluster: Cluster) -> Outcome | None:
    own = vitals(subject)
    if bad := [f"GPU {gpu['index']} has {errors}" for gpu in own if (errors := gpu["ecc_uncorrected"])]:
        advice = f"{RESET} If errors return, have it replaced."
        return Outcome("fail", f"{listed(bad, 16)} uncorrected memory errors since the driver was loaded", advice)
    most = subject.wanted["gpu_ecc"]
    if worn := [f"GPU {gpu['index']} has {errors}" for gpu in own if (errors := gpu["ecc_corrected"] or 0) > most]:
        advice = "No data was harmed, but the memory is wearing. Report it to the provider."
        return Outcome("warn", f"{listed(worn, 16)} corrected memory errors since the driver was loaded", advice)
    if (off := [gpu["index"] for gpu in own if gpu["ecc_enabled"] is False]) and cluster.tally(_has_ecc)[True]:
        return Outcome(
            "warn", f"ECC is off on GPU {listed(off, 8)}, but on elsewhere", "Run `nvidia-smi -e 1`; reboot."
        )
    passed = Outcome("pass", "no uncorrected memory errors") if _has_ecc(subject) else None
    return unanswered(subject, "basics") or passed


def remapped_rows(subject: CheckedNode, cluster: Cluster) -> Outcome | None:
    own = vitals(subject)
    if failed := [gpu["index"] for gpu in own if gpu["remap_failed"]]:
        return Outcome("fail", f"GPU {listed(failed, 8)} could not remap a bad memory row", "Have the GPU replaced.")
    if pending := [gpu["index"] for gpu in own if gpu["remap_pending"] or gpu["retirement_pending"]]:
        return Outcome("fail", f"GPU {listed(pending, 8)} has bad memory that stays in use until a reset", RESET)
    if own and all(gpu["remap_pending"] is False or gpu["retirement_pending"] is False for gpu in own):
        return Outcome("pass", "no bad memory is in use")
    return unanswered(subject, "rows")


def throttling(subject: CheckedNode, cluster: Cluster) -> Outcome | None:
    slowed = []
    for gpu in vitals(subject):
        if reasons := [reason for bit, reason in SLOWDOWNS.items() if bit & (gpu["slowdown_reasons"] or 0)]:
            heat = f" at {gpu['temperature']} C" if gpu["temperature"] else ""
            slowed.append((reasons[0][0], f"GPU {gpu['index']} is slowed by {reasons[0][1]}{heat}"))
    if slowed:
        advice = "The slowest GPU sets the pace of the whole job. Have the node's cooling and power checked."
        return Outcome(min(slowed)[0], listed((detail for _, detail in sorted(slowed)), 4), advice)
    known = any(gpu["slowdown_reasons"] is not None for gpu in vitals(subject))
    return unanswered(subject, "slowdown") or (Outcome("pass", "not slowed by heat or power") if known else None)


def nvlink(subject: CheckedNode, cluster: Cluster) -> Outcome | None:
    """Cards without a bridge and lone GPUs of a larger machine have all their links down, and so do their peers."""
    if problem := unanswered(subject, "nvlink"):
        return problem
    links = {gpu["index"]: gpu["nvlinks_up"] or 0 for gpu in vitals(subject)}
    if not links or not (detail := subject.deep["gpus"]):
        return None
    wanted = subject.wanted.get("gpu_nvlink", cluster.once(_usual_links).get(_build(subject)) or 0)
    advice = "Check Fabric Manager and reboot. If links stay down, have the node replaced."
    if short := [f"GPU {index} has {counted(up, 'NVLink')} up" for index, up in links.items() if up < wanted]:
        source = "you expect" if "gpu_nvlink" in subject.wanted else "others have"
        return Outcome("fail", f"{listed(short, 4)}; {source} {wanted}", advice)
    if any(links.values()):
        return Outcome("pass", f"{listed(sorted(set(links.values())))} NVLinks up on each GPU")
    if detail["switches"] and len(links) > 1 and "gpu_nvlink" not in subject.wanted:
        return Outcome("fail", "the node has NVSwitches, but no NVLink is up", advice)
    return None


def pcie_width(subject: CheckedNode, cluster: Cluster) -> Outcome | None:
    return unanswered(subject, "basics") or judge_widths(_lanes(subject), cluster.once(_widest))


def vitals(subject: CheckedNode) -> list[Vitals]:
    return detail["vitals"] if (detail := subject.deep["gpus"]) else []


def unanswered(subject: CheckedNode, query: str) -> Outcome | None:
    if (detail := subject.deep["gpus"]) and (reason := detail["errors"].get(query)):
        return Outcome("unknown", f"nvidia-smi did not say: {reason}", "Compare with `nvidia-smi -q` on the node.")
    return None


def _model(subject: CheckedNode) -> str | None:
    return next((gpu["name"] for gpu in subject.facts["gpus"]["devices"]), None)


def _build(subject: CheckedNode) -> Hashable:
    return _model(subject), len(subject.facts["gpus"]["devices"]) > 1


def _usual_counts(cluster: Cluster) -> dict[Hashable, int | None]:
    return usual_by_kind((_model(own), len(own.facts["gpus"]["devices"])) for own in cluster.nodes)


def _usual_links(cluster: Cluster) -> dict[Hashable, int | None]:
    return usual_by_kind((_build(own), gpu["nvlinks_up"]) for own in cluster.nodes for gpu in vitals(own))


def _has_ecc(subject: CheckedNode) -> bool:
    return any(gpu["ecc_enabled"] for gpu in vitals(subject))


def _lanes(subject: CheckedNode) -> list[Lanes]:
    model = _model(subject)
    return [Lanes(f"GPU {gpu['index']}", model, gpu["pcie_width"]) for gpu in vitals(subject) if gpu["pcie_width"]]


def _widest(cluster: Cluster) -> dict[Hashable, int]:
    return widest(lanes for subject in cluster.nodes for lanes in _lanes(subject))
