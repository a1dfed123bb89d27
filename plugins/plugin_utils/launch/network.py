"""Keep a job's nodes on one kind of network, and describe the choice for --check."""

from dataclasses import replace

from ...module_utils.common.names import listed
from ...module_utils.topology.fabric import without_rdma
from ...module_utils.topology.placement import NodePlacement
from ..text.tables import table

MAX_KINDS_SHOWN = 4


def spread_rdma_off(nodes: list[NodePlacement]) -> list[NodePlacement]:
    """Each node's NCCL picks its network alone, and the job hangs if they differ. So off on one is off on all."""
    off = [node.name for node in nodes if node.fabric.is_off]
    return _on_tcp(nodes, f"RDMA is off, as it is on {listed(off, 3)}") if off else nodes


def on_one_network(nodes: list[NodePlacement]) -> tuple[list[NodePlacement], list[str]]:
    """Use TCP on all nodes if some have no RDMA port. Also returns warnings."""
    without = [node.name for node in nodes if not node.ib_ports]
    if len(without) in (0, len(nodes)):
        return nodes, []
    warning = (
        f"No RDMA port works on {listed(without)}, and NCCL cannot mix RDMA with TCP, so the whole job uses TCP. "
        "To use RDMA, leave that out with --limit."
    )
    warnings = [warning] if any(node.expects_rdma for node in nodes) else []
    return _on_tcp(nodes, f"RDMA is off, since {listed(without, 3)} has no port"), warnings


def _on_tcp(nodes: list[NodePlacement], reason: str) -> list[NodePlacement]:
    return [node if node.fabric.is_off else replace(node, fabric=without_rdma(node.fabric, reason)) for node in nodes]


def describe_ports(nodes: list[NodePlacement]) -> list[str]:
    """Say why each port is taken or left, and which settings are the site's. Nodes that are alike share a table."""
    alike: dict[str, list[str]] = {}
    for node in nodes:
        if text := "\n".join(filter(None, [_port_table(node), *_site_lines(node)])):
            alike.setdefault(text, []).append(node.name)
    kinds = [f"NCCL's network on {listed(names)}:\n{text}" for text, names in alike.items()]
    hidden = [name for names in list(alike.values())[MAX_KINDS_SHOWN:] for name in names]
    return kinds[:MAX_KINDS_SHOWN] + ([f"To see the ports of {listed(hidden)}, use --limit."] if hidden else [])


def _port_table(node: NodePlacement) -> str:
    fabric, by_reason = node.fabric, dict[tuple[str, str], list[str]]()
    for name in fabric.ports:
        by_reason.setdefault(("taken", fabric.reason), []).append(name)
    for port in fabric.detected.ports:
        if reason := fabric.left_out.get(port.name):
            is_open = port.active and not port.node_local and fabric.is_left_to_nccl
            by_reason.setdefault(("allowed" if is_open else "left", reason), []).append(port.name)
    rows = [(use, listed(names, 8), reason) for (use, reason), names in by_reason.items()]
    return table(("USE", "PORTS", "WHY"), rows, max_width=None) if rows else ""


def _site_lines(node: NodePlacement) -> list[str]:
    own = node.socket_environment | node.fabric.environment
    by_source: dict[str, list[str]] = {}
    for name, setting in node.site_settings.items():
        by_source.setdefault(setting["source"], []).append(f"{name} (replaced)" if name in own else name)
    return [f"From {source}: {listed(sorted(names), 8)}" for source, names in by_source.items()]
