"""Node 0's conduct of the whole job: gather the nodes, run attempts, and tell everyone how it ended."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from ..checkpoints.store import Snapshot
from ..diagnosis.causes import remedy
from ..runs.model import Cause, Orders, Summary, first_summary
from . import verdicts
from .attempt import STOPS, Attempt
from .keeper import Keeper
from .peer import CallFailed, Peer, call_all
from .roster import Roster
from .wire import Message

MOST_WARNINGS = 20
STOPPING_PATIENCE = 10  # a stop does not wait the whole peer time-out for a node that is gone


class Leader:
    def __init__(self, orders: Orders, report: Callable[[Summary], None], note: Callable[[str], None]) -> None:
        self._orders = orders
        self._limits = orders["limits"]
        self._report = report
        self._note = note
        run = orders["run"]
        self.roster = Roster(orders, self._on_event)
        peers = list(self.roster.peers.values())
        self._seats, self._spares = peers[: len(peers) - run["spares"]], peers[len(peers) - run["spares"] :]
        self._keeper = None
        if run["checkpoint_dir"]:
            self._keeper = Keeper(run["checkpoint_dir"], self._limits["replicate"], self._warn, self._announce)
        self._attempt: Attempt | None = None
        self._stop: asyncio.Future[Cause] = asyncio.get_running_loop().create_future()
        self._joined_at = self._attached_at = time.monotonic()
        self._restarts_left = self._limits["max_restarts"]
        self._summary = first_summary([peer.name for peer in self._seats])

    def controller_attached(self) -> None:
        self._attached_at = time.monotonic()

    async def run(self) -> None:
        watching = asyncio.ensure_future(self.roster.watch())
        self._update()
        if (seconds := self._orders["deadline"]) is not None:
            asyncio.get_running_loop().call_later(seconds, self._request_stop, verdicts.allocation_ending())
        cause = await self._unless_stopped(self._gather()) or await self._attempts()
        self.roster.forget_absent()
        finished = bool(self._attempt and self._attempt.clean)
        state = _state_for(cause)
        ending = {"state": state, "cause": cause, "agreed": True}
        # Node 0 writes its end last, so whoever sees it knows that every node within reach is clear.
        others = [peer for peer in self.roster.peers.values() if peer is not self.roster.head]
        await call_all(others, "end", ending=ending, finished=finished)
        self._update(state=state, cause=cause, ended=time.time())
        await self.roster.head.call("end", ending=ending, finished=finished)
        watching.cancel()

    async def _gather(self) -> Cause | None:
        """Wait until every node is prepared, or one cannot be."""
        timeout = self._limits["start_timeout"]
        waiting = {peer: peer.call("introduce") for peer in self.roster.peers.values()}
        prepared_at = None
        while waiting:
            await asyncio.wait(waiting.values(), timeout=self.roster.interval)
            for peer in [peer for peer, answer in waiting.items() if answer.done()]:
                answer = waiting.pop(peer).result()
                if isinstance(answer, CallFailed):
                    return self.roster.losses.get(peer) or verdicts.node_error(peer.name, str(answer))
                if "cause" in answer:
                    return answer["cause"]
                peer.introduction = answer
                prepared_at = prepared_at or time.monotonic()
            if prepared_at and time.monotonic() - max(prepared_at, self._joined_at) > timeout:
                # The controller waits only once it has started every supervisor, so it cannot vouch for the absent.
                if absent := [peer.name for peer in waiting if peer.link.heard is None]:
                    return verdicts.never_joined(absent, self._orders)
                if waiting and time.monotonic() - self._attached_at > timeout:
                    return verdicts.never_prepared([peer.name for peer in waiting], timeout)
        return None

    async def _attempts(self) -> Cause | None:
        while True:
            cause = await self._unless_stopped(self._restore())
            ran = cause is None
            if ran:
                cause = await self._run_attempt()
            if cause is None or cause["id"] in STOPS:
                return cause
            if self._stop.done() or not await self._arrange_restart(cause, ran):
                return cause

    async def _restore(self) -> Cause | None:
        failure = None
        if self._keeper and not self._lost_seats():
            failure = await self._keeper.restore(self._seats, self._spares, first=self._attempt is None)
        for peer in self._lost_seats():
            return self.roster.losses[peer]
        return verdicts.restore_failed(failure.peer.name, str(failure)) if failure else None

    async def _run_attempt(self) -> Cause | None:
        keeper = self._keeper
        attempt = self._attempt = Attempt(self._summary["attempts"] + 1, list(self._seats), self.roster, self._orders)
        resumed = keeper.newest["number"] if keeper and keeper.newest else None
        if resumed:
            self._note(f"Resuming from checkpoint {resumed}.")
        if attempt.number == 1 and (seconds := self._limits["time_limit"]):
            asyncio.get_running_loop().call_later(seconds, self._request_stop, verdicts.time_limit(seconds))
        self._update(
            state="running",
            attempts=attempt.number,
            seats=[peer.name for peer in self._seats],
            exit_codes={},
            resumed_from=resumed,
            checkpoint=resumed,
            started=self._summary["started"] or time.time(),
        )

        def tick() -> None:
            if attempt.transport != self._summary["transport"]:
                self._update(transport=attempt.transport)

        following = asyncio.ensure_future(keeper.follow(attempt.seats) if keeper else asyncio.sleep(0))
        cause = await attempt.run(bool(resumed), tick, on_alarm=following.cancel)
        if keeper and not self._lost_seats():
            await keeper.settle()
            if attempt.clean:
                await keeper.take_at_rest(attempt.seats)
        codes = {peer.name: result["exit_code"] for peer, result in attempt.results.items()}
        self._update(exit_codes=codes, transport=attempt.transport)
        return cause

    async def _arrange_restart(self, cause: Cause, ran: bool) -> bool:
        """Put spares in the place of bad nodes, or spend a restart. False if the job must end here."""
        fell_back = ran and await self._doubt_checkpoint(cause)
        advice = "none" if cause["id"] in ("socket_fallback", "restore_failed") else remedy(cause["id"])
        spares = [peer for peer in self._spares if not peer.lost and peer.link.silence < self.roster.patience / 2]
        bad = self._lost_seats()
        if advice == "replace":
            bad += [peer for peer in self._seats[1:] if peer.name == cause["node"] and len(bad) < len(spares)]
        if len(bad) > len(spares):
            return False
        if not bad:
            if not self._restarts_left or (advice == "none" and not fell_back):
                return False
            self._restarts_left -= 1
        for peer, spare in zip(bad, spares):
            self._seats[self._seats.index(peer)] = spare
            self._spares.remove(spare)
            self._note(f"{spare.name} takes the place of {peer.name}.")
        replacement = spares[0].name if bad else None
        restart = {"attempt": self._summary["attempts"], "cause": cause, "replacement": replacement}
        self._update(restarts=[*self._summary["restarts"][-99:], restart])
        self._note(f"Restarting after {cause['id']} on {cause['node'] or 'all nodes'}: {cause['evidence']}")
        folders = {peer.introduction.get("folder") for peer in self._seats} - {None}
        if any(peer.lost and peer.introduction.get("folder") in folders for peer in bad):
            # It is stopping by itself about now, and its workers must not write to the folder that we share.
            await asyncio.wait([self._stop], timeout=self._limits["grace"] + 2 * self.roster.interval)
        return True

    async def _doubt_checkpoint(self, cause: Cause) -> bool:
        """A resumed job that fails in its own code before it saves anything may have failed to load."""
        if not (self._keeper and self._attempt and self._summary["resumed_from"]):
            return False
        wrote = any(result["wrote_checkpoint"] for result in self._attempt.results.values())
        certain = cause["id"] == "bad_checkpoint"
        likely = cause["id"] in ("user_exception", "unknown") and self._restarts_left
        return bool(not wrote and (certain or likely) and await self._keeper.doubt(self._seats, for_good=certain))

    def _lost_seats(self) -> list[Peer]:
        return [peer for peer in self._seats if peer.lost]

    async def _unless_stopped(self, work: Awaitable[Cause | None]) -> Cause | None:
        task = asyncio.ensure_future(work)
        either: list[asyncio.Future[Any]] = [task, self._stop]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        task.cancel()
        return self._stop.result() if self._stop.done() else task.result()

    def _request_stop(self, cause: Cause) -> None:
        if not self._stop.done():
            self._stop.set_result(cause)
            self._note(f"{cause['evidence']} Workers have {self._limits['save_grace']:g} s to save.")
            self.roster.patience = min(self.roster.patience, STOPPING_PATIENCE)
            if self._attempt:
                self._attempt.alarm(cause)

    def _on_event(self, peer: Peer, event: Message) -> None:
        kind = event["event"]
        if kind == "joined":
            self._joined_at = time.monotonic()
        elif kind == "stop":
            self._request_stop(verdicts.stopped())
        elif kind == "failed" and self._attempt and not peer.lost:
            self._attempt.node_failed(peer)
        elif kind == "warning":
            self._warn(f"{peer.name}: {event['text']}")
        elif kind == "lost" and peer in self._spares:
            self._warn(f"The spare {peer.name} is lost.")

    def _warn(self, text: str) -> None:
        if text not in self._summary["warnings"] and len(self._summary["warnings"]) < MOST_WARNINGS:
            self._note(text)
            self._update(warnings=[*self._summary["warnings"], text])

    def _announce(self, snapshot: Snapshot) -> None:
        self._update(checkpoint=snapshot["number"])

    def _update(self, **changes: Any) -> None:
        self._summary.update(changes)  # type: ignore[typeddict-item]
        self._report(self._summary)


def _state_for(cause: Cause | None) -> str:
    if cause is None:
        return "succeeded"
    return "stopped" if cause["id"] in STOPS else "lost" if cause["id"] == "node_lost" else "failed"
