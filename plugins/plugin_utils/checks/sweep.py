"""Checks of the fabric as the few nodes that swept it saw it."""

from collections import Counter, defaultdict
from typing import NamedTuple

from ...module_utils.probe.deep.facts import Cable, Sweep
from ..text.names import counted, listed
from ..topology.rails import is_active, port_name
from .model import CheckedNode, Cluster, Outcome
from .rdma import spoken

LANE_GBPS = {"SDR": 2.5, "DDR": 5, "QDR": 10, "FDR10": 10, "FDR": 14, "EDR": 25, "HDR": 50, "NDR": 100, "XDR": 200}


class SweepResult(NamedTuple):
    """The sweep that saw one rail on the most nodes. A node on an island sees itself, which proves nothing."""

    sweeper: str
    sweep: Sweep
    seen: int
    of: int


def hosts_seen(subject: CheckedNode, cluster: Cluster) -> Outcome | None:
    sights = cluster.once(_sights)
    ports = [(rail.port, sights[name]) for rail in subject.rails if (name := port_name(rail.port)) in sights]
    guids = _guids(subject)
    if not (ports := [(port, sight) for port, sight in ports if port_name(port) in guids]):
        return None
    unseen = [(port, sight) for port, sight in ports if guids[port_name(port)] not in sight.sweep["adapters"]]
    if not unseen:
        return Outcome("pass", f"the sweep found {counted(len(ports), 'active port')}")
    sight = max((sight for _, sight in unseen), key=lambda sight: sight.seen / sight.of)
    return Outcome(
        "fail" if 2 * sight.seen >= sight.of else "unknown",
        f"a sweep from {sight.sweeper} found {sight.seen} of {sight.of} nodes, "
        f"but not {listed((spoken(port) for port, _ in unseen), 4)} of this one",
        "The two are not on one fabric. Compare `ibhosts` on both, and have the cabling and the switches checked.",
    )


def switch_links(subject: CheckedNode, cluster: Cluster) -> Outcome | None:
    """These belong to no node, so the first node that swept them reports them."""
    if not (subnets := cluster.once(_trunks).get(subject.placement.name)):
        return None
    slow = []
    for trunks in subnets:
        rates = Counter(link["rate"] for link in trunks)
        usual = max(rates, key=lambda rate: (rates[rate], _gbps(rate)))
        slow += [
            f"{link['near']} to {link['far']} runs at {link['rate']} where others run at {usual}"
            for link in trunks
            if 0 < _gbps(link["rate"]) < _gbps(usual)
        ]
    if slow:
        return Outcome("warn", listed(slow, 6), "This node only saw it. Report the cable to whoever runs the fabric.")
    return Outcome("pass", f"{counted(sum(map(len, subnets)), 'link')} between switches, none slower than the rest")


def _guids(subject: CheckedNode) -> dict[str, str]:
    """Of the ports that a sweep should find. One that is down has a finding of its own."""
    active = [port_name(rail.port) for rail in subject.rails if is_active(rail.port)]
    return {name: guid for name in active if (guid := subject.deep["ports"][name]["guid"])}


def _sights(cluster: Cluster) -> dict[str, SweepResult]:
    rails = defaultdict(list)
    for subject in cluster.nodes:
        for name, guid in _guids(subject).items():
            rails[name].append(guid)
    sweeps = [(subject.placement.name, sweep) for subject in cluster.nodes for sweep in subject.deep["sweeps"]]
    sights = {}
    for name, guids in rails.items():
        each = [SweepResult(by, own, sum(guid in own["adapters"] for guid in guids), len(guids)) for by, own in sweeps]
        if (best := max(each, key=lambda sight: sight.seen, default=None)) and best.seen:
            sights[name] = best
    return sights


def _trunks(cluster: Cluster) -> dict[str, list[list[Cable]]]:
    found = defaultdict(list)
    covered: set[str] = set()
    for subject in cluster.nodes:
        for sweep in subject.deep["sweeps"]:
            if sweep["trunks"] and covered.isdisjoint(sweep["adapters"]):
                covered.update(sweep["adapters"])
                found[subject.placement.name].append(sweep["trunks"])
    return found


def _gbps(rate: str) -> float:
    width, _, speed = rate.partition("x ")
    return int(width) * LANE_GBPS.get(speed, 0) if width.isdecimal() else 0
