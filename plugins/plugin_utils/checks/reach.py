"""Whether each node reaches its neighbours over the fabric, and whose fault it is if not."""

import ipaddress
from collections import defaultdict
from collections.abc import Sequence
from typing import TypeVar

from ..text.names import listed
from .model import CheckedNode, Cluster, Outcome

Item = TypeVar("Item")
ADVICE = "Look at the interface with `ip address`, then at firewalls, the partition and the switch port."


def neighbours_of(index: int, ring: Sequence[Item]) -> list[Item]:
    """The next two. With the two that try it, a node has four witnesses, so two bad ones cannot frame it."""
    return [ring[(index + step) % len(ring)] for step in (1, 2) if step < len(ring)]


def fabric_reach(subject: CheckedNode, cluster: Cluster) -> Outcome | None:
    reading, name = subject.health_data, subject.placement.name
    if reading.address and not _holds_address(subject):
        advice = "Bring the interface up or correct fabric_address. If the inventory is cached, add --flush-cache."
        return Outcome("fail", f"the inventory gives it the address {reading.address}, which it does not have", advice)
    paths = cluster.once(_paths)
    if not (own := paths.get(name)):
        if reading.unplaced:
            return Outcome("warn", reading.unplaced, "A job on all these nodes cannot start until that is mended.")
        if reading.neighbours:
            return Outcome("unknown", "none of its neighbours could take part", "Run again without the failed nodes.")
        return None
    broken = {peer: error for peer, error in own.items() if error}
    if len(broken) == len(own):
        detail = f"no path between {reading.address} and {listed(broken)}: {next(iter(broken.values()))}"
        if all(_is_cut_off(paths[peer]) for peer in broken):
            detail += "; either end may be at fault"
        return Outcome("fail", detail, ADVICE)
    if split := [peer for peer in broken if not _is_cut_off(paths[peer])]:
        detail = f"no path to {listed(split)} ({broken[split[0]]}), though each reaches other nodes"
        return Outcome("fail", detail, f"The fabric is split, and either side may be at fault. {ADVICE}")
    return Outcome("pass", "its neighbours answer over the fabric")


def _paths(cluster: Cluster) -> dict[str, dict[str, str | None]]:
    """For each node, the error on its path to each peer, whichever of the two tried it."""
    sound = {own.placement.name: own for own in cluster.nodes if own.health_data.address and _holds_address(own)}
    paths: dict[str, dict[str, str | None]] = defaultdict(dict)
    for name, subject in sound.items():
        for peer, error in subject.health_data.neighbours.items():
            if peer in sound:
                paths[name][peer] = paths[peer][name] = paths[name].get(peer) or error
    return paths


def _is_cut_off(paths: dict[str, str | None]) -> bool:
    return all(paths.values())


def _holds_address(subject: CheckedNode) -> bool:
    address = subject.health_data.address or ""
    held = (text.partition("/")[0] for interface in subject.facts["interfaces"] for text in interface["addresses"])
    return address in held or ipaddress.ip_address(address).is_loopback
