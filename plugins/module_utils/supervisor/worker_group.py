"""Start one command on this node, watch its workers, and terminate all its processes."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from ..common import processes
from ..common.processes import Process
from . import preload
from .exits import ExitWatcher
from .output import Output

# torchrun kills the other workers 30 s after one has failed, and only then exits. It says at once what it will do.
TORCHRUN_COMPLAINTS = ("closing signal", "failed (exitcode")


def job_processes() -> list[Process]:
    """All processes of the job. The supervisor adopts orphans, so they are its descendants, less the preload server."""
    return [process for process in processes.descendants([os.getpid()]) if not preload.is_server(process)]


def workers_among(found: list[Process]) -> dict[Process, int]:
    """The processes that were given a rank, but not their children, which inherit it."""
    ranks: dict[Process, int] = {}
    ranked: set[int] = set()
    for process in found:
        if process.parent in ranked:
            ranked.add(process.pid)
        elif (rank := processes.variable(process.pid, "RANK") or "").isdecimal():
            ranked.add(process.pid)
            ranks[process] = int(rank)
    return ranks


class LauncherTraits(NamedTuple):
    """How a launcher's workers are found, and how their exits count."""

    watched: int = 0  # workers that we must look for, since torchrun takes up to 30 s to tell of one's failure
    reporting: int = 0  # workers that write their exit codes to the path in MUSTER_EXITS
    strict: bool = True  # a worker's failure fails the job; a user's shell line may handle it instead
    central: bool = False  # the workers of other nodes die with this node's command, as they do with mpirun


class WorkerGroup:
    def __init__(
        self,
        script: Path,
        environment: dict[str, str],
        output: Output,
        traits: LauncherTraits,
        inherited: Sequence[int] = (),
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._output = output
        self._traits = traits
        self.over: asyncio.Future[int] = self._loop.create_future()  # success, or the first failure's exit code
        self._halting = False
        self._exits = ExitWatcher(self._rank_ended, traits.reporting)
        self._loop.add_signal_handler(signal.SIGCHLD, self._collect)
        self._command = subprocess.Popen(
            ["bash", str(script)],
            env={
                **environment,
                **output.environment,
                **({"MUSTER_EXITS": self._exits.path} if traits.reporting else {}),
            },
            stdin=subprocess.DEVNULL,
            stdout=output.sink,
            stderr=output.sink,
            start_new_session=True,
            pass_fds=inherited,
        )
        self._finder = asyncio.ensure_future(self._find_workers())

    async def halt(
        self, grace: float, save_grace: float | None, signalled: Callable[[], Awaitable[bool]] | None = None
    ) -> int:
        """End every process, and return the node's exit code: 0 only if all workers ended with success.

        SIGTERM goes to the workers themselves. Their children would take them down in the middle of a save, and
        their launcher would cut the grace short. If they are `signalled` already, a second SIGTERM would re-enter
        their handler.
        """
        self._halting, exits, saving = True, self._exits, save_grace is not None
        self._finder.cancel()
        if not self._traits.strict:
            exits.forget_ended()
        found = job_processes()
        workers = workers_among(found)
        exits.watch(workers)
        launchers = _ancestors(workers, found)
        spared = {*launchers, *processes.descendants((worker.pid for worker in workers), found)}
        holds_others = saving and self._traits.central and bool(workers or exits.ended)
        if self._traits.central:  # mpirun crashes with a backtrace if it gets SIGTERM while it ends its workers
            spared.update(process for process in found if process.pid == self._command.pid)
        targets = [process for process in found if process not in spared]
        if not (signalled and await signalled()):
            processes.send(targets, signal.SIGTERM, signal.SIGCONT)

        deadline = last_moment = time.monotonic() + (grace if save_grace is None else save_grace)
        while (targets := list(filter(processes.is_alive, targets))) and time.monotonic() < deadline:
            if (workers or self.over.done()) and not workers.keys() & targets:
                deadline = min(deadline, time.monotonic() + grace)  # what is left has nothing to save
            if saving and exits.unclear:
                await self._resolve_unknown_exits()
            if exits.failure:  # until then the launcher stays, as it may hold the workers' store
                processes.send(launchers, signal.SIGKILL)
            await asyncio.sleep(0.02)
        await asyncio.sleep(0.01)  # for the last exit to be noticed
        killed = bool(workers.keys() & targets if workers else targets)
        if saving and workers and not killed:
            await self._await_exit_codes()
        if holds_others and not killed and not exits.failure:
            await asyncio.wait([self.over], timeout=last_moment - time.monotonic())

        if left := await self._loop.run_in_executor(None, processes.terminate, job_processes, 0):
            pids = ", ".join(str(process.pid) for process in left)
            self._output.note(f"SIGKILL did not end process {pids}. It is stuck in a driver; reboot this node.")
        self._collect()
        self._loop.remove_signal_handler(signal.SIGCHLD)
        exits.close()
        return self._exit_code(killed)

    async def _await_exit_codes(self) -> None:
        """The workers have exited, and their exit codes say whether their last save is whole."""
        deadline = time.monotonic() + 5
        while self._exits.ended < self._exits.known and not self._exits.failure and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        if self._exits.unclear:
            await self._resolve_unknown_exits()

    async def _resolve_unknown_exits(self) -> None:
        """If the launcher has reaped a worker and reports no failure, that worker succeeded."""
        await asyncio.wait([self.over], timeout=3)
        complained = any(words in line for line in await self._output.tail() for words in TORCHRUN_COMPLAINTS)
        self._exits.assume(self.over.result() if self.over.done() else int(complained))

    def _exit_code(self, killed: bool) -> int:
        own = self._command.returncode
        if self._exits.failure:
            return self._exits.failure
        if own == 0 or self._exits.all_succeeded:
            return 0
        if killed or own is None:
            return 128 + signal.SIGKILL
        # A launcher that we killed after its workers had gone says nothing about them.
        return 128 + signal.SIGTERM if own == 128 + signal.SIGKILL else own

    async def _find_workers(self) -> None:
        pause = 0.1
        while self._exits.known < self._traits.watched:
            await asyncio.sleep(pause)
            pause = min(pause * 1.02, 2)
            self._exits.watch(workers_among(job_processes()))

    def _rank_ended(self, rank: int, code: int | None) -> None:
        if code and self._traits.strict and not self._halting and not self.over.done():
            self._output.note(f"rank {rank} ended with exit code {code}")
            self.over.set_result(code)

    def _collect(self) -> None:
        self._exits.read_reports()  # a worker's own exit code outranks its launcher's
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, code = ended[0], processes.exit_code(ended[1])
                self._exits.note(pid, code)
                if pid == self._command.pid:
                    self._command.returncode = code
                    if not self.over.done():
                        if os.WIFSIGNALED(ended[1]) and not self._halting:  # it had no chance to say so
                            self._output.note(f"the job's command ended with exit code {code}")
                        self.over.set_result(code)


def _ancestors(workers: dict[Process, int], found: list[Process]) -> list[Process]:
    wanted = {worker.parent for worker in workers} | preload.clients_of(workers)
    for process in reversed(found):
        if process.pid in wanted:
            wanted.add(process.parent)
    return [process for process in found if process.pid in wanted]
