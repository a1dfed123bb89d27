"""Relay perftest's TCP handshake between nodes that share only IPv6, for perftest releases that support only IPv4.

Each program talks to 127.0.0.1, and the bytes travel over the agents' connection. RDMA traffic does not use the relay.
"""

from __future__ import annotations

import asyncio
import contextlib
from asyncio import StreamReader, StreamWriter

from .peers import PeerGroup

LOOPBACK = "127.0.0.1"


class HandshakeRelay:
    """One end of the relay. Both ends use the same `stream` name, and an empty message marks the stream's end."""

    def __init__(self, group: PeerGroup, stream: str) -> None:
        self._group, self._stream = group, stream
        self._cleanup = contextlib.ExitStack()

    async def connect_to_server(self, port: int) -> None:
        self._start(*await asyncio.open_connection(LOOPBACK, port))

    async def listen_for_client(self) -> int:
        """Return the port that the client should connect to."""
        server = await asyncio.start_server(self._start, LOOPBACK, 0)
        self._cleanup.callback(server.close)
        return server.sockets[0].getsockname()[1]

    def close(self) -> None:
        self._cleanup.close()

    def _start(self, reader: StreamReader, writer: StreamWriter) -> None:
        self._cleanup.callback(writer.close)
        for copy in (self._to_peer(reader), self._from_peer(writer)):
            self._cleanup.callback(asyncio.ensure_future(copy).cancel)

    async def _to_peer(self, reader: StreamReader) -> None:
        with contextlib.suppress(OSError):  # the program has exited, and its exit code says why
            while data := await reader.read(1 << 14):
                self._group.send_bytes(self._stream, data)
        self._group.send_bytes(self._stream, b"")

    async def _from_peer(self, writer: StreamWriter) -> None:
        with contextlib.suppress(OSError):
            while data := await self._group.receive_bytes(self._stream):
                writer.write(data)
                await writer.drain()
            writer.write_eof()
