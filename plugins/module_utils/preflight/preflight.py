"""Run the preflight checks before a launch. Only faults that would break the job are failures."""

from __future__ import annotations

from dataclasses import replace

from ..probe.facts import Facts
from ..topology.placement import NodePlacement
from .model import CheckedNode, Cluster, Finding, Verdict
from .registry import CHECKS, run_checks


def preflight(
    facts: dict[str, Facts],
    nodes: list[NodePlacement],
    gpus: dict[str, list[int] | None],
    allow_busy_gpus: bool,
    stop_command: str = "muster stop",
) -> dict[str, list[Finding]]:
    """Return each node's findings. `gpus` holds the GPU indices that the job uses on each node, or None for all."""
    checks = [check for check in CHECKS if not (allow_busy_gpus and check.name == "gpu_busy")]
    on_cpus = [check for check in checks if not check.nccl_only]
    cluster = Cluster(facts, nodes, gpus, stop_command)
    findings = {}
    for node in cluster.nodes:
        needs_rdma = len(nodes) > 1 and _has_gpus_and_adapters(node)
        findings[node.placement.name] = [
            finding if check.stops_launch and (needs_rdma or not check.rdma) else _fail_to_warn(finding)
            for check, finding in run_checks(node, cluster, checks if _uses_gpus(node) else on_cpus)
        ]
    return findings


def check_rdma(facts: dict[str, Facts], nodes: list[NodePlacement]) -> dict[str, list[Finding]]:
    """Run only the RDMA checks, for the ofed role. Any fault fails a node that has both GPUs and adapters."""
    checks = [check for check in CHECKS if check.rdma]
    cluster = Cluster(facts, nodes, {})
    return {
        node.placement.name: [
            finding if _has_gpus_and_adapters(node) else _fail_to_warn(finding)
            for __, finding in run_checks(node, cluster, checks)
        ]
        for node in cluster.nodes
    }


def _uses_gpus(node: CheckedNode) -> bool:
    return node.placement.gpu_count > 0 and node.gpu_indices != []


def _has_gpus_and_adapters(node: CheckedNode) -> bool:
    return _uses_gpus(node) and bool(node.facts["rdma"]["devices"])


def _fail_to_warn(finding: Finding) -> Finding:
    return replace(finding, verdict=Verdict.WARN) if finding.verdict == Verdict.FAIL else finding
