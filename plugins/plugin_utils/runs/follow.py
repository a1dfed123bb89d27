"""Stay with node 0 while a job starts and runs, and show its output."""

import time
from typing import Any

from ...module_utils.common.run_model import NodeStatus, RunPolicy
from ...module_utils.operations.control import LogChunk
from ..ansible_ext.action import NodeAction, Unreachable
from .screen import MAX_BYTES, LogFormatter
from .slurm import describe

MAX_WAIT = 5


def follow(action: NodeAction, folder: str, run_id: str, policy: RunPolicy, detach: bool) -> NodeStatus | None:
    """Returns node 0's last status, or None once it has been out of reach for so long that the others have given up."""
    screen, began = LogFormatter(), time.monotonic()
    while True:
        # Each look costs node 0 a Python start, so a long job is looked at less often.
        least = min(2, (time.monotonic() - began) / 10)
        wait = {"until": "started" if detach else "output", "least": least, "most": MAX_WAIT}
        args = {"folder": folder, "id": run_id, "offset": screen.offset, "newest": MAX_BYTES, "wait": wait}
        if not (chunk := _read(action, args, policy)):
            return None
        status = chunk["status"]
        over = not status["supervised"] or status["state"]["ending"] is not None
        if lines := screen.lines(chunk, last=over):
            action.say("\n".join(lines))
        if over or (detach and status["state"]["attempt"]):
            return status


def follow_batch(action: NodeAction, folder: str, run_id: str, policy: RunPolicy, detach: bool) -> NodeStatus | None:
    """As `follow`, from a login node. With `detach`, a job that must wait in the queue is left there."""
    args = {"folder": folder, "id": run_id, "newest": 1}
    wait = {"until": "allocated", "least": 0, "most": MAX_WAIT}
    told = None
    while chunk := _read(action, {**args, "wait": wait}, policy):
        status = chunk["status"]
        assert status["slurm"]
        if head := next((member for member in status["members"] if member["state"]["summary"]), None):
            chunk = follow(action, head["folder"], run_id, policy, detach) and _read(action, args, policy)
            return chunk["status"] if chunk else None
        waiting = status["slurm"]["state"] == "PENDING" and status["slurm"]["reason"]
        if not status["supervised"] or (detach and waiting):
            return status
        if waiting and told != (told := describe(status["slurm"])):
            action.say(f"Slurm's {told}")
    return None


def _read(action: NodeAction, args: dict[str, Any], policy: RunPolicy) -> LogChunk | None:
    began, told = time.monotonic(), False
    while time.monotonic() - began < policy["peer_timeout"] + MAX_WAIT:
        action.end_if_orphaned()
        try:
            return action.call("run_read", args, timeout=MAX_WAIT + 30)["chunk"]
        except Unreachable as error:
            if not told:
                action.say(f"{action.host} does not answer ({error}) Trying again; the job does not depend on this.")
            told = True
            time.sleep(1)
    return None
