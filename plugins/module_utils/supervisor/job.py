"""The processes of one command on this node, from its start until none is left."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from ..runs import processes
from ..runs.processes import Process
from .output import Output
from .reports import Reports

# torchrun kills the other workers 30 s after one has failed.
TORCHRUN_PATIENCE = 20


def everyone() -> list[Process]:
    """All processes of the job. The supervisor adopts orphans, so they are exactly its descendants."""
    return processes.below([os.getpid()])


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


class Job:
    """Watches up to `watched` workers itself, since torchrun takes up to 30 s to tell of one's failure.

    With `strict`, a worker's failure is the job's. A user's own shell line may have plans for it.
    With `central`, the workers of other nodes die with this node's command, as they do with mpirun.
    With `reporting`, the `watched` workers write their exit codes to the path in MUSTER_EXITS.
    """

    def __init__(
        self,
        script: Path,
        environment: dict[str, str],
        output: Output,
        watched: int = 0,
        strict: bool = True,
        central: bool = False,
        reporting: bool = False,
        inherited: Sequence[int] = (),
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._output = output
        self.over: asyncio.Future[int] = self._loop.create_future()  # success, or the first failure's exit code
        self._halting = False
        self._ranks: dict[int, int] = {}
        self._codes: dict[int, int | None] = {}  # of workers that have ended; None where torchrun saw it first
        self._watched = watched
        self._strict = strict
        self._central = central
        self._doubt_until = 0.0
        self._reports = Reports(self._rank_ended) if reporting else None
        if self._reports:
            environment = {**environment, "MUSTER_EXITS": self._reports.path}
        self._loop.add_signal_handler(signal.SIGCHLD, self._collect)
        self._command = subprocess.Popen(
            ["bash", str(script)],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output.sink,
            stderr=output.sink,
            start_new_session=True,
            pass_fds=inherited,
        )
        self._finder = asyncio.ensure_future(self._find_workers())

    def is_intact(self) -> bool:
        """No worker has ended badly, or in an unknown way, so lately that the launcher may still be closing down."""
        return time.monotonic() >= self._doubt_until

    async def halt(self, grace: float, saving: bool = False) -> int:
        """End every process, and return the node's exit code: 0 only if all workers ended with success.

        SIGTERM goes to the workers themselves. Their children would take them down in the middle of a save, and
        their launcher would cut the grace short.
        """
        self._halting = True
        self._finder.cancel()
        if not self._strict:
            self._ranks = {pid: rank for pid, rank in self._ranks.items() if pid not in self._codes}
            self._codes.clear()
        found = everyone()
        workers = workers_among(found)
        self._watch(workers)
        launchers = _ancestors(workers, found)
        spared = {*launchers, *processes.below((worker.pid for worker in workers), found)}
        holds_others = saving and self._central and bool(workers or (self._reports and self._reports.codes))
        if holds_others:
            spared.update(process for process in found if process.pid == self._command.pid)
        targets = [process for process in found if process not in spared]
        processes.send(targets, signal.SIGTERM, signal.SIGCONT)

        deadline = time.monotonic() + grace
        launcher_deadline = deadline
        while (targets := list(filter(processes.is_alive, targets))) and time.monotonic() < deadline:
            # The launcher may hold the workers' store, so it stays for as long as it does no harm.
            if any(self._codes.values()):
                launcher_deadline = 0
            elif None in self._codes.values():
                launcher_deadline = min(launcher_deadline, time.monotonic() + TORCHRUN_PATIENCE)
            if time.monotonic() >= launcher_deadline:
                processes.send(launchers, signal.SIGKILL)
            await asyncio.sleep(0.02)
        await asyncio.sleep(0.01)  # for the last exit to be noticed
        if saving and not targets and not any(self._codes.values()):
            if holds_others:
                await asyncio.wait([self.over], timeout=deadline - time.monotonic())
            elif self._reports:
                patience = time.monotonic() + 5 * bool(workers)
                while len(self._reports.codes) < self._watched and time.monotonic() < patience:
                    await asyncio.sleep(0.02)
            elif None in self._codes.values():
                await asyncio.wait([self.over], timeout=5)  # only the launcher knows how they ended

        if left := await self._loop.run_in_executor(None, processes.terminate, everyone, 0):
            pids = ", ".join(str(process.pid) for process in left)
            self._output.note(f"SIGKILL did not end process {pids}. It is stuck in a driver; reboot this node.")
        self._collect()
        if self._reports:
            self._reports.close()
        return self._exit_code(len(workers), killed=bool(targets))

    def _exit_code(self, workers: int, killed: bool) -> int:
        codes = list(self._codes.values())
        if self._reports:
            codes = [*self._reports.codes.values(), *filter(None, codes)]
            if codes == [0] * self._watched:
                return 0
            workers = 0
        if failure := next(filter(None, codes), None):
            return failure
        if self._command.returncode == 0 or (workers and len(codes) == len(self._ranks) and None not in codes):
            return 0
        if killed or self._command.returncode is None:
            return 128 + signal.SIGKILL
        # A launcher that we killed after its workers had gone says nothing about them.
        return 128 + signal.SIGTERM if self._command.returncode == 128 + signal.SIGKILL else self._command.returncode

    async def _find_workers(self) -> None:
        pause = 0.1
        while len(self._ranks) < self._watched and not self._reports:
            await asyncio.sleep(pause)
            pause = min(pause * 1.02, 2)
            self._watch(workers_among(everyone()))

    def _watch(self, workers: dict[Process, int]) -> None:
        for worker, rank in workers.items():
            if worker.pid not in self._ranks:
                self._ranks[worker.pid] = rank
                # Before Linux 5.3, and on Pythons built for such kernels, we hear of it from the launcher.
                with contextlib.suppress(OSError, AttributeError):
                    handle = os.pidfd_open(worker.pid)
                    self._loop.add_reader(handle, self._look_at, worker, handle)

    def _look_at(self, worker: Process, handle: int) -> None:
        """Read a worker's exit status in the moment before its parent collects it."""
        now = processes.read(worker.pid)
        self._loop.remove_reader(handle)
        os.close(handle)
        if now and now.started == worker.started:
            self._worker_ended(worker.pid, processes.exit_code(now.status))
        else:
            self._worker_ended(worker.pid, None)

    def _worker_ended(self, pid: int, code: int | None) -> None:
        if self._codes.get(pid) is not None:
            return
        self._codes[pid] = code
        self._rank_ended(self._ranks[pid], code)

    def _rank_ended(self, rank: int, code: int | None) -> None:
        if code != 0:
            self._doubt_until = time.monotonic() + 2 * TORCHRUN_PATIENCE
        if code and self._strict and not self._halting and not self.over.done():
            self._output.note(f"rank {rank} ended with exit code {code}")
            self.over.set_result(code)

    def _collect(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, code = ended[0], processes.exit_code(ended[1])
                if pid in self._ranks:
                    self._worker_ended(pid, code)
                if pid == self._command.pid:
                    self._command.returncode = code
                    if not self.over.done():
                        if os.WIFSIGNALED(ended[1]) and not self._halting:  # it had no chance to say so
                            self._output.note(f"the job's command ended with exit code {code}")
                        self.over.set_result(code)


def _ancestors(workers: dict[Process, int], found: list[Process]) -> list[Process]:
    wanted = {worker.parent for worker in workers}
    for process in reversed(found):
        if process.pid in wanted:
            wanted.add(process.parent)
    return [process for process in found if process.pid in wanted]
