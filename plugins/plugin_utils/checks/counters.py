"""Check how much the ports' error counters grew since the last report. Totals are not judged."""

from collections.abc import Iterator
from typing import NamedTuple

from ...module_utils.common.names import counted, listed
from ...module_utils.common.units import duration
from ...module_utils.preflight.model import CheckedNode, Cluster, Outcome, Verdict
from ...module_utils.preflight.rdma import describe_port
from ...module_utils.probe.facts import Port
from ...module_utils.topology.rails import EFA, all_ports, is_active, port_name

HOUR = 3600
FLAPS = "link_downed"
CABLE = "Have the cable cleaned and reseated. If errors continue, replace the cable, then try another switch port."
REPORT_EFA = "Check that the security group allows all traffic within itself. If errors continue, replace the instance."


class CounterLimit(NamedTuple):
    per_hour: float
    verdict: Verdict
    window: int = HOUR  # shorter intervals count as this long, so that a single error is not a high rate
    ceiling: int | None = None  # the value at which the counter saturates


# The first eight rates are those of NVIDIA's NVSentinel.
COUNTER_LIMITS = {
    "symbol_error": CounterLimit(120, Verdict.FAIL, ceiling=0xFFFF),
    "local_link_integrity_errors": CounterLimit(0, Verdict.FAIL),
    "excessive_buffer_overrun_errors": CounterLimit(0, Verdict.FAIL),
    "link_error_recovery": CounterLimit(5 * 60, Verdict.WARN, 60, 0xFF),
    "port_rcv_errors": CounterLimit(10 * HOUR, Verdict.WARN, 1, 0xFFFF),
    "port_xmit_discards": CounterLimit(100 * HOUR, Verdict.WARN, 1, 0xFFFF),
    "local_ack_timeout_err": CounterLimit(HOUR, Verdict.WARN, 1),
    "rnr_nak_retry_err": CounterLimit(0, Verdict.WARN),  # a slow receiver also causes these, so they only warn
    # Broadcom's adapters. AMD counts the first four as critical.
    **dict.fromkeys(
        ("unrecoverable_err", "res_tx_pci_err", "res_rx_pci_err", "res_mem_err"), CounterLimit(0, Verdict.FAIL)
    ),
    # These also grow when another node fails or a job is killed, so they only warn: Broadcom's, AMD's and EFA's.
    **dict.fromkeys(("max_retry_exceeded", "req_tx_retry_excd_err"), CounterLimit(0, Verdict.WARN)),
    **dict.fromkeys(("unresponsive_remote_events", "impaired_remote_conn_events"), CounterLimit(0, Verdict.WARN)),
    **dict.fromkeys(("rdma_read_wr_err", "rdma_write_wr_err"), CounterLimit(0, Verdict.WARN)),
    **dict.fromkeys(("tx_rdma_ack_timeout", "retrans_timeout_events", "rx_drops"), CounterLimit(HOUR, Verdict.WARN, 1)),
}


def flaps(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    if not (earlier := node.health_data.earlier):
        return None
    since = f"in the {duration(_elapsed(node))} since the last report"
    growth = [(port, gain) for port, name, gain, __ in _growth(node) if name == FLAPS]
    allowed = node.expected["ib_link_flaps"]
    if bad := [
        f"{describe_port(port, node)} went down {counted(gain, 'time')}" for port, gain in growth if gain > allowed
    ]:
        return Outcome(Verdict.FAIL, f"{listed(bad, 4)} {since}", CABLE)
    # A rail that is down or slow on every node looks like a spare. Only the previous report shows otherwise.
    lost = {name for name, port in earlier["ports"].items() if port["in_use"]}
    lost -= {port_name(rail.port) for rail in node.rails}
    if lost and "ib_devices" not in node.placement.overridden and not node.placement.fabric.is_off:
        ports = {port_name(port): port for port in all_ports(node.facts)}
        changes = [f"{name} is {_describe_change(ports.get(name))}" for name in sorted(lost)]
        return Outcome(
            Verdict.WARN,
            f"{listed(changes, 4)}, but was on the compute fabric at the last report",
            "If all nodes say so, have that rail's switch checked. To make this a failure, set health_expect.",
        )
    return Outcome(Verdict.PASS, f"{counted(sum(gain for __, gain in growth), 'flap')} {since}") if growth else None


def errors(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    ports = [rail.port for rail in node.rails if is_active(rail.port)]
    unread = [port for port in ports if not node.deep["ports"][port_name(port)]["counters"]]
    excess: dict[Verdict, list[str]] = {Verdict.FAIL: [], Verdict.WARN: []}
    growth = [row for row in _growth(node) if row[1] in COUNTER_LIMITS]
    for port, name, gain, total in growth:
        rule = COUNTER_LIMITS[name]
        per_hour = node.expected.get("ib_error_counters", {}).get(name, rule.per_hour)
        if gain > per_hour * max(_elapsed(node), rule.window) / HOUR or (gain and total == rule.ceiling):
            excess[rule.verdict].append(f"{describe_port(port, node)} gained {gain} {name}")
    if problems := [*excess[Verdict.FAIL], *excess[Verdict.WARN]]:
        detail = f"{listed(problems, 4)} in the {duration(_elapsed(node))} since the last report"
        advice = REPORT_EFA if node.placement.fabric.kind == EFA else CABLE
        return Outcome(Verdict.FAIL if excess[Verdict.FAIL] else Verdict.WARN, detail, advice)
    if unread:
        advice = "Virtual functions often have none. Ask the provider for the switch's counters."
        return Outcome(
            Verdict.UNKNOWN, f"sysfs gives no error counters for {listed(map(describe_port, unread), 3)}", advice
        )
    return Outcome(Verdict.PASS, "error counters are within their limits") if growth else None


def _growth(node: CheckedNode) -> Iterator[tuple[Port, str, int, int]]:
    """Yield (port, counter name, increase, total) for each counter of each rail."""
    earlier = node.health_data.earlier
    for rail in node.rails:
        if earlier and (before := earlier["ports"].get(port_name(rail.port))):
            for name, total in node.deep["ports"][port_name(rail.port)]["counters"].items():
                if (old := before["counters"].get(name)) is not None:
                    yield rail.port, name, total - old if total >= old else total, total  # it may have been cleared


def _elapsed(node: CheckedNode) -> float:
    earlier = node.health_data.earlier
    return max(node.health_data.call_times[1] - earlier["time"], 0) if earlier else 0


def _describe_change(port: Port | None) -> str:
    return "gone" if port is None else "slower" if is_active(port) else "down"
