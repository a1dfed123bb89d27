"""Find the rails, the RDMA ports of the compute fabric, and give a reason for each port that is left out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from ..common.names import listed, natural_key
from ..probe.facts import Adapter, Facts, Port

INFINIBAND, ROCE, EFA = "InfiniBand", "RoCE", "EFA"
NODE_LOCAL = {
    "nvswitch": "manages the node's NVSwitches, and leads to no other node",
    "accelerated_networking": "only speeds up the VM's Ethernet, and has no RDMA to other VMs",
}
UNCONFIGURED = ("INIT", "ARMED")  # the link is up, but no subnet manager has configured the port


@dataclass(frozen=True)
class Rail:
    """A port of the compute fabric, whether it is healthy or not."""

    port: Port
    best_gbps: float | None  # the highest rail rate among nodes with the same ports


@dataclass(frozen=True)
class PortSummary:
    """The ports of one name on nodes with the same ports. The best state counts, so that a faulty port stays a rail."""

    name: str
    kind: str
    active: bool
    linked: bool  # active, or waiting for a subnet manager
    unread: bool
    gbps: float  # 0 if unknown
    has_address: bool
    gpu_switch: str | None
    management: bool  # it has the default route, or is the node's only bond
    node_local: str | None


@dataclass
class DetectedFabric:
    """The result for one group of nodes with the same ports."""

    ports: list[PortSummary]
    taken: list[PortSummary] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)  # the reason, by port
    doubt: str | None = None  # why NCCL should choose for itself
    rivals: list[PortSummary] = field(default_factory=list)  # slower ports that may be the fabric all the same

    def leave_out(self, unwanted: Callable[[PortSummary], object], reason: Callable[[PortSummary], str]) -> None:
        self.left_out |= {port.name: reason(port) for port in self.taken if unwanted(port)}
        self.taken = [port for port in self.taken if port.name not in self.left_out]

    @property
    def best_gbps(self) -> float | None:
        return max((port.gbps for port in self.taken), default=0) or None


def port_name(port: Port) -> str:
    """Format a port as `device:number`, the syntax of NCCL_IB_HCA."""
    return f"{port['device']}:{port['number']}"


def all_ports(facts: Facts) -> list[Port]:
    ports = [port for device in facts["rdma"]["devices"] for port in device["ports"]]
    return sorted(ports, key=lambda port: natural_key(port_name(port)))


def is_active(port: Port) -> bool:
    return port["state"] == "ACTIVE"


def detect_fabrics(facts: dict[str, Facts]) -> dict[str, DetectedFabric]:
    """Return each node's compute fabric. Nodes with the same port names are judged together."""
    nodes_by_ports = defaultdict(list)
    for name, node_facts in facts.items():
        nodes_by_ports[tuple(port_name(port) for port in all_ports(node_facts))].append(name)
    fabrics: dict[str, DetectedFabric] = {}
    for port_names, names in nodes_by_ports.items():
        fabrics |= dict.fromkeys(names, _detect(_summaries(port_names, [facts[name] for name in names])))
    return fabrics


def _detect(ports: list[PortSummary]) -> DetectedFabric:
    fabric = DetectedFabric(ports, taken=list(ports))
    fabric.leave_out(lambda port: port.node_local, lambda port: NODE_LOCAL[str(port.node_local)])
    fabric.leave_out(lambda port: not (port.linked or port.unread), lambda port: "has no link on any node")
    candidates = fabric.taken
    working = [port for port in candidates if port.has_address and (port.active or port.unread)]
    usual = _best_of(working)
    # A dead or unfinished fabric must not hide behind a storage or front-end port that works.
    waiting = _best_of([port for port in candidates if port.linked and not port.active])
    unaddressed = _best_of([port for port in candidates if port.active and not port.has_address])
    chosen = usual
    if _total(waiting.taken) > _total(usual.taken) or (waiting.taken and not usual.taken):
        chosen = waiting
    elif _total(unaddressed.taken) > _total(usual.taken) and len(unaddressed.taken) > len(usual.taken):
        chosen = unaddressed
        fabric.doubt = f"{_names(chosen.taken)} have the most bandwidth, but no IP address"
    fabric.left_out |= chosen.left_out
    fabric.leave_out(lambda port: port not in chosen.taken, lambda port: chosen.left_out.get(port.name) or _idle(port))
    if chosen is usual:
        for rate in sorted({port.gbps for port in working if 0 < port.gbps < (fabric.best_gbps or 0)}):
            slower = _best_of([port for port in working if port.gbps == rate]).taken
            if evidence := _evidence_for(slower, fabric.taken):
                fabric.rivals = slower
                fabric.doubt = f"{_names(fabric.taken)} would be the fastest, but {_names(slower)} {evidence}"
    return fabric


def _evidence_for(slower: list[PortSummary], fastest: list[PortSummary]) -> str | None:
    """Return why the slower ports may be the compute fabric, and the fastest ones for storage or management."""
    if _total(slower) >= _total(fastest):
        return f"carry {_total(slower):g} Gb/s against {_total(fastest):g}"
    if sum(bool(port.gpu_switch) for port in slower) > len(fastest) and not any(port.gpu_switch for port in fastest):
        return "lie beside the GPUs"
    if slower[0].kind == INFINIBAND and all(port.management for port in fastest):
        return "would be a network apart from the management network"
    return None


def _best_of(ports: list[PortSummary]) -> DetectedFabric:
    """Keep the fastest ports. Among equally fast ones, keep those that look most like a compute fabric."""
    fabric = DetectedFabric(ports, taken=list(ports))
    top = fabric.best_gbps or 0
    fabric.leave_out(
        lambda port: 0 < port.gbps < top, lambda port: f"runs at {port.gbps:g} Gb/s, and others at {top:g}"
    )
    by_kind = defaultdict(list)
    for port in fabric.taken:
        by_kind[port.kind].append(port)
    far = {port.name for group in by_kind.values() for port in _far_from_gpus(group)}
    fabric.leave_out(lambda port: port.name in far, lambda port: "shares no PCIe switch with a GPU, as the others do")

    def rank(kind: str) -> tuple[int, int, bool]:
        group = [port for port in fabric.taken if port.kind == kind]
        return len(group), sum(bool(port.gpu_switch) for port in group), kind != ROCE

    best = max(by_kind, key=rank, default=None)
    fabric.leave_out(lambda port: port.kind != best, lambda port: f"is {port.kind}, and the {best} ports carry no less")
    # Rails come in powers of two. One of them may get a default route, as from a router's advertisement.
    others = sum(not port.management for port in fabric.taken)
    if _is_power_of_two(others) and not _is_power_of_two(len(fabric.taken)):
        fabric.leave_out(lambda port: port.management, lambda port: "is for management, beside a full set of rails")
    return fabric


def _far_from_gpus(ports: list[PortSummary]) -> list[PortSummary]:
    """Return the storage ports, unless they would be more than the ports beside the GPUs."""
    far = [port for port in ports if not port.gpu_switch]
    return far if 2 * len(far) <= len(ports) else []


def _idle(port: PortSummary) -> str:
    if not (port.active or port.unread):
        return "is Initializing on every node"
    return "carries less than the fabric that is not ready" if port.has_address else "has no IP address on any node"


def _total(ports: list[PortSummary]) -> float:
    return sum(port.gbps for port in ports)


def _names(ports: list[PortSummary]) -> str:
    return listed((port.name for port in ports), 3)


def _is_power_of_two(count: int) -> bool:
    return count > 0 and not count & (count - 1)


def _summaries(names: tuple[str, ...], nodes: list[Facts]) -> list[PortSummary]:
    seen: dict[str, list[tuple[Port, Adapter, bool]]] = defaultdict(list)
    for facts in nodes:
        management = _management_adapters(facts)
        for adapter in facts["rdma"]["devices"]:
            for port in adapter["ports"]:
                seen[port_name(port)].append((port, adapter, adapter["name"] in management))
    return [_summary(name, seen[name]) for name in names]


def _summary(name: str, seen: list[tuple[Port, Adapter, bool]]) -> PortSummary:
    ports, adapters = [row[0] for row in seen], [row[1] for row in seen]
    active = list(filter(is_active, ports))
    linked = active or [port for port in ports if port["state"] in UNCONFIGURED]  # a port that is down has a rate too
    layers = {port["link_layer"] for port in ports}
    kind = ROCE if "Ethernet" in layers and INFINIBAND not in layers else INFINIBAND
    local = [adapter["node_local"] for adapter in adapters]
    return PortSummary(
        name=name,
        kind=EFA if adapters[0]["driver"] == "efa" else kind,
        active=bool(active),
        linked=bool(linked),
        unread=any(port["state"] is None for port in ports),
        gbps=max((port["rate_gbps"] or 0 for port in linked), default=0),
        has_address=any(port["has_address"] is not False for port in active or ports),
        gpu_switch=next(filter(None, (adapter["gpu_switch"] for adapter in adapters)), None),
        management=kind == ROCE and any(row[2] for row in seen),
        node_local=next(filter(None, local), None),
    )


def _management_adapters(facts: Facts) -> set[str]:
    """Return the adapter under the default route, and a single bond. Several bonds may be rails."""
    devices = facts["rdma"]["devices"]
    gateways = {interface["name"] for interface in facts["interfaces"] if interface["default_route"]}
    bonds = [device["name"] for device in devices if "bond" in device["name"]]
    names = {device["name"] for device in devices if gateways & {*device["interfaces"], *device["upper_interfaces"]}}
    return names.union(bonds if len(bonds) == 1 else ())
