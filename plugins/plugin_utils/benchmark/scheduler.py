"""Choose the tests of each benchmark round from the earlier results, and collect the findings.

Round 1 tests each node alone and all nodes in pairs. Round 2 retests the suspects with cleared partners. Round 3 tests
all healthy nodes together.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ...module_utils.benchmark.model import TestCase, TestKind, TestResult
from ...module_utils.benchmark.perftest import BANDWIDTH
from ...module_utils.preflight.model import Finding, Outcome, Verdict
from ...module_utils.topology.rails import port_name
from ..ansible_ext.front_end import command_name
from ..reports.measurements import Measurements
from . import pairing
from .all_reduce import AllReduceResults, scope
from .burn.judge import judge_burn, why_not_burned
from .nodes import BenchmarkNode, group_by_hardware
from .options import BenchmarkOptions
from .rails import NOT_ON_EFA, RailResults, is_usable, link_gbps
from .verdicts import CompletedTest, JudgedTest, judge_group, judge_pairs, pair_results

ALL_REDUCE_CHECKS: dict[str, TestKind] = {
    "nccl_tests_node": "nccl_tests",
    "torch_node": "torch",
    "torch_pair": "torch",
    "nccl_tests_cluster": "nccl_tests",
    "torch_cluster": "torch",
}
# The largest message of an all-reduce by default, and the smallest.
GPU_SIZE, TCP_SIZE, CPU_SIZE, FIRST_SIZE = 4 << 30, 256 << 20, 16 << 20, 256 << 10

ScheduledTest = tuple[str, TestCase]  # with the name of its check
Findings = dict[str, list[Finding]]  # by node


@dataclass
class BenchmarkScheduler:
    nodes: dict[str, BenchmarkNode]
    options: BenchmarkOptions
    lost: dict[str, str] = field(default_factory=dict)  # the error of each node that stopped answering, or never did
    round: int = 0
    running: list[ScheduledTest] = field(default_factory=list)
    completed: dict[str, list[CompletedTest]] = field(default_factory=lambda: defaultdict(list))  # by check

    def next_round(self) -> list[TestCase]:
        self.round += 1
        scheduled = (self._first_round, self._second_round, self._third_round)[self.round - 1]()
        self.running = [(check, {**test, "id": number}) for number, (check, test) in enumerate(scheduled)]
        return [test for __, test in self.running]

    def record(self, results: dict[str, list[TestResult]]) -> None:
        """Take each node's results for the running round."""
        by_test: dict[int, dict[str, TestResult]] = defaultdict(dict)
        for node, node_results in results.items():
            for result in node_results:
                by_test[result["test_id"]][node] = result
        for check, test in self.running:
            self.completed[check].append(CompletedTest(self.round, test, by_test[test["id"]]))
        self.running = []

    def judge(self) -> tuple[Findings, Measurements]:
        findings: Findings = {name: [] for name in (*self.nodes, *self.lost)}
        measurements: Measurements = {"rails": [], "curves": []}

        def add(check: str, outcomes: dict[str, Outcome]) -> None:
            for name, outcome in outcomes.items():
                findings[name].append(outcome.of(check))

        advice = "Fix that or leave the node out, and run the benchmark again."
        add("reachable", {name: Outcome(Verdict.FAIL, error, advice) for name, error in self.lost.items()})
        for node in self._reachable():
            if node.driver and node.driver.verdict == Verdict.FAIL:
                add("gpu_driver", {node.name: node.driver})
        add("peer_connection", judge_pairs(list(self._connection_tests())))
        if "perftest" in self.options.tests:
            for port_findings, measurement in self._rail_results().judge():
                findings[measurement["node"]] += port_findings
                measurements["rails"].append(measurement)
            add(BANDWIDTH, self._missing_rails())
            add(BANDWIDTH, {node.name: NOT_ON_EFA for node in self._reachable() if node.has_efa})
        if "burn" in self.options.tests:
            burned, measurements["burn"] = judge_burn(
                self.completed["burn"], self._reachable(), self.options.thresholds
            )
            for name, burn_findings in burned.items():
                findings[name] += burn_findings
        for check, kind in ALL_REDUCE_CHECKS.items():
            if kind in self.options.tests:
                results = self._all_reduce_results(check)
                outcomes = _judge_all_reduce(check, results.judged)
                add(check, outcomes)
                explained = {*outcomes, *_failed(findings), *_untestable(findings, kind)}
                add(check, {name: outcome for name, outcome in self._untested(check) if name not in explained})
                measurements["curves"] += results.curves
        nothing = Outcome(Verdict.UNKNOWN, "none of the tests applies here", "A test needs two nodes, or two GPUs.")
        add("measured", {name: nothing for name in findings if not findings[name]})
        for name in self.lost:  # the lost connection already explains its unknown checks
            findings[name] = [finding for finding in findings[name] if finding.verdict != Verdict.UNKNOWN]
        return {name: list(dict.fromkeys(findings[name])) for name in findings}, measurements

    def _first_round(self) -> Iterator[ScheduledTest]:
        for rail, names in self._nodes_by_rail().items():
            yield from (self._rail_test(rail, pair) for pair in pairing.first_round(names))
        for check in ("nccl_tests_node", "torch_node"):
            yield from (self._all_reduce_test(check, [node.name]) for node in self._eligible(check))
        for names in group_by_hardware(self._eligible("torch_pair")):
            yield from (self._all_reduce_test("torch_pair", pair) for pair in pairing.first_round(names))
        for node in self._reachable():  # last, so that a GPU that it crashes does not spoil a partner's test
            if "burn" in self.options.tests and not why_not_burned(node):
                yield "burn", self._new_test("burn", [node.name])

    def _second_round(self) -> Iterator[ScheduledTest]:
        rails = self._rail_results()
        for rail, names in self._nodes_by_rail().items():
            both = zip(pair_results(rails.bandwidth[rail]), pair_results(rails.latency[rail]), strict=True)
            results = [(pair, bandwidth_ok and latency_ok) for (pair, bandwidth_ok), (__, latency_ok) in both]
            yield from (self._rail_test(rail, pair) for pair in pairing.second_round(results, names))
        for check in ("nccl_tests_node", "torch_node"):
            for judged in self._all_reduce_results(check).judged:
                if (judged.fault or judged.caveat) and not judged.conclusive and judged.nodes[0] not in self.lost:
                    yield self._all_reduce_test(check, judged.nodes)
        results = pair_results(self._all_reduce_results("torch_pair").judged)
        for names in group_by_hardware(self._eligible("torch_pair")):
            yield from (self._all_reduce_test("torch_pair", pair) for pair in pairing.second_round(results, names))

    def _third_round(self) -> Iterator[ScheduledTest]:
        findings, __ = self.judge()
        failed = _failed(findings)
        for check in ("nccl_tests_cluster", "torch_cluster"):
            untestable = _untestable(findings, ALL_REDUCE_CHECKS[check])
            for group in group_by_hardware(node for node in self._eligible(check) if node.name not in failed):
                # One node on which the program cannot run would cost all the others their result.
                names = [name for name in group if name not in untestable] or group
                if len(names) > 1:
                    yield self._all_reduce_test(check, names)

    def _applies(self, check: str, node: BenchmarkNode) -> bool:
        kind = ALL_REDUCE_CHECKS[check]
        if kind not in self.options.tests or (kind == "nccl_tests" and not node.has_cuda):
            return False
        if scope(check) == "node":
            return node.gpu_count >= 2
        return len({*self.nodes, *self.lost}) > 1

    def _reachable(self) -> list[BenchmarkNode]:
        return [node for node in self.nodes.values() if node.name not in self.lost]

    def _eligible(self, check: str) -> list[BenchmarkNode]:
        kind = ALL_REDUCE_CHECKS[check]
        return [node for node in self._reachable() if self._applies(check, node) and kind not in node.unavailable]

    def _untested(self, check: str) -> Iterator[tuple[str, Outcome]]:
        """For each node that the check applies to, the outcome to report if the node was not tested."""
        for node in self._reachable():
            if not self._applies(check, node):
                continue
            if reason := node.unavailable.get(ALL_REDUCE_CHECKS[check]):
                yield node.name, Outcome(Verdict.UNKNOWN, reason, "Fix that, or leave the test out of benchmark_tests.")
            else:
                reason = f"no other healthy node is like this one, with {node.gpu_count} GPUs"
                advice = f"Run {command_name('health')}, which compares the nodes' hardware."
                yield node.name, Outcome(Verdict.UNKNOWN, reason, advice)

    def _nodes_by_rail(self) -> dict[int, list[str]]:
        if "perftest" not in self.options.tests:
            return {}
        names = defaultdict(list)
        for node in self._reachable():
            for index, rail in node.rails.items():
                if is_usable(rail) and "perftest" not in node.unavailable and not node.has_efa:
                    names[index].append(node.name)
        return dict(sorted(names.items()))

    def _missing_rails(self) -> dict[str, Outcome]:
        """Warn of each node that has fewer rails than another with the same GPUs."""
        most: dict[tuple[str, int], int] = defaultdict(int)
        for node in self._reachable():
            most[node.gpu_name, node.gpu_count] = max(most[node.gpu_name, node.gpu_count], len(node.rails))
        advice = f"Run {command_name('health')}, which compares the nodes' adapters."
        return {
            node.name: Outcome(
                Verdict.WARN, f"it has {len(node.rails)} of the {expected} rails that a peer has", advice
            )
            for node in self._reachable()
            if len(node.rails) < (expected := most[node.gpu_name, node.gpu_count])
        }

    def _rail_results(self) -> RailResults:
        return RailResults(self.completed[BANDWIDTH], self.nodes, self.options.thresholds)

    def _all_reduce_results(self, check: str) -> AllReduceResults:
        return AllReduceResults(check, self.completed[check], self.nodes, self.options.thresholds)

    def _connection_tests(self) -> Iterator[JudgedTest]:
        """Every test of a pair also shows whether the two nodes can connect over TCP."""
        advice = "Check the node's fabric_address and its link, and let the nodes reach each other on all TCP ports."
        for completed in (*self.completed[BANDWIDTH], *self.completed["torch_pair"]):
            if not completed.node_error:
                fault = (
                    Outcome(Verdict.FAIL, completed.connection_error, advice) if completed.connection_error else None
                )
                yield JudgedTest(completed.nodes, summary="connected", fault=fault)

    def _rail_test(self, index: int, names: Sequence[str]) -> ScheduledTest:
        rails = [self.nodes[name].rails[index] for name in names]
        test = self._new_test("perftest", names)
        test["rail"] = index
        test["ports"] = [port_name(rail.port) for rail in rails]
        test["enough_gbps"] = link_gbps(rails) * self.options.thresholds.link
        return BANDWIDTH, test

    def _all_reduce_test(self, check: str, names: Sequence[str]) -> ScheduledTest:
        test = self._new_test(ALL_REDUCE_CHECKS[check], names)
        test["sizes"] = _message_sizes(self.options.max_size or _default_size(self.nodes[names[0]], len(names)))
        if len(names) == 2:  # on two nodes the other algorithms send less over the fabric, and would hide a weak port
            test["env"] = {"NCCL_ALGO": "Ring"}
        return check, test

    def _new_test(self, kind: TestKind, names: Sequence[str]) -> TestCase:
        members = [self.nodes[name].participant for name in names]
        return TestCase(id=0, kind=kind, members=members, rail=None, ports=[], enough_gbps=0, sizes=[], env={})


def _default_size(node: BenchmarkNode, node_count: int) -> int:
    if not node.gpu_count:
        return CPU_SIZE
    # nccl-tests allocates three buffers of this size.
    limits = [(gpu["memory_mib"] << 20) // 4 for gpu in node.facts["probe"]["gpus"]["devices"] if gpu["memory_mib"]]
    return min([GPU_SIZE if node.rails or node_count == 1 else TCP_SIZE, *limits])


def _message_sizes(limit: int) -> list[int]:
    """Sizes that rise by a factor of four, up to the largest power of two within `limit`."""
    sizes = [1 << (limit.bit_length() - 1)]
    while sizes[0] // 4 >= FIRST_SIZE:
        sizes.insert(0, sizes[0] // 4)
    return sizes


def _failed(findings: Findings) -> set[str]:
    return {name for name in findings if any(finding.verdict == Verdict.FAIL for finding in findings[name])}


def _untestable(findings: Findings, kind: TestKind) -> set[str]:
    """The nodes on which this kind of test could not run alone or in a pair."""
    checks = {f"{kind}_node", f"{kind}_pair"}
    return {
        name
        for name in findings
        if any(finding.check in checks and finding.verdict == Verdict.UNKNOWN for finding in findings[name])
    }


def _judge_all_reduce(check: str, tests: Sequence[JudgedTest]) -> dict[str, Outcome]:
    if scope(check) == "pair":
        return judge_pairs(tests)
    by_group = defaultdict(list)
    for test in tests:
        by_group[test.nodes].append(test)
    return {name: outcome for repeats in by_group.values() for name, outcome in judge_group(repeats).items()}
