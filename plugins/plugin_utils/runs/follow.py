"""Stay with node 0 while a job starts and runs, and show its output."""

import time
from typing import Any

from ...module_utils.common.run_model import NodeStatus, RunPolicy
from ...module_utils.operations.control import LogChunk
from ..ansible_ext.action import NodeAction, Unreachable
from .screen import MAX_BYTES, LogFormatter
from .slurm import describe

MAX_WAIT = 5


def follow(action: NodeAction, folder: str, run_id: str, limits: RunPolicy, detach: bool) -> NodeStatus | None:
    """Returns node 0's last view, or None once it has been out of reach for so long that the others have given up."""
    screen, began = LogFormatter(), time.monotonic()
    while True:
        # Each look costs node 0 a Python start, so a long job is looked at less often.
        least = min(2, (time.monotonic() - began) / 10)
        wait = {"until": "started" if detach else "output", "least": least, "most": MAX_WAIT}
        args = {"folder": folder, "id": run_id, "offset": screen.offset, "newest": MAX_BYTES, "wait": wait}
        if not (news := _read(action, args, limits)):
            return None
        view = news["view"]
        over = not view["supervised"] or view["state"]["ending"] is not None
        if lines := screen.lines(news, last=over):
            action.say("\n".join(lines))
        if over or (detach and view["state"]["attempt"]):
            return view


def follow_batch(action: NodeAction, folder: str, run_id: str, limits: RunPolicy, detach: bool) -> NodeStatus | None:
    """As `follow`, from a login node. With `detach`, a job that must wait in the queue is left there."""
    args = {"folder": folder, "id": run_id, "newest": 1}
    wait = {"until": "allocated", "least": 0, "most": MAX_WAIT}
    told = None
    while news := _read(action, {**args, "wait": wait}, limits):
        view = news["view"]
        assert view["slurm"]
        if head := next((member for member in view["members"] if member["state"]["summary"]), None):
            news = follow(action, head["folder"], run_id, limits, detach) and _read(action, args, limits)
            return news["view"] if news else None
        waiting = view["slurm"]["state"] == "PENDING" and view["slurm"]["reason"]
        if not view["supervised"] or (detach and waiting):
            return view
        if waiting and told != (told := describe(view["slurm"])):
            action.say(f"Slurm's {told}")
    return None


def _read(action: NodeAction, args: dict[str, Any], limits: RunPolicy) -> LogChunk | None:
    began, told = time.monotonic(), False
    while time.monotonic() - began < limits["peer_timeout"] + MAX_WAIT:
        action.end_if_orphaned()
        try:
            return action.call("run_read", args, timeout=MAX_WAIT + 30)["news"]
        except Unreachable as error:
            if not told:
                action.say(f"{action.host} does not answer ({error}) Trying again; the job does not depend on this.")
            told = True
            time.sleep(1)
    return None
