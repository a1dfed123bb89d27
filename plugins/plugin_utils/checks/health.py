"""Every check on every node, with no job in view."""

from dataclasses import replace

from ...module_utils.common.errors import MusterError
from ..topology.placement import NodePlacement, place_nodes
from ..topology.rails import is_active, port_name
from .health_registry import HEALTH_CHECKS
from .model import CheckedNode, Cluster, Finding
from .node_data import NodeHealthData, NodeHistory
from .options import REACHABLE
from .registry import judge


def examine(readings: dict[str, NodeHealthData], history: dict[str, NodeHistory]) -> Cluster:
    nodes, unplaced = place(readings)
    cluster = Cluster({name: own.facts for name, own in readings.items()}, nodes, {})
    links = {
        guid: link["far"]
        for reading in readings.values()
        for sweep in reading.deep["sweeps"]
        for guid, link in sweep["adapters"].items()
    }

    def examined(subject: CheckedNode) -> CheckedNode:
        reading, earlier = readings[subject.placement.name], history.get(subject.placement.name)
        # Rented nodes reuse names, so another boot may even be another machine.
        if earlier and earlier["boot_id"] != reading.deep["boot_id"]:
            earlier = None
        # No sweep finds a port that is down, just when its cable is wanted.
        cables = {name: port["cable"] for name, port in earlier["ports"].items() if port["cable"]} if earlier else {}
        cables |= {name: links[own["guid"]] for name, own in reading.deep["ports"].items() if own["guid"] in links}
        reading = replace(reading, earlier=earlier, unplaced=unplaced)
        return replace(subject, wanted=reading.options.wanted, cables=cables, examined=reading)

    cluster.nodes = list(map(examined, cluster.nodes))
    return cluster


def place(readings: dict[str, NodeHealthData]) -> tuple[list[NodePlacement], str | None]:
    """The nodes, and the reason if they have no network in common."""
    facts = {name: own.facts for name, own in readings.items()}
    given = {name: own.given for name, own in readings.items()}
    try:
        return place_nodes(facts, given) if facts else [], None
    except MusterError as refusal:
        return place_nodes(facts, given, need_network=False), str(refusal)


def findings_of(cluster: Cluster, silent: dict[str, str]) -> dict[str, list[Finding]]:
    """`silent` holds the nodes that gave no facts, each with the reason."""
    findings = {subject.placement.name: _findings(subject, cluster) for subject in cluster.nodes}
    applied = {finding.check for own in findings.values() for finding in own}
    for subject in cluster.nodes:
        findings[subject.placement.name] += [
            Finding(name, "unknown", "there was nothing to judge on any node", "See docs/health.md for what it needs.")
            for name in sorted(subject.health_data.options.insisted - applied)
        ]
    advice = "Try `ssh` to the node by hand. If it is down or hangs, restart it or have the provider replace it."
    return findings | {name: [Finding(REACHABLE, "fail", reason, advice)] for name, reason in silent.items()}


def records_of(cluster: Cluster) -> dict[str, NodeHistory]:
    return {subject.placement.name: _record(subject) for subject in cluster.nodes if subject.deep["ports"]}


def _findings(subject: CheckedNode, cluster: Cluster) -> list[Finding]:
    wishes = subject.health_data.options
    checks = [
        check
        for check in HEALTH_CHECKS
        if check.name in wishes.checks
        if subject.placement.gpu_count or not check.nccl_only or check.name in wishes.insisted
    ]
    return [Finding(REACHABLE, "pass", "the probe ran"), *(finding for _, finding in judge(subject, cluster, checks))]


def _record(subject: CheckedNode) -> NodeHistory:
    earlier = subject.health_data.earlier
    # A report that did not look at the counters must not swallow their growth.
    if earlier and not {"ib_link_flaps", "ib_error_counters"} & subject.health_data.options.checks:
        return earlier
    in_use = {port_name(rail.port) for rail in subject.rails if is_active(rail.port)}
    return {
        "boot_id": subject.deep["boot_id"],
        "time": subject.health_data.asked[1],
        "ports": {
            name: {"counters": port["counters"], "cable": subject.cables.get(name), "in_use": name in in_use}
            for name, port in subject.deep["ports"].items()
        },
    }
