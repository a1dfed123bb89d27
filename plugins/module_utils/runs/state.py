"""A node's state file, and what it means now."""

from __future__ import annotations

from pathlib import Path

from ..files import read_versioned, write_json
from ..home import Home
from . import log, metrics, processes
from .model import MARKER, STATE_VERSION, NodeState, View, job_id
from .processes import Process


def load(folder: Path) -> NodeState | None:
    return read_versioned(folder / "state.json", STATE_VERSION)


def reserve_room(folder: Path) -> None:
    """Hold some disk space, to give up if the disk is full when the run's end must be written."""
    (folder / "reserve").write_bytes(bytes(256 << 10))


def save(folder: Path, state: NodeState) -> None:
    if state["ending"]:
        (folder / "reserve").unlink(missing_ok=True)
    write_json(folder / "state.json", state)


def supervisors(state: NodeState) -> list[Process]:
    return [process for key in (state["supervisor"], state["guard"]) if (process := processes.find(key))]


def strays(state: NodeState) -> list[Process]:
    """What is left of the job on this node, found without the help of a supervisor."""
    table = processes.everything()
    marker = job_id(state["run"], state["node"])
    marked = [each for each in table if not each.ended and processes.variable(each.pid, MARKER) == marker]
    return list({*marked, *processes.below((each.pid for each in marked), table)})


def view(folder: Path) -> View | None:
    state = load(folder)
    if state is None:
        return None
    supervised = bool(supervisors(state))
    if not supervised:
        state = load(folder) or state  # it may have written its end just before it left
    abandoned = not supervised and state["ending"] is None
    return {
        "state": state,
        "folder": str(folder),
        "supervised": supervised,
        "strays": len(strays(state)) if abandoned else 0,
        "rebooted": abandoned and state["supervisor"]["boot"] != processes.boot_id(),
        "last_line": log.last_line(folder, state["log_start"]),
        "metrics": metrics.read(folder),
    }


def views(home: Home) -> dict[str, View]:
    """This node's runs by name."""
    found = {path.name: view(home.run_folder(path.name)) for path in home.runs.glob("*")}
    return {name: each for name, each in found.items() if each}
