"""Tells the ports of the compute fabric, its rails, from those for management and storage."""

from collections import defaultdict
from dataclasses import dataclass

from ...module_utils.probe.facts import Facts, Port
from ..text.names import natural_key


@dataclass(frozen=True)
class Rail:
    """A port that should carry the job's traffic, whether or not it can."""

    port: Port
    best_gbps: float | None  # the rate of the same port on the best of the nodes that are built alike


def port_name(port: Port) -> str:
    """As NCCL_IB_HCA spells it."""
    return f"{port['device']}:{port['number']}"


def all_ports(facts: Facts) -> list[Port]:
    ports = [port for device in facts["rdma"]["devices"] for port in device["ports"]]
    return sorted(ports, key=lambda port: natural_key(port_name(port)))


def is_active(port: Port) -> bool:
    return port["state"] == "ACTIVE"


def find_rails(facts: dict[str, Facts]) -> dict[str, list[Rail]]:
    """Each node's rails.

    A port that is down or slow on every node is taken for a spare or for storage. One that runs at full rate on any
    node of the same build is a rail on all of them, so that a fault shows as one.
    """
    builds = defaultdict(list)
    for name, own in facts.items():
        builds[tuple(port_name(port) for port in all_ports(own))].append(name)
    rails = {}
    for names in builds.values():
        ports = _compute_ports([facts[name] for name in names])
        best = _top_rate(ports)
        working = {port_name(port) for port in ports if is_active(port) and port["rate_gbps"] in (best, None)}
        unread = {port_name(port) for port in ports if port["state"] is None}
        wanted = (working or {port_name(port) for port in ports}) | unread
        for name in names:
            rails[name] = [Rail(port, best) for port in all_ports(facts[name]) if port_name(port) in wanted]
    return rails


def named_ports(facts: Facts, entries: list[str]) -> list[str]:
    """The ports that a user means by `ib_devices`. A bare device stands for its active ports, or else its first."""
    active = defaultdict(list)
    for port in filter(is_active, all_ports(facts)):
        active[port["device"]].append(port_name(port))
    names = [name for entry in entries for name in ([entry] if ":" in entry else active[entry] or [f"{entry}:1"])]
    return list(dict.fromkeys(names))


def _compute_ports(nodes: list[Facts]) -> list[Port]:
    """The InfiniBand ports of these nodes, unless their RoCE ports are both more and faster."""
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
    """Leaves out the Ethernet port of the default route, and a lone bond. Some RoCE fabrics bond every rail."""
    devices = facts["rdma"]["devices"]
    gateways = {interface["name"] for interface in facts["interfaces"] if interface["default_route"]}
    bonds = [device["name"] for device in devices if "bond" in device["name"]]
    management = {device["name"] for device in devices if gateways.intersection(device["interfaces"])}
    management.update(bonds if len(bonds) == 1 else ())
    return [port for port in all_ports(facts) if port["link_layer"] == "InfiniBand" or port["device"] not in management]


def _is_ethernet(port: Port) -> bool:
    return port["link_layer"] == "Ethernet"


def _top_rate(ports: list[Port]) -> float | None:
    """A port that is down still shows a rate."""
    return max((port["rate_gbps"] for port in ports if is_active(port) and port["rate_gbps"]), default=None)
