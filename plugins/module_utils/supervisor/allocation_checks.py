"""Judge the nodes of a Slurm allocation on node 0, before the workers start. Over SSH, the controller does this."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple, TypedDict

from ..common.names import listed
from ..common.run_model import Cause, CheckOptions, cause
from ..preflight.model import Finding, Verdict
from ..preflight.preflight import preflight
from ..probe.facts import Facts
from ..topology.placement import NodePlacement, place_nodes

REPORT = "check.json"
TORCH = "torch"  # the proof's name among the findings
BY_GPU = ("gpu_busy", "gpu_count", "gpu_partitions")  # these checks must know which GPUs are the job's
MAX_LINES = 8
# The preflight's advice, and what takes its place under Slurm.
REWORDED = {
    "with --limit": "with --exclude in launch_slurm_options",
    "set gpu_count to 0": "set launch_slurm_gpus to 0",
    ", choose other GPUs with launch_gpus,": ", tell the site's administrators,",
}


class ProofFailure(TypedDict):
    message: str
    blames_node: bool  # and not the build of torch


class NodeReport(TypedDict):
    facts: Facts
    gpus: list[int] | None  # the job's, as the probe counts them; None if they cannot be told from other jobs'
    is_finished: bool  # the proof too
    torch_error: ProofFailure | None


class AllocationVerdict(NamedTuple):
    cause: Cause | None
    faulty: list[str]  # the nodes to leave out, if other nodes are likely to do better
    warnings: list[str]
    expects_rdma: bool
    environments: dict[str, dict[str, str]]  # by node


def judge_allocation(reports: dict[str, NodeReport], options: CheckOptions) -> AllocationVerdict:
    facts = {name: _as_the_job_sees(report["facts"]) for name, report in reports.items()}
    given = {"ib_devices": options["ib_devices"]} if options["ib_devices"] is not None else {}
    nodes = place_nodes(facts, dict.fromkeys(facts, given), dict.fromkeys(facts, options["env"]), need_network=False)
    findings: dict[str, list[Finding]] = {name: [] for name in reports}
    if options["preflight"]:
        gpus = {name: report["gpus"] for name, report in reports.items()}
        has_gpus = any(each["gpus"]["devices"] for each in facts.values())
        for name, found in preflight(facts, nodes, gpus, options["allow_busy_gpus"]).items():
            skipped = ("ipoib_address", *(BY_GPU if gpus[name] is None else ()))  # Slurm's addresses are used
            findings[name] = [_under_slurm(each, has_gpus) for each in found if each.check not in skipped]
    for name, report in reports.items():
        if report["torch_error"]:
            findings[name].append(Finding(TORCH, Verdict.FAIL, report["torch_error"]["message"]))
        elif not report["is_finished"]:
            findings[name].append(Finding(TORCH, Verdict.WARN, "the proof that torch can use the GPUs did not finish"))
    failed = {name: [each for each in found if each.verdict == Verdict.FAIL] for name, found in findings.items()}
    failed = {name: found for name, found in failed.items() if found}
    return AllocationVerdict(
        cause=_cause(failed) if failed else None,
        faulty=list(failed) if _is_fault_of_nodes(failed, reports) else [],
        warnings=_lines(findings, Verdict.WARN, with_advice=True),
        expects_rdma=len(nodes) > 1 and all(node.expects_rdma for node in nodes),
        environments={node.name: _environment(node) for node in nodes},
    )


def _under_slurm(finding: Finding, has_gpus: bool) -> Finding:
    """`has_gpus` says that the probe finds GPUs on some node. Otherwise the job may have other accelerators."""
    if finding.check == "gpu_count" and finding.verdict != Verdict.PASS:
        verdict = Verdict.FAIL if has_gpus else Verdict.WARN
        return replace(finding, verdict=verdict, advice="Slurm counts more GPUs there. Tell the site's administrators.")
    advice = finding.advice or ""
    for words, instead in REWORDED.items():
        advice = advice.replace(words, instead)
    return replace(finding, advice=advice)


def _as_the_job_sees(facts: Facts) -> Facts:
    """The job has the variables that sbatch had. It gets none from this node's profile or the cloud's image."""
    settings = {name: setting for name, setting in facts["site"]["settings"].items() if setting["inherited"]}
    return {**facts, "site": {**facts["site"], "settings": settings, "warning": None}}


def _environment(node: NodePlacement) -> dict[str, str]:
    """NCCL's ports are left to the site, unless the user names them, or some cannot reach other nodes."""
    has_local_ports = any(port.node_local for port in node.fabric.detected.ports)
    return node.fabric.environment if "ib_devices" in node.overridden or has_local_ports else {}


def _is_fault_of_nodes(failed: dict[str, list[Finding]], reports: dict[str, NodeReport]) -> bool:
    """False if the rest of the partition would fail too."""
    if len(failed) < len(reports):
        return True
    if len(reports) > 1:
        return not set.intersection(*({each.check for each in found} for found in failed.values()))
    return all(error["blames_node"] for report in reports.values() if (error := report["torch_error"]))


def _cause(failed: dict[str, list[Finding]]) -> Cause:
    node, (first, *__) = next(iter(failed.items()))
    evidence = "\n".join(_lines(failed, Verdict.FAIL, with_advice=False))
    if first.check == TORCH:
        return cause("torch_check_failed", node, evidence, "Do as the evidence says, and run the job again.")
    return cause("preflight_failed", node, evidence, f"{first.advice} To start anyway, set launch_preflight=false.")


def _lines(findings: dict[str, list[Finding]], verdict: Verdict, with_advice: bool) -> list[str]:
    alike: dict[str, list[str]] = {}
    for name, found in findings.items():
        for each in found:
            if each.verdict == verdict:
                text = each.detail if each.detail.endswith(".") else f"{each.detail} ({each.check})."
                text += f" {each.advice}" if with_advice and each.advice else ""
                alike.setdefault(" ".join(text.split()), []).append(name)
    return [f"{listed(names)}: {text}" for text, names in alike.items()][:MAX_LINES]
