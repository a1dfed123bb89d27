"""Turn the results of tests into a verdict for each node."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from ...module_utils.benchmark.model import TestCase, TestResult
from ...module_utils.common.names import listed
from ...module_utils.preflight.model import Outcome, Verdict
from ..reports.report import WORST_FIRST
from .pairing import PairingStatus, PairResult, classify

SEE_LOGS = "The programs' output is in logs/, beside the report."
RETRY_WITH_HEALTHY = "Run again with healthy nodes."


@dataclass(frozen=True)
class CompletedTest:
    """A test case, with the result of each member that returned one."""

    round: int
    test: TestCase
    results: dict[str, TestResult]

    @property
    def nodes(self) -> tuple[str, ...]:
        return tuple(member["name"] for member in self.test["members"])

    @property
    def node_error(self) -> str | None:
        """Why a member could not run its part. That is no evidence against a link."""
        if missing := [node for node in self.nodes if node not in self.results]:
            return f"{listed(missing)} returned no result"
        for node, result in self.results.items():
            if result["node_error"]:
                return f"{node}: {result['node_error']}"
        return None

    @property
    def connection_error(self) -> str | None:
        # The leader is first, and only the nodes that dial it know why a connection failed.
        for node, result in reversed(self.results.items()):
            if result["connection_error"]:
                return f"{node}: {result['connection_error']}"
        return None

    @property
    def not_run(self) -> Outcome | None:
        if error := self.node_error or self.connection_error:
            return Outcome(Verdict.UNKNOWN, f"not tested ({error})", "Fix that, and run the benchmark again.")
        return None


@dataclass(frozen=True)
class JudgedTest:
    """One measurement of one test, compared with its baseline."""

    nodes: tuple[str, ...]
    value: float | None = None
    summary: str = ""
    fault: Outcome | None = None  # the outcome for whichever node turns out to be faulty
    caveat: Outcome | None = None  # the outcome for all of the nodes, when no single one is faulty
    culprits: tuple[str, ...] = ()  # the nodes whose own evidence shows the fault
    conclusive: bool = False  # a better result in a later round does not cancel the fault


@dataclass(frozen=True)
class Baseline:
    """What comparable tests measured. Higher values are better."""

    typical: float  # what healthy peers reach
    minimum: float  # a value below this is a fault
    all_below_expected: bool

    @classmethod
    def of(cls, values: Iterable[float], *, required: float, share_of_peers: float) -> "Baseline":
        # The upper quartile, not the median: with one bad node among three, two pairs in three are slow.
        ordered = sorted(values)
        typical = ordered[len(ordered) * 3 // 4]
        minimum = max(typical * share_of_peers, required if typical >= required else 0)
        return cls(typical=typical, minimum=minimum, all_below_expected=typical < required)


def pair_results(tests: Iterable[JudgedTest]) -> list[PairResult]:
    return [((test.nodes[0], test.nodes[1]), test.fault is None) for test in tests]


def judge_pairs(tests: Sequence[JudgedTest]) -> dict[str, Outcome]:
    status = classify(pair_results(tests))
    by_node: dict[str, list[tuple[str, JudgedTest]]] = defaultdict(list)
    for test in tests:
        first, second = test.nodes
        by_node[first].append((second, test))
        by_node[second].append((first, test))
    return {
        node: _judge_cleared(partnered, status)
        if status[node] is PairingStatus.CLEARED
        else _judge_suspect(node, partnered, status)
        for node, partnered in by_node.items()
    }


def _judge_cleared(partnered: list[tuple[str, JudgedTest]], status: dict[str, PairingStatus]) -> Outcome:
    for partner, test in partnered:
        if test.fault and test.fault.verdict == Verdict.FAIL and status[partner] is PairingStatus.CLEARED:
            detail = f"with {partner}, {test.fault.detail}"
            if test.conclusive:
                return replace(test.fault, detail=detail)
            advice = "Run the benchmark again. If the same pair does badly, look at the switches between the two."
            return Outcome(Verdict.WARN, f"{detail}; both did well in another test", advice)
    passed = [(partner, test) for partner, test in partnered if not test.fault]
    partner, best = max(passed, key=lambda item: item[1].value or 0)
    return best.caveat or Outcome(Verdict.PASS, f"{best.summary} with {partner}")


def _judge_suspect(node: str, partnered: list[tuple[str, JudgedTest]], status: dict[str, PairingStatus]) -> Outcome:
    faults = [(partner, test, test.fault) for partner, test in partnered if test.fault]
    with_cleared = [item for item in faults if status[item[0]] is PairingStatus.CLEARED]
    evidence = with_cleared or faults
    # The worst verdict, and among equals the latest.
    __, test, fault = min(reversed(evidence), key=lambda item: WORST_FIRST.index(item[2].verdict))
    partners = list(dict.fromkeys(item[0] for item in evidence))
    if with_cleared:
        return replace(fault, detail=f"{fault.detail}; tried with {listed(partners)}, which did well otherwise")
    partners_are_faulty = all(status[partner] is PairingStatus.FAULTY for partner in partners)
    if partners_are_faulty or (test.culprits and node not in test.culprits):
        return Outcome(Verdict.UNKNOWN, f"tested only with {listed(partners)}, at fault", RETRY_WITH_HEALTHY)
    if test.culprits or fault.verdict == Verdict.UNKNOWN:
        return fault
    return replace(fault, detail=f"{fault.detail}; tried with {listed(partners)}, and either end may be at fault")


def judge_group(tests: Sequence[JudgedTest]) -> dict[str, Outcome]:
    """Judge one node or one group that was tested once or twice. Healthy nodes vary, so a repeat replaces the first."""
    test = next((test for test in tests if test.conclusive), tests[-1])
    outcome = test.fault or test.caveat or Outcome(Verdict.PASS, test.summary)
    bystander = Outcome(Verdict.UNKNOWN, f"tested with {listed(test.culprits)}, at fault", RETRY_WITH_HEALTHY)
    return {node: bystander if test.culprits and node not in test.culprits else outcome for node in test.nodes}
