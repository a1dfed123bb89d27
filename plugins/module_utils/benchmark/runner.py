"""Run the programs of one benchmark test on this node, and stop them at the time limit or after a failure."""

from __future__ import annotations

import asyncio
import os
import random
import shlex
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..common.errors import MusterError
from ..common.ports import is_free
from .model import ProgramResult, RoundSpec, TestCase
from .peers import PeerGroup
from .rounds import ROUND_VARIABLE, kill_programs

MAX_OUTPUT_PART = 1 << 18  # bytes kept from the start of a long output, and again from its end
# After one member's program has failed, the others get this many seconds to print their own errors.
FAILURE_GRACE = 2
POLL_INTERVAL = 0.02


def free_port() -> int:
    """A port below the range that Linux gives to outgoing connections, and outside the range that jobs use."""
    port = next(filter(is_free, random.sample(range(15000, 20000), 200)), None)
    if port is None:
        raise MusterError("No TCP port from 15000 to 19999 is free.")
    return port


class RunningProgram(NamedTuple):
    label: str
    argv: Sequence[str]
    log: Path
    process: subprocess.Popen[bytes]

    def output(self) -> str:
        output = self.log.read_bytes()
        if len(output) > 2 * MAX_OUTPUT_PART:
            output = output[:MAX_OUTPUT_PART] + b"\n" + output[-MAX_OUTPUT_PART:]
        return output.decode(errors="replace")

    def result(self, past_time_limit: bool) -> ProgramResult:
        code = self.process.poll()
        return {
            "label": self.label,
            "command": shlex.join(self.argv)[:2000],
            "code": code,
            "timed_out": past_time_limit and code is None,
            "output": self.output(),
        }


class TestRunner:
    def __init__(self, spec: RoundSpec, test: TestCase, group: PeerGroup, round_folder: Path) -> None:
        self.config, self.token, self.connect_timeout = spec["config"], spec["token"], spec["connect_timeout"]
        self.test, self.group = test, group
        self.round_folder = round_folder
        self.folder = round_folder / str(test["id"])
        self.folder.mkdir()
        self.env = {
            **test["env"],
            **self.config["env"],
            "NCCL_DEBUG": "INFO",
            "NCCL_DEBUG_FILE": str(self.folder / "nccl-%p.log"),  # on stdout, its lines would break into the table
            ROUND_VARIABLE: str(round_folder),
        }
        if folders := self.config["library_folders"]:
            own = {**os.environ, **self.env}.get("LD_LIBRARY_PATH")
            self.env["LD_LIBRARY_PATH"] = ":".join(filter(None, [own, *folders]))
        self.results: list[ProgramResult] = []
        self._started = 0

    def start(
        self, label: str, argv: Sequence[str], env: Mapping[str, str] | None = None, pass_fds: Sequence[int] = ()
    ) -> RunningProgram:
        self._started += 1
        log = self.folder / f"{self._started}.out"
        with open(log, "wb") as out:
            process = subprocess.Popen(
                argv,
                env={**os.environ, **self.env, **(env or {})},
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=subprocess.STDOUT,
                pass_fds=pass_fds,
            )
        return RunningProgram(label, argv, log, process)

    def add_output(self, label: str, output: str) -> None:
        """Add text to the results that did not come from one of the measuring programs."""
        if output:
            self.results.append(ProgramResult(label=label, command="", code=0, timed_out=False, output=output))

    async def wait_until(self, condition: Callable[[], bool], program: RunningProgram) -> bool:
        """Return False if the program exits or reaches the time limit first."""
        deadline = time.monotonic() + self.config["timeout"]
        while program.process.poll() is None and time.monotonic() < deadline:
            if condition():
                return True
            await asyncio.sleep(POLL_INTERVAL)
        return False

    async def wait(self, programs: Sequence[RunningProgram], *, already_failed: bool = False) -> list[ProgramResult]:
        """Wait for the programs. They are killed at the time limit, or soon after any member's program fails."""
        time_limit = time.monotonic() + self.config["timeout"]
        kill_at: float | None = None
        try:
            while True:
                codes = [program.process.poll() for program in programs]
                failed = self.group.peer_failed() or already_failed or any(codes) or time.monotonic() > time_limit
                if failed and kill_at is None:
                    kill_at = min(time_limit, time.monotonic() + FAILURE_GRACE)
                    self.group.report_failure()
                if None not in codes or (kill_at is not None and time.monotonic() > kill_at):
                    break
                await asyncio.sleep(POLL_INTERVAL)
        finally:
            results = [program.result(past_time_limit=time.monotonic() > time_limit) for program in programs]
            self.results.extend(results)
            for program in programs:
                program.process.kill()
            kill_programs(self.round_folder)
        return results
