"""Format run records for the terminal."""

import time
from pathlib import Path

from ansible import constants

from ...module_utils.common.names import listed
from ...module_utils.common.run_model import RunState, blame, past_tense
from ...module_utils.common.units import duration
from ...module_utils.runs.log import readable
from ...module_utils.watch.wording import straggler_line
from ..ansible_ext.front_end import as_option
from ..ansible_ext.next_command import next_command, short_path
from .error_place import error_place
from .phrases import TRANSPORTS, extent, outcome
from .record import LIVE, Participation, Record
from .slurm import describe


def color(record: Record) -> str:
    if record["state"] in (RunState.SUCCEEDED, *LIVE):
        return constants.COLOR_OK
    return constants.COLOR_CHANGED if record["state"] == RunState.STOPPED else constants.COLOR_ERROR


def one_line(record: Record) -> str:
    if not (cause := record["cause"]):
        return f"Lost touch with {record['name']}, which is still {record['state']}. See: {_next('status', record)}"
    state = past_tense(record["state"])
    return f"{record['name']} {state}: {blame(cause)}: {cause['evidence'].strip().rpartition(chr(10))[2]}"


def of_run(record: Record, folder: Path) -> str:
    state, cause = record["state"], record["cause"]
    rows = [
        ("Requeued" if "requeue" in each else "Restarted", f"{blame(each['cause'])}: {each['cause']['evidence']}")
        for each in record["restarts"][-3:]
    ]
    if cause and cause["id"] != "stopped":
        rows += [("Cause", blame(cause)), ("Evidence", cause["evidence"])]
        if cause["node"] and (place := error_place(folder / f"{cause['node']}.log", cause["evidence"])):
            rows.append(("At", place))
        rows.append(("What to do", cause["advice"]))
    elif cause and record["slurm"]:
        rows.append(("Cause", cause["evidence"]))
    if (metrics := record["metrics"]) and metrics["values"]:
        figures = [f"{readable(name)} {value:.6g}" for name, value in list(metrics["values"].items())[:8]]
        rows.append(
            ("Metrics", ", ".join(figures) + ("" if metrics["step"] is None else f" at step {metrics['step']}"))
        )
    rows += _save_rows(record)
    if record["slurm"] and state in LIVE:
        rows.append(("Slurm", describe(record["slurm"])))
    if awaited := record.get("waiting_for"):
        rows.append(("Waiting", f"for {awaited} to end"))
    rows += [("Straggler", straggler_line(each, state in LIVE)) for each in record.get("stragglers", [])[:4]]
    rows += [("Warning", text) for text in record["warnings"]]
    if absent := [node["name"] for node in record["nodes"] if node["state"] == Participation.UNREACHABLE]:
        rows.append(("Unreachable", listed(absent)))
    if record["transport"] not in TRANSPORTS and state not in LIVE and record["attempts"] and record["on_gpus"]:
        rows.append(("Transport", "unknown: NCCL did not name its network on every node"))
    rows.append(("Record", f"{short_path(folder)}/run.json, beside report.html and each node's log"))
    if cause and cause["node"] and state == RunState.FAILED and record["attempts"]:
        rows.append(("Next", f"{_next('logs', record)} {as_option('logs_nodes', cause['node'])}"))
    rows += [("Next", _next(playbook, record)) for playbook in _next_playbooks(record)]
    lines = [f"  {label + ':':<13}{text}".replace("\n", "\n" + " " * 15) for label, text in rows]
    return "\n".join(["", f"{outcome(record)}: {extent(record)}.", *lines])


def _save_rows(record: Record) -> list[tuple[str, str]]:
    # Records of release 0.1.0 lack these keys, and a record made without node 0 does not know their values.
    save, resumed = record.get("newest_save"), record.get("resumed_save")
    if not (record["checkpoint_dir"] and record["attempts"] and (record["ended"] or record["state"] in LIVE or save)):
        return []
    rows = []
    if resumed or not record["resumed_from"]:
        rows.append(("Started", f"from {readable(resumed)}" if resumed else "from zero"))
    if save:
        age = duration(max(0, time.time() - save["time"]))
        safety = "would survive the loss of a node" if save["replicated"] else "would not survive the loss of a node"
        text = f"{save['name']}, {'whole' if save['whole'] else 'not proven whole'}, written {age} ago; it {safety}"
        newer = ""
        if save["unproven"]:
            which = "version" if save["unproven"] == save["name"] else f"one, {save['unproven']},"
            newer = f". A newer {which} is not proven whole"
        rows.append(("Newest save", readable(text + newer)))
    elif not record["checkpoint"]:
        rows.append(("Newest save", f"Muster has seen none in {record['checkpoint_dir']}"))
    return rows


def _next_playbooks(record: Record) -> list[str]:
    if record["state"] in LIVE:
        return ["status", "logs", "stop"]
    sample = ["sample"] if record["workload"] and record["state"] == RunState.SUCCEEDED else []
    return [*sample, *(["fetch"] if record["checkpoint"] else [])]


def _next(playbook: str, record: Record) -> str:
    return next_command(playbook, "-e", f"launch_name={record['name']}")
