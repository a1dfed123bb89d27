"""Run one attempt from node 0: start all workers, stop them all, and find the root cause of a failure."""

from __future__ import annotations

import asyncio
import signal
import time
from collections.abc import Awaitable, Callable
from typing import Any

from ..common.errors import not_none
from ..common.run_model import STOPS, Cause, SupervisorSpec
from ..diagnosis.causes import TABLE
from ..diagnosis.reader import first_cause
from ..diagnosis.rules import Priority
from ..diagnosis.transport import combine
from . import failure_causes
from .membership import Membership
from .node_agent import AttemptResult
from .peer import CallFailed, Peer, call_all
from .trace import logger


class Attempt:
    def __init__(self, number: int, active: list[Peer], membership: Membership, spec: SupervisorSpec) -> None:
        self.number = number
        self.active = active
        self._membership = membership
        self._policy = spec["limits"]
        self._ends_with_node_0 = self._policy["stop_criteria"] == "master-done"
        # Sending this list to every node is quadratic, so only jobs that start their own ranks get it.
        needs_hosts = spec["launcher"]["needs_hostfile"]
        self._hosts = [peer.registration["host"] for peer in active] if needs_hosts else []
        self.results: dict[Peer, AttemptResult] = {}
        self._failed: dict[Peer, None] = {}  # in the order of their reports
        self._abort: asyncio.Future[Cause | None] = asyncio.get_running_loop().create_future()
        self._aborted_at = 0.0

    def abort(self, cause: Cause | None = None) -> None:
        """End the attempt. Only the first call counts. Without a cause, the nodes' logs give one."""
        if not self._abort.done():
            logger.info("attempt %d ends: %s", self.number, cause["id"] if cause else "a node's workers have exited")
            self._aborted_at = time.monotonic()
            self._abort.set_result(cause)

    def node_failed(self, peer: Peer) -> None:
        self._failed[peer] = None
        self.abort()

    @property
    def is_aborted(self) -> bool:
        return self._abort.done()

    @property
    def clean(self) -> bool:
        """Every worker succeeded, apart from those that were halted because node 0 had finished."""
        counted = [each for each in self.results.values() if each["exited_before_signal"] or not self._head_is_done]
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
        return bool(self._ends_with_node_0 and head and head["exited_before_signal"] and not head["exit_code"])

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
        """Wait until no reachable node has a process left. Returns the failure's cause, or None on success.

        `resume` is the path of the save to resume from, in the checkpoint folder.
        """
        logger.info("attempt %d starts on %d nodes, rank 0 on %s", self.number, len(self.active), self.active[0].name)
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
        await self._unless_aborted(call_all(self.active, "ready"))
        head, others = self.active[:1], self.active[1:]
        sequences = {"master-first": [head, others], "workers-first": [others, head]}
        # Start node 0 last, or its workers would compete with the calls to the other nodes.
        for group in sequences.get(self._policy["startup_order"], [others + head]):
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
        # A node without heartbeats may still be printing, so the peer time-out applies to it instead.
        all_responsive = all(peer.channel.silence < 3 * self._membership.interval for peer in busy)
        if (
            timeout
            and busy
            and all_responsive
            and all(float(self._heartbeat(peer).get("idle", 0)) >= timeout for peer in busy)
        ):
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
        """Rank the nodes' failures by their causes and by the order of their messages, never by their clocks."""
        lost = [peer for peer in self.active if peer not in self.results and peer in self._membership.losses]
        for peer in lost:
            if (peer.channel.last_received or 0) <= self._aborted_at and peer not in self._failed:
                return self._membership.losses[peer]  # it was lost first, so the other failures are secondary
        reported = [self.results[peer] for peer in {**self._failed, **self.results} if peer in self.results]
        failures = [each for each in reported if each["cause"] and each["exited_before_signal"]]
        # mpirun may be the first to report, and only says that some rank has failed.
        vague = Priority.UNEXPLAINED if self._ends_with_node_0 else None
        if all(_is_secondary_failure(each, also=vague) for each in failures):
            if lost:
                return self._membership.losses[lost[0]]
            # The node at fault may have printed its error, and been halted before it exited.
            failures += [each for each in reported if each["cause"] and not each["exited_before_signal"]]
        causes: list[Any] = [each["cause"] for each in failures]
        logger.info("candidates for the root cause: %s", [(cause["node"], cause["id"]) for cause in causes[:16]])
        if not causes:
            return failure_causes.node_error(self.active[0].name, "no node said how its job ended")
        return causes[first_cause([_as_ranked(each) for each in failures])]


def _as_ranked(result: AttemptResult) -> Any:
    ranked = {**not_none(result["cause"]), "weak": result["weak"]}
    if result.get("killed"):
        ranked["id"] = "host_oom"  # a SIGKILL from outside is no SIGTERM that follows a failure
    elif result["weak"] and not result["exited_before_signal"] and ranked["id"] == "user_exception":
        ranked["id"] = "unknown"  # its worker was still alive, so it explains a lost peer at most
    return ranked


def _is_secondary_failure(result: AttemptResult, also: Priority | None) -> bool:
    """Whether this is an error that a rank prints when another one has failed, or one that it may have survived."""
    row = TABLE.get(_as_ranked(result)["id"]) if result["cause"] else None
    if row is not None and result["weak"] and row.id != "unknown":
        return True
    return row is not None and (row.priority < Priority.UNEXPLAINED or row.priority is also)
