"""Carries perftest's handshake between nodes that share only IPv6, for releases that speak only IPv4.

Each end talks to 127.0.0.1, and the bytes cross on the bout's own line. The RDMA traffic does not pass through here.
"""

from __future__ import annotations

import contextlib
import socket

from .peers import PeerGroup

LOOPBACK = "127.0.0.1"


class HandshakeRelay:
    def __init__(self, group: PeerGroup) -> None:
        self._meeting = group
        self._listener: socket.socket | None = None
        self._local: socket.socket | None = None
        self._early: list[bytes] = []

    def call_server(self, port: int) -> None:
        self._local = socket.create_connection((LOOPBACK, port))

    def await_client(self) -> int:
        self._listener = socket.create_server((LOOPBACK, 0))
        self._listener.setblocking(False)
        return self._listener.getsockname()[1]

    def deliver(self, data: bytes) -> None:
        """Hand the program what the other one wrote. No bytes stand for the end of the stream."""
        if self._local is None:
            self._early.append(data)
            return
        with contextlib.suppress(OSError):  # the program has gone, and its exit code says why
            if data:
                self._local.sendall(data)
            else:
                self._local.shutdown(socket.SHUT_WR)

    def forward(self) -> None:
        """Send on all that the program has written."""
        if self._listener and self._local is None:
            try:
                self._local = self._listener.accept()[0]
            except BlockingIOError:
                return
            for data in self._early:
                self.deliver(data)
        while self._local:
            try:
                data = self._local.recv(1 << 14, socket.MSG_DONTWAIT)
            except BlockingIOError:
                return
            except OSError:
                data = b""
            self._meeting.tell(data=data.hex())
            if not data:
                self.close()

    def close(self) -> None:
        for end in filter(None, (self._listener, self._local)):
            end.close()
        self._listener = self._local = None
