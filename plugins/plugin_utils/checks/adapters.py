"""Checks that each node's adapters are set up like its peers'."""

from collections import Counter
from collections.abc import Hashable, Iterator

from ...module_utils.probe.deep.facts import PortDetail
from ...module_utils.probe.facts import Port
from ..text.names import listed
from ..topology.rails import is_active, port_name
from ..topology.subnets import IPOIB
from .model import CheckedNode, Cluster, Outcome, usual_by_kind
from .pcie import Lanes, judge_widths, widest
from .rdma import spoken
from .versions import Version

FULL_MEMBER, PARTITION = 0x8000, 0x7FFF
INSTALL = "The role muster.cluster.ofed installs them with ofed_install=true."


def software(subject: CheckedNode, cluster: Cluster) -> Outcome | None:
    if not subject.rails or not (own := subject.deep["software"]):
        return None
    if not (stack := _stack(subject)):
        return Outcome("unknown", "found neither OFED nor rdma-core's verbs library", f"Install rdma-core. {INSTALL}")
    if (usual := cluster.usual(_stack)) and stack != usual:
        return Outcome("warn", f"{stack.text}; peers have {usual.text}", "Give all nodes the same image.")
    missing = own["missing_tools"]
    detail = stack.text + (f", without {listed(missing)}" if missing else ", with its tools")
    # A job needs none of the tools, so an image that leaves some out everywhere is sound.
    if {"ibstat", "ibv_devinfo"} <= {*missing} or len(missing) > min(cluster.tally(_missing_count)):
        return Outcome("warn", detail, f"Jobs run without these tools, but finding a fault needs them. {INSTALL}")
    return Outcome("pass", detail)


def firmware(subject: CheckedNode, cluster: Cluster) -> Outcome | None:
    if not (adapters := list(_firmware(subject))):
        return None
    advice = "Ask the provider to flash the same firmware on all adapters of this model."
    if series := subject.wanted.get("ib_firmware"):
        if odd := [f"{name} has {own.text}" for name, _, own in adapters if not own.is_within(series)]:
            return Outcome("fail", f"{listed(odd, 4)}; you expect {series}", advice)
    else:
        usual = cluster.once(_usual_firmware)
        unlike = [(name, own, others) for name, board, own in adapters if (others := usual[board]) and own != others]
        if unlike:
            odd = [f"{name} has {own.text} where others have {others.text}" for name, own, others in unlike]
            return Outcome("warn", listed(odd, 4), advice)
    return Outcome("pass", f"firmware {listed(sorted({own.text for _, _, own in adapters}))}")


def partition_key(subject: CheckedNode, cluster: Cluster) -> Outcome | None:
    """NCCL and perftest use the first key of a port's table unless told otherwise."""
    if not (tables := _key_tables(subject)):
        return None
    holders, nodes = cluster.once(_partitions)
    odd = [
        f"{spoken(port)} is in partition {keys[0] & PARTITION:#06x}"
        for port, keys in tables
        if not keys[0] & PARTITION or 2 * holders[keys[0] & PARTITION] <= nodes
    ]
    if odd:
        advice = "Nodes in different partitions cannot exchange data. Have the provider put them all in one."
        most, count = holders.most_common(1)[0]
        return Outcome("fail", f"{listed(odd, 3)}; {count} of {nodes} nodes are in {most:#06x}", advice)
    for port, keys in tables:
        full = [index for index, key in enumerate(keys) if key & FULL_MEMBER and key & PARTITION]
        if not keys[0] & FULL_MEMBER:
            detail = f"{spoken(port)} is a limited member of partition {keys[0]:#06x}, and two such cannot talk"
            cure = f"Set NCCL_IB_PKEY={full[0]} in launch_env." if full else "Ask the provider for full membership."
            return Outcome("warn", detail, cure)
    return Outcome("pass", f"partition {listed(sorted({f'{keys[0] & PARTITION:#06x}' for _, keys in tables}))}")


def pcie_width(subject: CheckedNode, cluster: Cluster) -> Outcome | None:
    return judge_widths(_lanes(subject), cluster.once(_widest))


def ipoib_mtu(subject: CheckedNode, cluster: Cluster) -> Outcome | None:
    if not (own := _mtus(subject)):
        return None
    expected = subject.wanted.get("ipoib_mtu")
    usual = cluster.usual(_mtu_values) or ()
    if odd := [f"{name} has MTU {mtu}" for name, mtu in own.items() if mtu not in ([expected] if expected else usual)]:
        return Outcome(
            "fail" if expected else "warn",
            f"{listed(odd, 4)}; {f'you expect {expected}' if expected else f'peers have {listed(usual)}'}",
            "Give all nodes the same MTU, and the same mode in /sys/class/net/*/mode.",
        )
    return Outcome("pass", f"MTU {listed(_mtu_values(subject) or ())}")


def _details(subject: CheckedNode) -> Iterator[tuple[Port, PortDetail]]:
    return ((rail.port, subject.deep["ports"][port_name(rail.port)]) for rail in subject.rails)


def _stack(subject: CheckedNode) -> Version | None:
    own = subject.deep["software"]
    return Version.of(own["stack"]) if subject.rails and own and own["stack"] else None


def _missing_count(subject: CheckedNode) -> int | None:
    own = subject.deep["software"]
    return len(own["missing_tools"]) if own else None


def _firmware(subject: CheckedNode) -> Iterator[tuple[str, Hashable, Version]]:
    boards = {port["device"]: detail["board"] for port, detail in _details(subject)}
    for device in subject.facts["rdma"]["devices"]:
        if device["name"] in boards and device["firmware"]:
            yield device["name"], (device["model"], boards[device["name"]]), Version.of(device["firmware"])


def _usual_firmware(cluster: Cluster) -> dict[Hashable, Version | None]:
    return usual_by_kind((board, own) for subject in cluster.nodes for _, board, own in _firmware(subject))


def _key_tables(subject: CheckedNode) -> list[tuple[Port, list[int]]]:
    """A port gets its keys from the subnet manager, so only active ones have any."""
    return [
        (port, [key or 0 for key in keys])
        for port, detail in _details(subject)
        if is_active(port) and port["link_layer"] != "Ethernet"
        if (keys := detail["partition_keys"]) and keys[0] is not None
    ]


def _partitions(cluster: Cluster) -> tuple[Counter[int], int]:
    """How many nodes are in each partition, and how many in any."""
    each = [{keys[0] & PARTITION for _, keys in _key_tables(subject)} for subject in cluster.nodes]
    return Counter(partition for own in each for partition in own), sum(map(bool, each))


def _lanes(subject: CheckedNode) -> list[Lanes]:
    widths = {port["device"]: (detail["board"], detail["pcie_width"]) for port, detail in _details(subject)}
    return [Lanes(device, board, width) for device, (board, width) in widths.items() if width]


def _widest(cluster: Cluster) -> dict[Hashable, int]:
    return widest(lanes for subject in cluster.nodes for lanes in _lanes(subject))


def _mtus(subject: CheckedNode) -> dict[str, int]:
    return {
        own["name"]: own["mtu"]
        for own in subject.facts["interfaces"]
        if own["link_type"] == IPOIB and own["up"] and own["mtu"]
        if any(not address.startswith("fe80:") for address in own["addresses"])
    }


def _mtu_values(subject: CheckedNode) -> tuple[int, ...] | None:
    return tuple(sorted(set(_mtus(subject).values()))) or None
