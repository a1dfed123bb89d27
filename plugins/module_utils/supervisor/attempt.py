"""One attempt at the job, as node 0 conducts it: all start, all stop, and one cause is named."""

from __future__ import annotations

import asyncio
import signal
import time
from collections.abc import Awaitable, Callable
from typing import Any

from ..common.run_model import Cause, SupervisorSpec
from ..diagnosis.causes import TABLE
from ..diagnosis.reader import first_cause
from ..diagnosis.rules import Priority
from ..diagnosis.transport import combine
from . import failure_causes
from .membership import Membership
from .node_agent import AttemptResult
from .peer import CallFailed, Peer, call_all

# Causes after which the workers get time to save, and nothing restarts.
STOPS = ("stopped", "time_limit")


class Attempt:
    def __init__(self, number: int, active: list[Peer], membership: Membership, spec: SupervisorSpec) -> None:
        self.number = number
        self.active = active
        self._membership = membership
        self._policy = spec["limits"]
        self._led_by_head = self._policy["stop_criteria"] == "master-done"
        # The list costs node 0 as much again for every node, so it goes only to jobs that start their own ranks.
        needs_hosts = spec["run"]["launcher"] in ("command", "mpirun")
        self._hosts = [peer.registration["host"] for peer in active] if needs_hosts else []
        self.results: dict[Peer, AttemptResult] = {}
        self._failed: dict[Peer, None] = {}  # in the order in which we heard of it
        self._abort: asyncio.Future[Cause | None] = asyncio.get_running_loop().create_future()
        self._aborted_at = 0.0

    def abort(self, cause: Cause | None = None) -> None:
        """End the attempt. The first abort counts; one without a cause leaves it to the nodes' logs."""
        if not self._abort.done():
            self._aborted_at = time.monotonic()
            self._abort.set_result(cause)

    def node_failed(self, peer: Peer) -> None:
        self._failed[peer] = None
        self.abort()

    @property
    def clean(self) -> bool:
        """Every worker ended with success, but for those that were only waiting for node 0 to do so."""
        counted = [each for each in self.results.values() if each["by_itself"] or not self._head_is_done]
        return len(self.results) == len(self.active) and not any(each["exit_code"] for each in counted)

    @property
    def stop_requested(self) -> float | None:
        """When the workers were told to stop, if all of them then exited, by a handler or by the signal itself."""
        reason = self._abort.result() if self._abort.done() else None
        codes = [result["exit_code"] for result in self.results.values()]
        all_exited = len(codes) == len(self.active) and set(codes) <= {0, 128 + signal.SIGTERM}
        return self._aborted_at if reason and reason["id"] in STOPS and all_exited else None

    @property
    def _head_is_done(self) -> bool:
        head = self.results.get(self.active[0])
        return bool(self._led_by_head and head and head["by_itself"] and not head["exit_code"])

    @property
    def transport(self) -> str:
        return combine(
            self.results[peer]["transport"]
            if peer in self.results
            else self._heartbeat(peer).get("transport", "unknown")
            for peer in self.active
        )

    def _heartbeat(self, peer: Peer) -> dict[str, str]:
        return peer.channel.heartbeat if peer.channel.heartbeat.get("attempt") == self.number else {}

    async def run(self, resume: str | None, tick: Callable[[], None], on_abort: Callable[[], object]) -> Cause | None:
        """Returns once no process is left on the nodes that we can reach. None is success.

        `resume` is the path of the save to resume from, in the checkpoint folder.
        """
        endings = await self._start(resume)
        while not (await asyncio.wait([self._abort], timeout=self._membership.interval))[0]:
            tick()
            await self._check_policy()
        on_abort()
        reason = self._abort.result()
        saving = bool(reason and reason["id"] in STOPS)
        await call_all(self.active, "halt", saving=saving)
        await asyncio.gather(*endings)
        if reason or not self.clean:
            return reason or self._root_cause()
        # A short job may end before any heartbeat has shown its transport.
        return await self._sockets()

    async def _start(self, resume: str | None) -> list[asyncio.Task[None]]:
        endings, master = [], None
        if self.active[0] is not self._membership.head:  # a spare has rank 0, so the workers meet there
            answer = await self.active[0].call("master_address")
            master = None if isinstance(answer, CallFailed) else answer
        options = {"attempt": self.number, "resume": resume, "hosts": self._hosts, "master": master}
        for rank, peer in enumerate(self.active):
            run = peer.call("run", node_rank=rank, **options)
            endings.append(asyncio.ensure_future(self._await_result(peer, run)))
        await self._unless_aborted(call_all(self.active, "armed"))
        head, others = self.active[:1], self.active[1:]
        spec = {"master-first": [head, others], "workers-first": [others, head]}
        # Node 0 comes last, or its own job would hold up the word to the others.
        for group in spec.get(self._policy["startup_order"], [others + head]):
            if not self._abort.done():
                await self._unless_aborted(call_all(group, "go"))
        return endings

    async def _unless_aborted(self, work: Awaitable[object]) -> None:
        either: list[asyncio.Future[Any]] = [asyncio.ensure_future(work), self._abort]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)

    async def _await_result(self, peer: Peer, run: asyncio.Future[AttemptResult | CallFailed]) -> None:
        result = await run
        if isinstance(result, CallFailed):
            self.abort(self._membership.losses.get(peer) or failure_causes.node_error(peer.name, str(result)))
            return
        self.results[peer] = result
        if result["exit_code"] or len(self.results) == len(self.active) or self._head_is_done:
            self.abort()

    async def _check_policy(self) -> None:
        if cause := await self._sockets():
            self.abort(cause)
        timeout = self._policy["hang_timeout"]
        busy = [peer for peer in self.active if peer not in self.results]
        # A node that we cannot hear may well be printing; the peer time-out judges that one.
        heard = all(peer.channel.silence < 3 * self._membership.interval for peer in busy)
        if timeout and busy and heard and all(float(self._heartbeat(peer).get("idle", 0)) >= timeout for peer in busy):
            answers = await call_all(busy, "stacks")
            found = [(peer.name, answer) for peer, answer in zip(busy, answers) if not isinstance(answer, CallFailed)]
            self.abort(failure_causes.hang([(name, place) for name, places in found for place in places], timeout))

    async def _sockets(self) -> Cause | None:
        for peer in self.active if self._policy["require_rdma"] else ():
            if (self.results.get(peer) or self._heartbeat(peer)).get("transport") == "socket":
                proof = await peer.call("transport")
                if not isinstance(proof, CallFailed):
                    return failure_causes.sockets(peer.name, proof["evidence"], proof["reason"])
        return None

    def _root_cause(self) -> Cause:
        """Only the order of our own messages counts here, never a clock of another node."""
        lost = [peer for peer in self.active if peer not in self.results and peer in self._membership.losses]
        for peer in lost:
            if (peer.channel.heard or 0) <= self._aborted_at and peer not in self._failed:
                return self._membership.losses[peer]  # it fell silent first, so the failures are its echoes
        heard = [self.results[peer] for peer in {**self._failed, **self.results} if peer in self.results]
        own = [each for each in heard if each["cause"] and each["by_itself"]]
        # All that mpirun itself can say is that a rank has failed, and it may say so first.
        vague = Priority.UNEXPLAINED if self._led_by_head else None
        if all(_is_secondary_failure(each, also=vague) for each in own):
            if lost:
                return self._membership.losses[lost[0]]
            # The node at fault may have printed its error and still been on its way out when we halted it.
            own += [each for each in heard if each["cause"] and not each["by_itself"]]
        causes: list[Any] = [each["cause"] for each in own]
        if not causes:
            return failure_causes.node_error(self.active[0].name, "no node said how its job ended")
        return causes[first_cause([cause | {"weak": each["weak"]} for cause, each in zip(causes, own)])]


def _is_secondary_failure(result: AttemptResult, also: Priority | None) -> bool:
    """It is what a rank prints when the trouble is on another one."""
    row = TABLE.get(result["cause"]["id"]) if result["cause"] else None
    return row is not None and (row.priority < Priority.UNEXPLAINED or row.priority is also)
