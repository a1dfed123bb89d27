"""Run a node's tests for one benchmark round: `python -m muster_node.benchmark.agent ROUND_FOLDER`.

The agent is detached from SSH, so all nodes work at once whatever `forks` is. It is started as a job's supervisor is:
it reads its spec on stdin, answers "up" on stdout, and its guard kills whatever it leaves running.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import resource
import socket
import sys
import time
from pathlib import Path

from ..common.errors import MusterError
from ..common.files import read_json, write_json
from ..common.ports import listen
from .all_reduce import read_nccl_logs, run_nccl_tests, run_torch
from .burn import run_burn
from .model import RoundSpec, TestResult
from .peers import PeerGroup, PeerUnavailable, connect_peers
from .perftest import run_perftest
from .rounds import CONNECT_DEADLINE, RESULTS, kill_programs
from .runner import TestRunner

TEST_FUNCTIONS = {"perftest": run_perftest, "torch": run_torch, "nccl_tests": run_nccl_tests, "burn": run_burn}


async def run_round(folder: Path, spec: RoundSpec, listener: socket.socket) -> list[TestResult]:
    default_deadline = time.monotonic() + spec["connect_timeout"]

    def timed_out() -> bool:
        return time.monotonic() > read_json(folder / CONNECT_DEADLINE, default_deadline)

    groups = [PeerGroup(test, spec["node"]) for test in spec["tests"]]
    await connect_peers(listener, groups, spec["token"], timed_out)
    return [await _run_test(TestRunner(spec, test, group, folder)) for test, group in zip(spec["tests"], groups)]


async def _run_test(runner: TestRunner) -> TestResult:
    result = TestResult(
        test_id=runner.test["id"], connection_error=None, node_error=None, programs=runner.results, transport=None
    )
    try:
        await TEST_FUNCTIONS[runner.test["kind"]](runner)
    except PeerUnavailable as error:
        result["connection_error"] = str(error)
    except (MusterError, OSError) as error:
        result["node_error"] = str(error)
    await runner.group.close()
    kill_programs(runner.round_folder)
    if runner.test["kind"] in ("torch", "nccl_tests"):
        result["transport"], warnings = read_nccl_logs(runner.folder)
        runner.add_output("NCCL", warnings)
    return result


def main(folder: Path) -> None:
    spec: RoundSpec = json.load(sys.stdin.buffer)
    for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK):  # as for a job
        with contextlib.suppress(ValueError, OSError):
            __, hard = resource.getrlimit(limit)
            resource.setrlimit(limit, (hard, hard))
    node = next(member for member in spec["tests"][0]["members"] if member["name"] == spec["node"])
    try:
        listener = listen(node["address"], node["port"])
    except OSError as error:
        sys.exit(f"Cannot listen on {node['address']} port {node['port']}: {error.strerror}")
    print("up", flush=True)
    os.dup2(2, 1)
    write_json(folder / RESULTS, asyncio.run(run_round(folder, spec, listener)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
