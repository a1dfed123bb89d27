"""Checks of what the ports' counters gained since the last report. A total alone says nothing of today."""

from collections.abc import Iterator
from typing import NamedTuple

from ...module_utils.probe.facts import Port
from ..text.names import counted, listed
from ..text.units import duration
from ..topology.rails import all_ports, is_active, port_name
from .model import CheckedNode, Cluster, Outcome, Verdict
from .rdma import spoken

HOUR = 3600
FLAPS = "link_downed"
CABLE = "Have the cable cleaned and reseated. If it goes on, replace the cable, then try another switch port."


class Allowance(NamedTuple):
    per_hour: float
    verdict: Verdict
    window: int = HOUR  # a shorter time between reports counts as this long, so that one error makes no rate
    ceiling: int | None = None  # where the counter stops


# The rates are those of NVIDIA's NVSentinel.
ALLOWANCES = {
    "symbol_error": Allowance(120, "fail", ceiling=0xFFFF),
    "local_link_integrity_errors": Allowance(0, "fail"),
    "excessive_buffer_overrun_errors": Allowance(0, "fail"),
    "link_error_recovery": Allowance(5 * 60, "warn", 60, 0xFF),
    "port_rcv_errors": Allowance(10 * HOUR, "warn", 1, 0xFFFF),
    "port_xmit_discards": Allowance(100 * HOUR, "warn", 1, 0xFFFF),
    "local_ack_timeout_err": Allowance(HOUR, "warn", 1),
    "rnr_nak_retry_err": Allowance(0, "warn"),  # a slow receiver causes these too, so they prove no fault
}


def flaps(subject: CheckedNode, cluster: Cluster) -> Outcome | None:
    if not (earlier := subject.health_data.earlier):
        return None
    since = f"in the {duration(_elapsed(subject))} since the last report"
    growth = [(port, gain) for port, name, gain, _ in _growth(subject) if name == FLAPS]
    allowed = subject.wanted["ib_link_flaps"]
    if bad := [f"{spoken(port, subject)} went down {counted(gain, 'time')}" for port, gain in growth if gain > allowed]:
        return Outcome("fail", f"{listed(bad, 4)} {since}", CABLE)
    # A rail that is down or slow on every node passes for a spare. Only the last report can tell that it is none.
    lost = {name for name, port in earlier["ports"].items() if port["in_use"]}
    lost -= {port_name(rail.port) for rail in subject.rails}
    if lost and "ib_devices" not in subject.placement.overridden:
        ports = {port_name(port): port for port in all_ports(subject.facts)}
        fates = [f"{name} is {_fate(ports.get(name))}" for name in sorted(lost)]
        return Outcome(
            "warn",
            f"{listed(fates, 4)}, but was on the compute fabric at the last report",
            "If all nodes say so, have that rail's switch checked. To make this a failure, set health_expect.",
        )
    return Outcome("pass", f"{counted(sum(gain for _, gain in growth), 'flap')} {since}") if growth else None


def errors(subject: CheckedNode, cluster: Cluster) -> Outcome | None:
    ports = [rail.port for rail in subject.rails if is_active(rail.port)]
    unread = [port for port in ports if not subject.deep["ports"][port_name(port)]["counters"]]
    excess: dict[Verdict, list[str]] = {"fail": [], "warn": []}
    growth = [row for row in _growth(subject) if row[1] in ALLOWANCES]
    for port, name, gain, total in growth:
        rule = ALLOWANCES[name]
        per_hour = subject.wanted.get("ib_error_counters", {}).get(name, rule.per_hour)
        if gain > per_hour * max(_elapsed(subject), rule.window) / HOUR or (gain and total == rule.ceiling):
            excess[rule.verdict].append(f"{spoken(port, subject)} gained {gain} {name}")
    if found := [*excess["fail"], *excess["warn"]]:
        detail = f"{listed(found, 4)} in the {duration(_elapsed(subject))} since the last report"
        return Outcome("fail" if excess["fail"] else "warn", detail, CABLE)
    if unread:
        advice = "Virtual functions often have none. Ask the provider for the switch's counters."
        return Outcome("unknown", f"sysfs gives no error counters for {listed(map(spoken, unread), 3)}", advice)
    return Outcome("pass", "error counters are within their limits") if growth else None


def _growth(subject: CheckedNode) -> Iterator[tuple[Port, str, int, int]]:
    """Each rail's counters, with their gain and their total."""
    earlier = subject.health_data.earlier
    for rail in subject.rails:
        if earlier and (before := earlier["ports"].get(port_name(rail.port))):
            for name, total in subject.deep["ports"][port_name(rail.port)]["counters"].items():
                if (old := before["counters"].get(name)) is not None:
                    yield rail.port, name, total - old if total >= old else total, total  # it may have been cleared


def _elapsed(subject: CheckedNode) -> float:
    earlier = subject.health_data.earlier
    return max(subject.health_data.asked[1] - earlier["time"], 0) if earlier else 0


def _fate(port: Port | None) -> str:
    return "gone" if port is None else "slower" if is_active(port) else "down"
