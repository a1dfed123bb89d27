"""Poll node 0 while a job starts and runs, and print its output."""

import time
from typing import Any

from ...module_utils.common.errors import not_none
from ...module_utils.common.run_model import NodeStatus, RunPolicy
from ...module_utils.operations.control import OutputChunk
from ..ansible_ext.action import NodeAction, Unreachable
from .launcher_noise import NoiseFilter
from .log_lines import POLL_BYTES, LineReader
from .screen import Screen
from .slurm import describe

MAX_WAIT = 5
POLL_INTERVAL, BAR_POLL_INTERVAL = 2, 0.5


def follow(
    action: NodeAction, folder: str, run_id: str, policy: RunPolicy, detach: bool, offset: int = 0
) -> NodeStatus | None:
    """Return node 0's last status, or None if it cannot be reached for longer than launch_peer_timeout."""
    reader, noise, began = LineReader(offset), None, time.monotonic()
    with Screen(action) as screen:
        while True:
            # Each poll costs node 0 a Python start, so a long job is polled less often.
            least = min(BAR_POLL_INTERVAL if screen.is_drawing else POLL_INTERVAL, (time.monotonic() - began) / 10)
            wait = {"until": "started" if detach else "output", "least": least, "most": MAX_WAIT}
            args = {"folder": folder, "run_id": run_id, "offset": reader.offset, "newest": POLL_BYTES, "wait": wait}
            if not (chunk := _read(action, screen, args, policy)):
                return None
            status, state = chunk["status"], chunk["status"]["state"]
            over = not status["supervised"] or state["ending"] is not None
            last = over or (detach and bool(state["attempt"] or state.get("waiting_for")))
            # A shell line may go on after a worker's failure, and then the summary does not state it.
            noise = noise or NoiseFilter(hide_exits=state["run"]["launcher"] != "command")
            screen.show([line.text for line in noise.apply(reader.lines(chunk, last))], reader.open_lines())
            if last:
                return status


def follow_batch(action: NodeAction, folder: str, run_id: str, policy: RunPolicy, detach: bool) -> NodeStatus | None:
    """As `follow`, from a login node and through all allocations. With `detach`, a job is left in the queue."""
    followed = -1
    while status := wait_for_allocation(action, folder, run_id, policy, followed, detach):
        if not (head := new_head(status, followed)):
            return status
        followed = head["state"]["allocation"]
        if not follow(action, head["folder"], run_id, policy, detach, head["state"]["allocation_log_start"]):
            return None
        if detach:
            chunk = _read(action, Screen(action), _status_request(folder, run_id), policy)
            return chunk["status"] if chunk else None
    return None


def new_head(batch: NodeStatus, followed: int) -> NodeStatus | None:
    """The status of node 0, if its allocation is a later one than `followed`."""
    heads = (member for member in batch["members"] if member["state"]["summary"])
    return next((head for head in heads if head["state"].get("allocation", 0) > followed), None)


def wait_for_allocation(
    action: NodeAction, folder: str, run_id: str, policy: RunPolicy, followed: int, detach: bool = False
) -> NodeStatus | None:
    """Return the batch folder's status once it has a `new_head`, or the run is over. Meanwhile, say why it waits."""
    wait = {"until": "allocated", "least": 0, "most": MAX_WAIT}
    screen, printed = Screen(action), None
    while chunk := _read(action, screen, {**_status_request(folder, run_id), "wait": wait}, policy):
        status = chunk["status"]
        job = not_none(status["slurm"])
        waiting = job["state"] == "PENDING" and job["reason"]
        if new_head(status, followed) or not status["supervised"] or (detach and waiting):
            return status
        description = describe(job)
        if waiting and description != printed:
            screen.show([f"Slurm's {description}"])
            printed = description
    return None


def _status_request(folder: str, run_id: str) -> dict[str, Any]:
    return {"folder": folder, "run_id": run_id, "offset": 0, "newest": 1}


def _read(action: NodeAction, screen: Screen, args: dict[str, Any], policy: RunPolicy) -> OutputChunk | None:
    began, warned = time.monotonic(), False
    while time.monotonic() - began < policy["peer_timeout"] + MAX_WAIT:
        action.end_if_orphaned()
        try:
            return action.call("run_output", args, timeout=MAX_WAIT + 30)["chunk"]
        except Unreachable as error:
            if not warned:
                screen.show([f"{action.host} does not answer ({error}) Trying again; the job does not depend on this."])
            warned = True
            time.sleep(1)
    return None
