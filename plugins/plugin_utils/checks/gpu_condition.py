"""Check each GPU's memory errors, NVLink or XGMI links, PCIe width and throttling."""

from collections.abc import Hashable
from dataclasses import replace

from ...module_utils.common.names import counted, listed
from ...module_utils.preflight import gpus
from ...module_utils.preflight.model import CheckedNode, Cluster, Outcome, Verdict, most_common_by_kind
from ...module_utils.probe.deep.facts import Vitals
from .pcie import ExpectedWidths, PcieLink, check_widths, widest

RESET = {"nvidia": "Reset the GPU with `nvidia-smi -r`, or reboot.", "amd": "Reboot the node."}
FULL_MESH = ("gfx942", "gfx950")  # on a board of eight, each of these GPUs has a link to every other
# NVML's clock event reasons. Idle, power cap and user-set clocks are not faults.
SLOWDOWNS: dict[int, tuple[Verdict, str]] = {
    0x40: (Verdict.FAIL, "its hardware's heat protection"),
    0x80: (Verdict.FAIL, "the power supply's brake"),
    0x20: (Verdict.WARN, "the driver's heat protection"),
    0x08: (Verdict.WARN, "a hardware slowdown"),
}


def count(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    """Fail a node that has fewer GPUs than peers with the same model. The preflight check only warns."""
    gpu_facts = node.facts["gpus"]
    if gpu_facts["error"] or gpus.wants_no_gpus(node):
        return None
    overridden = "gpu_count" in node.placement.overridden
    most_common = 0 if overridden or not gpu_facts["devices"] else cluster.cached(_common_gpu_counts)[_model(node)] or 0
    if len(gpu_facts["devices"]) < (wanted := node.expected.get("gpu_count", most_common)):
        source = "you expect" if "gpu_count" in node.expected else "peers have"
        return Outcome(
            Verdict.FAIL,
            f"the node has {gpus.counted_gpus(len(gpu_facts['devices']), node)}; {source} {wanted}",
            f"Look for {gpus.lost_gpu_sign(node)} in `dmesg` and power-cycle the node. "
            "If it was built so, set gpu_count for this host.",
        )
    if gpu_facts["devices"] and not overridden:
        return Outcome(Verdict.PASS, f"the node has {gpus.counted_gpus(len(gpu_facts['devices']), node)}")
    return gpus.count(node, cluster)


def busy(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    """Warn about GPU processes that belong to no live job, since they may be leftovers."""
    jobs, gpu_facts = node.deep["jobs"], node.facts["gpus"]
    others = [
        gpu
        for gpu in gpu_facts["devices"]
        if not gpu["processes"] or any(str(process["pid"]) not in jobs for process in gpu["processes"])
    ]
    outcome = gpus.busy(replace(node, facts={**node.facts, "gpus": {**gpu_facts, "devices": others}}), cluster)
    if outcome and outcome.verdict == Verdict.FAIL:
        return Outcome(
            Verdict.WARN, outcome.detail, "If they are left over from a job, end them: they would block a launch."
        )
    if jobs and (outcome is None or outcome.verdict == Verdict.PASS):
        return Outcome(Verdict.PASS, f"in use by {listed(sorted(set(jobs.values())))}")
    return outcome


def ecc(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    devices = vitals(node)
    if bad := [f"GPU {gpu['index']} has {errors}" for gpu in devices if (errors := gpu["ecc_uncorrected"])]:
        advice = f"{_reset_advice(node)} If errors return, have it replaced."
        return Outcome(Verdict.FAIL, f"{listed(bad, 16)} uncorrected memory errors since the driver was loaded", advice)
    limit = node.expected["gpu_ecc"]
    if worn := [f"GPU {gpu['index']} has {errors}" for gpu in devices if (errors := gpu["ecc_corrected"] or 0) > limit]:
        advice = "No data was harmed, but the memory is wearing. Report it to the provider."
        return Outcome(Verdict.WARN, f"{listed(worn, 16)} corrected memory errors since the driver was loaded", advice)
    if (off := [gpu["index"] for gpu in devices if gpu["ecc_enabled"] is False]) and cluster.count_by(_has_ecc)[True]:
        return Outcome(
            Verdict.WARN, f"ECC is off on GPU {listed(off, 8)}, but on elsewhere", "Run `nvidia-smi -e 1`; reboot."
        )
    passed = Outcome(Verdict.PASS, "no uncorrected memory errors") if _has_ecc(node) else None
    return query_error(node, "basics") or passed


def remapped_rows(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    devices = vitals(node)
    if failed := [gpu["index"] for gpu in devices if gpu["remap_failed"]]:
        return Outcome(
            Verdict.FAIL, f"GPU {listed(failed, 8)} could not remap a bad memory row", "Have the GPU replaced."
        )
    if pending := [gpu["index"] for gpu in devices if gpu["remap_pending"] or gpu["retirement_pending"]]:
        detail = f"GPU {listed(pending, 8)} has bad memory that stays in use until a reset"
        return Outcome(Verdict.FAIL, detail, _reset_advice(node))
    if devices and all(gpu["remap_pending"] is False or gpu["retirement_pending"] is False for gpu in devices):
        return Outcome(Verdict.PASS, "no bad memory is in use")
    return query_error(node, "rows")


def throttling(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    slowed = []
    for gpu in vitals(node):
        if reasons := [reason for bit, reason in SLOWDOWNS.items() if bit & (gpu["slowdown_reasons"] or 0)]:
            heat = f" at {gpu['temperature']} C" if gpu["temperature"] else ""
            slowed.append((reasons[0][0], f"GPU {gpu['index']} is slowed by {reasons[0][1]}{heat}"))
    if slowed:
        advice = "The slowest GPU slows the whole job. Have the node's cooling and power checked."
        return Outcome(min(slowed)[0], listed((detail for __, detail in sorted(slowed)), 4), advice)
    known = any(gpu["slowdown_reasons"] is not None for gpu in vitals(node))
    return query_error(node, "slowdown") or (Outcome(Verdict.PASS, "not slowed by heat or power") if known else None)


def nvlink(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    """Compare active NVLinks with peers'. Unbridged cards and single GPUs of a larger machine have none."""
    if problem := query_error(node, "nvlink"):
        return problem
    links = {gpu["index"]: gpu["nvlinks_up"] or 0 for gpu in vitals(node)}
    if not links or not (detail := node.deep["gpus"]) or node.facts["gpus"]["vendor"] == "amd":
        return None
    wanted = node.expected.get("gpu_nvlink", cluster.cached(_common_nvlink_counts).get(_gpu_layout(node)) or 0)
    advice = "Check Fabric Manager and reboot. If links stay down, have the node replaced."
    if short := [f"GPU {index} has {counted(up, 'NVLink')} up" for index, up in links.items() if up < wanted]:
        source = "you expect" if "gpu_nvlink" in node.expected else "others have"
        return Outcome(Verdict.FAIL, f"{listed(short, 4)}; {source} {wanted}", advice)
    if any(links.values()):
        return Outcome(Verdict.PASS, f"{listed(sorted(set(links.values())))} NVLinks up on each GPU")
    if detail["switches"] and len(links) > 1 and "gpu_nvlink" not in node.expected:
        return Outcome(Verdict.FAIL, "the node has NVSwitches, but no NVLink is up", advice)
    return None


def xgmi(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    """Compare the number of GPUs that each AMD GPU has a link to with its peers' and with a full board's."""
    if not (peers := {gpu["index"]: gpu["xgmi_peers"] for gpu in vitals(node) if gpu["xgmi_peers"] is not None}):
        return None
    devices = node.facts["gpus"]["devices"]
    is_board = len({gpu["pci"] for gpu in devices}) == 8 and devices[0]["compute_cap"] in FULL_MESH
    wanted = 7 if is_board else cluster.cached(_common_xgmi_counts).get(_gpu_layout(node)) or 0
    if short := [f"GPU {index} has XGMI links to {counted(n, 'GPU')}" for index, n in peers.items() if n < wanted]:
        advice = "Look at `amd-smi xgmi -l` and power-cycle the node. If links stay down, have it replaced."
        return Outcome(Verdict.FAIL, f"{listed(short, 4)}; it should have {wanted}", advice)
    return Outcome(Verdict.PASS, f"each GPU has XGMI links to {counted(wanted, 'other')}") if wanted else None


def recovery_action(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    """Report what NVIDIA's driver asks for. Unlike an Xid, the request ends when the GPU has been reset."""
    if not (actions := {gpu["index"]: action for gpu in vitals(node) if (action := gpu["recovery_action"])}):
        return None
    if not (asked := {index: action for index, action in actions.items() if action != "None"}):
        return Outcome(Verdict.PASS, "the driver asks for no reset")
    detail = listed((f"the driver asks for {action!r} on GPU {index}" for index, action in asked.items()), 4)
    advice = "Reboot the node." if any("Reboot" in action for action in asked.values()) else _reset_advice(node)
    return Outcome(Verdict.FAIL, detail, f"{advice} If the request returns, have the node replaced.")


def pcie_width(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    return query_error(node, "basics") or check_widths(_pcie_links(node), cluster.cached(_widest))


def vitals(node: CheckedNode) -> list[Vitals]:
    return detail["vitals"] if (detail := node.deep["gpus"]) else []


def query_error(node: CheckedNode, query: str) -> Outcome | None:
    if (detail := node.deep["gpus"]) and (reason := detail["errors"].get(query)):
        return Outcome(
            Verdict.UNKNOWN,
            f"nvidia-smi did not answer the query: {reason}",
            "Compare with `nvidia-smi -q` on the node.",
        )
    return None


def _reset_advice(node: CheckedNode) -> str:
    return RESET[node.facts["gpus"]["vendor"] or "nvidia"]


def _model(node: CheckedNode) -> str | None:
    return next((gpu["name"] for gpu in node.facts["gpus"]["devices"]), None)


def _gpu_layout(node: CheckedNode) -> Hashable:
    return _model(node), len(node.facts["gpus"]["devices"]) > 1


def _common_gpu_counts(cluster: Cluster) -> dict[Hashable, int | None]:
    return most_common_by_kind((_model(node), len(node.facts["gpus"]["devices"])) for node in cluster.nodes)


def _common_nvlink_counts(cluster: Cluster) -> dict[Hashable, int | None]:
    return most_common_by_kind((_gpu_layout(node), gpu["nvlinks_up"]) for node in cluster.nodes for gpu in vitals(node))


def _common_xgmi_counts(cluster: Cluster) -> dict[Hashable, int | None]:
    return most_common_by_kind((_gpu_layout(node), gpu["xgmi_peers"]) for node in cluster.nodes for gpu in vitals(node))


def _has_ecc(node: CheckedNode) -> bool:
    return any(gpu["ecc_enabled"] for gpu in vitals(node))


def _pcie_links(node: CheckedNode) -> list[PcieLink]:
    model = _model(node)
    return [PcieLink(f"GPU {gpu['index']}", model, gpu["pcie_width"]) for gpu in vitals(node) if gpu["pcie_width"]]


def _widest(cluster: Cluster) -> ExpectedWidths:
    return widest(lanes for node in cluster.nodes for lanes in _pcie_links(node))
