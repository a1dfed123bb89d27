"""The bus bandwidth, in GB/s, of healthy nodes in an all-reduce. docs/benchmarks.md has the sources."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from .nodes import BenchmarkNode

# Below this size the same healthy cluster gives a fraction of its figure.
SMALLEST_JUDGED = 1 << 30
# What NCCL's ring gets out of a link: 46 GB/s of an NDR port's 50.
RING_EFFICIENCY = 0.92


class PublishedBandwidth(NamedTuple):
    pattern: str  # of nvidia-smi's name, for boards of eight GPUs with NVSwitch
    one_node: float  # without NVLS, which a healthy node may have switched off
    several_nodes: float | None


TABLE = (
    PublishedBandwidth(r"A100-SXM", 235, None),
    PublishedBandwidth(r"H100.*(SXM|HBM3)", 368, 368),
    PublishedBandwidth(r"\bH200$", 368, 350),
    PublishedBandwidth(r"\bB200$", 682, 350),
)


def expected_busbw(group: Sequence[BenchmarkNode], size: int) -> float | None:
    """The lower of the published figure and what the rails carry. None for other boards, where PCIe sets the pace."""
    first = group[0]
    known = next((row for row in TABLE if re.search(row.pattern, first.gpu_name)), None)
    if known is None or first.node.gpu_count != 8 or size < SMALLEST_JUDGED:
        return None
    if len(group) == 1:
        return known.one_node
    gbps = min(sum(rail.best_gbps or 0 for rail in list(each.rails.values())[:8]) for each in group)
    return min(gbps / 8 * RING_EFFICIENCY, known.several_nodes or known.one_node) or None
