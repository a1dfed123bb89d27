"""The TCP connections over which the members of a bout keep in step. Neither the token nor a key travels on them."""

from __future__ import annotations

import contextlib
import hmac
import json
import random
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from ..common.errors import MusterError
from ..common.ports import is_free
from .model import Participant, TestCase

GREETING_TIMEOUT = 5
MAX_GREETING_LENGTH = 4096


class PeerUnavailable(Exception):
    """A member did not come, or went away."""


def free_port() -> int:
    """From below the range that Linux gives to outgoing connections, and apart from that of jobs."""
    for port in filter(is_free, random.sample(range(15000, 20000), 200)):
        return port
    raise MusterError("No TCP port from 15000 to 19999 is free.")


class PeerConnection:
    """Carries JSON objects, one to a line of text."""

    def __init__(self, connection: socket.socket, peer: str) -> None:
        self.connection, self.peer = connection, peer
        self.inbox: list[dict[str, Any]] = []
        self._buffer = b""
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in (
            (socket.TCP_NODELAY, 1),
            (socket.TCP_KEEPIDLE, 10),
            (socket.TCP_KEEPINTVL, 5),
            (socket.TCP_USER_TIMEOUT, 60_000),
        ):
            connection.setsockopt(socket.IPPROTO_TCP, option, value)

    def send(self, **message: Any) -> None:
        try:
            self.connection.sendall(json.dumps(message).encode() + b"\n")
        except OSError as error:
            raise PeerUnavailable(f"the connection to {self.peer} broke: {error}") from None

    def fill(self, most: int = 1 << 16) -> None:
        """Wait for some bytes, and put the messages that they complete in the inbox."""
        try:
            received = self.connection.recv(most)
        except OSError as error:
            raise PeerUnavailable(f"the connection to {self.peer} broke: {error}") from None
        if not received:
            raise PeerUnavailable(f"{self.peer} closed the connection")
        *whole, self._buffer = (self._buffer + received).split(b"\n")
        self.inbox.extend(map(json.loads, whole))

    def expect(self, key: str) -> Any:
        """The next message of this kind. Those before it concern a program that has ended."""
        while True:
            while self.inbox:
                if key in (message := self.inbox.pop(0)):
                    return message[key]
            self.fill()


class PeerGroup:
    """The members of a bout, in a star around the first."""

    def __init__(self, test: TestCase, node: str) -> None:
        self.names = [member["name"] for member in test["members"]]
        self.place = self.names.index(node)
        self.is_leader = self.place == 0
        self.leader = test["members"][0]
        self.wanted = self.names[1:] if self.is_leader else self.names[:1]
        self.lines: dict[str, PeerConnection] = {}
        self.error = "it did not call"

    def all_gather(self, own: Any = None) -> list[Any]:
        """Wait for every member, and return the value that each brought."""
        if absent := [name for name in self.wanted if name not in self.lines]:
            raise PeerUnavailable(f"no connection with {', '.join(absent[:6])}: {self.error}")
        if not self.is_leader:
            line = self.lines[self.names[0]]
            line.send(value=own)
            return line.expect("value")
        values = [own, *(self.lines[name].expect("value") for name in self.wanted)]
        self.tell(value=values)
        return values

    def tell(self, **message: Any) -> None:
        for line in self.lines.values():
            line.send(**message)

    def close(self) -> None:
        for line in self.lines.values():
            line.connection.close()


def connect_peers(
    listener: socket.socket, groups: dict[int, PeerGroup], node: str, token: str, late: Callable[[], bool]
) -> None:
    """Open the lines of all bouts before the first begins, so that a busy member is never taken for an absent one."""
    callers = [
        threading.Thread(target=_call, args=(group, test, node, token, late))
        for test, group in groups.items()
        if not group.is_leader
    ]
    for caller in callers:
        caller.start()
    awaited = {(test, name) for test, group in groups.items() if group.is_leader for name in group.wanted}
    with listener:
        listener.settimeout(0.2)
        while awaited and not late():
            with contextlib.suppress(OSError):
                line = PeerConnection(listener.accept()[0], "a caller")
                if (caller_of := _greeting(line, token)) in awaited:
                    awaited.remove(caller_of)
                    test, line.peer = caller_of
                    groups[test].lines[line.peer] = line
                else:
                    line.connection.close()
    for caller in callers:
        caller.join()


def _proof(token: str, test: int, node: str) -> str:
    """Good for one place in one bout, which is given out once."""
    return hmac.new(token.encode(), json.dumps([test, node]).encode(), "sha256").hexdigest()


def _greeting(line: PeerConnection, token: str) -> tuple[int, str]:
    with contextlib.suppress(PeerUnavailable, ValueError, LookupError, TypeError):
        line.connection.settimeout(GREETING_TIMEOUT)
        line.fill(MAX_GREETING_LENGTH)
        line.connection.settimeout(None)
        greeting = line.inbox.pop(0)
        if hmac.compare_digest(greeting["proof"], _proof(token, greeting["test"], greeting["node"])):
            return greeting["test"], greeting["node"]
    return -1, ""


def _call(group: PeerGroup, test: int, node: str, token: str, late: Callable[[], bool]) -> None:
    leader: Participant = group.leader
    while not late():
        try:
            line = PeerConnection(socket.create_connection((leader["address"], leader["port"]), 3), leader["name"])
            line.connection.settimeout(None)
            line.send(test=test, node=node, proof=_proof(token, test, node))
        except (OSError, PeerUnavailable) as error:
            group.error = f"{leader['address']} port {leader['port']}: {error}"
            time.sleep(0.1)
        else:
            group.lines[leader["name"]] = line
            return
