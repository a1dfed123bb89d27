"""A worker's thread that tells the supervisor each second how long it has waited, and answers its questions.

Messages are lines of JSON on a Unix socket. The other end is `supervisor/watch_agent.py`.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import select
import socket
import sys
import threading
import time
import zlib
from types import FrameType
from typing import Any

from .recorder import PausedCollector, Recorder, wall_ns

INTERVAL = 1.0
MAX_FRAMES = 100
EXIT_TIMEOUT = 2.0


def address(job_id: str) -> str:
    """An abstract socket needs no file, so it works when the run's folder is on a network filesystem."""
    return f"\0muster-watch-{zlib.crc32(job_id.encode()):08x}-{job_id[:60]}"


class Reporter:
    def __init__(self) -> None:
        self._recorder = Recorder()
        self._address = address(os.environ["MUSTER_JOB_ID"])
        self._socket: socket.socket | None = None
        self._main_thread = threading.main_thread().ident or 0
        self._unfinished = b""
        self.paused_collector = PausedCollector()
        os.register_at_fork(after_in_child=self.paused_collector.resume)
        self._reading = threading.Lock()  # held while this thread can be inside torch, or free one of its objects
        atexit.register(self._stop_reading, os.getpid())

    def _stop_reading(self, owner: int) -> None:
        """Once Python shuts down, it ends a thread that asks for the GIL. Inside C++ code, that aborts the process."""
        if os.getpid() == owner:  # a forked child has no such thread, and its copy of the lock may be held
            self._reading.acquire(timeout=EXIT_TIMEOUT)

    @property
    def rank(self) -> int | None:
        if self._recorder.rank is not None:
            return self._recorder.rank
        return int(rank) if (rank := os.environ.get("RANK", "")).isdecimal() else None

    def close(self) -> None:
        if self._socket:
            self._socket.close()

    def run(self) -> None:
        try:
            self._report()
        except OSError:  # the supervisor has gone, or this process cannot reach it
            pass
        except Exception as error:  # such as a release of torch with another format
            with contextlib.suppress(OSError):
                self._send({"error": repr(error)})
        finally:
            self.close()

    def _report(self) -> None:
        polled, previous = time.monotonic(), None
        while True:
            now = time.monotonic()
            with self._reading:
                # Time during which the whole job was suspended is no wait.
                self._recorder.poll(min(now - polled, 2 * INTERVAL), self._main_frame())
            polled = now
            if self.rank is None:
                time.sleep(INTERVAL)
                continue
            recorder = self._recorder
            status = {"rank": self.rank, "joined": recorder.rank is not None, "waited": round(recorder.waited, 2)}
            if status["joined"] or status != previous:  # a node can have a hundred data loaders, which never join
                self._send({**status, "wall": wall_ns() / 1e9})
            previous = status
            for question in self._receive(INTERVAL):
                self._send({"number": question["number"], "answer": self._answer(question)})

    def _answer(self, question: dict[str, Any]) -> dict[str, Any]:
        began = time.thread_time()
        with self._reading, self.paused_collector:
            if question["about"] == "timings":
                return {**self._recorder.timings(question["budget"]), "cost": time.thread_time() - began}
            self._recorder.poll(0, self._main_frame())
            return {**self._recorder.calls(), "stack": self._stack(), "ras": os.environ.get("NCCL_RAS_ADDR")}

    def _main_frame(self) -> FrameType | None:
        return sys._current_frames().get(self._main_thread)

    def _stack(self) -> str:
        """As faulthandler prints it. A signal is not used, since faulthandler can crash a process that is running."""
        lines, frame = ["Main thread (most recent call first):"], self._main_frame()
        while frame and len(lines) <= MAX_FRAMES:
            lines.append(f'  File "{frame.f_code.co_filename}", line {frame.f_lineno or 0} in {frame.f_code.co_name}')
            frame = frame.f_back
        return "\n".join(lines)

    def _connection(self) -> socket.socket:
        if self._socket is None:
            self._socket = socket.socket(socket.AF_UNIX)
            self._socket.settimeout(None)
            self._socket.connect(self._address)
        return self._socket

    def _send(self, message: dict[str, Any]) -> None:
        """Nothing here releases the GIL before the message is sent. Taking it again would make its time 5 ms old."""
        self._connection().sendall(json.dumps(message, separators=(",", ":")).encode() + b"\n", socket.MSG_NOSIGNAL)

    def _receive(self, timeout: float) -> list[dict[str, Any]]:
        readable = select.poll()
        readable.register(self._connection(), select.POLLIN)
        if not readable.poll(timeout * 1000):
            return []
        if not (data := self._connection().recv(4096)):
            raise ConnectionResetError
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        return [json.loads(line) for line in lines]
