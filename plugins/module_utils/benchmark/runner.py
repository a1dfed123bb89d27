"""Where one node plays its part in one bout: it starts programs, and sees them end with those of the others."""

from __future__ import annotations

import os
import selectors
import shlex
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from ..common import processes
from .model import ProgramResult, RoundSpec, TestCase
from .peers import PeerConnection, PeerGroup
from .perftest_relay import HandshakeRelay

MARKER = "MUSTER_BENCHMARK"
MAX_OUTPUT_PART = 1 << 18
# After one member has failed, the others get this long to say what they saw.
FAILURE_GRACE = 2


def kill_programs(folder: Path) -> None:
    """End every program of this node's round. The marker also finds the ranks that mpirun started through sshd."""

    def marked() -> list[processes.Process]:
        living = (each for each in processes.all_processes() if not each.ended)
        return [each for each in living if processes.variable(each.pid, MARKER) == str(folder)]

    processes.terminate(marked, 0)


class RunningProgram:
    def __init__(self, label: str, argv: Sequence[str], env: Mapping[str, str], log: Path) -> None:
        self.label, self.argv, self.log = label, argv, log
        with open(log, "wb") as out:
            self.process = subprocess.Popen(
                argv, env=env, cwd=log.parent, stdin=subprocess.DEVNULL, stdout=out, stderr=subprocess.STDOUT
            )

    def result(self, timed_out: bool) -> ProgramResult:
        code = self.process.poll()
        output = self.log.read_bytes()
        if len(output) > 2 * MAX_OUTPUT_PART:
            output = output[:MAX_OUTPUT_PART] + b"\n" + output[-MAX_OUTPUT_PART:]
        return {
            "label": self.label,
            "command": shlex.join(self.argv)[:2000],
            "code": code,
            "timed_out": timed_out and code is None,
            "output": output.decode(errors="replace"),
        }


class TestRunner:
    def __init__(self, orders: RoundSpec, test: TestCase, group: PeerGroup, round_folder: Path) -> None:
        self.orders, self.config, self.test, self.group = orders, orders["config"], test, group
        self.round_folder = round_folder
        self.folder = round_folder / str(test["id"])
        self.folder.mkdir()
        self.env = {
            **test["env"],
            **self.config["env"],
            # In a file, or NCCL's lines would break into the table.
            "NCCL_DEBUG": "INFO",
            "NCCL_DEBUG_FILE": str(self.folder / "nccl-%p.log"),
            MARKER: str(round_folder),
        }
        self.runs: list[ProgramResult] = []
        self._started = 0

    def start(self, label: str, argv: Sequence[str], env: Mapping[str, str] | None = None) -> RunningProgram:
        self._started += 1
        return RunningProgram(
            label, argv, {**os.environ, **self.env, **(env or {})}, self.folder / f"{self._started}.out"
        )

    def wait_until(self, condition: Callable[[], bool], program: RunningProgram) -> bool:
        deadline = time.monotonic() + self.config["timeout"]
        while program.process.poll() is None and time.monotonic() < deadline:
            if condition():
                return True
            time.sleep(0.05)
        return False

    def attend(
        self, programs: Sequence[RunningProgram], relay: HandshakeRelay | None = None, *, doomed: bool = False
    ) -> list[ProgramResult]:
        """Wait for the programs. They are stopped at the time limit, or soon after any member's program fails."""
        limit = time.monotonic() + self.config["timeout"]
        deadline, failed = limit, False
        try:
            with selectors.DefaultSelector() as selector:
                for line in self.group.lines.values():
                    selector.register(line.connection, selectors.EVENT_READ, line)
                while True:
                    codes = [program.process.poll() for program in programs]
                    heard = [_hear(line, relay) for line in self.group.lines.values()]
                    if not failed and (doomed or any(codes) or any(heard) or time.monotonic() > limit):
                        failed, deadline = True, min(limit, time.monotonic() + FAILURE_GRACE)
                        self.group.tell(failed=True)
                    if relay:
                        relay.forward()
                    if None not in codes or (failed and time.monotonic() > deadline):
                        break
                    for key, _ in selector.select(0.02):
                        key.data.fill()
        finally:
            runs = [program.result(time.monotonic() > limit) for program in programs]
            self.runs.extend(runs)
            for program in programs:
                program.process.kill()
            kill_programs(self.round_folder)
        return runs


def _hear(line: PeerConnection, relay: HandshakeRelay | None) -> bool:
    """Act on what a member has said about the running programs, and return whether one of them failed."""
    failed = False
    while line.inbox and "value" not in line.inbox[0]:
        message = line.inbox.pop(0)
        failed = failed or "failed" in message
        if relay and "data" in message:
            relay.deliver(bytes.fromhex(message["data"]))
    return failed
