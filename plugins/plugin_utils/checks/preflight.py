"""The quick checks before a start. Only what would break the job is a failure here."""

from collections.abc import Sequence
from dataclasses import replace

from ...module_utils.probe.facts import Facts
from ..fabric import Node
from .model import Check, Cluster, Finding, Subject
from .registry import CHECKS, judge

__all__ = ["Finding", "check_rdma", "preflight"]


def preflight(
    facts: dict[str, Facts], nodes: list[Node], gpus: dict[str, list[int] | None], allow_busy_gpus: bool
) -> dict[str, list[Finding]]:
    """Each node's findings. `gpus` holds the indices that the job will use on each, or None for all."""
    checks = [check for check in CHECKS if not (allow_busy_gpus and check.name == "gpu_busy")]
    cluster = Cluster(facts, nodes, gpus)
    return {subject.node.name: _findings(subject, cluster, checks, len(nodes) > 1) for subject in cluster.subjects}


def check_rdma(facts: dict[str, Facts], nodes: list[Node]) -> dict[str, list[Finding]]:
    """The RDMA checks alone, judged as for a job across nodes even if only one is looked at."""
    checks = [check for check in CHECKS if check.rdma]
    cluster = Cluster(facts, nodes, {})
    return {subject.node.name: _findings(subject, cluster, checks, True) for subject in cluster.subjects}


def _findings(subject: Subject, cluster: Cluster, checks: Sequence[Check], across_nodes: bool) -> list[Finding]:
    has_gpus = subject.node.gpu_count > 0 and subject.gpu_indices != []
    needs_rdma = across_nodes and has_gpus and bool(subject.facts["rdma"]["devices"])
    findings = []
    for check, finding in judge(subject, cluster, checks):
        harmless = not check.stops_launch or (check.rdma and not needs_rdma)
        findings.append(replace(finding, verdict="warn") if finding.verdict == "fail" and harmless else finding)
    return findings
