"""The quick checks before a start. Only what would break the job is a failure here."""

from dataclasses import replace

from ...module_utils.probe.facts import Facts
from ..topology.placement import NodePlacement
from .model import CheckedNode, Cluster, Finding
from .registry import CHECKS, judge


def preflight(
    facts: dict[str, Facts], nodes: list[NodePlacement], gpus: dict[str, list[int] | None], allow_busy_gpus: bool
) -> dict[str, list[Finding]]:
    """Each node's findings. `gpus` holds the indices that the job will use on each, or None for all."""
    checks = [check for check in CHECKS if not (allow_busy_gpus and check.name == "gpu_busy")]
    on_cpus = [check for check in checks if not check.nccl_only]
    cluster = Cluster(facts, nodes, gpus)
    findings = {}
    for subject in cluster.nodes:
        needs_rdma = len(nodes) > 1 and _has_gpus_and_adapters(subject)
        findings[subject.placement.name] = [
            finding if check.stops_launch and (needs_rdma or not check.rdma) else _softened(finding)
            for check, finding in judge(subject, cluster, checks if _uses_gpus(subject) else on_cpus)
        ]
    return findings


def check_rdma(facts: dict[str, Facts], nodes: list[NodePlacement]) -> dict[str, list[Finding]]:
    """The RDMA checks alone and with no job in view, so that any fault fails a node that has GPUs and adapters."""
    checks = [check for check in CHECKS if check.rdma]
    cluster = Cluster(facts, nodes, {})
    return {
        subject.placement.name: [
            finding if _has_gpus_and_adapters(subject) else _softened(finding)
            for _, finding in judge(subject, cluster, checks)
        ]
        for subject in cluster.nodes
    }


def _uses_gpus(subject: CheckedNode) -> bool:
    return subject.placement.gpu_count > 0 and subject.gpu_indices != []


def _has_gpus_and_adapters(subject: CheckedNode) -> bool:
    return _uses_gpus(subject) and bool(subject.facts["rdma"]["devices"])


def _softened(finding: Finding) -> Finding:
    return replace(finding, verdict="warn") if finding.verdict == "fail" else finding
