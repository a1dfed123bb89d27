"""Checks of the RDMA stack, from the ports up to the limit on locked memory."""

from ...module_utils.probe.facts import UNLIMITED, Port
from ..text.names import counted, listed
from ..topology.rails import all_ports, is_active, port_name
from ..topology.subnets import candidates
from .model import CheckedNode, Cluster, Outcome

MIB = 1 << 20
MEMLOCK_TOO_LOW = 64 * MIB  # the distributions' defaults are 64 KiB, 8 MiB and 64 MiB
MEMLOCK_ENOUGH_GIB = 4

GO_WITHOUT = "To go on without it, leave the node out with --limit, or list the ports to use in ib_devices."


def devices(subject: CheckedNode, cluster: Cluster) -> Outcome:
    node, present = subject.placement, [device["name"] for device in subject.facts["rdma"]["devices"]]
    if "ib_devices" in node.overridden:
        found = {port_name(rail.port) for rail in subject.rails}
        if absent := [name for name in node.ib_ports if name not in found]:
            detail = f"ib_devices asks for {listed(absent)}, but the node has {listed(present, 12) or 'no RDMA device'}"
            return Outcome("fail", detail, "Correct ib_devices for this host, or leave it out.")
        if not node.ib_ports:
            return Outcome("pass", "ib_devices is empty, so RDMA is not checked")
    usual = 0 if "ib_devices" in node.overridden else cluster.usual(_rail_count) or 0
    if len(subject.rails) < (wanted := subject.wanted.get("ib_device_count", usual)):
        source = "you expect" if "ib_device_count" in subject.wanted else "peers have"
        return Outcome(
            "fail",
            f"{counted(len(subject.rails), 'port')} on the compute fabric; {source} {wanted}"
            + _lacking(subject, cluster),
            "Look for the missing adapter with `lspci` and in `dmesg`, and report it to the provider. " + GO_WITHOUT,
        )
    if subject.rails:
        return Outcome("pass", f"{counted(len(subject.rails), 'port')} on the compute fabric")
    return Outcome("pass", f"no RDMA fabric ({listed(present)} left out)" if present else "no RDMA hardware")


def port_state(subject: CheckedNode, cluster: Cluster) -> Outcome | None:
    if not subject.rails:
        return None
    ports = [rail.port for rail in subject.rails]
    if faulty := [port for port in ports if port["state"] and not is_active(port)]:
        detail = listed((f"{spoken(port, subject)} is {_state(port)}" for port in faulty), 8)
        if (most := max(cluster.tally(_active_count))) > _active_count(subject):
            detail += f"; peers have {counted(most, 'active port')}"
        if all(port["state"] in ("INIT", "ARMED") for port in faulty):
            cure = "The link is up, but no subnet manager has configured it: start opensm, or ask the provider."
        else:
            cure = "Have the cable, the transceiver and the switch port checked."
        way_round = GO_WITHOUT if _active_count(subject) else "To go on without RDMA, set ib_devices to []."
        return Outcome("fail", detail, f"{cure} {way_round}")
    if unread := [port for port in ports if not port["state"]]:
        return _unreadable("state", unread)
    return Outcome("pass", f"{counted(len(ports), 'port')} active")


def link_rate(subject: CheckedNode, cluster: Cluster) -> Outcome | None:
    active = [rail for rail in subject.rails if is_active(rail.port)]
    if not active:
        return None
    slow = []
    source = "you expect" if "ib_link_rate" in subject.wanted else "others reach"
    for rail in active:
        # A port that the user chose from outside the compute fabric has nothing to live up to.
        usual = rail.best_gbps and max(rail.best_gbps, cluster.usual(_best_rate) or 0)
        expected = subject.wanted.get("ib_link_rate", usual)
        if (rate := rail.port["rate_gbps"]) and expected and rate < expected:
            slow.append(f"{spoken(rail.port, subject)} runs at {rate:g} Gb/s where {source} {expected:g}")
    if slow:
        advice = "The slowest link sets the pace of the whole job. Have its cable reseated or replaced."
        return Outcome("fail", listed(slow, 8), advice)
    rates = {rail.port["rate_gbps"] or 0 for rail in active}
    if 0 in rates:
        return _unreadable("rate", [rail.port for rail in active if not rail.port["rate_gbps"]])
    return Outcome("pass", f"{listed(f'{rate:g}' for rate in sorted(rates))} Gb/s")


def verbs_library(subject: CheckedNode, cluster: Cluster) -> Outcome | None:
    if not subject.rails:
        return None
    if error := subject.facts["rdma"]["verbs_error"]:
        return Outcome(
            "fail",
            f"the verbs library does not load, so NCCL would use TCP: {error}",
            "Install libibverbs1 and ibverbs-providers. The role muster.cluster.ofed does so with ofed_install=true.",
        )
    return Outcome("pass", "libibverbs loads")


def device_files(subject: CheckedNode, cluster: Cluster) -> Outcome | None:
    used = {rail.port["device"] for rail in subject.rails}
    adapters = [device for device in subject.facts["rdma"]["devices"] if device["name"] in used]
    if not adapters:
        return None
    if closed := [device["device_file"] for device in adapters if device["device_file_usable"] is False]:
        return Outcome(
            "fail",
            f"this login cannot open {listed(closed)}",
            "Install rdma-core, whose udev rules open these files to users. Give a container /dev/infiniband.",
        )
    if unlisted := [device["name"] for device in adapters if device["device_file"] is None]:
        detail = f"/sys/class/infiniband_verbs has no entry for {listed(unlisted)}"
        return Outcome("unknown", detail, "Load the kernel module: modprobe ib_uverbs.")
    return Outcome("pass", "the device files can be opened")


def memlock(subject: CheckedNode, cluster: Cluster) -> Outcome | None:
    if not subject.rails:
        return None
    limit = subject.facts["limits"]["memlock_bytes"]
    if limit == UNLIMITED or subject.facts["limits"]["memlock_exempt"]:
        return Outcome("pass", "locked memory is unlimited")
    detail = f"locked memory is limited to {limit / MIB:g} MiB"
    if limit >= subject.wanted.get("memlock_limit", MEMLOCK_ENOUGH_GIB) * 1024 * MIB:
        return Outcome("pass", detail)
    return Outcome(
        "fail" if limit <= MEMLOCK_TOO_LOW else "warn",
        f"{detail}, and RDMA must lock its buffers",
        "Put `* - memlock unlimited` in /etc/security/limits.d/rdma.conf, or start the container with "
        "`--ulimit memlock=-1`. Only new logins get it, and Ansible keeps its connection open for a minute.",
    )


def ipoib_address(subject: CheckedNode, cluster: Cluster) -> Outcome | None:
    """One node without an address moves the whole job to Ethernet, which some providers do not connect."""
    if not (peers := cluster.tally(_has_ipoib)[True]) or {"fabric_interface", "fabric_address"} & {
        *subject.placement.overridden
    }:
        return None
    if _has_ipoib(subject):
        return Outcome("pass", "IPoIB is up")
    return Outcome(
        "warn",
        f"no IPoIB interface is up with an address, unlike on {counted(peers, 'peer')}, so Ethernet is used",
        "Look at `ip address` on the node. One that has just booted may get its address shortly.",
    )


def _rail_count(subject: CheckedNode) -> int | None:
    return None if "ib_devices" in subject.placement.overridden else len(subject.rails) or None


def _active_count(subject: CheckedNode) -> int:
    return sum(is_active(rail.port) for rail in subject.rails)


def _best_rate(subject: CheckedNode) -> float | None:
    return max((rail.best_gbps for rail in subject.rails if rail.best_gbps), default=None)


def _has_ipoib(subject: CheckedNode) -> bool:
    return any(link.kind == "ipoib" for link in candidates(subject.facts))


def _lacking(subject: CheckedNode, cluster: Cluster) -> str:
    """Which ports a node is short of, as far as names can tell."""
    own = {port_name(rail.port) for rail in subject.rails}
    _, usual = cluster.usual(_rail_names) or (0, ())
    if absent := [name for name in usual if name not in own]:
        return f" ({listed(absent, 4)} missing)" if own else ""
    others = [port for port in all_ports(subject.facts) if port_name(port) not in own and not is_active(port)]
    return f" ({listed((f'{spoken(port)} is {_state(port)}' for port in others), 4)})" if others else ""


def _rail_names(subject: CheckedNode) -> tuple[int, tuple[str, ...]] | None:
    """The count comes first so that, in a tie, the node with more ports is the model."""
    count = _rail_count(subject)
    return (count, tuple(port_name(rail.port) for rail in subject.rails)) if count else None


def spoken(port: Port, subject: CheckedNode | None = None) -> str:
    """With `subject`, also where its cable leads, if that is known."""
    far = subject.cables.get(port_name(port)) if subject else None
    return f"{port['device']} port {port['number']}" + (f" (cabled to {far})" if far else "")


def _state(port: Port) -> str:
    """In the words of ibstat, which operators know."""
    state = "Initializing" if port["state"] == "INIT" else str(port["state"]).capitalize()
    return state if port["physical_state"] in (None, "LinkUp") else f"{state} ({port['physical_state']})"


def _unreadable(what: str, ports: list[Port]) -> Outcome:
    return Outcome("unknown", f"sysfs gives no {what} for {listed(map(spoken, ports))}", "Compare with `ibstat`.")
