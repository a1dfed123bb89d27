"""Deliver messages between the leader and one node exactly once and in order, across reconnections.

TCP's retransmission backoff can keep a connection silent long after an outage has ended. So a node that receives
nothing opens a new connection, and both ends resend the messages that were not acknowledged.
"""

from __future__ import annotations

import time
from asyncio import StreamReader, StreamWriter
from collections import deque
from collections.abc import Callable

from ..common.run_model import Run, RunPolicy
from . import protocol
from .protocol import Message


def heartbeat_interval(run: Run, policy: RunPolicy) -> float:
    """Node 0 handles about 500 heartbeats a second at most."""
    return min(max(0.5, len(run["nodes"]) / 500), policy["peer_timeout"] / 8)


class ReliableChannel:
    def __init__(self, deliver: Callable[[Message], None]) -> None:
        self._deliver = deliver
        self._unacknowledged: deque[tuple[int, bytes]] = deque()
        self._sent = 0
        self._received = 0
        self._writer: StreamWriter | None = None
        self.last_received: float | None = None  # None until the first connection
        self.closed_at: float | None = None  # when the other end closed the newest connection, as a dying process does
        self.heartbeat: Message = {}  # the payload of the last heartbeat

    @property
    def silence(self) -> float:
        """Seconds since anything was received."""
        return 0 if self.last_received is None else time.monotonic() - self.last_received

    @property
    def connected(self) -> bool:
        return self._writer is not None

    def send(self, message: Message) -> bool:
        """Returns False for a message that the other end would refuse, which would block all later ones."""
        data = protocol.frame({"number": self._sent + 1, "body": message})
        if len(data) > protocol.MESSAGE_LIMIT:
            return False
        self._sent += 1
        self._unacknowledged.append((self._sent, data))
        self._write(data)
        return True

    def send_heartbeat(self, heartbeat: Message) -> None:
        if self._writer and not self._writer.transport.get_write_buffer_size():
            self._write(protocol.frame({"received": self._received, "heartbeat": heartbeat}))

    def _write(self, data: bytes) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(data)

    async def serve(self, reader: StreamReader, writer: StreamWriter, close_older: bool = False) -> None:
        """Use this connection until it ends. Only the leader closes older ones, since it reads a close as a crash."""
        older, self._writer = self._writer, writer
        self.last_received, self.closed_at = time.monotonic(), None
        if older and close_older:
            older.transport.abort()
        for __, data in self._unacknowledged:
            self._write(data)
        try:
            while True:
                self._handle(await protocol.receive(reader))
        except protocol.CONNECTION_ERRORS as error:
            if self._writer is writer and isinstance(error, (EOFError, ConnectionError)):
                self.closed_at = time.monotonic()
        finally:
            if self._writer is writer:
                self._writer = None
            writer.close()

    def _handle(self, message: Message) -> None:
        self.last_received = time.monotonic()
        if "heartbeat" in message:
            self.heartbeat = message["heartbeat"]
            while self._unacknowledged and self._unacknowledged[0][0] <= message["received"]:
                self._unacknowledged.popleft()
        elif message["number"] == self._received + 1:
            self._received += 1
            self._deliver(message["body"])
