"""Find the files and the processes of a node's benchmark rounds."""

from __future__ import annotations

from pathlib import Path

from ..common import processes
from ..common.files import is_locked
from ..common.home import Home

LOCK = "lock"  # held while the agent or its guard is alive
RESULTS = "results.json"
CONNECT_DEADLINE = "connect-deadline.json"  # written once all nodes' agents have started
HEARTBEAT, STOP = "heartbeat", "stop"  # the controller touches these to continue a burn-in, and to end it
# Every program of a round has the round's folder in this environment variable.
ROUND_VARIABLE = "MUSTER_BENCHMARK"


def rounds_folder(home: Home) -> Path:
    return home.benchmarks / home.node


def is_round_running(folder: Path) -> bool:
    return is_locked(folder / LOCK)


def is_benchmarking(home: Home) -> bool:
    return any(map(is_round_running, rounds_folder(home).glob("*")))


def kill_programs(folder: Path) -> None:
    """Kill every program of the round on this node, even if its parent has died."""

    def programs() -> list[processes.Process]:
        alive = (process for process in processes.all_processes() if not process.ended)
        return [process for process in alive if processes.variable(process.pid, ROUND_VARIABLE) == str(folder)]

    processes.terminate(programs, 0)
