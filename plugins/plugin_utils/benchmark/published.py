"""Look up the all-reduce bus bandwidth, in GB/s, that healthy nodes reach. docs/benchmarks.md has the sources."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from .nodes import BenchmarkNode

# Below this size a healthy cluster reaches only a fraction of its bandwidth.
MIN_JUDGED_SIZE = 1 << 30
# What NCCL's ring gets out of a link: 46 GB/s of an NDR port's 50.
RING_EFFICIENCY = 0.92


class PublishedBandwidth(NamedTuple):
    pattern: str  # of the GPU's name, for boards of eight GPUs with NVSwitch or XGMI
    one_node: float  # without NVLS, which a healthy node may have switched off
    several_nodes: float | None


TABLE = (
    PublishedBandwidth(r"A100-SXM", 235, None),
    PublishedBandwidth(r"H100.*(SXM|HBM3)", 368, 368),
    PublishedBandwidth(r"\bH200$", 368, 350),
    PublishedBandwidth(r"\bB200$", 682, 350),
    PublishedBandwidth(r"MI3(00|25)X", 314, None),
)


def expected_busbw(group: Sequence[BenchmarkNode], size: int) -> float | None:
    """The lower of the published bandwidth and the rails' capacity. None for other boards, which PCIe limits."""
    first = group[0]
    published = next((row for row in TABLE if re.search(row.pattern, first.gpu_name)), None)
    if published is None or first.gpu_count != 8 or size < MIN_JUDGED_SIZE:
        return None
    if len(group) == 1:
        return published.one_node
    gbps = min(sum(rail.best_gbps or 0 for rail in list(node.rails.values())[:8]) for node in group)
    return min(gbps / 8 * RING_EFFICIENCY, published.several_nodes or published.one_node) or None
