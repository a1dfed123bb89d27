"""Make RPC calls from node 0 to one node."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable, Iterable
from typing import Any

from ..rpc.channel import ReliableChannel
from ..rpc.protocol import Message


class CallFailed(Exception):
    """The node could not do what it was asked, or is lost."""

    def __init__(self, peer: Peer, reason: str) -> None:
        super().__init__(reason)
        self.peer = peer


class Peer:
    def __init__(self, name: str, on_event: Callable[[Peer, Message], None]) -> None:
        self.name = name
        self.channel = ReliableChannel(self._deliver)
        self.lost: str | None = None  # the evidence, once it is lost
        self.registration: Message = {}  # its answer once it is prepared
        self._on_event = on_event
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[Any]] = {}

    def call(self, method: str, /, **args: Any) -> asyncio.Future[Any]:
        """Send at once. A failure is returned as a CallFailed, as `asyncio.gather` does with `return_exceptions`."""
        number = next(self._numbers)
        answer: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        if not self.channel.send({"call": number, "method": method, "args": args}):
            answer.set_result(CallFailed(self, "the request is too large to send"))
        elif self.lost:
            answer.set_result(CallFailed(self, self.lost))
        else:
            self._waiting[number] = answer
        return answer

    def give_up(self, reason: str) -> None:
        self.lost = reason
        for number in list(self._waiting):
            self._answer(number, CallFailed(self, reason))

    def _deliver(self, message: Message) -> None:
        if "event" in message:
            self._on_event(self, message)
        else:
            self._answer(
                message["call"], CallFailed(self, message["error"]) if "error" in message else message["result"]
            )

    def _answer(self, number: int, value: Any) -> None:
        answer = self._waiting.pop(number, None)
        if answer and not answer.done():
            answer.set_result(value)


async def call_all(peers: Iterable[Peer], method: str, /, **args: Any) -> list[Any]:
    return list(await asyncio.gather(*[peer.call(method, **args) for peer in peers]))


def check(answers: list[Any], ignore_lost: bool = False) -> list[Any]:
    """Raise the first failure among the answers."""
    for answer in answers:
        if isinstance(answer, CallFailed) and not (ignore_lost and answer.peer.lost):
            raise answer
    return answers
