"""Judges all-reduce tests, whether torch or nccl-tests ran them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ...module_utils.benchmark.model import TestCase
from ...module_utils.benchmark.nccl_output import NcclTestsOutput, read_nccl_tests
from ...module_utils.benchmark.output_common import describe_last_line, first_match
from ...module_utils.diagnosis.reader import diagnose, first_cause
from ..checks.model import Outcome
from ..reports.measurements import Curve
from ..text.names import counted, listed
from ..text.units import figure
from ..text.units import size as size_text
from .nodes import BenchmarkNode
from .options import Thresholds
from .published import expected_busbw
from .verdicts import SEE_LOGS, Baseline, CompletedTest, JudgedTest

# The programs' own ways of saying that they cannot run here.
TOOL_LIMITS = (r"^cannot run: ", r"driver version is insufficient|no kernel image is available")
SLOW_ADVICE = {
    "node": "Run health.yml for throttling, NVLink and Fabric Manager. If it finds nothing, have the node replaced.",
    "pair": "Look at the node's rails in this report, and run health.yml for its links and PCIe.",
    "cluster": "The nodes did well in smaller tests, so look at the switches between them, and at NCCL's settings.",
}


def scope(check: str) -> str:
    return check.rpartition("_")[2]


class AllReduceResults:
    """The trials and the curves of one check."""

    def __init__(
        self, check: str, played: Sequence[CompletedTest], entrants: dict[str, BenchmarkNode], thresholds: Thresholds
    ) -> None:
        self._check, self._entrants, self._thresholds = check, entrants, thresholds
        read = [(each, read_nccl_tests(_table(each))) for each in played]
        peers: dict[object, list[tuple[CompletedTest, NcclTestsOutput]]] = defaultdict(list)
        for each, reading in read:
            if reading["ok"]:
                peers[entrants[each.nodes[0]].sort].append((each, reading))
        self._yardsticks = {sort: self._yardstick(alike) for sort, alike in peers.items()}
        self.trials = [self._trial(each, reading) for each, reading in read]
        self.curves = [self._curve(each, reading) for each, reading in read if reading["ok"]]

    def _expected(self, played: CompletedTest, reading: NcclTestsOutput) -> float | None:
        return expected_busbw([self._entrants[node] for node in played.nodes], reading["size_bytes"] or 0)

    def _yardstick(self, alike: list[tuple[CompletedTest, NcclTestsOutput]]) -> Baseline:
        first = [(each, reading) for each, reading in alike if each.round == alike[0][0].round]
        expected = max(self._expected(*each) or 0 for each in first)
        on_gpus = self._entrants[first[0][0].nodes[0]].node.gpu_count
        share = self._thresholds.peers if on_gpus else self._thresholds.cpu_peers
        return Baseline.of(
            (reading["busbw"] or 0 for _, reading in first), expected * self._thresholds.published, share
        )

    def _trial(self, played: CompletedTest, reading: NcclTestsOutput) -> JudgedTest:
        if reading["wrong"]:
            advice = "Data is being corrupted. Do not train here: run health.yml for ECC errors, and tell the provider."
            return JudgedTest(played.nodes, fault=Outcome("fail", str(reading["reason"]), advice), lasting=True)
        ranks = sum(member["ranks"] for member in played.bout["members"])
        if reading["ranks"] not in (ranks, None) and (reading["ok"] or reading["ranks"] == 1):
            advice = "Use an all_reduce_perf that was built with MPI=1, against the MPI that starts it."
            detail = f"{counted(reading['ranks'] or 0, 'rank')} took part, not {ranks}"
            return JudgedTest(played.nodes, fault=Outcome("unknown", detail, advice))
        if not reading["busbw"]:
            return JudgedTest(played.nodes, fault=played.not_run or _failure(played, reading))
        value = reading["busbw"]
        summary = f"{figure(value)} GB/s at {size_text(reading['size_bytes'] or 0)} over {ranks} ranks"
        trial = JudgedTest(played.nodes, value, summary)
        first = self._entrants[played.nodes[0]]
        chosen = {node: own["transport"] for node, own in played.accounts.items() if own["transport"]}
        needs_rdma = len(played.nodes) > 1 and first.node.gpu_count and first.rails
        if needs_rdma and (on_sockets := tuple(node for node in chosen if chosen[node]["transport"] == "socket")):
            detail = f"{summary}, since NCCL chose sockets on {listed(on_sockets)}"
            return replace(trial, fault=Outcome("fail", detail, chosen[on_sockets[0]]["reason"]), culprits=on_sockets)
        stick, expected = self._yardsticks[first.sort], self._expected(played, reading)
        advice = SLOW_ADVICE[scope(self._check)]
        if value < stick.floor:
            detail = f"{summary}, where peers reach {figure(stick.usual)}"
            detail += f" and {figure(expected)} is expected" if expected else ""
            return replace(trial, fault=Outcome("fail", detail, advice))
        if expected and value < expected * self._thresholds.published:
            detail = (
                f"about {figure(stick.usual)} GB/s, where {ranks} x {first.gpu_name} should reach {figure(expected)}"
            )
            detail += "; either end may be at fault" * (len(played.nodes) == len(self._entrants) == 2)
            return replace(trial, caveat=Outcome("fail", detail, advice))
        if needs_rdma:
            kinds = {chosen[node]["transport"] if node in chosen else "unknown" for node in played.nodes}
            if "unknown" in kinds:
                return replace(
                    trial, caveat=Outcome("unknown", f"{summary}, on a network that NCCL did not name", SEE_LOGS)
                )
            return replace(trial, summary=f"{summary} on {listed(sorted(kinds))}")
        return trial

    def _curve(self, played: CompletedTest, reading: NcclTestsOutput) -> Curve:
        where = (
            listed(played.nodes) if len(played.nodes) <= 2 else f"{played.nodes[0]} and {len(played.nodes) - 1} more"
        )
        return {
            "name": f"{self._check} on {where}{', second round' * (played.round == 2)}",
            "check": self._check,
            "nodes": list(played.nodes),
            "points": [{"size_bytes": row["size_bytes"], "busbw": row["busbw"]} for row in reading["rows"]],
            "expected_busbw": self._expected(played, reading),
        }


def _table(played: CompletedTest) -> str:
    leader = played.accounts.get(played.nodes[0])
    return next((run["output"] for run in leader["runs"] if run["label"] == "rank 0"), "") if leader else ""


def _failure(played: CompletedTest, reading: NcclTestsOutput) -> Outcome:
    runs = [(node, run) for node, own in played.accounts.items() for run in own["runs"]]
    for node, run in runs:
        if line := first_match(run["output"].splitlines(), *TOOL_LIMITS):
            detail = line if len(played.nodes) == 1 or line.startswith(node) else f"{node} {line}"
            return Outcome("unknown", detail, "Give the job's environment a torch and a CUDA that suit the driver.")
    if not runs or _never_began(played.bout, _table(played)):
        lines = _table(played).splitlines()
        said = first_match(lines, r"Permission denied|ssh: |Host key|error while loading|not found", r"[A-Za-z]{4} ")
        advice = f"This is a limit of MPI or SSH, and says nothing of the links. {SEE_LOGS}"
        return Outcome("unknown", f"all_reduce_perf did not start: {said or describe_last_line(lines)}", advice)
    runs.sort(key=lambda each: not each[1]["code"])  # those that failed by themselves come first
    causes = [diagnose(run["output"].splitlines(), failed=True) for _, run in runs]
    index = first_cause(causes)
    if causes[index]["id"] != "unknown":
        return Outcome("fail", f"failed on {runs[index][0]}: {causes[index]['evidence']}", causes[index]["advice"])
    if any(run["timed_out"] for _, run in runs):
        advice = f"If the network is only slow, raise benchmark_timeout or lower benchmark_max_size. {SEE_LOGS}"
        return Outcome("fail", "did not end within benchmark_timeout", advice)
    said = causes[0]["evidence"] if played.bout["kind"] == "torch" else reading["reason"]
    return Outcome("fail", f"failed on {runs[0][0]}: {said}", SEE_LOGS)


def _never_began(bout: TestCase, output: str) -> bool:
    return bout["kind"] == "nccl_tests" and "# nThread" not in output and "Test CUDA failure" not in output
