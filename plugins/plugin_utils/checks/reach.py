"""Check TCP connectivity between neighbouring nodes over the fabric, and find the node at fault."""

import ipaddress
from collections import defaultdict
from collections.abc import Sequence
from typing import TypeVar

from ...module_utils.common.names import listed
from ...module_utils.preflight.model import CheckedNode, Cluster, Outcome, Verdict

Item = TypeVar("Item")
ADVICE = "Look at the interface with `ip address`, then at firewalls, the partition and the switch port."


def neighbours_of(index: int, ring: Sequence[Item]) -> list[Item]:
    """Return the next two nodes in the ring. Each node is then on four paths, so two bad peers cannot fail it."""
    return [ring[(index + step) % len(ring)] for step in (1, 2) if step < len(ring)]


def fabric_reach(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    data, name = node.health_data, node.placement.name
    if data.address and not _holds_address(node):
        advice = "Bring the interface up or correct fabric_address. If the inventory is cached, add --flush-cache."
        return Outcome(
            Verdict.FAIL, f"the inventory gives it the address {data.address}, which it does not have", advice
        )
    paths = cluster.cached(_paths)
    if not (node_paths := paths.get(name)):
        if data.network_error:
            return Outcome(
                Verdict.WARN, data.network_error, "A job on all these nodes cannot start until that is fixed."
            )
        if data.neighbours:
            return Outcome(
                Verdict.UNKNOWN, "none of its neighbours could take part", "Run again without the failed nodes."
            )
        return None
    broken = {peer: error for peer, error in node_paths.items() if error}
    if len(broken) == len(node_paths):
        detail = f"no path between {data.address} and {listed(broken)}: {next(iter(broken.values()))}"
        if all(_is_cut_off(paths[peer]) for peer in broken):
            detail += "; either end may be at fault"
        return Outcome(Verdict.FAIL, detail, ADVICE)
    if split := [peer for peer in broken if not _is_cut_off(paths[peer])]:
        detail = f"no path to {listed(split)} ({broken[split[0]]}), though each reaches other nodes"
        return Outcome(Verdict.FAIL, detail, f"The fabric is split, and either side may be at fault. {ADVICE}")
    return Outcome(Verdict.PASS, "its neighbours answer over the fabric")


def _paths(cluster: Cluster) -> dict[str, dict[str, str | None]]:
    """Return the connection error, or None, between each node and each peer, in either direction."""
    addressed = {
        node.placement.name: node for node in cluster.nodes if node.health_data.address and _holds_address(node)
    }
    paths: dict[str, dict[str, str | None]] = defaultdict(dict)
    for name, node in addressed.items():
        for peer, error in node.health_data.neighbours.items():
            if peer in addressed:
                paths[name][peer] = paths[peer][name] = paths[name].get(peer) or error
    return paths


def _is_cut_off(paths: dict[str, str | None]) -> bool:
    return all(paths.values())


def _holds_address(node: CheckedNode) -> bool:
    address = node.health_data.address or ""
    held = (text.partition("/")[0] for interface in node.facts["interfaces"] for text in interface["addresses"])
    return address in held or ipaddress.ip_address(address).is_loopback
