"""Check the RDMA stack: port count, state and rate, libibverbs, device files, IPoIB and the memlock limit."""

from __future__ import annotations

from ..common.names import counted, listed
from ..probe.facts import UNLIMITED, Port
from ..topology.rails import INFINIBAND, UNCONFIGURED, all_ports, is_active, port_name
from ..topology.subnets import candidates
from .model import CheckedNode, Cluster, Outcome, Verdict

MIB = 1 << 20
MEMLOCK_TOO_LOW = 64 * MIB  # the distributions' defaults are 64 KiB, 8 MiB and 64 MiB
MEMLOCK_ENOUGH_GIB = 4
MANY_PORTS = 4  # fewer ports without a link may be an adapter that the machine does not need

WORKAROUND = "To go on without it, leave the node out with --limit, or list the ports to use in ib_devices."


def devices(node: CheckedNode, cluster: Cluster) -> Outcome:
    placement, present = node.placement, [device["name"] for device in node.facts["rdma"]["devices"]]
    if placement.fabric.is_off:
        return Outcome(Verdict.PASS, placement.fabric.reason)
    if "ib_devices" in placement.overridden:
        rail_ports = {port_name(rail.port) for rail in node.rails}
        if absent := [name for name in placement.ib_ports if name not in rail_ports]:
            detail = f"ib_devices asks for {listed(absent)}, but the node has {listed(present, 12) or 'no RDMA device'}"
            return Outcome(Verdict.FAIL, detail, "Correct ib_devices for this host, or leave it out.")
    most_common = 0 if "ib_devices" in placement.overridden else cluster.most_common(_rail_count) or 0
    if len(node.rails) < (wanted := node.expected.get("ib_device_count", most_common)):
        source = "you expect" if "ib_device_count" in node.expected else "peers have"
        if not placement.fabric.is_detected and len(placement.fabric.detected.taken) >= wanted:
            detail = f"only {counted(len(node.rails), 'port')} {placement.fabric.reason}; {source} {wanted}"
            return Outcome(Verdict.FAIL, detail, "Correct that setting, or set ib_devices.")
        return Outcome(
            Verdict.FAIL,
            f"{counted(len(node.rails), 'port')} on the compute fabric; {source} {wanted}"
            + _missing_ports(node, cluster),
            "Look for the missing adapter with `lspci` and in `dmesg`, and report it to the provider. " + WORKAROUND,
        )
    if node.rails:
        return Outcome(Verdict.PASS, f"{counted(len(node.rails), 'port')} on the compute fabric")
    return Outcome(Verdict.PASS, f"no RDMA fabric ({listed(present)} left out)" if present else "no RDMA hardware")


def port_state(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    if not node.rails:
        return _unused_ports(node, cluster)
    ports = [rail.port for rail in node.rails]
    if faulty := [port for port in ports if port["state"] and not is_active(port)]:
        detail = listed((f"{describe_port(port, node)} is {_state(port)}" for port in faulty), 8)
        if (most := max(cluster.count_by(_active_count))) > _active_count(node):
            detail += f"; peers have {counted(most, 'active port')}"
        if all(port["state"] in UNCONFIGURED for port in faulty):
            repair = "The link is up, but no subnet manager has configured it: start opensm, or ask the provider."
        else:
            repair = "Have the cable, the transceiver and the switch port checked."
        workaround = WORKAROUND if _active_count(node) else "To go on without RDMA, set ib_devices to []."
        return Outcome(Verdict.FAIL, detail, f"{repair} {workaround}")
    if unread := [port for port in ports if not port["state"]]:
        return _unreadable("state", unread)
    return _unused_ports(node, cluster) or Outcome(Verdict.PASS, f"{counted(len(ports), 'port')} active")


def _unused_ports(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    """Warn of ports that work on no node, where they look like the compute fabric or one of its rails."""
    fabric = node.placement.fabric
    if fabric.is_off or "ib_devices" in node.placement.overridden:
        return None
    unused = [port for port in fabric.detected.ports if port.name in fabric.detected.left_out and not port.node_local]
    down = [port for port in unused if not port.linked]
    # Most servers have a few Ethernet ports without a cable.
    is_many = min(len(down), node.placement.gpu_count) >= MANY_PORTS
    unlinked = [port.name for port in down if port.kind == INFINIBAND or port.gpu_switch or is_many]
    if len(unlinked) > len(fabric.detected.taken) + len(fabric.detected.rivals) and (
        len(cluster.nodes) > 1 or len(unlinked) >= MANY_PORTS
    ):
        instead = listed(fabric.ports, 3) or "TCP"
        return Outcome(
            Verdict.WARN,
            f"no node has a link on {listed(unlinked, 8)}, so jobs across nodes use {instead}",
            "If you rented a fabric, have its cables and switches checked. If not, set ib_devices to [].",
        )
    served = {port.gpu_switch for port in fabric.detected.taken}
    if len(served) > 1 and None not in served:
        alone = [port.name for port in unused if port.gpu_switch and port.gpu_switch not in served]
        if 0 < len(alone) < len(served):
            return Outcome(
                Verdict.WARN,
                listed(
                    (f"{name} is the only port beside its GPU, but {fabric.detected.left_out[name]}" for name in alone),
                    4,
                ),
                "Have its cable and switch checked. If it is a spare, list the other ports in ib_devices.",
            )
    return None


def link_rate(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    active = [rail for rail in node.rails if is_active(rail.port)]
    if not active:
        return None
    slow = []
    source = "you expect" if "ib_link_rate" in node.expected else "others reach"
    for rail in active:
        # A port that the user chose outside the compute fabric has no expected rate.
        most_common = rail.best_gbps and max(rail.best_gbps, cluster.most_common(_best_rate) or 0)
        expected = node.expected.get("ib_link_rate", most_common)
        if (rate := rail.port["rate_gbps"]) and expected and rate < expected:
            slow.append(f"{describe_port(rail.port, node)} runs at {rate:g} Gb/s where {source} {expected:g}")
    if slow:
        advice = "The slowest link slows the whole job. Have its cable reseated or replaced."
        return Outcome(Verdict.FAIL, listed(slow, 8), advice)
    rates = {rail.port["rate_gbps"] or 0 for rail in active}
    if 0 in rates:
        return _unreadable("rate", [rail.port for rail in active if not rail.port["rate_gbps"]])
    return Outcome(Verdict.PASS, f"{listed(f'{rate:g}' for rate in sorted(rates))} Gb/s")


def verbs_library(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    if not node.rails:
        return None
    if error := node.facts["rdma"]["verbs_error"]:
        return Outcome(
            Verdict.FAIL,
            f"the verbs library does not load, so NCCL would use TCP: {error}",
            "Install libibverbs1 and ibverbs-providers. The role muster.cluster.ofed does so with ofed_install=true.",
        )
    known, used = node.facts["rdma"]["verbs_devices"], node.placement.ib_devices
    openable = (device for device in node.facts["rdma"]["devices"] if device["device_file_usable"])
    if known is not None and (
        unlisted := [device["name"] for device in openable if device["name"] in used and device["name"] not in known]
    ):
        return Outcome(
            Verdict.FAIL,
            f"the verbs library loads but does not list {listed(unlisted, 8)}, so NCCL would not use that",
            "`ibv_devices` on the node says why. Install ibverbs-providers or, for an adapter of Broadcom or AMD, the "
            "vendor's provider library of the same version as its kernel driver.",
        )
    return Outcome(Verdict.PASS, "libibverbs loads")


def device_files(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    used = {rail.port["device"] for rail in node.rails}
    adapters = [device for device in node.facts["rdma"]["devices"] if device["name"] in used]
    if not adapters:
        return None
    if closed := [device["device_file"] for device in adapters if device["device_file_usable"] is False]:
        return Outcome(
            Verdict.FAIL,
            f"this login cannot open {listed(closed)}",
            "Install rdma-core, whose udev rules open these files to users. Give a container /dev/infiniband.",
        )
    if unlisted := [device["name"] for device in adapters if device["device_file"] is None]:
        detail = f"/sys/class/infiniband_verbs has no entry for {listed(unlisted)}"
        return Outcome(Verdict.UNKNOWN, detail, "Load the kernel module: modprobe ib_uverbs.")
    return Outcome(Verdict.PASS, "the device files can be opened")


def memlock(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    if not node.rails:
        return None
    limit = node.facts["limits"]["memlock_bytes"]
    if limit == UNLIMITED or node.facts["limits"]["memlock_exempt"]:
        return Outcome(Verdict.PASS, "locked memory is unlimited")
    detail = f"locked memory is limited to {limit / MIB:g} MiB"
    if limit >= node.expected.get("memlock_limit", MEMLOCK_ENOUGH_GIB) * 1024 * MIB:
        return Outcome(Verdict.PASS, detail)
    return Outcome(
        Verdict.FAIL if limit <= MEMLOCK_TOO_LOW else Verdict.WARN,
        f"{detail}, and RDMA must lock its buffers",
        "Put `* - memlock unlimited` in /etc/security/limits.d/rdma.conf, or start the container with "
        "`--ulimit memlock=-1`. Only new logins get it, and Ansible keeps its connection open for a minute.",
    )


def ipoib_address(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    """Warn about a node without an IPoIB address. It moves the whole job to Ethernet, which may not be connected."""
    peers = cluster.count_by(_has_ipoib)[True]
    if not peers or {"fabric_interface", "fabric_address"}.intersection(node.placement.overridden):
        return None
    if _has_ipoib(node):
        return Outcome(Verdict.PASS, "IPoIB is up")
    return Outcome(
        Verdict.WARN,
        f"no IPoIB interface is up with an address, unlike on {counted(peers, 'peer')}, so Ethernet is used",
        "Look at `ip address` on the node. One that has just booted may get its address shortly.",
    )


def _rail_count(node: CheckedNode) -> int | None:
    return None if "ib_devices" in node.placement.overridden else len(node.placement.fabric.openable_rails) or None


def _active_count(node: CheckedNode) -> int:
    return sum(is_active(rail.port) for rail in node.rails)


def _best_rate(node: CheckedNode) -> float | None:
    return max((rail.best_gbps for rail in node.rails if rail.best_gbps), default=None)


def _has_ipoib(node: CheckedNode) -> bool:
    return any(link.kind == "ipoib" for link in candidates(node.facts))


def _missing_ports(node: CheckedNode, cluster: Cluster) -> str:
    """Name the ports that the node lacks, by comparing port names with its peers'."""
    rail_ports = {port_name(rail.port) for rail in node.rails}
    __, most_common = cluster.most_common(_rail_names) or (0, ())
    if absent := [name for name in most_common if name not in rail_ports]:
        return f" ({listed(absent, 4)} missing)" if rail_ports else ""
    others = [port for port in all_ports(node.facts) if port_name(port) not in rail_ports and not is_active(port)]
    return f" ({listed((f'{describe_port(port)} is {_state(port)}' for port in others), 4)})" if others else ""


def _rail_names(node: CheckedNode) -> tuple[int, tuple[str, ...]] | None:
    """Return the rail count and names. The count comes first so that the node with more ports wins a tie."""
    count = _rail_count(node)
    return (count, tuple(port_name(rail.port) for rail in node.rails)) if count else None


def describe_port(port: Port, node: CheckedNode | None = None) -> str:
    """Format a port for a message. With `node`, add the switch port that it is cabled to, if known."""
    far = node.cables.get(port_name(port)) if node else None
    return f"{port['device']} port {port['number']}" + (f" (cabled to {far})" if far else "")


def _state(port: Port) -> str:
    """Format a port's state as ibstat does."""
    state = "Initializing" if port["state"] == "INIT" else str(port["state"]).capitalize()
    return state if port["physical_state"] in (None, "LinkUp") else f"{state} ({port['physical_state']})"


def _unreadable(what: str, ports: list[Port]) -> Outcome:
    return Outcome(
        Verdict.UNKNOWN, f"sysfs gives no {what} for {listed(map(describe_port, ports))}", "Compare with `ibstat`."
    )
