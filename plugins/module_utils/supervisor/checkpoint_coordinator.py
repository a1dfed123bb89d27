"""Coordinate checkpoints from node 0: follow the job's saves, have them copied, and restore one before each attempt."""

from __future__ import annotations

import asyncio
import contextlib
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any

from ..checkpoints.assessment import JudgedSave
from ..checkpoints.history import SETTLE_TIME
from ..checkpoints.model import SaveState, SaveVerdict, Snapshot, display_name
from ..checkpoints.retention import newest_of_each_series, newest_save
from ..checkpoints.selection import name_of
from ..common.run_model import Cause, SupervisorSpec
from . import failure_causes, restart_policy
from .checkpoint_copier import CheckpointCopier, Warn
from .checkpoint_loader import convert_legacy, load_snapshots
from .checkpoint_restorer import CheckpointRestorer, SaveLost
from .checkpoint_tracker import CheckpointTracker
from .peer import CallFailed, Peer, call_all
from .restart_policy import FailedAttempt
from .trace import logger

POLL_INTERVAL = 0.2
RESTORE_TRIES = 4  # each failed try removes a damaged copy
UNPROVEN_WARNING_DELAY = 5
MAX_TRACED_SAVES = 4


class CheckpointCoordinator:
    def __init__(
        self, spec: SupervisorSpec, folder: str, note: Callable[[str], None], warn: Warn, update: Callable[..., None]
    ) -> None:
        self._policy, self._note, self._warn, self._update = spec["limits"], note, warn, update
        policy = self._policy
        self._tracker = CheckpointTracker(folder, spec["run"]["world_size"], policy["checkpoint_marker"])
        self._copier = CheckpointCopier(self._tracker, policy["replicate"], policy["checkpoint_gather"], warn)
        self._restorer = CheckpointRestorer(self._tracker, self._copier, policy["checkpoint_gather"], note, warn)
        self.resumed: Snapshot | None = None
        self.has_no_torn_save = False  # as the last attempt left the folders
        self.has_saved = False  # in the last attempt
        self._is_first = True
        self._rejected: list[Snapshot] = []  # since the job last trained
        self._may_fall_back = True
        self._files_changed = False
        self._traced: dict[str, SaveVerdict] = {}
        self._has_warned_of_proof = False
        self._copy_is_due = asyncio.Event()
        self._tasks: list[asyncio.Future[None]] = []

    def note_change(self) -> None:
        self._files_changed = True

    async def restore(self, active: list[Peer], others: list[Peer]) -> Cause | None:
        """Sets `resumed`. `others` hold no rank, but may hold files."""
        for tries_left in reversed(range(RESTORE_TRIES)):
            try:
                await self._restore(active, others)
                break
            except SaveLost as lost:
                return failure_causes.save_lost(str(lost))
            except CallFailed as failure:
                if not tries_left or any(peer.lost for peer in active):
                    return failure_causes.restore_failed(failure.peer.name, str(failure))
            except Exception as error:
                _log_error()
                return failure_causes.restore_failed(active[0].name, repr(error))
        self._is_first = False
        self._copier.tried.clear()
        await self._tracker.commit()
        self._report(self.resumed)
        return None

    async def _restore(self, active: list[Peer], others: list[Peer]) -> None:
        tracker = self._tracker
        await tracker.set_nodes(active, others)
        legacy = await load_snapshots(tracker) if self._is_first else []
        await tracker.refresh()
        if self._is_first and self._policy["fresh"]:
            await self._restorer.set_all_aside()
        elif legacy:
            await convert_legacy(tracker, legacy)
            if not (tracker.history.snapshots or tracker.assessment.saves):
                raise SaveLost("These nodes lack some files of the snapshot that an earlier run made.")
        self.resumed = await self._restorer.restore()

    def begin_attempt(self, number: int) -> None:
        self._tracker.evidence.running = True
        self.has_no_torn_save = False
        self._copy_is_due.set()
        self._tasks = [
            asyncio.ensure_future(self._keep_going(work)) for work in (lambda: self._follow(number), self._copy)
        ]

    @contextlib.contextmanager
    def errors_as_warnings(self) -> Iterator[None]:
        """Trouble with watching or copying never ends the job, or changes its result."""
        try:
            yield
        except Exception as error:
            if not (isinstance(error, CallFailed) and error.peer.lost):
                _log_error()
                where = f" on {error.peer.name}" if isinstance(error, CallFailed) else ""
                self._warn("watch", f"Muster could not follow the job's saves{where}: {error!r}")

    async def _keep_going(self, work: Callable[[], Awaitable[None]]) -> None:
        while True:
            with self.errors_as_warnings():
                await work()
            await asyncio.sleep(5)

    async def _follow(self, attempt: int) -> None:
        tracker, recheck_at, pause = self._tracker, None, POLL_INTERVAL
        while True:
            await asyncio.sleep(pause)
            began, pause = time.monotonic(), POLL_INTERVAL
            heartbeats = [
                (peer, peer.channel.heartbeat)
                for peer in tracker.active
                if peer.channel.heartbeat.get("attempt") == attempt
            ]
            progress = [tracker.note_progress(peer, heartbeat) for peer, heartbeat in heartbeats]
            advanced = any(progress)
            is_due = recheck_at is not None and (advanced or began >= recheck_at)
            if not (self._files_changed or is_due):
                continue
            self._files_changed = False
            await tracker.refresh()
            if tracker.history.update(tracker.assessment, tracker.evidence, tracker.ranks):
                await tracker.commit()
                self._report()
            self._copy_is_due.set()
            self._trace_verdicts()
            self._warn_if_unprovable()
            recheck_at = self._next_check()
            pause = min(max(POLL_INTERVAL, 5 * (time.monotonic() - began)), 5)

    def _next_check(self) -> float | None:
        """When to judge the saves again although no file has changed. None if only a change can matter."""
        now = time.monotonic()
        pending = [judged for judged in self._tracker.assessment.saves if judged.verdict.state is not SaveState.WHOLE]
        times = [file.written for judged in pending for file in judged.save.files if file.written is not None]
        # A text file or an array may be the job's state, once the job has trained on.
        written = (file.written for file in self._tracker.assessment.other_files if file.written is not None)
        times += [moment for moment in written if not self._tracker.evidence.trained_since(moment)]
        if not times:
            return None
        # Closing a file changes nothing that a scan can see.
        return now + min(max(SETTLE_TIME / 4, (now - max(times)) / 4), 30)

    async def _copy(self) -> None:
        while True:
            await self._copy_is_due.wait()
            self._copy_is_due.clear()
            await self._copy_all_due()

    async def _copy_all_due(self) -> None:
        while snapshot := await self._copier.copy_next():
            self._report(snapshot)

    def interrupt(self) -> None:
        """Stop following. What the job writes from now on is judged once it has ended."""
        self._tasks[0].cancel()

    async def end_attempt(self, reports: Mapping[Peer, Any], ended_well: bool, stop_requested: float | None) -> None:
        """Judge the folders as the job left them. `reports` has each node's last report of the job's progress."""
        tracker = self._tracker
        for task in self._tasks:
            task.cancel()
        for peer in tracker.peers:
            peer.call("cancel_copies")
        for peer, report in reports.items():
            tracker.note_progress(peer, report)
        evidence = tracker.evidence
        evidence.running, evidence.ended_well, evidence.stop_requested = False, ended_well, stop_requested
        self.has_saved = False
        await tracker.refresh()
        tracker.history.update(tracker.assessment, evidence, tracker.ranks)
        tracker.history.note_deletions(tracker.assessment, tracker.ranks)
        self._trace_verdicts()
        await tracker.commit()
        written = [
            judged
            for judged in tracker.assessment.saves
            if any(file.written is not None for file in judged.save.data or judged.save.files)
        ]
        self.has_saved = any(not self.resumed or each.save.series == self.resumed["series"] for each in written)
        is_complete = not any(peer.lost for peer in tracker.active)
        self.has_no_torn_save = is_complete and not self._torn_saves()
        self._report()

    async def finish(self) -> None:
        """Copy the last save, since the nodes may be given back before the name is used again."""
        if not self._tasks or self._tracker.evidence.running:
            return
        self._tracker.peers = [peer for peer in self._tracker.peers if not peer.lost]
        await self._copy_all_due()
        await self._copier.prune()
        self._report()
        if torn := self._torn_saves():
            self._warn(
                "torn", f"{name_of(torn[0])} is torn, since {torn[0].verdict.reason}. It will not be resumed from."
            )

    def _torn_saves(self) -> list[JudgedSave]:
        """Only the last that the job wrote of each series counts. An earlier one may be what rotation left of it."""
        last: dict[str, JudgedSave] = {}
        for judged in self._tracker.assessment.saves:
            if any(file.written is not None for file in judged.save.files):
                last.setdefault(judged.save.series, judged)
        return [judged for judged in last.values() if judged.verdict.state is SaveState.TORN]

    async def fall_back(self, attempt: FailedAttempt, can_restart: bool) -> bool:
        """Reject the save that the job could not load. Returns whether the next attempt gets another one."""
        resumed = self.resumed
        if attempt.trained:
            self._rejected, self._restorer.rejected_files, self._may_fall_back = [], [], True
        if not (self._may_fall_back and restart_policy.failed_to_load(attempt)):
            return False
        is_damaged = restart_policy.shows_damage(attempt.cause)
        if resumed and (is_damaged or (can_restart and not self._rejected)) and await self._reject(resumed, is_damaged):
            return True
        if self._rejected:
            await self._undo_fall_back()
        return False

    async def _reject(self, snapshot: Snapshot, is_damaged: bool) -> bool:
        tracker = self._tracker
        snapshot["rejected"] = True
        selection = await self._restorer.select()
        has_older = any(
            choice.series == snapshot["series"] and choice.snapshot is not snapshot for choice in selection.choices
        )
        # The job's first save may have been cut short in a way that no format shows.
        is_first_try = is_damaged and bool(snapshot["together"]) and not (snapshot["whole"] or selection.lost)
        snapshot["rejected"] = has_older or (is_first_try and not self._rejected)
        if snapshot["rejected"]:
            self._rejected.append(snapshot)
            instead = "the save before it is next" if has_older else "it starts from zero"
            self._warn("rejected", f"The job could not load {display_name(snapshot)}, so {instead}.")
            await tracker.commit()
            self._report()
        return snapshot["rejected"]

    async def _undo_fall_back(self) -> None:
        """The older save failed to load too, so the fault is in the job. Restore the newest save."""
        tracker = self._tracker
        for owner, place in reversed(self._restorer.rejected_files):
            await owner.call("put_back", aside=place)
        for snapshot in self._rejected:
            snapshot["rejected"] = False
            if snapshot not in tracker.history.snapshots:
                tracker.history.snapshots.append(snapshot)
        name = display_name(self._rejected[0])
        self._rejected, self._restorer.rejected_files, self._may_fall_back = [], [], False
        await call_all(tracker.folders, "begin_restore")
        await self.restore(tracker.active, [peer for peer in tracker.peers if peer not in tracker.active])
        self._warn("rejected files", "")
        self._warn("rejected", f"The job could not load an older save either, so {name} was put back.")

    def _trace_verdicts(self) -> None:
        verdicts = {name_of(judged): judged.verdict for judged in self._tracker.assessment.saves[:MAX_TRACED_SAVES]}
        for name, verdict in verdicts.items():
            if verdict != self._traced.get(name):
                logger.info("%r is %s: %s", name, verdict.state.value, verdict.reason or verdict.marker or "no marker")
        self._traced = verdicts

    def _warn_if_unprovable(self) -> None:
        tracker, evidence = self._tracker, self._tracker.evidence
        if tracker.outside:
            folder = tracker.history.folder
            self._warn(
                "outside", f"The script saved {tracker.outside}, which is not in launch_checkpoint_dir, {folder}."
            )
        newest = next(iter(newest_of_each_series(tracker.history.snapshots)), None)
        judged = next((each for each in tracker.assessment.saves if newest and each.snapshot is newest), None)
        if self._has_warned_of_proof or not (newest and judged) or newest["whole"]:
            return
        written = [file for file in judged.save.data if file.written is not None]
        is_old = time.time() - newest["created"] > UNPROVEN_WARNING_DELAY or judged.previous is not None
        if not (written and is_old):
            return
        if evidence.marker:
            advice = f"None of its files matches launch_checkpoint_marker, {evidence.marker}. Correct that."
        elif not evidence.progress and any(file.complete is None for file in written):
            advice = (
                "Call muster.checkpoint_saved(path) after each save, or name its last file in launch_checkpoint_marker."
            )
        else:
            return
        self._has_warned_of_proof = True
        self._warn("proof", f"Muster cannot tell whether {display_name(newest)} is whole. {advice}")

    def _report(self, copied: Snapshot | None = None) -> None:
        changes: dict[str, Any] = {"newest_save": newest_save(self._tracker.history.snapshots)}
        newest = newest_of_each_series(self._tracker.history.snapshots)
        if not newest or (copied and copied["series"] == newest[0]["series"]):
            changes["checkpoint"] = copied["number"] if copied else None
        self._update(**changes)


def _log_error() -> None:
    """The traceback goes to supervisor.log, whose disk may be full."""
    with contextlib.suppress(OSError):
        traceback.print_exc()
