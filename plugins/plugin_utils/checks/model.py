"""What a check is given and what it gives back."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from ...module_utils.probe.facts import Facts
from ..fabric import Node
from ..inventory.rails import Rail, all_ports, find_rails, port_name

Verdict = Literal["pass", "warn", "fail", "unknown"]
Value = TypeVar("Value", bound=Hashable)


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


@dataclass(frozen=True)
class Subject:
    """The node under judgement."""

    node: Node
    facts: Facts
    rails: list[Rail]  # the user's `ib_devices`, or else the compute fabric's ports, the faulty ones too
    gpu_indices: list[int] | None  # those that the job will use; None for the first `gpu_count`


class Cluster:
    """All the nodes. Each comparison with peers is worked out once, so judging takes linear time."""

    def __init__(self, facts: dict[str, Facts], nodes: list[Node], gpus: dict[str, list[int] | None]) -> None:
        rails = find_rails({node.name: facts[node.name] for node in nodes})
        self.subjects = [
            Subject(node, facts[node.name], _rails(node, facts[node.name], rails[node.name]), gpus.get(node.name))
            for node in nodes
        ]
        self._tallies: dict[Callable[[Subject], Any], Counter[Any]] = {}
        self._usual: dict[Callable[[Subject], Any], Any] = {}

    def tally(self, measure: Callable[[Subject], Value | None]) -> Counter[Value]:
        """How many nodes have each value. `measure` is the memo's key, so pass a named function, never a lambda."""
        if measure not in self._tallies:
            self._tallies[measure] = Counter(value for value in map(measure, self.subjects) if value is not None)
        return self._tallies[measure]

    def usual(self, measure: Callable[[Subject], Value | None]) -> Value | None:
        """The commonest value. Of two that are equally common, the greater is more likely the healthy one."""
        if measure not in self._usual:
            counts = self.tally(measure)
            self._usual[measure] = max(counts, key=lambda value: (counts[value], value), default=None)
        return self._usual[measure]


@dataclass(frozen=True)
class Check:
    name: str  # promised to users
    judge: Callable[[Subject, Cluster], Outcome | None]  # None where the check does not apply
    rdma: bool = False  # its failure harms only a job that crosses the RDMA fabric
    stops_launch: bool = True  # false where a job may still run, if badly
    nccl_only: bool = False  # of no concern to a job on CPUs


def _rails(node: Node, facts: Facts, found: list[Rail]) -> list[Rail]:
    if "ib_devices" not in node.stated:
        return found
    known = {port_name(rail.port): rail for rail in found}
    chosen = [port for port in all_ports(facts) if port_name(port) in node.ib_ports]
    return [known.get(port_name(port)) or Rail(port, None) for port in chosen]
