"""Coordinate the job from node 0: start attempts, decide on restarts, and record the result."""

from __future__ import annotations

import asyncio
import math
import signal
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from ..checkpoints.model import display_name
from ..common.errors import not_none
from ..common.names import listed
from ..common.run_model import (
    STOPS,
    Cause,
    Ending,
    RunState,
    Summary,
    SupervisorSpec,
    first_summary,
    is_requeue,
    state_for,
)
from ..metrics.recorder import MetricsRecorder
from ..rpc.protocol import Message
from ..slurm.allocations import is_on_shared_disk
from . import failure_causes, restart_policy
from .allocation_coordinator import AllocationCoordinator
from .attempt import Attempt
from .checkpoint_coordinator import CheckpointCoordinator
from .membership import Membership
from .notifications import introduce_notifiers
from .output import Output
from .peer import CallFailed, Peer, call_all
from .restart_policy import FailedAttempt
from .trace import logger
from .watch_coordinator import WatchCoordinator

MAX_WARNINGS = 20
STOPPING_TIMEOUT = 10  # a stop does not wait the whole peer time-out for a node that is gone


class Leader:
    def __init__(self, spec: SupervisorSpec, folder: Path, report: Callable[[Summary], None], output: Output) -> None:
        self._spec, self._folder = spec, folder
        self._policy = spec["limits"]
        self._report = report
        self._note, self._show = output.note, output.add
        run = spec["run"]
        self.membership = Membership(spec, self._on_event)
        peers = list(self.membership.peers.values())
        self._active, self._spares = peers[: len(peers) - run["spares"]], peers[len(peers) - run["spares"] :]
        self._replaced: list[Peer] = []
        self._checkpoints = None
        if run["checkpoint_dir"]:
            self._checkpoints = CheckpointCoordinator(
                spec, run["checkpoint_dir"], self._note, self._set_warning, self._update
            )
        self._metrics = MetricsRecorder(spec, folder, self._set_warning, self._update)
        self._watch = WatchCoordinator(spec, self._note, self._set_warning, self._update, self._metrics)
        self._quick_failures = 0
        self._saves_are_shared = False  # with Slurm's login node
        self._attempt: Attempt | None = None
        self._stop: asyncio.Future[Cause] = asyncio.get_running_loop().create_future()
        self._joined_at = self._attached_at = time.monotonic()
        self._allocation = spec["allocation"]
        self._slurm = None
        if self._allocation:
            self._slurm = AllocationCoordinator(spec, folder, self.membership, self._note, self._warn)
        carried = self._allocation["summary"] if self._allocation else None
        self._summary = carried or first_summary([peer.name for peer in self._active])
        self._warnings = {text: text for text in self._summary["warnings"][-MAX_WARNINGS // 2 :]}  # by topic
        restarts = sum("requeue" not in restart for restart in self._summary["restarts"])
        self._restarts_left = max(0, self._policy["max_restarts"] - restarts)

    def controller_attached(self) -> None:
        self._attached_at = max(self._attached_at, time.monotonic())

    async def run(self) -> None:
        watching = asyncio.ensure_future(self.membership.watch())
        self._update()
        if self._spec["notifier"]:
            self._introducing = asyncio.ensure_future(introduce_notifiers(list(self.membership.peers.values())))
        if self._allocation and self._allocation["summary"]:
            if restart := self._allocation["unannounced"]:
                not_none(self._slurm).announce_requeue(restart)
            self._note(f"The run goes on in a new allocation, with rank 0 on {self._spec['node']}.")
            await self._metrics.resume(self._summary)
        if (seconds := self._spec["deadline"]) is not None:
            asyncio.get_running_loop().call_later(seconds, self._request_stop, failure_causes.allocation_ending())
        cause = await self._unless_stopped(self._wait_for_start()) or await self._run_attempts()
        self.membership.forget_absent()
        if self._checkpoints:
            with self._checkpoints.errors_as_warnings():
                await self._checkpoints.finish()
        await self._metrics.close()
        finished = bool(self._checkpoints and self._checkpoints.has_no_torn_save)
        by_slurm = await self._slurm.ask_for_requeue(cause, self._summary) if self._slurm and cause else None
        ending: Ending = by_slurm or {"state": state_for(cause), "cause": cause, "agreed": True}
        if is_requeue(ending):
            self._update()  # the login node sees the requeue before any node has ended
        logger.info("the run ends: cause %s", ending["cause"] and ending["cause"]["id"])
        # Node 0 writes its final state last, so that state means that no reachable node has a process left.
        others = [peer for peer in self.membership.peers.values() if peer is not self.membership.head]
        await call_all(others, "end", ending=ending, finished=finished)
        if is_requeue(ending):
            self._update(state=RunState.PENDING)
        else:
            self._update(state=ending["state"], cause=ending["cause"], ended=time.time())
        watching.cancel()
        self._stop.cancel()  # nothing is left to stop, though launch_on_end may still run
        await self.membership.head.call("end", ending=ending, finished=finished)

    async def _wait_for_start(self) -> Cause | None:
        if after := self._spec["after"]:
            # No controller need be attached by the time the wait is over, so only joining has a time limit.
            self._attached_at = math.inf
            if cause := await self._call_all_nodes("join"):
                return cause
            self._note(f"Waiting for {after} to end.")
            if cause := await self._call_all_nodes("wait_for_runs"):
                return cause
        if cause := await self._call_all_nodes("register"):
            return cause
        return await self._slurm.check_nodes(self._active) if self._slurm else None

    async def _call_all_nodes(self, method: str) -> Cause | None:
        """Wait until every node has done one step of the start, or one cannot. The last step prepares them."""
        timeout = self._policy["start_timeout"]
        waiting = {peer: peer.call(method) for peer in self.membership.peers.values()}
        prepared_at = None
        while waiting:
            await asyncio.wait(waiting.values(), timeout=self.membership.interval)
            for peer in [peer for peer, answer in waiting.items() if answer.done()]:
                answer = waiting.pop(peer).result()
                if isinstance(answer, CallFailed):
                    return self.membership.losses.get(peer) or failure_causes.node_error(peer.name, str(answer))
                if "cause" in answer:
                    return answer["cause"]
                peer.registration = answer
                prepared_at = prepared_at or time.monotonic()
            if lost := next(iter(self.membership.losses.values()), None) if method == "wait_for_runs" else None:
                return lost  # it may have answered hours ago
            if prepared_at and time.monotonic() - max(prepared_at, self._joined_at) > timeout:
                # An attached controller extends the time to prepare, but not the time to connect.
                if absent := [peer.name for peer in waiting if peer.channel.last_received is None]:
                    return failure_causes.never_joined(absent, self._spec)
                if waiting and time.monotonic() - self._attached_at > timeout:
                    return failure_causes.never_prepared([peer.name for peer in waiting], timeout)
        return None

    async def _run_attempts(self) -> Cause | None:
        if self._allocation and (name := self._spec["run"]["checkpoint_dir"]):
            saves = Path(self._spec["workdir"], name)
            self._saves_are_shared = await asyncio.to_thread(is_on_shared_disk, saves, self._folder)
        while True:
            cause, failure = await self._unless_stopped(self._restore()), None
            if cause is None:
                began = time.monotonic()
                cause = await self._run_attempt()
                failure = cause and self._describe_failure(cause, time.monotonic() - began)
            if cause is None or cause["id"] in STOPS or not await self._prepare_restart(cause, failure):
                return cause

    async def _restore(self) -> Cause | None:
        cause = None
        if self._checkpoints and not self._lost_active():
            others = [peer for peer in self._spares + self._replaced if self._is_responsive(peer)]
            cause = await self._checkpoints.restore(self._active, others)
        return next((self.membership.losses[peer] for peer in self._lost_active()), cause)

    async def _run_attempt(self) -> Cause | None:
        checkpoints, is_first_here = self._checkpoints, self._attempt is None
        attempt = self._attempt = Attempt(
            self._summary["attempts"] + 1, list(self._active), self.membership, self._spec
        )
        resumed = checkpoints.resumed if checkpoints else None
        if resumed:
            self._note(f"Resuming from {display_name(resumed)}.")
        elif checkpoints:
            text = f"{self._spec['run']['checkpoint_dir']} holds no save, so"
            if attempt.number == 1:
                self._note(f"{text} the job starts from zero.")
            else:
                self._set_warning("zero", f"{text} attempt {attempt.number} starts from zero.")
        elif is_first_here and attempt.number > 1:
            self._set_warning("zero", "Without launch_checkpoint_dir, a requeued job may start from zero.")
        if is_first_here and (seconds := self._policy["time_limit"]):
            left = seconds - (self._allocation["seconds_used"] if self._allocation else 0)
            asyncio.get_running_loop().call_later(left, self._request_stop, failure_causes.time_limit(seconds))
        self._update(
            state=RunState.RUNNING,
            attempts=attempt.number,
            seats=[peer.name for peer in self._active],
            exit_codes={},
            resumed_from=resumed["number"] if resumed else None,
            resumed_save=display_name(resumed) if resumed else None,
            started=self._summary["started"] or time.time(),
        )
        self._metrics.begin_attempt(attempt.number, self._summary["seats"], self._summary["resumed_save"])

        def tick() -> None:
            if attempt.transport != self._summary["transport"]:
                self._update(transport=attempt.transport)

        def on_abort() -> None:
            self._watch.interrupt()
            if checkpoints:
                checkpoints.interrupt()

        if checkpoints:
            checkpoints.begin_attempt(attempt.number)
        self._watch.begin_attempt(attempt)
        cause = await attempt.run(resumed["path"] if resumed else None, tick, on_abort)
        was_saving = self._summary.get("is_saving")
        self._update(is_saving=False)
        cause = self._watch.end_attempt(cause)
        self._metrics.end_attempt(state_for(cause))
        if checkpoints:
            with checkpoints.errors_as_warnings():
                await checkpoints.end_attempt(attempt.results, attempt.clean, attempt.stop_requested)
        codes = {peer.name: result["exit_code"] for peer, result in attempt.results.items()}
        killed = [name for name, code in codes.items() if code == 128 + signal.SIGKILL]
        if killed and was_saving:
            self._warn(
                f"Workers on {listed(killed)} were killed in attempt {attempt.number}, so any save that they were "
                f"writing was cut short. launch_save_grace gives them {self._policy['save_grace']:g} s."
            )
        self._update(exit_codes=codes, transport=attempt.transport)
        return cause

    def _describe_failure(self, cause: Cause, seconds: float) -> FailedAttempt:
        results = self._attempt.results if self._attempt else {}
        has_saved = bool(self._checkpoints and self._checkpoints.has_saved)
        trained = has_saved or any(result["progress"] for result in results.values())
        own = [result for peer, result in results.items() if peer.name == cause["node"]]
        was_loading, doubtful = any(each["was_loading"] for each in own), any(each["doubtful"] for each in own)
        return FailedAttempt(cause, seconds, trained, was_loading, doubtful)

    async def _prepare_restart(self, cause: Cause, failure: FailedAttempt | None) -> bool:
        """Replace bad nodes with spares or use up one restart, and wait. Returns False if the job ends here."""
        fell_back = False
        if failure and self._checkpoints and not self._lost_active():
            with self._checkpoints.errors_as_warnings():
                fell_back = await self._checkpoints.fall_back(failure, can_restart=bool(self._restarts_left))
        spares = list(filter(self._is_responsive, self._spares))
        lost = [peer.name for peer in self._lost_active()]
        decision = restart_policy.decide_restart(
            cause,
            active=[peer.name for peer in self._active],
            lost=lost,
            spares=len(spares),
            restarts_left=self._restarts_left,
            has_older_save=fell_back,
            earlier=self._summary["restarts"],
            doubtful=bool(failure and failure.doubtful),
        )
        logger.info(
            "%s after %s on %s: %s",
            "restart" if decision.restart else "no restart",
            cause["id"],
            cause["node"],
            decision.reason,
        )
        if not decision.restart:
            return False
        bad = [self.membership.peers[name] for name in decision.replace]
        if self._stop.done():
            return True  # the next step ends the run as stopped
        if not bad:
            self._restarts_left -= 1
        for peer, spare in zip(bad, spares):
            self._active[self._active.index(peer)] = spare
            self._spares.remove(spare)
            self._replaced.append(peer)
            self._note(f"{spare.name} takes the place of {peer.name}.")
        replacement = spares[0].name if bad else None
        restart = {"attempt": self._summary["attempts"], "cause": cause, "replacement": replacement}
        self._update(restarts=[*self._summary["restarts"][-99:], restart])
        if self._spec["notifier"]:
            self.membership.head.call("notify", event="restart", restart=restart)
        at_once = bool(failure and restart_policy.failed_at_once(failure) and not (bad or fell_back))
        self._quick_failures = self._quick_failures + 1 if at_once else 0
        pause = restart_policy.wait_before_restart(self._summary["restarts"], self._quick_failures)
        when = f" in {pause:g} s" if pause else ""
        self._note(f"Restarting{when} after {cause['id']} on {cause['node'] or 'all nodes'}: {cause['evidence']}")
        folders = {peer.registration.get("folder") for peer in self._active} - {None}
        if any(peer.lost and peer.registration.get("folder") in folders for peer in bad):
            # Wait until the lost node has stopped its workers, which could write to the shared folder.
            pause = max(pause, self._policy["grace"] + 2 * self.membership.interval)
        logger.info("waiting %g s before the next attempt", pause)
        await asyncio.wait([self._stop], timeout=pause)
        return True

    def _is_responsive(self, peer: Peer) -> bool:
        return not peer.lost and peer.channel.silence < self.membership.timeout / 2

    def _lost_active(self) -> list[Peer]:
        return [peer for peer in self._active if peer.lost]

    async def _unless_stopped(self, work: Awaitable[Cause | None]) -> Cause | None:
        task = asyncio.ensure_future(work)
        either: list[asyncio.Future[Any]] = [task, self._stop]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        task.cancel()
        return self._stop.result() if self._stop.done() else task.result()

    def _request_stop(self, cause: Cause) -> None:
        if not self._stop.done():
            logger.info("stop requested: %s", cause["id"])
            self._stop.set_result(cause)
            limit = f"Workers have {self._policy['save_grace']:g} s to save."
            if cause == failure_causes.signalled_by_slurm():
                limit = (
                    "Workers can save until Slurm kills them, after the site's KillWait and a preemption's GraceTime, "
                    f"and for at most {self._policy['save_grace']:g} s."
                )
            self._note(f"{cause['evidence']} {limit}")
            if self._allocation and self._attempt and not self._attempt.is_aborted:
                self._update(is_saving=True)
            self.membership.timeout = min(self.membership.timeout, STOPPING_TIMEOUT)
            if self._attempt:
                self._attempt.abort(cause)

    def _on_event(self, peer: Peer, event: Message) -> None:
        kind = event["event"]
        if kind == "joined":
            self._joined_at = time.monotonic()
        elif kind == "stop" and not self._stop.done():
            is_slurm = self._slurm and not self._slurm.was_stopped_by_user
            self._request_stop(failure_causes.signalled_by_slurm() if is_slurm else failure_causes.stopped())
        elif kind == "gpu_idle" and event["attempt"] == self._summary["attempts"]:
            percent, seconds = self._policy["idle_percent"], self._policy["idle_timeout"] or 0
            self._request_stop(failure_causes.gpu_idle(peer.name, event["gpu"], percent, seconds))
        elif kind == "failed" and self._attempt and not peer.lost:
            self._attempt.node_failed(peer)
        elif kind == "files_changed" and self._checkpoints:
            self._checkpoints.note_change()
        elif kind == "output":
            self._show(event["text"], event["source"])
        elif kind == "metrics":
            self._metrics.receive(peer.name, event)
        elif kind == "warning":
            self._warn(f"{peer.name}: {event['text']}")
        elif kind == "lost" and peer in self._spares:
            self._warn(f"The spare {peer.name} is lost.")

    def _warn(self, text: str) -> None:
        if len(self._warnings) < MAX_WARNINGS:
            self._set_warning(text, text)

    def _set_warning(self, topic: str, text: str) -> None:
        """The record keeps only the latest warning of each topic, so that repeats cannot crowd out the others."""
        if self._warnings.get(topic, "") != text:
            self._warnings[topic] = text
            self._note(text)
            self._update(warnings=list(filter(None, self._warnings.values())))

    def _update(self, **changes: Any) -> None:
        if changes.get("newest_save"):
            if self._saves_are_shared:
                changes["newest_save"] = {**changes["newest_save"], "replicated": True}
            self._metrics.note_save(changes["newest_save"])
        self._summary.update(changes)  # type: ignore[typeddict-item]
        self._report(self._summary)
