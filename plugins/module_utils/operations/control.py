"""Read a run's news, and stop it."""

from __future__ import annotations

import base64
import math
import signal
import time
import zlib
from pathlib import Path
from typing import Literal, TypedDict

from ..common import processes
from ..common.run_model import NodeStatus, is_live
from ..runs import log, state
from ..slurm import queue

MAX_BYTES = 8 << 20


class LogChunk(TypedDict):
    view: NodeStatus
    offset: int  # of the first byte of `text`
    text: str  # compressed, in base 64
    end: int  # of the log


class Wait(TypedDict):
    until: Literal["allocated", "started", "output", "ended"]  # the run's end also ends any other wait
    least: float  # for so long, output is gathered
    most: float


def stop_and_wait(folder: Path, run_id: str, offset: int, stop: bool, wait: Wait | None) -> bool:
    """Ask the run to stop, wait for it, or both. Returns whether there was anything to stop."""
    stopping = stop and _stop(folder, run_id)
    if wait:
        _wait(folder, run_id, offset, **wait)
    if stopping:
        _stop(folder, run_id)  # under Slurm, what has saved and ended is then cancelled
    if wait and wait["until"] == "ended":
        _wait_for_slurm(folder, wait["most"])
    return stopping


def _wait(folder: Path, run_id: str, offset: int, until: str, least: float, most: float) -> None:
    began = time.monotonic()
    touched = 0.0
    while (view := state.view(folder)) and view["state"]["run"]["id"] == run_id and view["supervised"]:
        now, pending = time.monotonic(), not view["state"]["attempt"]
        if now - began >= most:
            return
        if view["state"]["ending"] is None:
            if until == "started" and not pending:
                return
            if until == "allocated" and view["members"] and view["members"][0]["state"]["summary"]:
                return
            if until == "output" and now - began >= least and log.end(folder) > offset:
                return
        if pending and now - touched > 0.4 and (supervisor := processes.find(view["state"]["supervisor"])):
            touched = now
            processes.send([supervisor], signal.SIGUSR1)  # the controller is attached, so the start may take longer
        time.sleep(0.25 if view["slurm"] else 0.02 if now - began < 1 else 0.1)


def _wait_for_slurm(folder: Path, most: float) -> None:
    """Only a moment after the supervisors have ended does Slurm say whether it was the cause."""
    deadline = time.monotonic() + min(most, 5)
    while time.monotonic() < deadline and (view := state.view(folder, fresh=True)) and view["slurm"]:
        if view["supervised"] or not queue.is_active(view["slurm"]):
            return
        time.sleep(0.3)


def news(folder: Path, run_id: str, offset: int, newest: int, brief: bool) -> LogChunk | None:
    """The log from `offset` on, or no more than its `newest` bytes. None if the node does not have this run.

    A `brief` view leaves out what grows with the number of nodes.
    """
    view = state.view(folder)
    if view is None or view["state"]["run"]["id"] != run_id:
        return None
    if brief:
        view["state"]["run"]["nodes"], view["state"]["summary"], view["members"] = [], None, []
    end = log.end(folder)
    first, data = log.read(folder, max(offset, view["state"]["log_start"], end - newest if newest else 0), MAX_BYTES)
    return {"view": view, "offset": first, "text": base64.b64encode(zlib.compress(data, 1)).decode(), "end": end}


def _stop(folder: Path, run_id: str) -> bool:
    """Ask the supervisor to stop the job, or end what has outlived it. Returns whether there was anything to stop."""
    view = state.view(folder)
    if view is None or view["state"]["run"]["id"] != run_id:
        return False
    if view["slurm"] and queue.is_active(view["slurm"]):
        can_save = any(each["supervised"] and each["state"]["summary"] for each in view["members"])
        # Once the workers are gone, all that is left is to keep their checkpoint, however long that takes.
        saved = all(each["state"]["exit_code"] is not None for each in view["members"])
        queue.stop(folder, view["slurm"], can_save, math.inf if saved else view["state"]["limits"]["save_grace"] + 30)
    if view["slurm"] or not is_live(view):
        return is_live(view)
    if supervisor := processes.find(view["state"]["supervisor"]):
        processes.send([supervisor], signal.SIGTERM, signal.SIGCONT)
    elif not view["supervised"]:
        found = view["state"]
        processes.terminate(lambda: state.strays(found), found["limits"]["grace"])
    return True


def dumps(folder: Path) -> dict[str, str]:
    """Stacks and flight-recorder dumps in base 64, the smallest first, as many as fit in one answer."""
    found, room = {}, 4 * MAX_BYTES
    for path in sorted(folder.glob("dumps/*"), key=lambda path: path.stat().st_size):
        room -= path.stat().st_size
        if room >= 0 and path.is_file():
            found[path.name] = base64.b64encode(path.read_bytes()).decode()
    return found
