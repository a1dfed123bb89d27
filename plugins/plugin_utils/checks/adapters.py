"""Check that each node's RDMA adapters match its peers': software, firmware, partition key, PCIe width and MTU."""

from collections import Counter
from collections.abc import Hashable, Iterator

from ...module_utils.common.names import listed
from ...module_utils.preflight.model import CheckedNode, Cluster, Outcome, Verdict, most_common_by_kind
from ...module_utils.preflight.rdma import describe_port
from ...module_utils.probe.deep.facts import PortDetail
from ...module_utils.probe.deep.ports import KEYS_READ
from ...module_utils.probe.facts import Port
from ...module_utils.topology.nccl_settings import describe
from ...module_utils.topology.rails import is_active, port_name
from ...module_utils.topology.subnets import IPOIB
from .pcie import ExpectedWidths, PcieLink, check_widths, widest
from .versions import Version

FULL_MEMBER, PARTITION = 0x8000, 0x7FFF
INSTALL = "The role muster.cluster.ofed installs them with ofed_install=true."


def software(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    if not node.rails or not (installed := node.deep["software"]):
        return None
    if not (stack := _stack(node)):
        return Outcome(
            Verdict.UNKNOWN, "found neither OFED nor rdma-core's verbs library", f"Install rdma-core. {INSTALL}"
        )
    if (most_common := cluster.most_common(_stack)) and stack != most_common:
        return Outcome(Verdict.WARN, f"{stack.text}; peers have {most_common.text}", "Give all nodes the same image.")
    missing = installed["missing_tools"]
    detail = stack.text + (f", without {listed(missing)}" if missing else ", with its tools")
    # Jobs need none of the tools, so an image that omits the same ones on all nodes passes.
    if {"ibstat", "ibv_devinfo"} <= {*missing} or len(missing) > min(cluster.count_by(_missing_count)):
        return Outcome(Verdict.WARN, detail, f"Jobs run without these tools, but finding a fault needs them. {INSTALL}")
    return Outcome(Verdict.PASS, detail)


def firmware(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    if not (adapters := list(_firmware(node))):
        return None
    advice = "Ask the provider to flash the same firmware on all adapters of this model."
    if series := node.expected.get("ib_firmware"):
        if mismatches := [
            f"{name} has {version.text}" for name, __, version in adapters if not version.is_within(series)
        ]:
            return Outcome(Verdict.FAIL, f"{listed(mismatches, 4)}; you expect {series}", advice)
    else:
        most_common = cluster.cached(_common_firmware)
        outliers = [
            (name, version, others)
            for name, board, version in adapters
            if (others := most_common[board]) and version != others
        ]
        if outliers:
            mismatches = [
                f"{name} has {version.text} where others have {others.text}" for name, version, others in outliers
            ]
            return Outcome(Verdict.WARN, listed(mismatches, 4), advice)
    return Outcome(Verdict.PASS, f"firmware {listed(sorted({version.text for _name, _model, version in adapters}))}")


def partition_key(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    """Check the partition key (pkey) that NCCL uses on each port: the first, or the one that NCCL_IB_PKEY names."""
    if not (tables := _key_tables(node)):
        return None
    index = _pkey_index(node)
    if not 0 <= index < KEYS_READ:
        detail = f"NCCL_IB_PKEY is {index}, and only the first {KEYS_READ} keys are read"
        return Outcome(Verdict.UNKNOWN, detail, "NCCL_IB_PKEY must be an index in the port's table, and not a key.")
    holders, nodes = cluster.cached(_partitions)
    isolated = [
        f"{describe_port(port)} is in partition {key & PARTITION:#06x}"
        for port, key, __ in tables
        if not key & PARTITION or 2 * holders[key & PARTITION] <= nodes
    ]
    if isolated:
        advice = "Nodes in different partitions cannot exchange data. Have the provider put them all in one."
        advice += f" Check {describe(node.placement.settings, 'NCCL_IB_PKEY')} too." if index else ""
        majority, count = holders.most_common(1)[0]
        return Outcome(Verdict.FAIL, f"{listed(isolated, 3)}; {count} of {nodes} nodes are in {majority:#06x}", advice)
    for port, key, keys in tables:
        full = [position for position, other in enumerate(keys) if other & FULL_MEMBER and other & PARTITION]
        if not key & FULL_MEMBER:
            detail = f"{describe_port(port)} is a limited member of partition {key:#06x}"
            fix = f"Set NCCL_IB_PKEY={full[0]} in muster_env." if full else "Ask the provider for full membership."
            return Outcome(Verdict.WARN, detail, f"Two limited members cannot exchange data. {fix}")
    used = sorted({f"{key & PARTITION:#06x}" for __, key, _keys in tables})
    return Outcome(Verdict.PASS, f"partition {listed(used)}")


def pcie_width(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    return check_widths(_pcie_links(node), cluster.cached(_widest))


def ipoib_mtu(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    if not (mtus := _mtus(node)):
        return None
    expected = node.expected.get("ipoib_mtu")
    most_common = cluster.most_common(_mtu_values) or ()
    if mismatches := [
        f"{name} has MTU {mtu}" for name, mtu in mtus.items() if mtu not in ([expected] if expected else most_common)
    ]:
        return Outcome(
            Verdict.FAIL if expected else Verdict.WARN,
            f"{listed(mismatches, 4)}; {f'you expect {expected}' if expected else f'peers have {listed(most_common)}'}",
            "Give all nodes the same MTU, and the same mode in /sys/class/net/*/mode.",
        )
    return Outcome(Verdict.PASS, f"MTU {listed(_mtu_values(node) or ())}")


def _pkey_index(node: CheckedNode) -> int:
    try:
        return int(node.placement.settings["NCCL_IB_PKEY"]["value"], 0)
    except (KeyError, ValueError):  # NCCL also falls back to its default
        return 0


def _details(node: CheckedNode) -> Iterator[tuple[Port, PortDetail]]:
    return ((rail.port, node.deep["ports"][port_name(rail.port)]) for rail in node.rails)


def _stack(node: CheckedNode) -> Version | None:
    installed = node.deep["software"]
    return Version.of(installed["stack"]) if node.rails and installed and installed["stack"] else None


def _missing_count(node: CheckedNode) -> int | None:
    installed = node.deep["software"]
    return len(installed["missing_tools"]) if installed else None


def _firmware(node: CheckedNode) -> Iterator[tuple[str, Hashable, Version]]:
    boards = {port["device"]: detail["board"] for port, detail in _details(node)}
    for device in node.facts["rdma"]["devices"]:
        if device["name"] in boards and device["firmware"]:
            yield device["name"], (device["model"], boards[device["name"]]), Version.of(device["firmware"])


def _common_firmware(cluster: Cluster) -> dict[Hashable, Version | None]:
    return most_common_by_kind((board, version) for node in cluster.nodes for __, board, version in _firmware(node))


def _key_tables(node: CheckedNode) -> list[tuple[Port, int, list[int]]]:
    """Return each active port with the key in use and its pkey table. The subnet manager gives other ports none."""
    index = _pkey_index(node)
    return [
        (port, dict(enumerate(keys)).get(index) or 0, [key or 0 for key in keys])
        for port, detail in _details(node)
        if is_active(port) and port["link_layer"] not in ("Ethernet", "Unknown")
        if (keys := detail["partition_keys"]) and keys[0] is not None
    ]


def _partitions(cluster: Cluster) -> tuple[Counter[int], int]:
    """Count the nodes in each partition, and the nodes that are in any."""
    by_node = [{key & PARTITION for __, key, _keys in _key_tables(node)} for node in cluster.nodes]
    return Counter(partition for partitions in by_node for partition in partitions), sum(map(bool, by_node))


def _pcie_links(node: CheckedNode) -> list[PcieLink]:
    widths = {port["device"]: (detail["board"], detail["pcie_width"]) for port, detail in _details(node)}
    return [PcieLink(device, board, width) for device, (board, width) in widths.items() if width]


def _widest(cluster: Cluster) -> ExpectedWidths:
    return widest(lanes for node in cluster.nodes for lanes in _pcie_links(node))


def _mtus(node: CheckedNode) -> dict[str, int]:
    return {
        interface["name"]: interface["mtu"]
        for interface in node.facts["interfaces"]
        if interface["link_type"] == IPOIB and interface["up"] and interface["mtu"]
        if any(not address.startswith("fe80:") for address in interface["addresses"])
    }


def _mtu_values(node: CheckedNode) -> tuple[int, ...] | None:
    return tuple(sorted(set(_mtus(node).values()))) or None
