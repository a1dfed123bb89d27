"""Collect the exit codes of a node's workers, which are not the supervisor's children."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
from collections.abc import Callable

from ..common import processes
from ..common.processes import Process


class ExitWatcher:
    """Workers of Muster's command files write their exit codes to `path`. Others are watched through pidfds."""

    def __init__(self, on_exit: Callable[[int, int | None], None], reporting: int) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_exit = on_exit
        self._reporting = reporting  # how many will report
        self._ranks: dict[int, int] = {}  # of the watched, by process id
        self._codes: dict[int, int | None] = {}  # in the order of ending; None where the launcher saw it first
        self._source, self._sink = os.pipe()
        os.set_blocking(self._source, False)
        self.path = f"/proc/{os.getpid()}/fd/{self._sink}"  # mpirun closes the descriptors that it inherits
        self._loop.add_reader(self._source, self.read_reports)

    @property
    def known(self) -> int:
        """The number of workers."""
        return self._reporting or len(self._ranks)

    @property
    def ended(self) -> int:
        return len(self._codes)

    @property
    def failure(self) -> int | None:
        return next(filter(None, self._codes.values()), None)

    @property
    def unclear(self) -> bool:
        return None in self._codes.values()

    @property
    def all_succeeded(self) -> bool:
        return bool(self._codes) and list(self._codes.values()) == [0] * self.known

    def assume(self, code: int) -> None:
        self._codes = {worker: code if own is None else own for worker, own in self._codes.items()}

    def forget_ended(self) -> None:
        self._ranks = {pid: rank for pid, rank in self._ranks.items() if pid not in self._codes}
        self._codes.clear()

    def watch(self, workers: dict[Process, int]) -> None:
        for worker, rank in workers.items():
            if worker.pid not in self._ranks and not self._reporting:
                self._ranks[worker.pid] = rank
                # Before Linux 5.3, and on Pythons built for such kernels, we hear of it from the launcher.
                with contextlib.suppress(OSError, AttributeError):
                    handle = os.pidfd_open(worker.pid)
                    self._loop.add_reader(handle, self._look_at, worker, handle)

    def note(self, pid: int, code: int | None) -> None:
        """Record a process's exit code if it is a worker."""
        if pid in self._ranks and self._codes.get(pid) is None:
            self._codes[pid] = code
            self._on_exit(self._ranks[pid], code)

    def close(self) -> None:
        self._loop.remove_reader(self._source)
        os.close(self._source)
        os.close(self._sink)

    def _look_at(self, worker: Process, handle: int) -> None:
        """Read a worker's exit status in the moment before its parent collects it."""
        now = processes.read(worker.pid)
        self._loop.remove_reader(handle)
        os.close(handle)
        self.note(worker.pid, processes.exit_code(now.status) if now and now.started == worker.started else None)

    def read_reports(self) -> None:
        with contextlib.suppress(BlockingIOError):
            for rank, code in re.findall(rb"(\d+) (\d+)\n", os.read(self._source, 65536)):
                self._codes[int(rank)] = int(code)
                self._on_exit(int(rank), int(code))
