"""Run a `run_once` step only once, even where ansible-core starts it on every host.

The roles template `run_once` so that it is true on the first host that the user's `when:` does not skip. ansible-core
2.19 evaluates it for each host in turn. ansible-core 2.22 keeps the first host's value, so if that host is skipped, the
step starts on all the others. Then the first worker to take a lock runs it, and the rest return its result.
"""

import functools
import pickle
from collections.abc import Callable
from typing import Any

from ansible.plugins.action import ActionBase

from ...module_utils.common.files import locked
from .play_state import temp_path

Run = Callable[..., dict[str, Any]]


def enforce_run_once(run: Run) -> Run:
    """Decorate an action plugin's `run` method."""

    @functools.wraps(run)
    def wrapper(action: ActionBase, tmp: None = None, task_vars: dict[str, Any] | None = None) -> dict[str, Any]:
        task = action._task
        if task.run_once or "run_once" not in (task.get_ds() or {}):
            return run(action, tmp, task_vars)
        task.run_once = True
        batch = (task_vars or {})["ansible_play_batch"][0]  # under `serial`, each batch runs the same task
        saved = temp_path(f"run-once-{task._uuid}@{batch}")
        with locked(temp_path(f"run-once-{task._uuid}.lock")):
            if saved.exists():
                return pickle.loads(saved.read_bytes())
            saved.write_bytes(pickle.dumps({"failed": True, "msg": "This step failed on another host."}))
            result = run(action, tmp, task_vars)
            saved.write_bytes(pickle.dumps(result))
            return result

    return wrapper
