"""Build a run's record, run.json, from the statuses of the nodes that could be reached."""

import time
from typing import TypedDict

from ...module_utils.common.run_model import (
    AGAIN,
    Cause,
    Goodput,
    JobDescription,
    Metrics,
    NodeStatus,
    Restart,
    Run,
    RunState,
    SaveSummary,
    SlurmJob,
    StoredEnum,
    Straggler,
    Summary,
    cause,
    first_summary,
    loss_of_head,
)
from ...module_utils.diagnosis.transport import combine
from . import slurm

RECORD_VERSION = 1
LIVE = (RunState.PENDING, RunState.RUNNING)


class Participation(StoredEnum):
    """The state of one node in a run."""

    PENDING = "pending"
    RUNNING = "running"
    ENDED = "ended"
    SPARE = "spare"
    REPLACED = "replaced"  # by a spare, or by another node after a requeue
    LOST = "lost"
    UNREACHABLE = "unreachable"  # for the controller; its part of the job may be fine
    UNKNOWN = "unknown"  # it was not asked, or does not have this run


class NodeRecord(TypedDict):
    name: str
    node_rank: int | None  # None for a spare, and for a node that a spare replaced
    exit_code: int | None
    state: Participation
    last_line: str


class Record(TypedDict):
    """`<muster_output>/<name>/run.json`."""

    format_version: int
    name: str
    id: str
    state: RunState
    attempts: int
    world_size: int
    on_gpus: bool
    transport: str
    nodes: list[NodeRecord]
    cause: Cause | None
    restarts: list[Restart]
    warnings: list[str]
    job: JobDescription | None  # None for a run of release 0.1.0
    metrics: Metrics | None  # the newest
    goodput: Goodput | None
    stragglers: list[Straggler]
    waiting_for: str | None  # the name in launch_after, while that run is live
    slurm: SlurmJob | None
    launcher: str
    workload: str | None
    checkpoint_dir: str | None
    checkpoint: int | None
    resumed_from: int | None
    resumed_save: str | None
    newest_save: SaveSummary | None
    created: float
    started: float | None
    ended: float | None
    seconds: float | None


def make_record(
    run: Run, statuses: dict[str, NodeStatus], unreachable: set[str], aborted: Cause | None = None
) -> Record:
    """`aborted` says why the controller aborted the start, which the nodes know only as a stop."""
    batch = next((status for status in statuses.values() if status["slurm"]), None)
    if batch:
        run, statuses = batch["state"]["run"], {member["state"]["node"]: member for member in batch["members"]}
    head = statuses.get(run["nodes"][0]) if run["nodes"] else None
    summary = (head["state"]["summary"] if head else None) or (batch["state"]["summary"] if batch else None)
    summary = summary or _summary_without_head(run, statuses)
    state, why = slurm.outcome(batch, summary) if batch else _outcome(run, statuses, summary)
    if aborted:
        state, why = RunState.FAILED, aborted
    ranks = {name: rank for rank, name in enumerate(summary["seats"])}
    nodes: list[NodeRecord] = []
    for name in dict.fromkeys([*run["nodes"], *(statuses if batch else ())]):  # a requeued job has former nodes
        status = statuses.get(name)
        code = status["state"]["exit_code"] if status else None
        nodes.append(
            {
                "name": name,
                "node_rank": ranks.get(name),
                "exit_code": summary["exit_codes"].get(name, code),
                "state": Participation.UNREACHABLE
                if name in unreachable
                else _participation(status, name in ranks, state),
                "last_line": status["last_line"] if status else "",
            }
        )
    if batch and (loss := loss_of_head(batch["members"])):
        for node in nodes:
            if node["name"] == loss["node"]:
                node["state"] = Participation.LOST
            elif node["state"] == Participation.LOST:  # it only stopped because node 0 had
                node["state"] = Participation.ENDED
    first = next(iter(summary["seats"]), None)
    until = summary["ended"] or (time.time() if state in LIVE else None)
    return {
        "format_version": RECORD_VERSION,
        "name": run["name"],
        "id": run["id"],
        "state": state,
        "attempts": summary["attempts"],
        "world_size": run["world_size"],
        "on_gpus": run["on_gpus"],
        "transport": summary["transport"],
        "nodes": nodes,
        "cause": why,
        "restarts": summary["restarts"],
        "warnings": summary["warnings"],
        "job": (head["state"]["run"] if head else run).get("job"),  # node 0's has the image's digest
        "metrics": _newest_metrics(statuses[first]["metrics"] if first in statuses else None, summary.get("metrics")),
        "goodput": summary.get("goodput"),
        "stragglers": summary.get("stragglers", []),
        "waiting_for": head["state"].get("waiting_for") if head and state in LIVE else None,
        "slurm": batch["slurm"] if batch else None,
        "launcher": run["launcher"],
        "workload": run["workload"],
        "checkpoint_dir": run["checkpoint_dir"],
        "checkpoint": summary["checkpoint"],
        "resumed_from": summary["resumed_from"],
        "resumed_save": summary.get("resumed_save"),  # the state of release 0.1.0 has neither
        "newest_save": summary.get("newest_save"),
        "created": run["created"],
        "started": summary["started"],
        "ended": summary["ended"],
        "seconds": round(max(0, until - summary["started"]), 1) if until and summary["started"] else None,
    }


def _newest_metrics(reported: Metrics | None, printed: Metrics | None) -> Metrics | None:
    """What the job gave the library outranks what it printed."""
    if not (reported and printed) or "loss" in reported["values"]:
        return reported or printed
    step = printed["step"] if reported["step"] is None else reported["step"]
    return {"step": step, "values": {**printed["values"], **reported["values"]}}


def _outcome(run: Run, statuses: dict[str, NodeStatus], summary: Summary) -> tuple[RunState, Cause | None]:
    head = statuses.get(run["nodes"][0]) if run["nodes"] else None
    for status in statuses.values():
        if (ending := status["state"]["ending"]) and ending["agreed"]:
            why = ending["cause"]
            if why and why["id"] == "node_lost" and why["node"] in statuses:
                why = _supervisor_failure(statuses[why["node"]]) or why  # the node's own status has more detail
            return ending["state"], why
    if head and (why := _supervisor_failure(head)):
        return RunState.LOST, why
    if any(status["supervised"] and not status["state"]["ending"] for status in statuses.values()):
        return (RunState.RUNNING if summary["attempts"] else RunState.PENDING), None
    for status in statuses.values():
        if ending := status["state"]["ending"]:
            return ending["state"], ending["cause"]
    advice = "The job may still run. Ask again once the nodes can be reached."
    silent = cause("node_lost", None, "The controller could not ask any node of the run.", advice)
    return RunState.LOST, next(filter(None, map(_supervisor_failure, statuses.values())), silent)


def _supervisor_failure(status: NodeStatus) -> Cause | None:
    """Why the node's supervisor ended before the run did, if it has."""
    node, ending = status["state"]["node"], status["state"]["ending"]
    if ending:
        return ending["cause"] if ending["cause"] and ending["cause"]["id"] == "supervisor_died" else None
    if status["supervised"]:
        return None
    if status["rebooted"]:
        return cause("node_lost", node, f"{node} was rebooted during the run.", AGAIN)
    advice = "Run stop to end them." if status["strays"] else AGAIN
    left = f", and {status['strays']} of the job's processes are left" if status["strays"] else ""
    return cause("supervisor_died", node, f"Muster's supervisor was killed{left}.", advice)


def _participation(status: NodeStatus | None, has_rank: bool, run_state: RunState) -> Participation:
    if status is None:
        return Participation.RUNNING if has_rank and run_state == RunState.RUNNING else Participation.UNKNOWN
    node_state, ending = status["state"], status["state"]["ending"]
    if status["slurm"] and not has_rank:
        return Participation.REPLACED
    if status["slurm"] and run_state == RunState.PENDING:
        return Participation.PENDING
    if _supervisor_failure(status) or (ending and ending["state"] == RunState.LOST and not ending["agreed"]):
        return Participation.LOST
    if not has_rank:
        return Participation.REPLACED if node_state["attempt"] else Participation.SPARE
    if node_state["exit_code"] is not None or ending:
        return Participation.ENDED
    return Participation.RUNNING if node_state["attempt"] else Participation.PENDING


def _summary_without_head(run: Run, statuses: dict[str, NodeStatus]) -> Summary:
    attempts = max((status["state"]["attempt"] for status in statuses.values()), default=0)
    active = run["nodes"][: len(run["nodes"]) - run["spares"]]
    for name, status in statuses.items():
        if status["state"]["attempt"] == attempts and (rank := status["state"]["node_rank"]) is not None:
            active[rank] = name
    return {
        **first_summary(active),
        "state": RunState.RUNNING if attempts else RunState.PENDING,
        "attempts": attempts,
        "transport": combine(
            statuses[name]["state"]["transport"] if name in statuses else "unknown" for name in active
        ),
        "started": min(filter(None, (status["state"]["started"] for status in statuses.values())), default=None),
    }
