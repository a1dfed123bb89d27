"""Find the rails, the RDMA ports of the compute fabric, and choose the ones that go into NCCL_IB_HCA."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from ..common.names import natural_key
from ..probe.facts import Facts, Port


@dataclass(frozen=True)
class Rail:
    """A port of the compute fabric, whether it is healthy or not."""

    port: Port
    best_gbps: float | None  # the highest rail rate among nodes with the same ports


def port_name(port: Port) -> str:
    """Format a port as `device:number`, the syntax of NCCL_IB_HCA."""
    return f"{port['device']}:{port['number']}"


def all_ports(facts: Facts) -> list[Port]:
    ports = [port for device in facts["rdma"]["devices"] for port in device["ports"]]
    return sorted(ports, key=lambda port: natural_key(port_name(port)))


def is_active(port: Port) -> bool:
    return port["state"] == "ACTIVE"


def find_rails(facts: dict[str, Facts]) -> dict[str, list[Rail]]:
    """Return each node's rails, leaving out management and storage ports.

    A port that is down or slow on every node counts as a spare or as storage. If it runs at full rate on any node with
    the same ports, it is a rail on all of them, so that the checks can report the nodes where it is faulty.
    """
    nodes_by_ports = defaultdict(list)
    for name, node_facts in facts.items():
        nodes_by_ports[tuple(port_name(port) for port in all_ports(node_facts))].append(name)
    rails = {}
    for names in nodes_by_ports.values():
        ports = _compute_ports([facts[name] for name in names])
        best = _top_rate(ports)
        working = {port_name(port) for port in ports if is_active(port) and port["rate_gbps"] in (best, None)}
        unread = {port_name(port) for port in ports if port["state"] is None}
        wanted = (working or {port_name(port) for port in ports}) | unread
        for name in names:
            rails[name] = [Rail(port, best) for port in all_ports(facts[name]) if port_name(port) in wanted]
    return rails


def choose_nccl_ib_hca(facts: Facts, rails: list[Rail], ib_devices: list[str] | None) -> list[str]:
    """Choose a node's ports for NCCL_IB_HCA: the user's `ib_devices` if set, or else its active rails."""
    if ib_devices is not None:
        return _named_ports(facts, ib_devices)
    return [port_name(rail.port) for rail in rails if is_active(rail.port)]


def _named_ports(facts: Facts, entries: list[str]) -> list[str]:
    """Resolve `ib_devices` to ports. A device without a port number means its active ports, or else port 1."""
    active = defaultdict(list)
    for port in filter(is_active, all_ports(facts)):
        active[port["device"]].append(port_name(port))
    names = [name for entry in entries for name in ([entry] if ":" in entry else active[entry] or [f"{entry}:1"])]
    return list(dict.fromkeys(names))


def _compute_ports(nodes: list[Facts]) -> list[Port]:
    """Return the nodes' InfiniBand ports, or their RoCE ports if those are both more numerous and faster."""
    ports = [port for facts in nodes for port in _without_management(facts)]
    ethernet_names = {port_name(port) for facts in nodes for port in all_ports(facts) if _is_ethernet(port)}
    infiniband = [port for port in ports if port["link_layer"] == "InfiniBand" or port_name(port) not in ethernet_names]
    roce = [port for port in ports if _is_ethernet(port) and is_active(port)]
    rate = _top_rate(roce)
    fastest = [port for port in roce if port["rate_gbps"] == rate]
    if not infiniband or (len(fastest) > len(infiniband) and (rate or 0) > (_top_rate(infiniband) or 0)):
        return roce
    return infiniband


def _without_management(facts: Facts) -> list[Port]:
    """Drop the Ethernet port with the default route, and a single bond. Several bonds may be RoCE rails."""
    devices = facts["rdma"]["devices"]
    gateways = {interface["name"] for interface in facts["interfaces"] if interface["default_route"]}
    bonds = [device["name"] for device in devices if "bond" in device["name"]]
    management = {device["name"] for device in devices if gateways.intersection(device["interfaces"])}
    management.update(bonds if len(bonds) == 1 else ())
    return [port for port in all_ports(facts) if port["link_layer"] == "InfiniBand" or port["device"] not in management]


def _is_ethernet(port: Port) -> bool:
    return port["link_layer"] == "Ethernet"


def _top_rate(ports: list[Port]) -> float | None:
    """Return the highest rate of the active ports. A port that is down still reports a rate."""
    return max((port["rate_gbps"] for port in ports if is_active(port) and port["rate_gbps"]), default=None)
