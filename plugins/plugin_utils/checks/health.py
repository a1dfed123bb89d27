"""Run all health checks on all nodes, and build the history that the next report compares with."""

from dataclasses import replace

from ...module_utils.common.errors import MusterError
from ...module_utils.preflight.model import CheckedNode, Cluster, Finding, Verdict
from ...module_utils.preflight.node_data import NodeHealthData, NodeHistory
from ...module_utils.preflight.registry import run_checks
from ...module_utils.topology.placement import NodePlacement, place_nodes
from ...module_utils.topology.rails import is_active, port_name
from .health_registry import HEALTH_CHECKS
from .options import REACHABLE


def build_cluster(data_by_node: dict[str, NodeHealthData], history: dict[str, NodeHistory]) -> Cluster:
    """Combine the nodes' data and history into the Cluster that the checks read."""
    nodes, network_error = place(data_by_node)
    cluster = Cluster({name: data.facts for name, data in data_by_node.items()}, nodes, {})
    links = {
        guid: link["far"]
        for data in data_by_node.values()
        for sweep in data.deep["sweeps"]
        for guid, link in sweep["adapters"].items()
    }

    def with_health_data(node: CheckedNode) -> CheckedNode:
        data, earlier = data_by_node[node.placement.name], history.get(node.placement.name)
        # Cloud providers reuse node names, so a different boot id may be a different machine.
        if earlier and earlier["boot_id"] != data.deep["boot_id"]:
            earlier = None
        # A sweep cannot see a port that is down, so take its switch port from the last report.
        cables = {name: port["cable"] for name, port in earlier["ports"].items() if port["cable"]} if earlier else {}
        cables |= {name: links[port["guid"]] for name, port in data.deep["ports"].items() if port["guid"] in links}
        data = replace(data, earlier=earlier, network_error=network_error)
        return replace(node, expected=data.options.expected, cables=cables, collected=data)

    cluster.nodes = list(map(with_health_data, cluster.nodes))
    return cluster


def place(data_by_node: dict[str, NodeHealthData]) -> tuple[list[NodePlacement], str | None]:
    """Place the nodes. If they share no network, also return the error message."""
    facts = {name: data.facts for name, data in data_by_node.items()}
    given = {name: data.given for name, data in data_by_node.items()}
    env = {name: data.options.job_env for name, data in data_by_node.items()}
    try:
        return place_nodes(facts, given, env) if facts else [], None
    except MusterError as error:
        return place_nodes(facts, given, env, need_network=False), str(error)


def run_health_checks(cluster: Cluster, unreachable: dict[str, str]) -> dict[str, list[Finding]]:
    """Return each node's findings. `unreachable` maps the nodes that could not be probed to the reason."""
    findings = {node.placement.name: _findings(node, cluster) for node in cluster.nodes}
    applied = {finding.check for node_findings in findings.values() for finding in node_findings}
    for node in cluster.nodes:
        findings[node.placement.name] += [
            Finding(name, Verdict.UNKNOWN, "the check applies to no node", "See docs/health.md for what it needs.")
            for name in sorted(node.health_data.options.required - applied)
        ]
    advice = "Try `ssh` to the node by hand. If it is down or hangs, restart it or have the provider replace it."
    return findings | {name: [Finding(REACHABLE, Verdict.FAIL, reason, advice)] for name, reason in unreachable.items()}


def history_of(cluster: Cluster) -> dict[str, NodeHistory]:
    return {node.placement.name: _record(node) for node in cluster.nodes if node.deep["ports"]}


def _findings(node: CheckedNode, cluster: Cluster) -> list[Finding]:
    options = node.health_data.options
    checks = [
        check
        for check in HEALTH_CHECKS
        if check.name in options.checks
        if node.placement.gpu_count or not check.nccl_only or check.name in options.required
    ]
    return [
        Finding(REACHABLE, Verdict.PASS, "the probe ran"),
        *(finding for __, finding in run_checks(node, cluster, checks)),
    ]


def _record(node: CheckedNode) -> NodeHistory:
    earlier = node.health_data.earlier
    # If the counter checks were skipped, keep the old baseline so that the next report sees the growth.
    if earlier and not {"ib_link_flaps", "ib_error_counters"} & node.health_data.options.checks:
        return earlier
    in_use = {port_name(rail.port) for rail in node.rails if is_active(rail.port)}
    return {
        "boot_id": node.deep["boot_id"],
        "time": node.health_data.call_times[1],
        "ports": {
            name: {"counters": port["counters"], "cable": node.cables.get(name), "in_use": name in in_use}
            for name, port in node.deep["ports"].items()
        },
    }
