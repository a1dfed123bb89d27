"""Types for the input and the result of a check."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ..common.run_model import StoredEnum
from ..probe.deep.facts import Deep
from ..probe.facts import Facts
from ..topology.placement import NodePlacement
from ..topology.rails import Rail
from .node_data import NodeHealthData

Value = TypeVar("Value", bound=Hashable)
Summary = TypeVar("Summary")


class Verdict(StoredEnum):
    """The result of a check. The values are stored in reports."""

    PASS = "pass"
    WARN = "warn"
    FAIL = "fail"
    UNKNOWN = "unknown"  # the evidence could not be read, which never counts as a pass


@dataclass(frozen=True)
class Finding:
    check: str
    verdict: Verdict
    detail: str
    advice: str | None = None


@dataclass(frozen=True)
class Outcome:
    """A check's result. With the check's name added, it becomes a Finding."""

    verdict: Verdict
    detail: str
    advice: str | None = None

    def of(self, check: str) -> Finding:
        return Finding(check, self.verdict, self.detail, self.advice)


@dataclass(frozen=True)
class CheckedNode:
    """Everything that a check knows about one node."""

    placement: NodePlacement
    facts: Facts
    gpu_indices: list[int] | None  # those that the job will use; None for the first `gpu_count`
    # Only health checks get the remaining fields.
    expected: Mapping[str, Any] = field(default_factory=dict)  # thresholds and expectations, by check
    cables: Mapping[str, str] = field(default_factory=dict)  # the switch port at the far end, by port
    collected: NodeHealthData | None = None

    @property
    def rails(self) -> list[Rail]:
        """The ports of the job's fabric, with the faulty ones."""
        return self.placement.fabric.rails

    @property
    def health_data(self) -> NodeHealthData:
        if not self.collected:
            raise AssertionError("only health checks have this data")
        return self.collected

    @property
    def deep(self) -> Deep:
        return self.health_data.deep


class Cluster:
    """All nodes being checked. Statistics over peers are cached, so that checking takes linear time."""

    def __init__(
        self,
        facts: dict[str, Facts],
        nodes: list[NodePlacement],
        gpus: dict[str, list[int] | None],
        stop_command: str = "muster stop",
    ) -> None:
        self.stop_command = stop_command  # as the user would type it
        self.nodes = [CheckedNode(node, facts[node.name], gpus.get(node.name)) for node in nodes]
        self._tallies: dict[Callable[[CheckedNode], Any], Counter[Any]] = {}
        self._most_common: dict[Callable[[CheckedNode], Any], Any] = {}
        self._summaries: dict[Callable[[Cluster], Any], Any] = {}

    def cached(self, summarise: Callable[[Cluster], Summary]) -> Summary:
        """Return `summarise(self)`, computed once. The function is the cache key, so do not pass a lambda."""
        if summarise not in self._summaries:
            self._summaries[summarise] = summarise(self)
        return self._summaries[summarise]

    def count_by(self, measure: Callable[[CheckedNode], Value | None]) -> Counter[Value]:
        """Count the nodes by their value of `measure`. The function is the cache key, so do not pass a lambda."""
        if measure not in self._tallies:
            self._tallies[measure] = Counter(value for value in map(measure, self.nodes) if value is not None)
        return self._tallies[measure]

    def most_common(self, measure: Callable[[CheckedNode], Value | None]) -> Value | None:
        """Return the most common value of `measure` among the nodes."""
        if measure not in self._most_common:
            self._most_common[measure] = most_common_value(self.count_by(measure))
        return self._most_common[measure]


def most_common_value(counts: Counter[Value]) -> Value | None:
    """Return the most common value. A tie goes to the greater one, which is more likely the healthy one."""
    return max(counts, key=lambda value: (counts[value], value), default=None)


def most_common_by_kind(pairs: Iterable[tuple[Hashable, Value | None]]) -> dict[Hashable, Value | None]:
    """Return the most common value for each kind of part, such as each GPU model."""
    counts: dict[Hashable, Counter[Value]] = defaultdict(Counter)
    for kind, value in pairs:
        if value is not None:
            counts[kind][value] += 1
    return {kind: most_common_value(values) for kind, values in counts.items()}


@dataclass(frozen=True)
class Check:
    name: str  # public: users select checks by name
    function: Callable[[CheckedNode, Cluster], Outcome | None]  # None where the check does not apply
    rdma: bool = False  # a failure affects only jobs that use the RDMA fabric
    stops_launch: bool = True  # false if a job can still run, though more slowly
    nccl_only: bool = False  # skipped for jobs on CPUs
