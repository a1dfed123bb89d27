"""Stay with node 0 while a job starts and runs, and show its output."""

import time

from ...module_utils.runs.control import News
from ...module_utils.runs.model import Limits, View
from ..action import NodeAction, Unreachable
from .screen import MOST_BYTES, Screen
from .slurm import describe

LONGEST_WAIT = 5


def follow(action: NodeAction, folder: str, run_id: str, limits: Limits, detach: bool) -> View | None:
    """Returns node 0's last view, or None once it has been out of reach for so long that the others have given up."""
    screen, began = Screen(), time.monotonic()
    heard, told = began, False
    while True:
        action.end_if_orphaned()
        # Each look costs node 0 a Python start, so a long job is looked at less often.
        least = min(2, (time.monotonic() - began) / 10)
        wait = {"until": "started" if detach else "output", "least": least, "most": LONGEST_WAIT}
        args = {"folder": folder, "id": run_id, "offset": screen.offset, "newest": MOST_BYTES, "wait": wait}
        try:
            news: News | None = action.call("run_read", args, timeout=LONGEST_WAIT + 30)["news"]
        except Unreachable as error:
            if time.monotonic() - heard > limits["peer_timeout"] + LONGEST_WAIT:
                return None
            if not told:
                action.say(f"{action.host} does not answer ({error}) Trying again; the job does not depend on this.")
            told = True
            time.sleep(1)
            continue
        heard, told = time.monotonic(), False
        if news is None:
            return None
        view = news["view"]
        over = not view["supervised"] or view["state"]["ending"] is not None
        if lines := screen.lines(news, last=over):
            action.say("\n".join(lines))
        if over or (detach and view["state"]["attempt"]):
            return view


def follow_batch(action: NodeAction, folder: str, run_id: str, limits: Limits, detach: bool) -> View | None:
    """As `follow`, from a login node. With `detach`, a job that must wait in the queue is left there."""
    told = None
    while True:
        action.end_if_orphaned()
        wait = {"until": "allocated", "least": 0, "most": LONGEST_WAIT}
        args = {"folder": folder, "id": run_id, "newest": 1, "wait": wait}
        try:
            news: News | None = action.call("run_read", args, timeout=LONGEST_WAIT + 90)["news"]
        except Unreachable:
            return None
        if news is None:
            return None
        view = news["view"]
        assert view["slurm"]
        head = next((member for member in view["members"] if member["state"]["summary"]), None)
        if head:
            follow(action, head["folder"], run_id, limits, detach)
            return action.call("run_read", args)["news"]["view"] if detach else None
        waiting = view["slurm"]["state"] == "PENDING" and view["slurm"]["reason"]
        if not view["supervised"] or (detach and waiting):
            return view
        if waiting and told != (told := describe(view["slurm"])):
            action.say(f"Slurm's {told}")
