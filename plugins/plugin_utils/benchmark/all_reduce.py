"""Judge the results of all-reduce tests, from torch or from nccl-tests."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ...module_utils.benchmark.nccl_output import NcclTestsOutput, read_nccl_tests
from ...module_utils.benchmark.output_common import describe_last_line, first_match
from ...module_utils.common.names import counted, listed
from ...module_utils.common.units import figure
from ...module_utils.common.units import size as size_text
from ...module_utils.diagnosis.reader import diagnose, first_cause
from ...module_utils.preflight.model import Outcome, Verdict
from ..ansible_ext.front_end import command_name
from ..reports.measurements import Curve
from .nodes import BenchmarkNode, HardwareClass
from .options import Thresholds
from .published import expected_busbw
from .verdicts import SEE_LOGS, Baseline, CompletedTest, JudgedTest

# What the programs print when they cannot run on a node at all.
CANNOT_RUN = (
    r"^cannot run: ",
    r"driver version is insufficient|no kernel image is available",
    r"hipErrorNoBinaryForGpu|HIP (error|failure):? '?invalid device function",
)
SLOW_ADVICE = {
    "node": (
        f"Run {command_name('health')} for throttling and the links between the GPUs. If it finds nothing, "
        "have the node replaced."
    ),
    "pair": f"Look at the node's rails in this report, and run {command_name('health')} for its links and PCIe.",
    "cluster": "The nodes did well in smaller tests, so look at the switches between them, and at NCCL's settings.",
}


def scope(check: str) -> str:
    """Whether a check tests a "node", a "pair" or the "cluster"."""
    return check.rpartition("_")[2]


class AllReduceResults:
    """The judged tests and the bandwidth curves of one check."""

    def __init__(
        self, check: str, tests: Sequence[CompletedTest], nodes: dict[str, BenchmarkNode], thresholds: Thresholds
    ) -> None:
        self._check, self._nodes, self._thresholds = check, nodes, thresholds
        outputs = [(completed, read_nccl_tests(_rank_0_output(completed))) for completed in tests]
        by_hardware: dict[HardwareClass, list[tuple[CompletedTest, NcclTestsOutput]]] = defaultdict(list)
        for completed, output in outputs:
            if output["ok"]:
                by_hardware[nodes[completed.nodes[0]].hardware].append((completed, output))
        self._baselines = {hardware: self._baseline(hardware, peers) for hardware, peers in by_hardware.items()}
        self.judged = [self._judge(completed, output) for completed, output in outputs]
        self.curves = [self._curve(completed, output) for completed, output in outputs if output["ok"]]

    def _expected(self, completed: CompletedTest, output: NcclTestsOutput) -> float | None:
        return expected_busbw([self._nodes[name] for name in completed.nodes], output["size_bytes"] or 0)

    def _baseline(self, hardware: HardwareClass, peers: list[tuple[CompletedTest, NcclTestsOutput]]) -> Baseline:
        first_round = peers[0][0].round  # a later one holds mostly suspects
        peers = [(completed, output) for completed, output in peers if completed.round == first_round]
        expected = max(self._expected(completed, output) or 0 for completed, output in peers)
        return Baseline.of(
            (output["busbw"] or 0 for __, output in peers),
            required=expected * self._thresholds.published,
            share_of_peers=self._thresholds.peers if hardware.gpu_count else self._thresholds.cpu_peers,
        )

    def _judge(self, completed: CompletedTest, output: NcclTestsOutput) -> JudgedTest:
        names = completed.nodes
        if output["wrong"]:
            advice = (
                f"Data is being corrupted. Do not train here: run {command_name('health')} for ECC errors, "
                "and tell the provider."
            )
            return JudgedTest(names, fault=Outcome(Verdict.FAIL, str(output["reason"]), advice), conclusive=True)
        ranks = sum(member["ranks"] for member in completed.test["members"])
        if output["ranks"] not in (ranks, None) and (output["ok"] or output["ranks"] == 1):
            advice = "Use an all_reduce_perf that was built with MPI=1, against the MPI that starts it."
            detail = f"{counted(output['ranks'] or 0, 'rank')} took part, not {ranks}"
            return JudgedTest(names, fault=Outcome(Verdict.UNKNOWN, detail, advice))
        if not (busbw := output["busbw"]):
            return JudgedTest(names, fault=completed.not_run or _diagnose_failure(completed, output))

        summary = f"{figure(busbw)} GB/s at {size_text(output['size_bytes'] or 0)} over {ranks} ranks"
        judged = JudgedTest(names, busbw, summary)
        hardware = self._nodes[names[0]].hardware
        transports = {name: result["transport"] for name, result in completed.results.items() if result["transport"]}
        on_sockets = tuple(name for name in transports if transports[name]["transport"] == "socket")
        needs_rdma = len(names) > 1 and hardware.gpu_count > 0 and hardware.has_rails
        if needs_rdma and on_sockets:
            detail = f"{summary}, since NCCL chose sockets on {listed(on_sockets)}"
            fault = Outcome(Verdict.FAIL, detail, transports[on_sockets[0]]["reason"])
            return replace(judged, fault=fault, culprits=on_sockets)
        baseline, expected = self._baselines[hardware], self._expected(completed, output)
        typical, advice = figure(baseline.typical), SLOW_ADVICE[scope(self._check)]
        if busbw < baseline.minimum:
            detail = f"{summary}, where peers reach {typical}"
            if expected:
                detail += f" and {figure(expected)} is expected"
            return replace(judged, fault=Outcome(Verdict.FAIL, detail, advice))
        if expected and busbw < expected * self._thresholds.published:
            detail = f"about {typical} GB/s, where {ranks} x {hardware.gpu_name} should reach {figure(expected)}"
            if len(names) == len(self._nodes) == 2:
                detail += "; either end may be at fault"
            return replace(judged, caveat=Outcome(Verdict.FAIL, detail, advice))
        if needs_rdma:
            kinds = {transports[name]["transport"] if name in transports else "unknown" for name in names}
            if "unknown" in kinds:
                detail = f"{summary}, on a network that NCCL did not name"
                return replace(judged, caveat=Outcome(Verdict.UNKNOWN, detail, SEE_LOGS))
            return replace(judged, summary=f"{summary} on {listed(sorted(kinds))}")
        return judged

    def _curve(self, completed: CompletedTest, output: NcclTestsOutput) -> Curve:
        names = completed.nodes
        where = listed(names) if len(names) <= 2 else f"{names[0]} and {len(names) - 1} more"
        suffix = ", second round" if completed.round == 2 else ""
        return {
            "name": f"{self._check} on {where}{suffix}",
            "check": self._check,
            "nodes": list(names),
            "points": [{"size_bytes": row["size_bytes"], "busbw": row["busbw"]} for row in output["rows"]],
            "expected_busbw": self._expected(completed, output),
        }


def _rank_0_output(completed: CompletedTest) -> str:
    leader = completed.results.get(completed.nodes[0])
    programs = leader["programs"] if leader else []
    return next((program["output"] for program in programs if program["label"] == "rank 0"), "")


def _diagnose_failure(completed: CompletedTest, output: NcclTestsOutput) -> Outcome:
    programs = [(name, program) for name, result in completed.results.items() for program in result["programs"]]
    for name, program in programs:
        if line := first_match(program["output"].splitlines(), *CANNOT_RUN):
            detail = line if len(completed.nodes) == 1 or line.startswith(name) else f"{name} {line}"
            return Outcome(
                Verdict.UNKNOWN, detail, "Give the job's environment a torch that suits the GPUs and their driver."
            )
    if not programs or _did_not_start(completed):
        lines = [line for __, program in programs for line in program["output"].splitlines()]
        error = first_match(lines, r"muster-shell: |error while loading|not found|No such file", r"[A-Za-z]{4} ")
        advice = f"This is a problem of MPI, and is no evidence against the links. {SEE_LOGS}"
        return Outcome(Verdict.UNKNOWN, f"all_reduce_perf did not start: {error or describe_last_line(lines)}", advice)
    programs.sort(key=lambda item: not item[1]["code"])  # programs that failed come before those that were stopped
    causes = [diagnose(program["output"].splitlines(), failed=True) for __, program in programs]
    index = first_cause(causes)
    if causes[index]["id"] != "unknown":
        return Outcome(
            Verdict.FAIL, f"failed on {programs[index][0]}: {causes[index]['evidence']}", causes[index]["advice"]
        )
    if any(program["timed_out"] for __, program in programs):
        advice = f"If the network is only slow, raise benchmark_timeout or lower benchmark_max_size. {SEE_LOGS}"
        return Outcome(Verdict.FAIL, "did not end within benchmark_timeout", advice)
    error = causes[0]["evidence"] if completed.test["kind"] == "torch" else output["reason"]
    return Outcome(Verdict.FAIL, f"failed on {programs[0][0]}: {error}", SEE_LOGS)


def _did_not_start(completed: CompletedTest) -> bool:
    text = _rank_0_output(completed)
    return completed.test["kind"] == "nccl_tests" and "# nThread" not in text and "Test CUDA failure" not in text
