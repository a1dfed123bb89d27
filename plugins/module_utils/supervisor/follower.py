"""Connect to the leader, answer its calls, and stop this node's workers if the leader is lost."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from ..common.errors import MusterError
from ..common.run_model import Cause, Ending, RunState, SupervisorSpec
from ..rpc import protocol
from ..rpc.channel import ReliableChannel, heartbeat_interval
from ..rpc.protocol import Message
from . import failure_causes
from .node_agent import NodeAgent

# How long after a request to stop a node waits for node 0 before it stops alone.
STOP_TIMEOUT = 5


class Follower:
    def __init__(self, spec: SupervisorSpec, make_node: Callable[[Callable[[Message], object]], NodeAgent]) -> None:
        self._spec = spec
        self._head = spec["run"]["nodes"][0]
        self._interval = heartbeat_interval(spec["run"], spec["limits"])
        self.channel = ReliableChannel(self._deliver)
        self.node = make_node(self.channel.send)
        self._tasks: set[asyncio.Future[Any]] = set()
        self._stop_requested = False
        self._ending = False
        self._ended = asyncio.Event()
        self._connect_error = "no answer"  # why the last dial failed
        self._refused = False

    def stop(self) -> None:
        self._stop_requested = True
        self.node.stop_requested.set()
        self.channel.send({"event": "stop"})

    def stop_for_slurm(self, reached_workers: bool) -> None:
        self.node.note_slurm_signal(reached_workers)
        self.stop()

    def spawn(self, work: Awaitable[Any]) -> None:
        task = asyncio.ensure_future(work)
        self._tasks.add(task)  # the event loop holds tasks only weakly
        task.add_done_callback(self._tasks.discard)

    async def run(self) -> None:
        self.spawn(self._send_heartbeats())
        if self._spec["node"] != self._head:  # node 0 reaches itself through a socket pair
            self.spawn(self._stay_connected())
            self.spawn(self._watch_head())
        await self._ended.wait()
        for task in list(self._tasks):
            task.cancel()

    async def _send_heartbeats(self) -> None:
        while True:
            self.channel.send_heartbeat(self.node.heartbeat())
            await asyncio.sleep(self._interval)

    async def _stay_connected(self) -> None:
        spec, pause = self._spec, 0.01
        while True:
            if self.channel.connected and self.channel.silence < 4 * self._interval:
                await asyncio.sleep(self._interval / 2)
                continue
            try:
                ends = await protocol.dial(
                    spec["head_address"], spec["head_port"], spec["token"], spec["node"], 2 * self._interval
                )
            except protocol.CONNECTION_ERRORS as error:
                self._connect_error = str(error) or "no answer"
                self._refused = isinstance(error, ConnectionRefusedError)
                pause = min(pause * 1.2, self._interval)
            else:
                self._refused = False
                self.spawn(self.channel.serve(*ends))
            await asyncio.sleep(pause)

    async def _watch_head(self) -> None:
        policy, node = self._spec["limits"], self._spec["node"]
        waiting_since = time.monotonic()
        while not self._ending:
            if self.node.is_preparing:
                waiting_since = time.monotonic()
            never_connected = self.channel.last_received is None
            if self._stop_requested and (never_connected or self.channel.silence > STOP_TIMEOUT):
                await self._stop_without_leader(RunState.STOPPED, failure_causes.stopped())
            elif never_connected and time.monotonic() - waiting_since > policy["start_timeout"]:
                await self._stop_without_leader(
                    RunState.FAILED, failure_causes.head_never_connected(self._spec, self._connect_error)
                )
            elif self.channel.closed_at and self._refused:
                await self._stop_without_leader(RunState.LOST, failure_causes.supervisor_gone(self._head))
            elif self.channel.silence > policy["peer_timeout"]:
                await self._stop_without_leader(
                    RunState.LOST, failure_causes.silent(self._head, node, policy["peer_timeout"])
                )
            await asyncio.sleep(self._interval / 2)

    async def _stop_without_leader(self, state: RunState, cause: Cause) -> None:
        self._ending = True
        self.node.output.note(f"{cause['evidence']} This node stops by itself.")
        ending: Ending = {"state": state, "cause": cause, "agreed": False}
        allocation = self._spec["allocation"]
        if not (allocation and allocation["requeues_used"] < self._spec["limits"]["slurm_requeues"]):
            self.node.notifier.send("alone", ending=ending)  # else Slurm requeues a job whose node 0 is lost
        await self.node.on_end(ending, finished=False)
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
        except (MusterError, *protocol.CONNECTION_ERRORS) as error:
            answer = {"error": str(error) or "it timed out"}
        except Exception as error:  # a bug in Muster must not leave node 0 waiting
            answer = {"error": repr(error)}
        if message["method"] == "run":
            self.channel.send_heartbeat(self.node.heartbeat())
        if not self.channel.send({"call": message["call"], **answer}):
            self.channel.send({"call": message["call"], "error": "its answer is too large to send"})
        if message["method"] == "end":
            self._ended.set()
