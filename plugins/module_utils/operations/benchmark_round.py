"""Start the benchmark agent for one round on this node, and collect its results."""

from __future__ import annotations

import fcntl
import shutil
import time
from pathlib import Path

from ..benchmark.model import RoundSpec, TestResult
from ..benchmark.rounds import CONNECT_DEADLINE, LOCK, RESULTS, is_round_running, kill_programs, rounds_folder
from ..common.errors import MusterError
from ..common.files import read_json, write_json
from ..common.home import Home
from ..runs.spawn import last_error, spawn

AGENT = "benchmark.agent"
# Once every agent is listening, a peer that has not connected within this time never will.
CONNECT_GRACE = 20
ABANDONED_AFTER = 24 * 3600


def start(home: Home, library: Path, round_id: str, spec: RoundSpec) -> Path:
    """Return the round's folder, once the agent is listening."""
    for old in rounds_folder(home).glob("*"):
        if time.time() - old.stat().st_mtime > ABANDONED_AFTER and not is_round_running(old):
            shutil.rmtree(old, ignore_errors=True)
    folder = rounds_folder(home) / round_id
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(folder / LOCK, "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        spawn(library, folder, spec, child=AGENT, pass_fds=[lock.fileno()])
    return folder


def collect(home: Home, round_id: str, since_last_start: float) -> list[TestResult]:
    """Wait for the round to end, and remove its processes and files."""
    folder = rounds_folder(home) / round_id
    if not folder.is_dir():
        raise MusterError(f"{folder} no longer exists.")
    write_json(folder / CONNECT_DEADLINE, time.monotonic() - since_last_start + CONNECT_GRACE)
    while is_round_running(folder):
        time.sleep(0.05)
    results: list[TestResult] | None = read_json(folder / RESULTS)
    crash = last_error(folder / "benchmark.log")
    kill_programs(folder)  # in case the guard was killed too
    shutil.rmtree(folder, ignore_errors=True)
    if results is None:
        raise MusterError(f"The benchmark's agent ended early: {crash or 'it was killed, or the node restarted'}.")
    return results
