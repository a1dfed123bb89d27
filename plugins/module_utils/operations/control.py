"""Read a run's log and status, wait for it, and stop it."""

from __future__ import annotations

import base64
import functools
import signal
import time
import zlib
from pathlib import Path
from typing import Literal, TypedDict

from ..common import processes
from ..common.run_model import NodeState, NodeStatus, has_leader, is_live
from ..runs import log, log_index, state
from ..runs.status import backend_of, read_status

MAX_BYTES = 8 << 20


class LogChunk(TypedDict):
    status: NodeStatus
    offset: int  # of the first byte of `text`
    text: str  # compressed, in base 64
    end: int  # of the log


class OutputChunk(TypedDict):
    """The newest part of a log, split by source."""

    status: NodeStatus
    pieces: str  # see `log_index.pack`; compressed, in base 64
    skipped: int  # bytes before them that are left out
    end: int  # the offset from which to go on


class Wait(TypedDict):
    until: Literal["allocated", "started", "output", "ended"]  # the run's end also ends any other wait
    least: float  # the seconds for which output is gathered before returning
    most: float


def stop_and_wait(folder: Path, run_id: str, offset: int, stop: bool, wait: Wait | None) -> bool:
    """Ask the run to stop, wait for it, or both. Returns whether there was anything to stop."""
    stopping = stop and _stop(folder, run_id)
    if wait:
        _wait(folder, run_id, offset, **wait)
    if stopping:
        _stop(folder, run_id)  # Slurm's job is cancelled only once the workers have saved
    if wait and wait["until"] == "ended" and (node_state := state.load(folder)):
        backend_of(node_state).wait_for_result(folder, wait["most"])
    return stopping


def _wait(folder: Path, run_id: str, offset: int, until: str, least: float, most: float) -> None:
    began = time.monotonic()
    touched = 0.0
    while (status := _status(folder, run_id)) and status["supervised"]:
        now, pending = time.monotonic(), not status["state"]["attempt"]
        if now - began >= most:
            return
        if status["state"]["ending"] is None:
            if until == "started" and (not pending or status["state"].get("waiting_for")):
                return
            if until == "allocated" and has_leader(status["members"]):
                return
            if until == "output" and now - began >= least and log.end(folder) > offset:
                return
        if pending and now - touched > 0.4 and (supervisor := processes.find(status["state"]["supervisor"])):
            touched = now
            processes.send([supervisor], signal.SIGUSR1)  # the controller is attached, so the start may take longer
        time.sleep(backend_of(status["state"]).poll_interval(now - began))


def _status(folder: Path, run_id: str) -> NodeStatus | None:
    status = read_status(folder)
    return status if status and status["state"]["run"]["id"] == run_id else None


def _compressed(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data, 1)).decode()


def read_log(folder: Path, run_id: str, offset: int) -> LogChunk | None:
    """The log from `offset` on, as it is stored. None if the node does not have this run."""
    if not (status := _status(folder, run_id)):
        return None
    end = log.end(folder)
    first, data = log.read(folder, max(offset, status["state"]["log_start"]), MAX_BYTES)
    return {"status": status, "offset": first, "text": _compressed(data), "end": end}


def read_output(
    folder: Path,
    run_id: str,
    offset: int,
    newest: int,
    wait: Wait | None = None,
    ranks: list[tuple[int, int]] | None = None,
    brief: bool = False,
) -> OutputChunk | None:
    """Wait, then return the `newest` bytes after `offset`. `ranks` limits them to ranges, each a first and a last."""
    if wait:
        _wait(folder, run_id, offset, **wait)
    if not (status := _status(folder, run_id)):
        return None
    start = status["state"]["log_start"]
    if ranks and _is_expected_here(ranks, status["state"]) and not log.has_ranks(folder, start):
        ranks = [*ranks, (log_index.SHARED, log_index.SHARED)]  # their lines are among the node's

    @functools.cache
    def is_wanted(source: int) -> bool:
        return ranks is None or any(first <= source <= last for first, last in ranks)

    growing = status["supervised"] and status["state"]["ending"] is None
    pieces, skipped, end = log.read_by_source(folder, max(offset, start), newest, is_wanted, growing)
    if brief:  # leave out what grows with the number of nodes
        status["state"]["run"]["nodes"], status["state"]["summary"], status["members"] = [], None, []
    return {"status": status, "pieces": _compressed(log_index.pack(pieces)), "skipped": skipped, "end": end}


def _is_expected_here(ranks: list[tuple[int, int]], node_state: NodeState) -> bool:
    """Whether the node has one of the ranks, if all nodes have equally many."""
    run, node_rank = node_state["run"], node_state["node_rank"]
    each = run["world_size"] / max(1, len(run["nodes"]) - run["spares"])
    return node_rank is not None and any(first // each <= node_rank <= last // each for first, last in ranks)


def _stop(folder: Path, run_id: str) -> bool:
    """Ask the run to stop. Returns whether there was anything to stop."""
    if not (status := _status(folder, run_id)):
        return False
    backend_of(status["state"]).stop(folder, status)
    return is_live(status)


def dumps(folder: Path) -> dict[str, str]:
    """Stacks and flight-recorder dumps in base 64, the smallest first, as many as fit in one answer."""
    found, room = {}, 4 * MAX_BYTES
    for path in sorted(folder.glob("dumps/*"), key=lambda path: path.stat().st_size):
        room -= path.stat().st_size
        if room >= 0 and path.is_file():
            found[path.name] = base64.b64encode(path.read_bytes()).decode()
    return found
