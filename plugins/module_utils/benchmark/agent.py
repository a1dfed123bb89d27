"""One node's part in a round, played apart from SSH, so that any number of nodes work at once whatever `forks` is.

The agent takes the bouts in turn. Its parent, the guard, clears up after it however it ends.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import resource
import shutil
import signal
import socket
import time
import traceback
from pathlib import Path
from typing import Any, NoReturn

from ..common.errors import MusterError
from ..common.files import read_json, write_json
from ..common.ports import listen
from ..mpi import access
from . import peers
from .all_reduce import key_tag, nccl_logs, run_nccl_tests, run_torch
from .model import RoundSpec, TestCase, TestResult
from .perftest import run_perftest
from .rounds import LOCK, is_round_running
from .runner import TestRunner, kill_programs

TEST_FUNCTIONS = {"perftest": run_perftest, "torch": run_torch, "nccl_tests": run_nccl_tests}
# Once every agent is known to listen, one that has not connected within this time never will.
LAST_CALL = 20
ABANDONED_AFTER = 24 * 3600


def make_folder(folder: Path) -> None:
    for other in folder.parent.glob("*"):
        if time.time() - other.stat().st_mtime > ABANDONED_AFTER and not is_round_running(other):
            shutil.rmtree(other, ignore_errors=True)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)


def introduce(folder: Path, address: str | None) -> dict[str, Any]:
    """The public key of the node that will run mpirun, or how to log in to another at its `address`."""
    try:
        if address:
            return {"login": access.describe_login(address)}
        make_folder(folder)
        return {"public_key": access.make_key(folder)}
    except (MusterError, OSError) as error:  # the node can still take the other tests
        return {"problem": str(error)}


def start(folder: Path, orders: RoundSpec, token: str) -> None:
    """Return once the agent listens."""
    make_folder(folder)
    own = next(member for member in orders["tests"][0]["members"] if member["name"] == orders["node"])
    try:
        listener = listen(own["address"], own["port"])
    except OSError as error:
        raise MusterError(f"Cannot listen on {own['address']} port {own['port']}: {error.strerror}") from None
    with listener, open(folder / LOCK, "w") as lock, open(folder / "agent.log", "w") as log:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if os.fork() == 0:
            os.setsid()
            os.chdir("/")
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
            _guard(folder, orders, token, listener)


def collect(folder: Path, node: str, all_listened_for: float) -> list[TestResult]:
    """Wait for the round to end, and leave nothing of it."""
    if not folder.is_dir():
        raise MusterError(f"{folder} has gone.")
    write_json(folder / "last-call.json", time.monotonic() - all_listened_for + LAST_CALL)
    while is_round_running(folder):
        time.sleep(0.05)
    results: list[TestResult] | None = read_json(folder / "accounts.json")
    crash = (folder / "agent.log").read_text(errors="replace").strip().rpartition("\n")[2]
    _clear_up(folder, node)  # again, in case the guard was killed
    shutil.rmtree(folder, ignore_errors=True)
    if results is None:
        raise MusterError(f"The benchmark's agent ended early: {crash or 'it was killed, or the node restarted'}.")
    return results


def _clear_up(folder: Path, node: str) -> None:
    kill_programs(folder)
    access.revoke(key_tag(node))
    access.remove_key(folder)


def _guard(folder: Path, orders: RoundSpec, token: str, listener: socket.socket) -> NoReturn:
    try:
        agent = os.fork()
        if agent == 0:
            write_json(folder / "accounts.json", _play_round(folder, orders, token, listener))
        else:
            listener.close()
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
                signal.signal(number, lambda *_: os.kill(agent, signal.SIGKILL))
            os.waitid(os.P_PID, agent, os.WEXITED | os.WNOWAIT)  # left uncollected, its id cannot be reused
            _clear_up(folder, orders["node"])
    except BaseException:
        os.write(2, traceback.format_exc().encode())
    finally:
        os._exit(0)  # never back into the module


def _play_round(folder: Path, orders: RoundSpec, token: str, listener: socket.socket) -> list[TestResult]:
    for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK):  # as for a job
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(limit, (resource.getrlimit(limit)[1],) * 2)
    deadline = time.monotonic() + orders["connect_timeout"]
    groups = {test["id"]: peers.PeerGroup(test, orders["node"]) for test in orders["tests"]}

    def late() -> bool:
        return time.monotonic() > read_json(folder / "last-call.json", deadline)

    peers.connect_peers(listener, groups, orders["node"], token, late)
    return [_play(orders, test, groups[test["id"]], folder) for test in orders["tests"]]


def _play(orders: RoundSpec, test: TestCase, group: peers.PeerGroup, folder: Path) -> TestResult:
    runner = TestRunner(orders, test, group, folder)
    result: TestResult = {
        "test_id": test["id"],
        "connection_error": None,
        "node_error": None,
        "programs": runner.runs,
        "transport": None,
    }
    try:
        TEST_FUNCTIONS[test["kind"]](runner)
    except peers.PeerUnavailable as error:
        result["connection_error"] = str(error)
    except (MusterError, OSError) as error:
        result["node_error"] = str(error)
    group.close()
    kill_programs(folder)
    if test["kind"] != "perftest":
        result["transport"], warnings = nccl_logs(runner.folder)
        if warnings:
            runner.runs.append({"label": "NCCL", "command": "", "code": 0, "timed_out": False, "output": warnings})
    return result
