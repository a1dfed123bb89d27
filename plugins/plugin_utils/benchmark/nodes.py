"""The nodes of a benchmark, and which of them can be compared."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ...module_utils.benchmark.facts import BenchmarkFacts
from ...module_utils.benchmark.model import NcclTestsBuild, Participant, TestKind
from ..checks import gpus
from ..checks.model import Cluster, Outcome
from ..topology.placement import NodePlacement, place_nodes
from ..topology.rails import Rail, port_name


@dataclass
class BenchmarkNode:
    node: NodePlacement
    survey: BenchmarkFacts
    rails: dict[int, Rail]  # by their place in the usual node
    driver: Outcome | None  # a node whose driver fails shows no GPUs, and must not pass as a CPU node
    build: NcclTestsBuild | None = None
    unfit: dict[TestKind, str] = field(default_factory=dict)  # why a test cannot run here

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def gpu_name(self) -> str:
        devices = self.survey["facts"]["gpus"]["devices"]
        return devices[0]["name"] if devices and self.node.gpu_count else ""

    @property
    def sort(self) -> tuple[str, int, bool]:
        """Equal for nodes that should reach the same figures."""
        return self.gpu_name, self.node.gpu_count, bool(self.rails)

    @property
    def peer(self) -> Participant:
        return {
            "name": self.name,
            "address": self.node.fabric_address,
            "port": self.survey["port"],
            "interface": self.node.fabric_interface,
            "ranks": self.node.gpu_count or 1,
        }


def build_nodes(surveys: dict[str, BenchmarkFacts], given: dict[str, dict[str, Any]]) -> dict[str, BenchmarkNode]:
    facts = {name: survey["facts"] for name, survey in surveys.items()}
    cluster = Cluster(facts, place_nodes(facts, given) if facts else [], {})
    subjects = cluster.nodes
    layouts = Counter(tuple(port_name(rail.port) for rail in subject.rails) for subject in subjects)
    usual = max(layouts, key=lambda layout: (layouts[layout], len(layout)), default=())
    entrants = {}
    for subject in subjects:
        names = [port_name(rail.port) for rail in subject.rails]
        # A node that lacks an adapter must not shift its others onto the wrong rails, which may not be connected.
        places = [usual.index(name) for name in names] if set(names) <= set(usual) else range(len(names))
        rails = dict(zip(places, subject.rails, strict=True))
        name = subject.placement.name
        entrants[name] = BenchmarkNode(subject.placement, surveys[name], rails, gpus.driver(subject, cluster))
    return entrants


def group_by_hardware(entrants: Iterable[BenchmarkNode]) -> list[list[BenchmarkNode]]:
    groups = defaultdict(list)
    for entrant in entrants:
        groups[entrant.sort].append(entrant)
    return list(groups.values())
