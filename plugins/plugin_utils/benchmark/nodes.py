"""Describe the nodes of a benchmark, and group those whose hardware is comparable."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...module_utils.benchmark.facts import BenchmarkFacts
from ...module_utils.benchmark.model import NcclTestsBuild, Participant, TestKind
from ...module_utils.preflight import gpus
from ...module_utils.preflight.model import Cluster, Outcome
from ...module_utils.topology.placement import NodePlacement, place_nodes
from ...module_utils.topology.rails import EFA, Rail, port_name


class HardwareClass(NamedTuple):
    """Equal for nodes that should reach the same bandwidth."""

    gpu_name: str
    gpu_count: int
    has_rails: bool


@dataclass
class BenchmarkNode:
    placement: NodePlacement
    facts: BenchmarkFacts
    rails: dict[int, Rail]  # by rail index in the most common layout
    driver: Outcome | None  # a node whose driver fails shows no GPUs, and must not pass as a CPU node
    build: NcclTestsBuild | None = None
    unavailable: dict[TestKind, str] = field(default_factory=dict)  # why a kind of test cannot run here

    @property
    def name(self) -> str:
        return self.placement.name

    @property
    def gpu_count(self) -> int:
        return self.placement.gpu_count

    @property
    def gpu_name(self) -> str:
        devices = self.facts["probe"]["gpus"]["devices"]
        return devices[0]["name"] if devices and self.gpu_count else ""

    @property
    def has_cuda(self) -> bool:
        return self.gpu_count > 0 and self.facts["probe"]["gpus"]["vendor"] != "amd"

    @property
    def has_efa(self) -> bool:
        return self.placement.fabric.kind == EFA

    @property
    def hardware(self) -> HardwareClass:
        return HardwareClass(self.gpu_name, self.gpu_count, has_rails=bool(self.rails))

    @property
    def participant(self) -> Participant:
        return {
            "name": self.name,
            "address": self.placement.fabric_address,
            "port": self.facts["port"],
            "interface": self.placement.fabric_interface,
            "ranks": self.gpu_count or 1,
        }


def build_nodes(
    facts: dict[str, BenchmarkFacts],
    host_vars: dict[str, dict[str, Any]],
    env: dict[str, dict[str, str]] | None = None,
    *,
    need_network: bool = True,
) -> dict[str, BenchmarkNode]:
    probed = {name: node_facts["probe"] for name, node_facts in facts.items()}
    cluster = Cluster(probed, place_nodes(probed, host_vars, env, need_network=need_network) if probed else [], {})
    layouts = Counter(tuple(port_name(rail.port) for rail in checked.rails) for checked in cluster.nodes)
    common_layout = max(layouts, key=lambda layout: (layouts[layout], len(layout)), default=())
    nodes = {}
    for checked in cluster.nodes:
        ports = [port_name(rail.port) for rail in checked.rails]
        # A missing adapter must not shift the node's other ports onto the wrong rails, which may not be connected.
        indices = map(common_layout.index, ports) if set(ports) <= set(common_layout) else range(len(ports))
        nodes[checked.placement.name] = BenchmarkNode(
            placement=checked.placement,
            facts=facts[checked.placement.name],
            rails=dict(zip(indices, checked.rails, strict=True)),
            driver=gpus.driver(checked, cluster),
        )
    return nodes


def group_by_hardware(nodes: Iterable[BenchmarkNode]) -> list[list[str]]:
    groups = defaultdict(list)
    for node in nodes:
        groups[node.hardware].append(node.name)
    return list(groups.values())
