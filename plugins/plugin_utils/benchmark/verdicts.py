"""From the results of tests to a verdict on each node."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from ...module_utils.benchmark.model import TestCase, TestResult
from ..checks.model import Outcome
from ..reports.report import WORST_FIRST
from ..text.names import listed
from .pairing import PairResult, standings

SEE_LOGS = "The programs' output is in logs/, beside the report."


@dataclass(frozen=True)
class CompletedTest:
    """A bout, with the account of each member that gave one."""

    round: int
    bout: TestCase
    accounts: dict[str, TestResult]

    @property
    def nodes(self) -> tuple[str, ...]:
        return tuple(member["name"] for member in self.bout["members"])

    @property
    def trouble(self) -> str | None:
        """Why a member could not do its part. That says nothing of a link."""
        if silent := [node for node in self.nodes if node not in self.accounts]:
            return f"{listed(silent)} gave no account"
        return next((f"{node}: {own['trouble']}" for node, own in self.accounts.items() if own["trouble"]), None)

    @property
    def unmet(self) -> str | None:
        return next((f"{node}: {own['unmet']}" for node, own in reversed(self.accounts.items()) if own["unmet"]), None)

    @property
    def not_run(self) -> Outcome | None:
        why = self.trouble or self.unmet
        return Outcome("unknown", f"not tested ({why})", "Mend that, and run the benchmark again.") if why else None


@dataclass(frozen=True)
class JudgedTest:
    """One figure of one bout, held against its standard."""

    nodes: tuple[str, ...]
    value: float | None = None
    summary: str = ""
    fault: Outcome | None = None  # what to say of the node that is to blame
    caveat: Outcome | None = None  # what to say of all, though none is to blame
    culprits: tuple[str, ...] = ()  # those whose own evidence shows the fault
    lasting: bool = False  # a better result later does not excuse it


@dataclass(frozen=True)
class Baseline:
    usual: float  # what good peers reach
    floor: float
    common_shortfall: bool  # even they are below the figure that was expected

    @classmethod
    def of(cls, values: Iterable[float], needed: float, share_of_peers: float) -> "Baseline":
        """The upper quartile stands for good peers: of three nodes with one bad, two pairs in three are slow."""
        ordered = sorted(values)
        usual = ordered[len(ordered) * 3 // 4]
        return cls(usual, max(usual * share_of_peers, needed if usual >= needed else 0), usual < needed)


def pair_results(trials: Iterable[JudgedTest]) -> list[PairResult]:
    return [((trial.nodes[0], trial.nodes[1]), trial.fault is None) for trial in trials]


def judge_pairs(trials: Sequence[JudgedTest]) -> dict[str, Outcome]:
    known = standings(pair_results(trials))
    own: dict[str, list[tuple[str, JudgedTest]]] = defaultdict(list)
    for trial in trials:
        one, other = trial.nodes
        own[one].append((other, trial))
        own[other].append((one, trial))

    def judge(node: str) -> Outcome:
        faults = [(partner, trial, trial.fault) for partner, trial in own[node] if trial.fault]
        with_cleared = [each for each in faults if known[each[0]] == "cleared"]
        if known[node] == "cleared":
            for partner, trial, fault in with_cleared:
                if fault.verdict == "fail":
                    return _passing(replace(fault, detail=f"with {partner}, {fault.detail}"), trial)
            partner, best = max((each for each in own[node] if not each[1].fault), key=lambda each: each[1].value or 0)
            return best.caveat or Outcome("pass", f"{best.summary} with {partner}")
        partner, trial, fault = min(
            reversed(with_cleared or faults), key=lambda each: WORST_FIRST.index(each[2].verdict)
        )
        partners = list(dict.fromkeys(each[0] for each in with_cleared or faults))
        if with_cleared:
            return replace(fault, detail=f"{fault.detail}; tried with {listed(partners)}, which did well otherwise")
        if all(known[each] == "accused" for each in partners) or (trial.culprits and node not in trial.culprits):
            return Outcome("unknown", f"tested only with {listed(partners)}, at fault", "Run again with sound nodes.")
        if trial.culprits or fault.verdict == "unknown":
            return fault
        return replace(fault, detail=f"{fault.detail}; tried with {listed(partners)}, and either end may be at fault")

    return {node: judge(node) for node in own}


def judge_group(trials: Sequence[JudgedTest]) -> dict[str, Outcome]:
    """For one node, or one whole group, tested once or twice. Healthy nodes vary, so the better result counts."""
    last = next((trial for trial in trials if trial.lasting), trials[-1])
    outcome = last.fault or last.caveat or Outcome("pass", last.summary)
    spared = Outcome("unknown", f"tested with {listed(last.culprits)}, at fault", "Run again with sound nodes.")
    return {node: spared if last.culprits and node not in last.culprits else outcome for node in last.nodes}


def _passing(fault: Outcome, trial: JudgedTest) -> Outcome:
    if trial.lasting:
        return fault
    advice = "Run the benchmark again. If the same pair does badly, look at the switches between the two."
    return Outcome("warn", f"{fault.detail}; both did well in another test", advice)
