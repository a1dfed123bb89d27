"""Judges what perftest measured on the rails."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ...module_utils.benchmark.output_common import first_match
from ...module_utils.benchmark.perftest import BANDWIDTH, DELAY, GPU, HOST, LATENCY
from ...module_utils.benchmark.perftest_output import NOTHING_ARRIVED, read_perftest
from ..checks.model import Finding, Outcome
from ..reports.measurements import RailMeasurement
from ..reports.report import worst
from ..text.units import figure
from ..topology.rails import Rail, port_name
from .nodes import BenchmarkNode
from .options import Thresholds
from .verdicts import SEE_LOGS, Baseline, CompletedTest, JudgedTest, judge_pairs

# Only these count against a link. Status 12 is "retries exhausted"; RoCE finds its route on the way to RTR.
LINK_FAILURE = r"Failed status(?: 12|-.*\(12\)):|Port number \d+ state is|Failed to modify QP.* to RTR"
CHECK_CABLE = "Run health.yml for the port's rate and error counters, then have its cable and switch port checked."
CHECK_PCIE = "The link is sound. Check the PCIe width of the GPU and the adapter, and that ACS is off."
CHECK_GPUDIRECT = "Load nvidia-peermem, or use a driver and a perftest with DMA-BUF. Without it NCCL is slower."
CHECK_COMMON = "No single link explains it. Look at what all share: switches, PCIe settings, MTU, benchmark_bw_args."
_ALL_RAILS = "all rails"
_NO_RESULT = Outcome("unknown", "not measured", SEE_LOGS)


@dataclass(frozen=True)
class PerftestMeasurement:
    """One test of a bout, in all its directions."""

    value: float | None = None  # the worse direction's
    fault: Outcome | None = None


def is_usable(rail: Rail) -> bool:
    return rail.port["state"] in ("ACTIVE", None)


def link_gbps(played_on: Sequence[Rail]) -> float:
    return min(rail.best_gbps or rail.port["rate_gbps"] or 0 for rail in played_on)


class RailResults:
    """The trials of bandwidth and of latency on each rail. Every rail of the same rate counts as a peer."""

    def __init__(
        self, played: Sequence[CompletedTest], entrants: dict[str, BenchmarkNode], thresholds: Thresholds
    ) -> None:
        self._entrants, self._thresholds = entrants, thresholds
        self.bandwidth: dict[int, list[JudgedTest]] = defaultdict(list)
        self.latency: dict[int, list[JudgedTest]] = defaultdict(list)
        read = [(each, {test: _measured(each, test) for test in (GPU, HOST, DELAY)}) for each in played]
        # The second round is mostly suspects, so it sets the standard only where the first gave no figure.
        self._peers: dict[tuple[str, float], dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
        for each, tests in read:
            for test, measured in tests.items():
                if measured.value:
                    self._peers[test, self._rate(each)][each.round].append(measured.value)
        self._yardsticks: dict[tuple[str, float], Baseline] = {}
        for each, tests in read:
            rail = each.bout["rail"] or 0
            self.bandwidth[rail].append(self._bandwidth(each, tests[GPU], tests[HOST]))
            self.latency[rail].append(self._latency(each, tests[DELAY]))

    def judge(self) -> Iterator[tuple[list[Finding], RailMeasurement]]:
        """For each port of each node."""
        for place in sorted({place for entrant in self._entrants.values() for place in entrant.rails}):
            bandwidth, latency = judge_pairs(self.bandwidth[place]), judge_pairs(self.latency[place])
            fastest = {node: trial for trial in _by_value(self.bandwidth[place]) for node in trial.nodes}
            quickest = {node: trial for trial in _by_value(self.latency[place]) for node in trial.nodes}
            for name, entrant in self._entrants.items():
                if rail := entrant.rails.get(place):
                    outcomes = {BANDWIDTH: bandwidth.get(name) or _untested(entrant, rail)}
                    if name in latency and (name in quickest or outcomes[BANDWIDTH].verdict in ("pass", "warn")):
                        outcomes[LATENCY] = latency[name]
                    best, quick = fastest.get(name), quickest.get(name)
                    yield (
                        [_finding(check, outcome, rail) for check, outcome in outcomes.items()],
                        {
                            "node": name,
                            "rail": place,
                            "port": port_name(rail.port),
                            "peer": next(node for node in best.nodes if node != name) if best else None,
                            "link_gbps": link_gbps([rail]) or None,
                            "gbps": best.value if best else None,
                            "latency_us": round(1 / quick.value, 2) if quick and quick.value else None,
                            "verdict": worst(outcome.verdict for outcome in outcomes.values()),
                        },
                    )

    def _rails(self, played: CompletedTest) -> list[Rail]:
        return [self._entrants[node].rails[played.bout["rail"] or 0] for node in played.nodes]

    def _rate(self, played: CompletedTest) -> float:
        return link_gbps(self._rails(played))

    def _yardstick(self, test: str, rate: float) -> Baseline:
        if (test, rate) not in self._yardsticks:
            rounds, limits = self._peers[test, rate], self._thresholds
            values = rounds[min(rounds)]
            self._yardsticks[test, rate] = (
                Baseline.of((1 / value for value in values), 1 / limits.latency_us, 0.5)
                if test == DELAY
                else Baseline.of(values, rate * limits.link, limits.peers)
            )
        return self._yardsticks[test, rate]

    def _bandwidth(self, played: CompletedTest, gpu: PerftestMeasurement, host: PerftestMeasurement) -> JudgedTest:
        if gpu.value and host.value and self._yardstick(GPU, self._rate(played)).common_shortfall:
            peers = self._yardstick(HOST, self._rate(played))
            # With no good result in GPU memory to compare with, one in host memory can still show a bad link.
            gpu = PerftestMeasurement() if host.value < peers.floor else gpu
        value = gpu.value or host.value
        if not value:
            return JudgedTest(played.nodes, fault=played.not_run or host.fault or gpu.fault or _NO_RESULT)
        rate = self._rate(played)
        stick, needed = self._yardstick(GPU if gpu.value else HOST, rate), rate * self._thresholds.link
        memory = "GPU memory" if gpu.value else "host memory"
        trial = JudgedTest(played.nodes, value, f"{figure(value)} Gb/s in {memory}")
        sound_link = bool(gpu.value and host.value and host.value >= max(needed, stick.floor))
        if value < stick.floor:
            detail = f"{trial.summary}, where peers reach {figure(stick.usual)} and the link should carry {rate:g}"
            if sound_link:
                return replace(trial, fault=Outcome("fail", f"{detail}; host memory reaches that", CHECK_PCIE))
            ports = {
                node: rail.port["rate_gbps"] or rate
                for node, rail in zip(played.nodes, self._rails(played), strict=True)
            }
            culprits = tuple(node for node, own in ports.items() if own < rate)
            detail += "".join(f"; the port of {node} runs at {ports[node]:g}" for node in culprits)
            return replace(trial, fault=Outcome("fail", detail, CHECK_CABLE), culprits=culprits)
        if gpu.fault:
            detail = f"{trial.summary}, but the test in GPU memory {gpu.fault.detail}"
            return replace(trial, fault=Outcome("warn", detail, CHECK_GPUDIRECT))
        if stick.common_shortfall and value < needed:
            # One process that writes from host memory may not fill a fast link, and that is no fault of the link.
            tools_limit = sound_link or (not gpu.value and stick.usual >= rate / 2)
            detail = f"{_ALL_RAILS} of {rate:g} Gb/s reach about {figure(stick.usual)} in {memory}"
            detail += "; either end may be at fault" * (len(self._entrants) == 2)
            advice = CHECK_PCIE if sound_link else CHECK_COMMON
            return replace(trial, caveat=Outcome("warn" if tools_limit else "fail", detail, advice))
        return trial

    def _latency(self, played: CompletedTest, measured: PerftestMeasurement) -> JudgedTest:
        """Its value is the inverse, so that more is better here too."""
        if not measured.value:
            return JudgedTest(played.nodes, fault=played.not_run or measured.fault or _NO_RESULT)
        stick, limit = self._yardstick(DELAY, self._rate(played)), self._thresholds.latency_us
        trial = JudgedTest(played.nodes, 1 / measured.value, f"{figure(measured.value)} us")
        usual = figure(1 / stick.usual)
        if measured.value <= limit:
            return trial
        # Each switch on the way adds some, so a pair must be slow by both measures.
        if measured.value > 2 / stick.usual:
            return replace(trial, fault=Outcome("warn", f"{trial.summary}, where peers take {usual}", CHECK_CABLE))
        if stick.common_shortfall:
            advice = (
                "That is normal for RoCE across several switches. If it is here, raise benchmark_thresholds.latency_us."
            )
            return replace(
                trial, caveat=Outcome("warn", f"{_ALL_RAILS} take about {usual} us, above {limit:g}", advice)
            )
        return trial


def _by_value(trials: Sequence[JudgedTest]) -> list[JudgedTest]:
    return sorted((trial for trial in trials if trial.value), key=lambda trial: trial.value or 0)


def _measured(played: CompletedTest, test: str) -> PerftestMeasurement:
    values = []
    for sender, name in enumerate(played.nodes[: 1 if test == DELAY else 2]):
        label = f"{test} {sender}"
        runs = {node: run for node, own in played.accounts.items() for run in own["runs"] if run["label"] == label}
        if not runs:
            return PerftestMeasurement()
        readings = {node: read_perftest(run["output"]) for node, run in runs.items()}
        if name in readings and readings[name]["ok"]:
            values.append(readings[name]["latency_us" if test == DELAY else "gbps"] or 0)
            continue
        for node, run in runs.items():
            if line := first_match(run["output"].splitlines(), LINK_FAILURE):
                return PerftestMeasurement(fault=Outcome("fail", f"failed on {node}: {line}", CHECK_CABLE))
        if name in readings and readings[name]["reason"] == NOTHING_ARRIVED:
            return PerftestMeasurement(
                fault=Outcome("fail", f"the ends connected, but no message from {name} arrived", CHECK_CABLE)
            )
        # A stall is the link's only once both ends have each other's address.
        if any(run["timed_out"] for run in runs.values()) and len(runs) == 2:
            connected = all("remote address" in run["output"] for run in runs.values())
            detail = "did not end within benchmark_timeout"
            return PerftestMeasurement(
                fault=Outcome("fail", detail, CHECK_CABLE) if connected else Outcome("unknown", detail, SEE_LOGS)
            )
        # The end that failed by itself, and of two the server, whose going makes the client fail.
        node = min(runs, key=lambda node: (not runs[node]["code"], node == name))
        advice = f"This is a limit of the tool or the host, and says nothing of the link. {SEE_LOGS}"
        return PerftestMeasurement(
            fault=Outcome("unknown", f"could not run on {node}: {readings[node]['reason']}", advice)
        )
    return PerftestMeasurement(min(values))


def _untested(entrant: BenchmarkNode, rail: Rail) -> Outcome:
    if not is_usable(rail):
        return Outcome(
            "fail", f"the port is {rail.port['state']}", "Run health.yml, which tells why a port is not active."
        )
    if why := entrant.unfit.get("perftest"):
        return Outcome("unknown", f"{_ALL_RAILS} untested: {why}", "Install perftest, as ofed_install=true does.")
    return Outcome("unknown", "no other node can test this rail", "Run with two or more sound nodes.")


def _finding(check: str, outcome: Outcome, rail: Rail) -> Finding:
    """What holds for all rails names none, so that it is shown once."""
    detail = outcome.detail if outcome.detail.startswith(_ALL_RAILS) else f"{port_name(rail.port)}: {outcome.detail}"
    return Finding(check, outcome.verdict, detail, outcome.advice)
