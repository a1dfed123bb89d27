"""Write the job's output to the log, in a thread so that heartbeats never wait for the disk."""

from __future__ import annotations

import asyncio
import contextlib
import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future

from ..diagnosis.transport import Transport, TransportReader
from ..runs import log
from .masking import Masker
from .progress import ProgressReader

TAIL = 1 << 20  # bytes for the diagnosis, held in memory because the disk may be full
PIECE = 1 << 16
MAX_LINE_LENGTH = 8192
DISK_TIMEOUT = 5


class Output:
    def __init__(self, writer: log.Writer, secrets: Iterable[str]) -> None:
        self.log = writer
        self._masker = Masker(secrets)
        self._source, self.sink = os.pipe()
        self._woken, self._wake = os.pipe()
        os.set_blocking(self._source, False)
        os.set_blocking(self._wake, False)
        self._callbacks: deque[Callable[[], object]] = deque()
        self._at_line_start = True
        self.relay: Callable[[bytes], None] | None = None  # is given the job's output too, in this thread
        self._forget()
        threading.Thread(target=self._pump, daemon=True).start()

    def begin_attempt(self) -> None:
        self.last_heard = time.monotonic()
        self._after_output(self._forget)

    def note(self, text: str) -> None:
        """Add lines of our own, after all that the job has written so far."""
        data = "".join(f"{log.NOTE}{line}\n" for line in text.splitlines()).encode(errors="replace")
        self._after_output(lambda: self._keep(data if self._at_line_start else b"\n" + data))

    def add(self, text: str) -> None:
        """Add output that was relayed from another node."""
        self._after_output(lambda: self._keep(text.encode(errors="replace")))

    async def tail(self) -> list[str]:
        """The last lines of this attempt, up to this moment."""
        taken: Future[bytes] = Future()
        self._after_output(lambda: taken.set_result(bytes(self._tail)))
        done, __ = await asyncio.wait([asyncio.wrap_future(taken)], timeout=DISK_TIMEOUT)
        return (taken.result() if done else bytes(self._tail)).decode(errors="replace").split("\n")

    async def close(self) -> None:
        self._after_output(lambda: self._keep(self._masker.finish()))
        await self.tail()

    def _forget(self) -> None:
        self._tail = bytearray()
        self._line = b""
        self._nccl = TransportReader()
        self.progress = ProgressReader()
        self.transport: Transport = self._nccl.result()
        self.last_heard = time.monotonic()

    def _after_output(self, callback: Callable[[], object]) -> None:
        self._callbacks.append(callback)
        with contextlib.suppress(BlockingIOError):
            os.write(self._wake, b".")

    def _pump(self) -> None:
        while True:
            if self._woken in select.select([self._source, self._woken], [], [])[0]:
                os.read(self._woken, PIECE)
            waiting = len(self._callbacks)
            self._read()  # one read empties a pipe of the default size
            for __ in range(waiting):
                self._callbacks.popleft()()

    def _read(self) -> None:
        try:
            piece = os.read(self._source, PIECE)
        except BlockingIOError:
            return
        self.last_heard = time.monotonic()
        data = self._masker.feed(piece)
        self._watch_nccl(data)
        self.progress.feed(data)
        if self.relay:
            self.relay(data)
        self._keep(data)

    def _keep(self, data: bytes) -> None:
        if data:
            self._at_line_start = data.endswith(b"\n")
            self._tail += data
            del self._tail[:-TAIL]
            self.log.write(data)

    def _watch_nccl(self, data: bytes) -> None:
        whole, __, rest = (self._line + data).rpartition(b"\n")
        self._line = rest[-MAX_LINE_LENGTH:]
        if b"NCCL" in whole:
            for line in whole.split(b"\n"):
                if b"NCCL" in line:
                    self._nccl.feed(line[-MAX_LINE_LENGTH:].decode(errors="replace"))
            self.transport = self._nccl.result()
