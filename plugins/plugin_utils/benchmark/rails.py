"""Judge the bandwidth and latency that perftest measured on each rail."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ...module_utils.benchmark.model import ProgramResult
from ...module_utils.benchmark.output_common import first_match
from ...module_utils.benchmark.perftest import BANDWIDTH, GPU_MODE, HOST_MODE, LATENCY, LATENCY_MODE
from ...module_utils.benchmark.perftest_output import NOTHING_ARRIVED, read_perftest
from ...module_utils.common.units import figure
from ...module_utils.preflight.model import Finding, Outcome, Verdict
from ...module_utils.topology.rails import Rail, port_name
from ..ansible_ext.front_end import command_name
from ..reports.measurements import RailMeasurement
from ..reports.report import worst
from .nodes import BenchmarkNode
from .options import Thresholds
from .verdicts import SEE_LOGS, Baseline, CompletedTest, JudgedTest, judge_pairs

# Only these errors count against a link. Status 12 is "retries exhausted"; RoCE resolves its route on the way to RTR.
LINK_FAILURE = r"Failed status(?: 12|-.*\(12\)):|Port number \d+ state is|Failed to modify QP.* to RTR"
CHECK_CABLE = (
    f"Run {command_name('health')} for the port's rate and error counters, then have its cable and switch port checked."
)
CHECK_PCIE = "The link is healthy. Check the PCIe width of the GPU and the adapter, and that ACS is off."
CHECK_GPUDIRECT = "Load nvidia-peermem, or use a driver and a perftest with DMA-BUF. Without it NCCL is slower."
CHECK_COMMON = "No single link explains it. Look at what all share: switches, PCIe settings, MTU, benchmark_bw_args."
CHECK_LATENCY = "That is normal for RoCE across several switches. If it is here, raise benchmark_thresholds.latency_us."
# EFA has no reliable connections, and one flow does not fill a device.
NOT_ON_EFA = Outcome(
    Verdict.UNKNOWN, "perftest is not run on EFA", "The all-reduce across nodes measures that network."
)
_ALL_RAILS = "all rails"
_NO_RESULT = Outcome(Verdict.UNKNOWN, "not measured", SEE_LOGS)


@dataclass(frozen=True)
class PerftestMeasurement:
    """One mode of a test (GPU memory, host memory or latency), over all of its directions."""

    value: float | None = None  # of the slower direction
    fault: Outcome | None = None


def is_usable(rail: Rail) -> bool:
    return rail.port["state"] in ("ACTIVE", None)


def link_gbps(ends: Sequence[Rail]) -> float:
    return min(rail.best_gbps or rail.port["rate_gbps"] or 0 for rail in ends)


class RailResults:
    """The judged bandwidth and latency tests, by rail index. All rails of the same rate count as peers."""

    def __init__(self, tests: Sequence[CompletedTest], nodes: dict[str, BenchmarkNode], thresholds: Thresholds) -> None:
        self._nodes, self._thresholds = nodes, thresholds
        measured = [
            (completed, {mode: _measurement(completed, mode) for mode in (GPU_MODE, HOST_MODE, LATENCY_MODE)})
            for completed in tests
        ]
        by_round: dict[tuple[str, float], dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
        for completed, modes in measured:
            for mode, measurement in modes.items():
                if measurement.value:
                    by_round[mode, self._rate(completed)][completed.round].append(measurement.value)
        # The second round holds mostly suspects, so it sets the baseline only if the first measured nothing.
        self._baselines = {key: self._baseline(*key, values[min(values)]) for key, values in by_round.items()}
        self.bandwidth: dict[int, list[JudgedTest]] = defaultdict(list)
        self.latency: dict[int, list[JudgedTest]] = defaultdict(list)
        for completed, modes in measured:
            index = completed.test["rail"] or 0
            self.bandwidth[index].append(self._judge_bandwidth(completed, modes[GPU_MODE], modes[HOST_MODE]))
            self.latency[index].append(self._judge_latency(completed, modes[LATENCY_MODE]))

    def judge(self) -> Iterator[tuple[list[Finding], RailMeasurement]]:
        """Yield the findings and the measurement for each port of each node."""
        for index in sorted({index for node in self._nodes.values() for index in node.rails}):
            bandwidth, latency = judge_pairs(self.bandwidth[index]), judge_pairs(self.latency[index])
            best_bandwidth, best_latency = _best_by_node(self.bandwidth[index]), _best_by_node(self.latency[index])
            for name, node in self._nodes.items():
                if not (rail := node.rails.get(index)) or node.has_efa:
                    continue
                outcomes = {BANDWIDTH: bandwidth.get(name) or _untested(node, rail)}
                if name in latency and (
                    name in best_latency or outcomes[BANDWIDTH].verdict in (Verdict.PASS, Verdict.WARN)
                ):
                    outcomes[LATENCY] = latency[name]
                best, lowest = best_bandwidth.get(name), best_latency.get(name)
                measurement: RailMeasurement = {
                    "node": name,
                    "rail": index,
                    "port": port_name(rail.port),
                    "peer": next((other for other in best.nodes if other != name), None) if best else None,
                    "link_gbps": link_gbps([rail]) or None,
                    "gbps": best.value if best else None,
                    "latency_us": round(1 / lowest.value, 2) if lowest and lowest.value else None,
                    "verdict": worst(outcome.verdict for outcome in outcomes.values()),
                }
                yield [_finding(check, outcome, rail) for check, outcome in outcomes.items()], measurement

    def _rails(self, completed: CompletedTest) -> dict[str, Rail]:
        return {name: self._nodes[name].rails[completed.test["rail"] or 0] for name in completed.nodes}

    def _rate(self, completed: CompletedTest) -> float:
        return link_gbps(list(self._rails(completed).values()))

    def _baseline(self, mode: str, rate: float, values: list[float]) -> Baseline:
        limits = self._thresholds
        if mode == LATENCY_MODE:
            return Baseline.of((1 / value for value in values), required=1 / limits.latency_us, share_of_peers=0.5)
        return Baseline.of(values, required=rate * limits.link, share_of_peers=limits.peers)

    def _judge_bandwidth(
        self, completed: CompletedTest, gpu: PerftestMeasurement, host: PerftestMeasurement
    ) -> JudgedTest:
        rate = self._rate(completed)
        # If GPU memory is slow on every rail, only the result in host memory can still show a bad link.
        gpu_slow_everywhere = gpu.value and self._baselines[GPU_MODE, rate].all_below_expected
        if gpu_slow_everywhere and host.value and host.value < self._baselines[HOST_MODE, rate].minimum:
            gpu = PerftestMeasurement()
        value = gpu.value or host.value
        if not value:
            return JudgedTest(completed.nodes, fault=completed.not_run or host.fault or gpu.fault or _NO_RESULT)
        baseline = self._baselines[GPU_MODE if gpu.value else HOST_MODE, rate]
        required, typical = rate * self._thresholds.link, figure(baseline.typical)
        memory = "GPU memory" if gpu.value else "host memory"
        judged = JudgedTest(completed.nodes, value, f"{figure(value)} Gb/s in {memory}")
        link_is_healthy = bool(gpu.value and host.value and host.value >= max(required, baseline.minimum))
        if value < baseline.minimum:
            detail = f"{judged.summary}, where peers reach {typical} and the link should carry {rate:g}"
            if link_is_healthy:
                return replace(judged, fault=Outcome(Verdict.FAIL, f"{detail}; host memory reaches that", CHECK_PCIE))
            port_rates = {name: rail.port["rate_gbps"] or rate for name, rail in self._rails(completed).items()}
            culprits = tuple(name for name, port_rate in port_rates.items() if port_rate < rate)
            detail += "".join(f"; the port of {name} runs at {port_rates[name]:g}" for name in culprits)
            return replace(judged, fault=Outcome(Verdict.FAIL, detail, CHECK_CABLE), culprits=culprits)
        if gpu.fault:
            detail = f"{judged.summary}, but the test in GPU memory {gpu.fault.detail}"
            return replace(judged, fault=Outcome(Verdict.WARN, detail, CHECK_GPUDIRECT))
        if baseline.all_below_expected and value < required:
            # One process that writes from host memory may not fill a fast link, and that is no fault of the link.
            limited_by_host = link_is_healthy or (not gpu.value and baseline.typical >= rate / 2)
            detail = f"{_ALL_RAILS} of {rate:g} Gb/s reach about {typical} in {memory}"
            if len(self._nodes) == 2:
                detail += "; either end may be at fault"
            advice = CHECK_PCIE if link_is_healthy else CHECK_COMMON
            return replace(judged, caveat=Outcome(Verdict.WARN if limited_by_host else Verdict.FAIL, detail, advice))
        return judged

    def _judge_latency(self, completed: CompletedTest, measurement: PerftestMeasurement) -> JudgedTest:
        """The judged value is 1 / latency, so that higher is better, as for bandwidth."""
        if not (latency := measurement.value):
            return JudgedTest(completed.nodes, fault=completed.not_run or measurement.fault or _NO_RESULT)
        baseline, limit = self._baselines[LATENCY_MODE, self._rate(completed)], self._thresholds.latency_us
        judged = JudgedTest(completed.nodes, 1 / latency, f"{figure(latency)} us")
        typical = figure(1 / baseline.typical)
        if latency <= limit:
            return judged
        # Each switch on the path adds latency, so a pair must exceed both the limit and twice its peers' latency.
        if latency > 2 / baseline.typical:
            return replace(
                judged, fault=Outcome(Verdict.WARN, f"{judged.summary}, where peers take {typical}", CHECK_CABLE)
            )
        if baseline.all_below_expected:
            detail = f"{_ALL_RAILS} take about {typical} us, above {limit:g}"
            return replace(judged, caveat=Outcome(Verdict.WARN, detail, CHECK_LATENCY))
        return judged


def _best_by_node(tests: Sequence[JudgedTest]) -> dict[str, JudgedTest]:
    ascending = sorted((test for test in tests if test.value), key=lambda test: test.value or 0)
    return {name: test for test in ascending for name in test.nodes}


def _measurement(completed: CompletedTest, mode: str) -> PerftestMeasurement:
    senders = completed.nodes[:1] if mode == LATENCY_MODE else completed.nodes
    values = []
    for index, sender in enumerate(senders):
        programs = {
            name: program
            for name, result in completed.results.items()
            for program in result["programs"]
            if program["label"] == f"{mode} {index}"
        }
        if not programs:
            return PerftestMeasurement()
        output = read_perftest(programs[sender]["output"] if sender in programs else "")
        if not output["ok"]:
            return PerftestMeasurement(fault=_diagnose_failure(programs, sender))
        values.append(output["latency_us" if mode == LATENCY_MODE else "gbps"] or 0)
    return PerftestMeasurement(value=min(values))


def _diagnose_failure(programs: dict[str, ProgramResult], sender: str) -> Outcome:
    for name, program in programs.items():
        if line := first_match(program["output"].splitlines(), LINK_FAILURE):
            return Outcome(Verdict.FAIL, f"failed on {name}: {line}", CHECK_CABLE)
    reasons = {name: read_perftest(program["output"])["reason"] for name, program in programs.items()}
    if reasons.get(sender) == NOTHING_ARRIVED:
        return Outcome(Verdict.FAIL, f"the ends connected, but no message from {sender} arrived", CHECK_CABLE)
    if len(programs) == 2 and any(program["timed_out"] for program in programs.values()):
        # A stall counts against the link only after both ends have exchanged their addresses.
        connected = all("remote address" in program["output"] for program in programs.values())
        detail = "did not end within benchmark_timeout"
        return Outcome(Verdict.FAIL, detail, CHECK_CABLE) if connected else Outcome(Verdict.UNKNOWN, detail, SEE_LOGS)
    # Report the end that failed. If both did, report the server, since its exit makes the client fail.
    name = min(programs, key=lambda name: (not programs[name]["code"], name == sender))
    advice = f"This is a limit of the tool or the host, and is no evidence against the link. {SEE_LOGS}"
    return Outcome(Verdict.UNKNOWN, f"could not run on {name}: {reasons[name]}", advice)


def _untested(node: BenchmarkNode, rail: Rail) -> Outcome:
    if not is_usable(rail):
        advice = f"Run {command_name('health')}, which tells why a port is not active."
        return Outcome(Verdict.FAIL, f"the port is {rail.port['state']}", advice)
    if reason := node.unavailable.get("perftest"):
        return Outcome(
            Verdict.UNKNOWN, f"{_ALL_RAILS} untested: {reason}", "Install perftest, as ofed_install=true does."
        )
    return Outcome(Verdict.UNKNOWN, "no other node can test this rail", "Run with two or more healthy nodes.")


def _finding(check: str, outcome: Outcome, rail: Rail) -> Finding:
    """A finding about all rails names no port, so that the report shows it once."""
    detail = outcome.detail if outcome.detail.startswith(_ALL_RAILS) else f"{port_name(rail.port)}: {outcome.detail}"
    return Finding(check, outcome.verdict, detail, outcome.advice)
