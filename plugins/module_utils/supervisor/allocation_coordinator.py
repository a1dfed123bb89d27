"""Node 0's work in a Slurm allocation: check the nodes before the start, and ask for a requeue at the end."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable
from pathlib import Path

from ..common.errors import not_none
from ..common.names import listed
from ..common.run_model import BATCH, Allocation, Cause, Ending, Restart, Summary, SupervisorSpec, blame, is_requeue
from ..diagnosis.causes import remedy
from ..slurm import allocations
from ..slurm.allocations import RequeueRequest
from . import failure_causes
from .membership import Membership
from .peer import Peer, call_all

REQUEUE_TIMEOUT = 180  # Slurm's controller may be slow to answer
POLL_INTERVAL = 0.05


class AllocationCoordinator:
    def __init__(
        self,
        spec: SupervisorSpec,
        folder: Path,
        membership: Membership,
        note: Callable[[str], None],
        warn: Callable[[str], None],
    ) -> None:
        self._spec, self._batch = spec, folder.with_name(BATCH)
        self._allocation: Allocation = not_none(spec["allocation"])
        self._membership = membership
        self._note, self._warn = note, warn
        self._failed_checks: list[str] = []  # nodes

    @property
    def was_stopped_by_user(self) -> bool:
        """`stop` and Slurm send the same signal, but `stop` leaves a file first."""
        return (self._batch / allocations.STOP).exists()

    async def check_nodes(self, active: list[Peer]) -> Cause | None:
        """Run the preflight and the proof of torch. launch_prepare may have installed that."""
        from .allocation_checks import REPORT, judge_allocation  # a job over SSH does without their memory

        answers = dict(zip(active, await call_all(active, "check", report=REPORT)))
        if lost := [peer for peer in active if peer.lost]:
            return self._membership.losses[lost[0]]
        reports = {peer.name: answer for peer, answer in answers.items() if isinstance(answer, dict)}
        if unchecked := [peer.name for peer in answers if peer.name not in reports]:
            self._warn(f"{listed(unchecked)} could not be checked. The node's log may say why.")
        try:
            verdict = await asyncio.to_thread(judge_allocation, reports, self._spec["checks"])  # type: ignore[arg-type]
        except Exception as error:  # a check blocks only on proof
            self._warn(f"The nodes could not be checked: {error!r}")
            return None
        for warning in verdict.warnings:
            self._warn(warning)
        if self._spec["limits"]["require_rdma"] is None:
            self._spec["limits"]["require_rdma"] = verdict.expects_rdma
        exports = [(peer, verdict.environments.get(peer.name)) for peer in active]
        await asyncio.gather(*(peer.call("export", variables=variables) for peer, variables in exports if variables))
        if verdict.cause:
            self._note(f"Nothing was started. {verdict.cause['evidence']}")
        self._failed_checks = verdict.faulty
        return verdict.cause

    async def ask_for_requeue(self, cause: Cause, summary: Summary) -> Ending | None:
        """Returns the end if Slurm has a part in it: either a requeue, which `summary` gains, or why there is none."""
        # Any other node would write to the same shared disk.
        is_node_fault = remedy(cause["id"], cause["evidence"]) == "replace" and cause["id"] != "disk_full"
        faulty = [cause["node"]] if cause["node"] and is_node_fault else []
        if cause["id"] == "node_lost":
            faulty = list(dict.fromkeys(not_none(each["node"]) for each in (cause, *self._membership.losses.values())))
        request: RequeueRequest = {
            "cause": cause,
            "is_out_of_time": cause == failure_causes.allocation_ending(),
            "faulty": faulty or self._failed_checks,
            "newest_save": summary["newest_save"],
        }
        ending = await self._ask_batch_script(request)
        if ending and is_requeue(ending):
            restart = allocations.note_requeue(summary, self._allocation, not_none(ending["cause"]))
            self.announce_requeue(not_none(restart))
        return ending

    def announce_requeue(self, restart: Restart) -> None:
        self._note(f"The job was requeued after {blame(restart['cause'])}: {restart['cause']['evidence']}")
        if self._spec["notifier"]:
            self._membership.head.call("notify", event="restart", restart=restart)

    async def _ask_batch_script(self, request: RequeueRequest) -> Ending | None:
        deadline, path = time.monotonic() + REQUEUE_TIMEOUT, self._batch / allocations.REQUEST
        with contextlib.suppress(OSError):
            await asyncio.to_thread(allocations.write_message, path, self._allocation, request)
            while time.monotonic() < deadline:
                if answer := await asyncio.to_thread(allocations.read_answer, self._batch, self._allocation):
                    return answer["ending"]
                await asyncio.sleep(POLL_INTERVAL)
        return None
