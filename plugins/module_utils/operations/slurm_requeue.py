"""The batch script's background process, which decides whether the job goes on in another allocation.

It acts when the leader asks. It also acts on Slurm's SIGTERM, and on the script's SIGUSR1 once srun has ended, since
the leader may be killed before it can ask.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import sys
import time
from pathlib import Path

from ..common.errors import MusterError, not_none
from ..common.names import listed
from ..common.run_model import (
    AGAIN,
    Allocation,
    Cause,
    Ending,
    RunState,
    Summary,
    SupervisorSpec,
    cause,
    is_requeue,
    state_for,
)
from ..runs import log
from ..runs.backends.slurm import SPEC_FILE, allocated_state
from ..slurm import allocations, dead_nodes, job_control, secret_transfer
from ..slurm.allocations import RequeueRequest
from ..slurm.requeue_policy import JobFacts, decide_requeue, not_requeued, suspect_nodes

SIGNALS = {signal.SIGTERM, signal.SIGUSR1}
POLL_INTERVAL = 0.2
DEAD_NODE_INTERVAL = 20
RETRY_PAUSES = (1, 5)


class RequeueMonitor:
    def __init__(self, batch: Path, gpus: int) -> None:
        self._batch, self._gpus = batch, gpus
        self._job_id = os.environ["SLURM_JOB_ID"]
        self._spec: SupervisorSpec = json.loads((batch / SPEC_FILE).read_bytes())
        self._allocation: Allocation = not_none(allocations.load(batch, self._spec["run"]["id"]))

    def run(self) -> None:
        ending = None
        try:
            ending = self._wait_and_decide()
        finally:  # the leader waits for this
            self._answer(ending)
        if not is_requeue(ending):
            (self._batch / secret_transfer.PAD).unlink(missing_ok=True)
            with contextlib.suppress(MusterError):  # or a job that ends within a preemption's GraceTime would return
                job_control.allow_requeue(self._job_id, False)

    def _answer(self, ending: Ending | None) -> None:
        allocations.write_message(self._batch / allocations.DECISION, self._allocation, {"ending": ending})

    def _wait_and_decide(self) -> Ending | None:
        while True:
            received = signal.sigtimedwait(SIGNALS, POLL_INTERVAL)
            if request := allocations.read_request(self._batch, self._allocation):
                return self._decide(request)
            if not received:
                continue
            head = allocated_state(self._batch, self._allocation, self._allocation["nodes"][0])
            if head and head["summary"] and head["summary"]["ended"]:
                return None
            ending = self._decide(self._request_without_leader(head["summary"] if head else None))
            if received.si_signo == signal.SIGUSR1 or is_requeue(ending):  # else the workers may yet save
                return ending

    def _request_without_leader(self, summary: Summary | None) -> RequeueRequest:
        """srun kills all tasks when its connection to one node breaks."""
        output = log.read(self._batch, self._allocation["log_start"], 1 << 20)[1].decode(errors="replace")
        why = None
        if broken := re.search(r"io error (?:with slurmstepd|and missing step) on node (\d+)", output):
            node = job_control.hostnames(os.environ["SLURM_JOB_NODELIST"])[int(broken[1])]
            why = cause("node_lost", node, f"srun lost its connection to {node}.", AGAIN)
        return {
            "cause": why,
            "is_out_of_time": False,
            "faulty": [not_none(why["node"])] if why else [],
            "newest_save": summary["newest_save"] if summary else None,
        }

    def _decide(self, request: RequeueRequest) -> Ending | None:
        if allocations.STOP in os.listdir(self._batch):
            return None
        for node in self._allocation["nodes"][1:]:  # srun then ends the other tasks, which looks like a stop
            member = allocated_state(self._batch, self._allocation, node)
            if member and member["ending"] and (died := member["ending"]["cause"]) and died["id"] == "supervisor_died":
                request = {**request, "cause": died, "faulty": [node]}
        why = request["cause"]
        try:
            job = self._read_facts()
            if not (decision := decide_requeue(request, job, self._allocation, self._spec["limits"])):
                return None
            why = decision.cause
            if not decision.requeue:
                return {"state": state_for(why), "cause": why, "agreed": True}
            job = self._wait_for_dead_nodes(job, request, why)
            if job.is_ending and not (job.is_requeued or job.is_timed_out):  # cancelled during that wait
                return {"state": RunState.PENDING, "cause": why, "agreed": True}
            if not job.is_requeued:
                job_control.requeue(job, self._allocation)
        except MusterError as error:
            print(f"The job cannot be requeued: {error}", flush=True)
            if not (why and (request["faulty"] or why["id"] in ("time_limit", "preempted", "node_lost"))):
                return None
            return {"state": state_for(why), "cause": not_requeued(why, f"Slurm refused: {error}"), "agreed": True}
        if decision.exclude:
            try:
                job_control.exclude(job, decision.exclude)
                why = {**why, "evidence": f"{why['evidence']} The job goes on without {', '.join(decision.exclude)}."}
            except MusterError as error:
                print(f"The job may get {', '.join(decision.exclude)} again: {error}", flush=True)
        return {"state": RunState.PENDING, "cause": why, "agreed": True}

    def _wait_for_dead_nodes(self, job: JobFacts, request: RequeueRequest, why: Cause) -> JobFacts:
        """Leave the requeue to Slurm where ours would break the job. Returns the job as it is after the wait."""
        if job.is_requeued or job.is_ending or not (dead := dead_nodes.to_wait_for(suspect_nodes(request, job))):
            return job
        evidence = f"{why['evidence']} Slurm requeues the job once it has marked {listed(dead.names)} down."
        self._answer({"state": RunState.PENDING, "cause": {**why, "evidence": evidence}, "agreed": True})
        deadline = time.monotonic() + dead.timeout
        while time.monotonic() < deadline:
            signal.sigtimedwait({signal.SIGTERM}, DEAD_NODE_INTERVAL)
            with contextlib.suppress(MusterError):  # the controller may be restarting
                job = self._read_facts()
                if job.is_requeued or job.is_ending or not dead_nodes.to_wait_for(dead.names):
                    break
        return job

    def _read_facts(self) -> JobFacts:
        for pause in RETRY_PAUSES:
            with contextlib.suppress(MusterError):
                return job_control.read_facts(self._job_id, self._allocation, self._gpus)
            time.sleep(pause)
        return job_control.read_facts(self._job_id, self._allocation, self._gpus)


if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)  # scontrol inherits this, and so survives the SIGTERM it causes
    RequeueMonitor(Path(sys.argv[1]), int(sys.argv[2])).run()
