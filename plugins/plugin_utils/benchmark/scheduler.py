"""A whole benchmark: what each round tests, given what the earlier ones found.

Round 1 tests each node alone and all nodes in pairs. Round 2 tests the suspects again, with cleared partners. Round 3
tests together all the nodes that are left.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ...module_utils.benchmark.model import TestCase, TestKind, TestResult
from ...module_utils.benchmark.perftest import BANDWIDTH
from ..checks.model import Finding, Outcome
from ..reports.measurements import Measurements
from ..topology.rails import port_name
from . import pairing
from .all_reduce import AllReduceResults, scope
from .nodes import BenchmarkNode, group_by_hardware
from .options import BenchmarkOptions
from .rails import RailResults, is_usable, link_gbps
from .verdicts import CompletedTest, JudgedTest, judge_group, judge_pairs, pair_results

ALL_REDUCE_CHECKS: dict[str, TestKind] = {
    "nccl_tests_node": "nccl_tests",
    "torch_node": "torch",
    "torch_pair": "torch",
    "nccl_tests_cluster": "nccl_tests",
    "torch_cluster": "torch",
}
GPU_SIZE, TCP_SIZE, CPU_SIZE, FIRST_SIZE = 4 << 30, 256 << 20, 16 << 20, 256 << 10


@dataclass
class BenchmarkScheduler:
    entrants: dict[str, BenchmarkNode]
    options: BenchmarkOptions
    lost: dict[str, str]  # why a node dropped out, or never entered
    round: int = 0
    current: list[tuple[str, TestCase]] = field(default_factory=list)  # each with its check
    played: dict[str, list[CompletedTest]] = field(default_factory=lambda: defaultdict(list))  # by check

    def next_round(self) -> list[TestCase]:
        self.round += 1
        planned = (self._first, self._second, self._third)[self.round - 1]()
        self.current = [(check, {**bout, "id": number}) for number, (check, bout) in enumerate(planned)]
        return [bout for _, bout in self.current]

    def record(self, accounts: dict[str, list[TestResult]]) -> None:
        by_bout: dict[int, dict[str, TestResult]] = defaultdict(dict)
        for node, own in accounts.items():
            for account in own:
                by_bout[account["bout"]][node] = account
        for check, bout in self.current:
            self.played[check].append(CompletedTest(self.round, bout, by_bout[bout["id"]]))
        self.current = []

    def judge(self) -> tuple[dict[str, list[Finding]], Measurements]:
        findings: dict[str, list[Finding]] = {name: [] for name in (*self.entrants, *self.lost)}
        measurements: Measurements = {"rails": [], "curves": []}

        def note(check: str, outcomes: dict[str, Outcome]) -> None:
            for node, outcome in outcomes.items():
                findings[node].append(outcome.of(check))

        advice = "Mend that or leave the node out, and run the benchmark again."
        note("reachable", {node: Outcome("fail", why, advice) for node, why in self.lost.items()})
        drivers = {each.name: each.driver for each in self._present()}
        note("gpu_driver", {node: own for node, own in drivers.items() if own and own.verdict == "fail"})
        note("peer_connection", judge_pairs(list(self._connections())))
        if "perftest" in self.options.tests:
            for own, cell in self._rail_trials().judge():
                findings[cell["node"]] += own
                measurements["rails"].append(cell)
            note(BANDWIDTH, self._short_of_rails())
        for check, kind in ALL_REDUCE_CHECKS.items():
            if kind in self.options.tests:
                reductions = self._reductions(check)
                outcomes = _judge(check, reductions.trials)
                note(check, outcomes)
                explained = {*outcomes, *_failed(findings), *_untestable(findings, kind)}
                note(check, {node: why for node, why in self._left_out(check) if node not in explained})
                measurements["curves"] += reductions.curves
        nothing = Outcome("unknown", "none of the tests applies here", "A test needs two nodes, or two GPUs.")
        note("measured", {node: nothing for node, own in findings.items() if not own})
        for node in self.lost:  # its loss explains all that is unknown of it
            findings[node] = [finding for finding in findings[node] if finding.verdict != "unknown"]
        return {node: list(dict.fromkeys(own)) for node, own in findings.items()}, measurements

    def _first(self) -> Iterator[tuple[str, TestCase]]:
        for rail, nodes in self._on_rails().items():
            yield from (self._rail_bout(rail, pair) for pair in pairing.first_round(nodes))
        for check in ("nccl_tests_node", "torch_node"):
            yield from (self._reduction(check, [each.name]) for each in self._fit(check))
        for group in group_by_hardware(self._fit("torch_pair")):
            yield from (
                self._reduction("torch_pair", pair) for pair in pairing.first_round([each.name for each in group])
            )

    def _second(self) -> Iterator[tuple[str, TestCase]]:
        trials = self._rail_trials()
        for rail, nodes in self._on_rails().items():
            both = zip(pair_results(trials.bandwidth[rail]), pair_results(trials.latency[rail]), strict=True)
            found = [(pair, fast and prompt) for (pair, fast), (_, prompt) in both]
            yield from (self._rail_bout(rail, pair) for pair in pairing.second_round(found, nodes))
        for check in ("nccl_tests_node", "torch_node"):
            for trial in self._reductions(check).trials:
                if (trial.fault or trial.caveat) and not trial.lasting and trial.nodes[0] not in self.lost:
                    yield self._reduction(check, trial.nodes)
        found = pair_results(self._reductions("torch_pair").trials)
        for group in group_by_hardware(self._fit("torch_pair")):
            pairs = pairing.second_round(found, [each.name for each in group])
            yield from (self._reduction("torch_pair", pair) for pair in pairs)

    def _third(self) -> Iterator[tuple[str, TestCase]]:
        findings, _ = self.judge()
        failed = _failed(findings)
        for check in ("nccl_tests_cluster", "torch_cluster"):
            doubtful = _untestable(findings, ALL_REDUCE_CHECKS[check])
            for group in group_by_hardware(each for each in self._fit(check) if each.name not in failed):
                names = [each.name for each in group]
                # One node on which the program cannot run would cost all the others their result.
                names = [name for name in names if name not in doubtful] or names
                if len(names) > 1:
                    yield self._reduction(check, names)

    def _applies(self, check: str, entrant: BenchmarkNode) -> bool:
        fewest_gpus = 2 if scope(check) == "node" else 1 if ALL_REDUCE_CHECKS[check] == "nccl_tests" else 0
        has_company = scope(check) == "node" or len({*self.entrants, *self.lost}) > 1
        return ALL_REDUCE_CHECKS[check] in self.options.tests and entrant.node.gpu_count >= fewest_gpus and has_company

    def _present(self) -> list[BenchmarkNode]:
        return [each for each in self.entrants.values() if each.name not in self.lost]

    def _fit(self, check: str) -> list[BenchmarkNode]:
        return [
            each
            for each in self._present()
            if self._applies(check, each) and ALL_REDUCE_CHECKS[check] not in each.unfit
        ]

    def _left_out(self, check: str) -> Iterator[tuple[str, Outcome]]:
        """What to say of each node that the check applies to, should it not have been tested."""
        for entrant in self._present():
            if self._applies(check, entrant):
                if why := entrant.unfit.get(ALL_REDUCE_CHECKS[check]):
                    yield entrant.name, Outcome("unknown", why, "Mend that, or leave the test out of benchmark_tests.")
                else:
                    why = f"no other sound node is like this one, with {entrant.node.gpu_count} GPUs"
                    yield entrant.name, Outcome("unknown", why, "Run health.yml, which compares the nodes' hardware.")

    def _on_rails(self) -> dict[int, list[str]]:
        nodes = defaultdict(list)
        for entrant in self._present() if "perftest" in self.options.tests else ():
            for place, rail in entrant.rails.items():
                if is_usable(rail) and "perftest" not in entrant.unfit:
                    nodes[place].append(entrant.name)
        return dict(sorted(nodes.items()))

    def _short_of_rails(self) -> dict[str, Outcome]:
        most: dict[tuple[str, int], int] = defaultdict(int)
        for each in self._present():
            most[each.sort[:2]] = max(most[each.sort[:2]], len(each.rails))
        advice = "Run health.yml, which compares the nodes' adapters."
        return {
            each.name: Outcome("warn", f"it has {len(each.rails)} of the {usual} rails that a peer has", advice)
            for each in self._present()
            if len(each.rails) < (usual := most[each.sort[:2]])
        }

    def _rail_trials(self) -> RailResults:
        return RailResults(self.played[BANDWIDTH], self.entrants, self.options.thresholds)

    def _reductions(self, check: str) -> AllReduceResults:
        return AllReduceResults(check, self.played[check], self.entrants, self.options.thresholds)

    def _connections(self) -> Iterator[JudgedTest]:
        advice = "Check the node's fabric_address and its link, and let the nodes reach each other on all TCP ports."
        for played in (*self.played[BANDWIDTH], *self.played["torch_pair"]):
            if not played.trouble:
                fault = Outcome("fail", played.unmet, advice) if played.unmet else None
                yield JudgedTest(played.nodes, summary="connected", fault=fault)

    def _rail_bout(self, place: int, nodes: Sequence[str]) -> tuple[str, TestCase]:
        rails = [self.entrants[node].rails[place] for node in nodes]
        bout = self._bout("perftest", nodes)
        bout["rail"], bout["ports"] = place, [port_name(rail.port) for rail in rails]
        bout["enough_gbps"] = link_gbps(rails) * self.options.thresholds.link
        return BANDWIDTH, bout

    def _reduction(self, check: str, nodes: Sequence[str]) -> tuple[str, TestCase]:
        first = self.entrants[nodes[0]]
        largest = self.options.max_size or CPU_SIZE
        if first.node.gpu_count and not self.options.max_size:
            # nccl-tests holds three buffers of this size.
            room = [
                (gpu["memory_mib"] << 20) // 4 for gpu in first.survey["facts"]["gpus"]["devices"] if gpu["memory_mib"]
            ]
            largest = min([GPU_SIZE if first.rails or len(nodes) == 1 else TCP_SIZE, *room])
        largest = 1 << largest.bit_length() - 1
        bout = self._bout(ALL_REDUCE_CHECKS[check], nodes)
        bout["sizes"] = [
            size for step in range(12, -1, -1) if (size := largest >> 2 * step) >= min(FIRST_SIZE, largest)
        ]
        if len(nodes) == 2:  # on two nodes the other algorithms send less over the fabric, and would hide a weak port
            bout["env"] = {"NCCL_ALGO": "Ring"}
        return check, bout

    def _bout(self, kind: TestKind, nodes: Sequence[str]) -> TestCase:
        members = [self.entrants[node].peer for node in nodes]
        return {
            "id": 0,
            "kind": kind,
            "members": members,
            "rail": None,
            "ports": [],
            "enough_gbps": 0,
            "sizes": [],
            "env": {},
        }


def _failed(findings: dict[str, list[Finding]]) -> set[str]:
    return {node for node, own in findings.items() if any(finding.verdict == "fail" for finding in own)}


def _untestable(findings: dict[str, list[Finding]], kind: TestKind) -> set[str]:
    smaller = {f"{kind}_node", f"{kind}_pair"}
    return {node for node, own in findings.items() for one in own if one.check in smaller and one.verdict == "unknown"}


def _judge(check: str, trials: Sequence[JudgedTest]) -> dict[str, Outcome]:
    if scope(check) == "pair":
        return judge_pairs(trials)
    groups = defaultdict(list)
    for trial in trials:
        groups[trial.nodes].append(trial)
    return {node: outcome for own in groups.values() for node, outcome in judge_group(own).items()}
