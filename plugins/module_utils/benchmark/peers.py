"""Connect the members of a benchmark test over the RPC protocol, and synchronise them with barriers."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from asyncio import Queue, StreamReader, StreamWriter
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from ..rpc import protocol
from ..rpc.protocol import Message
from .model import TestCase

DIAL_TIMEOUT = 3
# A member can be silent for as long as a test takes, so TCP keep-alive detects a dead node, in about a minute.
TCP_OPTIONS = {socket.TCP_NODELAY: 1, socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 5, socket.TCP_USER_TIMEOUT: 60_000}


class PeerUnavailable(Exception):
    """A member did not connect, or its connection ended."""


class PeerGroup:
    """The members of one test. The first is the leader, and each of the others has one connection, to the leader."""

    def __init__(self, test: TestCase, node: str) -> None:
        names = [member["name"] for member in test["members"]]
        self.index = names.index(node)
        self.is_leader = self.index == 0
        self.leader = test["members"][0]
        self.peers = names[1:] if self.is_leader else names[:1]
        self._node, self._test_id = node, test["id"]
        self._writers: dict[str, StreamWriter] = {}
        self._receiving: asyncio.Future[None] | None = None  # the event loop keeps only a weak reference to a task
        self._dial_error = "it did not connect"
        self._disconnect_error: str | None = None
        self._values: dict[str, Queue[Message | None]] = defaultdict(Queue)  # by peer; None once it has disconnected
        self._streams: dict[str, Queue[bytes]] = defaultdict(Queue)
        self._barriers = 0  # how many have been passed, which is the same on all members
        self._failed_after: set[int] = set()  # the barrier counts at which a peer reported a failure

    def caller_name(self, node: str) -> str:
        """The name under which a member authenticates. Two nodes have a connection for each test that they share."""
        return f"{self._test_id}/{node}"

    async def dial(self, token: str, timed_out: Callable[[], bool]) -> None:
        address, port = self.leader["address"], self.leader["port"]
        while not timed_out():
            try:
                reader, writer = await protocol.dial(address, port, token, self.caller_name(self._node), DIAL_TIMEOUT)
            except protocol.CONNECTION_ERRORS as error:
                self._dial_error = f"{address} port {port}: {str(error) or 'timed out'}"
                await asyncio.sleep(0.1)
            else:
                self._receiving = self.attach(self.leader["name"], reader, writer)
                return

    def attach(self, peer: str, reader: StreamReader, writer: StreamWriter) -> asyncio.Future[None]:
        """Use this connection for a peer. Returns the task that receives from it until it ends."""
        connection = writer.get_extra_info("socket")
        with contextlib.suppress(OSError):  # it has already ended, which `_receive` will report
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in TCP_OPTIONS.items():
                connection.setsockopt(socket.IPPROTO_TCP, option, value)
        self._writers[peer] = writer
        return asyncio.ensure_future(self._receive(peer, reader))

    async def all_gather(self, value: Any = None) -> list[Any]:
        """A barrier: wait for all members, and return the value that each one passed."""
        if missing := [peer for peer in self.peers if peer not in self._writers]:
            raise PeerUnavailable(f"no connection with {', '.join(missing[:6])}: {self._dial_error}")
        if self.is_leader:
            values = [value] + [await self._next_value(peer) for peer in self.peers]
            self._send({"value": values})
        else:
            self._send({"value": value})
            values = await self._next_value(self.leader["name"])
        self._barriers += 1
        return values

    def report_failure(self) -> None:
        self._send({"failed_after": self._barriers})

    def peer_failed(self) -> bool:
        """Whether a peer has reported a failure since the last barrier. Raises if one has disconnected."""
        if self._disconnect_error:
            raise PeerUnavailable(self._disconnect_error)
        return self._barriers in self._failed_after

    def send_bytes(self, stream: str, data: bytes) -> None:
        self._send({"stream": stream, "data": data.hex()})

    async def receive_bytes(self, stream: str) -> bytes:
        return await self._streams[stream].get()

    async def close(self) -> None:
        for writer in self._writers.values():
            writer.close()
        for writer in self._writers.values():
            with contextlib.suppress(OSError):
                await writer.wait_closed()  # until the last barrier's values have been sent

    def _send(self, message: Message) -> None:
        data = protocol.frame(message)
        for writer in self._writers.values():
            if not writer.is_closing():
                writer.write(data)

    async def _next_value(self, peer: str) -> Any:
        message = await self._values[peer].get()
        if message is None:
            raise PeerUnavailable(self._disconnect_error)
        return message["value"]

    async def _receive(self, peer: str, reader: StreamReader) -> None:
        try:
            while True:
                message = await protocol.receive(reader)
                if "value" in message:
                    self._values[peer].put_nowait(message)
                elif "stream" in message:
                    self._streams[message["stream"]].put_nowait(bytes.fromhex(message["data"]))
                else:
                    self._failed_after.add(message["failed_after"])
        except EOFError:
            self._disconnected(peer, f"{peer} closed the connection")
        except protocol.CONNECTION_ERRORS as error:
            self._disconnected(peer, f"the connection to {peer} broke: {error}")

    def _disconnected(self, peer: str, reason: str) -> None:
        self._disconnect_error = self._disconnect_error or reason
        self._values[peer].put_nowait(None)


async def connect_peers(
    listener: socket.socket, groups: Sequence[PeerGroup], token: str, timed_out: Callable[[], bool]
) -> None:
    """Connect the groups of all tests before the first one starts, so that a busy node is never taken for absent."""
    expected = {group.caller_name(peer): (group, peer) for group in groups if group.is_leader for peer in group.peers}

    async def accept(caller: str, reader: StreamReader, writer: StreamWriter) -> None:
        if caller in expected:
            group, peer = expected.pop(caller)
            await group.attach(peer, reader, writer)

    server = await protocol.listen(listener, token, accept)
    await asyncio.gather(*(group.dial(token, timed_out) for group in groups if not group.is_leader))
    while expected and not timed_out():
        await asyncio.sleep(0.02)
    server.close()
