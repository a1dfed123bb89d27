"""What a check is given and what it gives back."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from ...module_utils.probe.deep.facts import Deep
from ...module_utils.probe.facts import Facts
from ..topology.placement import NodePlacement
from ..topology.rails import Rail, all_ports, find_rails, port_name
from .node_data import NodeHealthData

Verdict = Literal["pass", "warn", "fail", "unknown"]
Value = TypeVar("Value", bound=Hashable)
Summary = TypeVar("Summary")


@dataclass(frozen=True)
class Finding:
    check: str
    verdict: Verdict
    detail: str
    advice: str | None = None


@dataclass(frozen=True)
class Outcome:
    """A finding before it is given its check's name."""

    verdict: Verdict
    detail: str
    advice: str | None = None

    def of(self, check: str) -> Finding:
        return Finding(check, self.verdict, self.detail, self.advice)


@dataclass(frozen=True)
class CheckedNode:
    """The node under judgement."""

    placement: NodePlacement
    facts: Facts
    rails: list[Rail]  # the user's `ib_devices`, or else the compute fabric's ports, the faulty ones too
    gpu_indices: list[int] | None  # those that the job will use; None for the first `gpu_count`
    # The rest is for health checks. A launch leaves it empty.
    wanted: Mapping[str, Any] = field(default_factory=dict)  # thresholds and expectations, by check
    cables: Mapping[str, str] = field(default_factory=dict)  # the switch port at the far end, by port
    examined: NodeHealthData | None = None

    @property
    def health_data(self) -> NodeHealthData:
        assert self.examined, "only health checks may ask"
        return self.examined

    @property
    def deep(self) -> Deep:
        return self.health_data.deep


class Cluster:
    """All the nodes. Each comparison with peers is worked out once, so judging takes linear time."""

    def __init__(self, facts: dict[str, Facts], nodes: list[NodePlacement], gpus: dict[str, list[int] | None]) -> None:
        rails = find_rails({node.name: facts[node.name] for node in nodes})
        self.nodes = [
            CheckedNode(node, facts[node.name], _rails(node, facts[node.name], rails[node.name]), gpus.get(node.name))
            for node in nodes
        ]
        self._tallies: dict[Callable[[CheckedNode], Any], Counter[Any]] = {}
        self._usual: dict[Callable[[CheckedNode], Any], Any] = {}
        self._summaries: dict[Callable[[Cluster], Any], Any] = {}

    def once(self, summarise: Callable[["Cluster"], Summary]) -> Summary:
        """What a named function makes of all the nodes."""
        if summarise not in self._summaries:
            self._summaries[summarise] = summarise(self)
        return self._summaries[summarise]

    def tally(self, measure: Callable[[CheckedNode], Value | None]) -> Counter[Value]:
        """How many nodes have each value. `measure` is the memo's key, so pass a named function, never a lambda."""
        if measure not in self._tallies:
            self._tallies[measure] = Counter(value for value in map(measure, self.nodes) if value is not None)
        return self._tallies[measure]

    def usual(self, measure: Callable[[CheckedNode], Value | None]) -> Value | None:
        if measure not in self._usual:
            self._usual[measure] = commonest(self.tally(measure))
        return self._usual[measure]


def commonest(counts: Counter[Value]) -> Value | None:
    """Of two values that are equally common, the greater is more likely the healthy one."""
    return max(counts, key=lambda value: (counts[value], value), default=None)


def usual_by_kind(pairs: Iterable[tuple[Hashable, Value | None]]) -> dict[Hashable, Value | None]:
    """The commonest value of each kind of part, so that a part is compared only with its like."""
    counts: dict[Hashable, Counter[Value]] = defaultdict(Counter)
    for kind, value in pairs:
        if value is not None:
            counts[kind][value] += 1
    return {kind: commonest(own) for kind, own in counts.items()}


@dataclass(frozen=True)
class Check:
    name: str  # promised to users
    judge: Callable[[CheckedNode, Cluster], Outcome | None]  # None where the check does not apply
    rdma: bool = False  # its failure harms only a job that crosses the RDMA fabric
    stops_launch: bool = True  # false where a job may still run, if badly
    nccl_only: bool = False  # of no concern to a job on CPUs


def _rails(node: NodePlacement, facts: Facts, found: list[Rail]) -> list[Rail]:
    if "ib_devices" not in node.overridden:
        return found
    known = {port_name(rail.port): rail for rail in found}
    chosen = [port for port in all_ports(facts) if port_name(port) in node.ib_ports]
    return [known.get(port_name(port)) or Rail(port, None) for port in chosen]
