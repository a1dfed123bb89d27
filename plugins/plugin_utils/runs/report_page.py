"""Render report.html from a run's record and its history."""

import shlex
from dataclasses import dataclass
from datetime import UTC, datetime

from ...module_utils.common.names import listed
from ...module_utils.common.run_model import Cause, RunState, blame
from ...module_utils.watch.wording import straggler_line
from ..reports import run_curves, run_heat_maps, run_timeline
from ..reports.axes import short
from ..reports.rendering import render
from ..reports.run_hardware import hardware_by_node, mean_of
from ..reports.run_history import RunHistory
from . import phrases
from .record import LIVE, Participation, Record

MAX_PROBLEMS_SHOWN = 8
MAX_NODES_SHOWN = 16  # a longer table is folded
STYLES = {RunState.SUCCEEDED: "pass", RunState.STOPPED: "warn", RunState.FAILED: "fail", RunState.LOST: "fail"}


@dataclass(frozen=True)
class RunProblem:
    style: str
    kind: str
    subject: str
    evidence: str
    advice: str = ""


def run_page(record: Record, history: RunHistory) -> str:
    """Records of release 0.1.0 lack some keys, and have no history."""
    goodput = record.get("goodput")
    began = history.attempts[0]["time"] if history.attempts else record["started"] or record["created"]
    counted_seconds = sum(goodput[phase] for phase in run_timeline.PHASES) if goodput else 0  # type: ignore[literal-required]
    ended = max(history.last_time, record["ended"] or began + counted_seconds)
    x = run_timeline.shared_axis(began, ended)
    throughput = run_curves.throughput_chart(history.progress, began, ended)
    problems = _problems(record)
    return render(
        "run.html.j2",
        record=record,
        created=datetime.fromtimestamp(record["started"] or record["created"], UTC),
        is_live=record["state"] in LIVE,
        style=STYLES.get(record["state"], "unknown"),
        headline=phrases.outcome(record),
        extent=phrases.extent(record),
        problems=problems[:MAX_PROBLEMS_SHOWN],
        more_problems=problems[MAX_PROBLEMS_SHOWN:],
        metrics=record.get("metrics") or {"step": None, "values": {}},
        throughput=throughput,
        charts=list(filter(None, [run_curves.loss_chart(history.progress, began, ended), throughput])),
        goodput=goodput,
        counted_seconds=counted_seconds,
        phases=run_timeline.PHASES,
        timeline=run_timeline.timeline(history, x),
        lateness=run_heat_maps.lateness_map(history, x),
        gpus=run_heat_maps.gpu_map(history, x),
        gpu_use=mean_of(history.nodes, "use"),
        hardware=hardware_by_node(history.nodes),
        folds_nodes=len(record["nodes"]) > MAX_NODES_SHOWN,
        job=_job_rows(record),
        short=short,
    )


def _problems(record: Record) -> list[RunProblem]:
    def of_cause(style: str, kind: str, cause: Cause, advice: str) -> RunProblem:
        return RunProblem(style, kind, blame(cause), cause["evidence"], advice)

    problems = []
    if (cause := record["cause"]) and cause["id"] != "stopped":
        problems.append(of_cause(STYLES.get(record["state"], "fail"), "cause", cause, cause["advice"]))
    for straggler in record.get("stragglers", []):
        problems.append(RunProblem("warn", "slow", "", straggler_line(straggler, record["state"] in LIVE)))
    problems += [RunProblem("warn", "warning", "", text) for text in record["warnings"]]
    if absent := [node["name"] for node in record["nodes"] if node["state"] == Participation.UNREACHABLE]:
        problems.append(RunProblem("unknown", "unknown", listed(absent), "Could not be reached for this report."))
    for restart in reversed(record["restarts"]):
        spare = f" {restart['replacement']} took its place." if restart["replacement"] else ""
        problems.append(
            of_cause("unknown", "restart", restart["cause"], f"It ended attempt {restart['attempt']}.{spare}")
        )
    return problems


def _job_rows(record: Record) -> dict[str, str]:
    rows = {}
    if job := record.get("job"):
        words = [*filter(None, [job["script"]]), *job["args"]]
        rows["Command"] = job["command"] or shlex.join(words)
        rows["Image"] = job["image"] or ""
        rows["Commit"] = f"{job['commit']}{', with changes' if job['dirty'] else ''}" if job["commit"] else ""
    rows["Launcher"] = record["launcher"]
    rows["Resumed from"] = record.get("resumed_save") or ""
    if save := record.get("newest_save"):
        rows["Newest save"] = f"{save['name']}, {'whole' if save['whole'] else 'not proven whole'}"
    if metrics := record.get("metrics"):
        rows["Last metrics"] = ", ".join(f"{name} {short(value)}" for name, value in metrics["values"].items())
    rows["Run"] = record["id"]
    return {label: text for label, text in rows.items() if text}
