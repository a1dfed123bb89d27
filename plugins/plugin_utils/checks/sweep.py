"""Check the fabric with the ibnetdiscover sweeps: missing hosts, and slow links between switches."""

from collections import Counter, defaultdict
from typing import NamedTuple

from ...module_utils.common.names import counted, listed
from ...module_utils.preflight.model import CheckedNode, Cluster, Outcome, Verdict
from ...module_utils.preflight.rdma import describe_port
from ...module_utils.probe.deep.facts import Cable, Sweep
from ...module_utils.topology.rails import is_active, port_name

LANE_GBPS = {"SDR": 2.5, "DDR": 5, "QDR": 10, "FDR10": 10, "FDR": 14, "EDR": 25, "HDR": 50, "NDR": 100, "XDR": 200}


class SweepResult(NamedTuple):
    """The sweep that found one rail on the most nodes. An isolated node's sweep finds only that node."""

    sweeper: str
    sweep: Sweep
    seen: int
    total: int


def hosts_seen(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    best_sweeps = cluster.cached(_best_sweeps)
    ports = [(rail.port, best_sweeps[name]) for rail in node.rails if (name := port_name(rail.port)) in best_sweeps]
    guids = _guids(node)
    if not (ports := [(port, best) for port, best in ports if port_name(port) in guids]):
        return None
    unseen = [(port, best) for port, best in ports if guids[port_name(port)] not in best.sweep["adapters"]]
    if not unseen:
        return Outcome(Verdict.PASS, f"the sweep found {counted(len(ports), 'active port')}")
    best = max((best for __, best in unseen), key=lambda best: best.seen / best.total)
    return Outcome(
        Verdict.FAIL if 2 * best.seen >= best.total else Verdict.UNKNOWN,
        f"a sweep from {best.sweeper} found {best.seen} of {best.total} nodes, "
        f"but not {listed((describe_port(port) for port, __ in unseen), 4)} of this one",
        "The two are not on one fabric. Compare `ibhosts` on both, and have the cabling and the switches checked.",
    )


def switch_links(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    """Check the links between switches. They belong to no node, so the first node that swept them reports them."""
    if not (subnets := cluster.cached(_trunks).get(node.placement.name)):
        return None
    slow = []
    for trunks in subnets:
        rates = Counter(link["rate"] for link in trunks)
        most_common = max(rates, key=lambda rate: (rates[rate], _gbps(rate)))
        slow += [
            f"{link['near']} to {link['far']} runs at {link['rate']} where others run at {most_common}"
            for link in trunks
            if 0 < _gbps(link["rate"]) < _gbps(most_common)
        ]
    if slow:
        return Outcome(
            Verdict.WARN, listed(slow, 6), "This node is not at fault. Report the cable to whoever runs the fabric."
        )
    return Outcome(
        Verdict.PASS, f"{counted(sum(map(len, subnets)), 'link')} between switches, none slower than the rest"
    )


def _guids(node: CheckedNode) -> dict[str, str]:
    """Return the GUIDs of the active rails. A port that is down is reported by ib_port_state instead."""
    active = [port_name(rail.port) for rail in node.rails if is_active(rail.port)]
    return {name: guid for name in active if (guid := node.deep["ports"][name]["guid"])}


def _best_sweeps(cluster: Cluster) -> dict[str, SweepResult]:
    rails = defaultdict(list)
    for node in cluster.nodes:
        for name, guid in _guids(node).items():
            rails[name].append(guid)
    sweeps = [(node.placement.name, sweep) for node in cluster.nodes for sweep in node.deep["sweeps"]]
    best_sweeps = {}
    for name, guids in rails.items():
        results = [
            SweepResult(sweeper, sweep, seen=sum(guid in sweep["adapters"] for guid in guids), total=len(guids))
            for sweeper, sweep in sweeps
        ]
        if (best := max(results, key=lambda result: result.seen, default=None)) and best.seen:
            best_sweeps[name] = best
    return best_sweeps


def _trunks(cluster: Cluster) -> dict[str, list[list[Cable]]]:
    trunks_by_node = defaultdict(list)
    covered: set[str] = set()
    for node in cluster.nodes:
        for sweep in node.deep["sweeps"]:
            if sweep["trunks"] and covered.isdisjoint(sweep["adapters"]):
                covered.update(sweep["adapters"])
                trunks_by_node[node.placement.name].append(sweep["trunks"])
    return trunks_by_node


def _gbps(rate: str) -> float:
    width, __, speed = rate.partition("x ")
    return int(width) * LANE_GBPS.get(speed, 0) if width.isdecimal() else 0
