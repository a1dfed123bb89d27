"""A node's end of its line to node 0: it answers calls, and ends the job by itself when node 0 is gone."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from ..common.errors import Refusal
from ..common.run_model import Cause, Orders
from ..rpc import protocol
from ..rpc.channel import Link, beat_interval
from ..rpc.protocol import Message
from . import failure_causes
from .node_agent import Node

# How long after a request to stop a node waits for node 0 before it stops alone.
STOP_PATIENCE = 5


class Member:
    def __init__(self, orders: Orders, make_node: Callable[[Callable[[Message], object]], Node]) -> None:
        self._orders = orders
        self._head = orders["run"]["nodes"][0]
        self._interval = beat_interval(orders["run"], orders["limits"])
        self.link = Link(self._deliver)
        self.node = make_node(self.link.send)
        self._tasks: set[asyncio.Future[Any]] = set()
        self._stop_asked = False
        self._ending = False
        self._ended = asyncio.Event()
        self._trouble = "no answer"  # why the last dial failed
        self._refused = False

    def stop(self) -> None:
        self._stop_asked = True
        self.link.send({"event": "stop"})

    def spawn(self, work: Awaitable[Any]) -> None:
        task = asyncio.ensure_future(work)
        self._tasks.add(task)  # the event loop holds tasks only weakly
        task.add_done_callback(self._tasks.discard)

    async def run(self) -> None:
        self.spawn(self._beat())
        if self._orders["node"] != self._head:  # node 0 is wired to itself, whatever becomes of its network
            self.spawn(self._stay_connected())
            self.spawn(self._watch_head())
        await self._ended.wait()
        for task in list(self._tasks):
            task.cancel()

    async def _beat(self) -> None:
        while True:
            self.link.beat(self.node.pulse())
            await asyncio.sleep(self._interval)

    async def _stay_connected(self) -> None:
        orders, pause = self._orders, 0.01
        while True:
            if self.link.connected and self.link.silence < 4 * self._interval:
                await asyncio.sleep(self._interval / 2)
                continue
            try:
                ends = await protocol.dial(
                    orders["head_address"], orders["head_port"], orders["token"], orders["node"], 2 * self._interval
                )
            except protocol.BROKEN as error:
                self._trouble = str(error) or "no answer"
                self._refused = isinstance(error, ConnectionRefusedError)
                pause = min(pause * 1.2, self._interval)
            else:
                self._refused = False
                self.spawn(self.link.serve(*ends))
            await asyncio.sleep(pause)

    async def _watch_head(self) -> None:
        limits, node = self._orders["limits"], self._orders["node"]
        waiting_since = time.monotonic()
        while not self._ending:
            if not self.node.prepared.done():
                waiting_since = time.monotonic()
            never_met = self.link.heard is None
            if self._stop_asked and (never_met or self.link.silence > STOP_PATIENCE):
                await self._end_alone("stopped", failure_causes.stopped())
            elif never_met and time.monotonic() - waiting_since > limits["start_timeout"]:
                await self._end_alone("failed", failure_causes.head_never_met(self._orders, self._trouble))
            elif self.link.hung_up and self._refused:
                await self._end_alone("lost", failure_causes.supervisor_gone(self._head))
            elif self.link.silence > limits["peer_timeout"]:
                await self._end_alone("lost", failure_causes.silent(self._head, node, limits["peer_timeout"]))
            await asyncio.sleep(self._interval / 2)

    async def _end_alone(self, state: str, cause: Cause) -> None:
        self._ending = True
        self.node.output.note(f"{cause['evidence']} This node stops by itself.")
        await self.node.on_end({"state": state, "cause": cause, "agreed": False}, finished=False)
        self._ended.set()

    def _deliver(self, message: Message) -> None:
        if self._ending:
            return
        self._ending = message["method"] == "end"
        name = f"on_{message['method']}"
        handler = getattr(self.node, name, None) or getattr(self.node.checkpoints, name)
        self.spawn(self._answer(message, handler(**message["args"])))

    async def _answer(self, message: Message, work: Awaitable[Any]) -> None:
        try:
            answer = {"result": await work}
        except (Refusal, *protocol.BROKEN) as error:
            answer = {"error": str(error) or "it timed out"}
        except Exception as error:  # a fault of ours must end the job, not leave node 0 waiting
            answer = {"error": repr(error)}
        if message["method"] == "run":
            self.link.beat(self.node.pulse())
        if not self.link.send({"call": message["call"], **answer}):
            self.link.send({"call": message["call"], "error": "its answer is too large to send"})
        if message["method"] == "end":
            self._ended.set()
