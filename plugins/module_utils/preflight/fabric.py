"""Check the choice of the fabric, and what RoCE and EFA need beyond working ports."""

from __future__ import annotations

from ..common.names import counted, listed
from ..topology.nccl_settings import JOB, describe
from ..topology.rails import EFA, is_active, port_name
from .model import CheckedNode, Cluster, Outcome, Verdict
from .rdma import WORKAROUND, describe_port


def selection(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    """Report doubts about the chosen ports, and settings of the site that do not fit the node."""
    placement, fabric = node.placement, node.placement.fabric
    if len(cluster.nodes) < 2 and not node.collected:
        return None
    if fabric.warning:
        return Outcome(Verdict.WARN, fabric.warning, fabric.advice)
    setting = placement.settings.get("NCCL_SOCKET_IFNAME")
    is_replaced = setting and setting["source"] != JOB and "NCCL_SOCKET_IFNAME" in placement.socket_environment
    if is_replaced and not {"fabric_interface", "fabric_address", "fabric_kind"}.intersection(placement.overridden):
        detail = f"{describe(placement.settings, 'NCCL_SOCKET_IFNAME')} matches no interface that is up"
        return Outcome(Verdict.WARN, f"{detail}, so {placement.fabric_interface} is used", "Correct that setting.")
    return Outcome(Verdict.PASS, fabric.reason) if fabric.ports else None


def roce_address(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    """Without an IP address a port has only link-local GIDs, which work only if all nodes use them on one segment."""
    ports = [rail.port for rail in node.rails if is_active(rail.port) and rail.port["has_address"] is not None]
    if not ports:
        return None
    if not (bare := [port for port in ports if not port["has_address"]]):
        return Outcome(Verdict.PASS, f"{counted(len(ports), 'RoCE port')} with an IP address")
    detail = f"no IP address on {listed(map(describe_port, bare), 4)}"
    if cluster.cached(_addressed_ports).intersection(map(port_name, bare)):
        advice = f"Give its interface an address, as on the other nodes. {WORKAROUND}"
        return Outcome(Verdict.FAIL, f"{detail}, so NCCL cannot connect to the peers, which have one", advice)
    advice = "RoCE then works only if no router lies between the nodes. Give each port's interface an address."
    return Outcome(Verdict.WARN, f"{detail}, on any node", advice)


def efa_plugin(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    if node.placement.fabric.kind != EFA or (len(cluster.nodes) < 2 and not node.collected):
        return None
    if plugin := node.facts["site"]["efa_plugin"]:
        return Outcome(Verdict.PASS, f"NCCL's plugin for EFA is {plugin}")
    return Outcome(
        Verdict.FAIL,
        "NCCL needs the plugin aws-ofi-nccl (libnccl-net.so) for EFA, and none was found, so it would use TCP",
        "Install it with AWS's EFA installer, or use a Deep Learning AMI. To go on over TCP, set ib_devices to [].",
    )


def _addressed_ports(cluster: Cluster) -> set[str]:
    return {port_name(rail.port) for node in cluster.nodes for rail in node.rails if rail.port["has_address"]}
