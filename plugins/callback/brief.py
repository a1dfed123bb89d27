"""The stdout callback that leaves out Ansible's headings and results for Muster's own plays and tasks."""

DOCUMENTATION = """
name: brief
type: stdout
short_description: Print only what Muster has to say, and other tasks as usual
description:
  - Muster's tasks print their own lines, so this callback leaves out their headings, results and the recap.
  - A failure of one of them is stated once, however many hosts have it.
  - Other plays and tasks print as with the C(default) callback. With C(-v), Muster's do too.
author: The Muster maintainers (!UNKNOWN)
extends_documentation_fragment:
  - ansible.builtin.default_callback
  - ansible.builtin.result_format_callback
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ansible import constants
from ansible.plugins.callback.default import CallbackModule as DefaultCallback
from ansible.utils.display import Display

from ..module_utils.common.names import listed

PLAYBOOKS = (Path(__file__).parents[2] / "playbooks").resolve()


def _for_other_tasks(method: Callable[..., None]) -> Callable[..., None]:
    """Wrap a method of the default callback, so that it prints only the warnings of Muster's tasks."""

    def wrapper(self: "CallbackModule", result: Any) -> None:
        if self.is_quiet(result.task):
            self._handle_warnings(result.result)
        else:
            method(self, result)

    return wrapper


class CallbackModule(DefaultCallback):
    CALLBACK_NAME = "muster.cluster.brief"

    def __init__(self) -> None:
        super().__init__()
        self._in_our_play = False
        self._saw_other_plays = False
        self._hosts_by_failure: dict[str, list[str]] = {}  # of the current task

    def is_quiet(self, task: Any) -> bool:
        return self._in_our_play or (task.get_name().startswith("muster.cluster.") and not Display().verbosity)

    def v2_playbook_on_play_start(self, play: Any) -> None:
        self._name_repeats()
        folder = Path(play.get_path().rpartition(":")[0]).resolve().parent
        self._in_our_play = folder == PLAYBOOKS and not Display().verbosity
        if self._in_our_play:
            self._play = play  # the default callback needs it to print a failure
        else:
            self._saw_other_plays = True
            super().v2_playbook_on_play_start(play)

    def v2_playbook_on_task_start(self, task: Any, is_conditional: bool) -> None:
        self._name_repeats()
        if self.is_quiet(task):
            self._last_task_name = None  # or a failure would get the heading of an earlier task
        else:
            super().v2_playbook_on_task_start(task, is_conditional)

    def v2_runner_on_failed(self, result: Any, ignore_errors: bool = False) -> None:
        kind = result.result.get("muster_error")  # see NodeAction.run; a bug or a module's failure has none
        if not (kind and self.is_quiet(result.task)):
            super().v2_runner_on_failed(result, ignore_errors)
            return
        self._handle_warnings(result.result)
        message, host = result.result["msg"], result.host.get_name()
        hosts = self._hosts_by_failure.setdefault(message, [])
        if kind != "reported" and not hosts:
            _error(message if kind == "play" or message.startswith(host) else f"{host}: {message}")
        hosts.append(host)

    def _name_repeats(self) -> None:
        for hosts in self._hosts_by_failure.values():
            if hosts[1:]:
                _error(f"{listed(hosts[1:])} failed in the same way as {hosts[0]}.")
        self._hosts_by_failure.clear()

    v2_runner_on_ok = _for_other_tasks(DefaultCallback.v2_runner_on_ok)
    v2_runner_on_skipped = _for_other_tasks(DefaultCallback.v2_runner_on_skipped)
    v2_runner_item_on_ok = _for_other_tasks(DefaultCallback.v2_runner_item_on_ok)
    v2_runner_item_on_skipped = _for_other_tasks(DefaultCallback.v2_runner_item_on_skipped)

    def v2_playbook_on_include(self, included_file: Any) -> None:
        if not self._in_our_play:
            super().v2_playbook_on_include(included_file)

    def v2_playbook_on_no_hosts_remaining(self) -> None:
        self._name_repeats()
        if not self._in_our_play:
            super().v2_playbook_on_no_hosts_remaining()

    def v2_playbook_on_stats(self, stats: Any) -> None:
        self._name_repeats()
        if self._saw_other_plays:
            super().v2_playbook_on_stats(stats)


def _error(text: str) -> None:
    Display().display(text, color=constants.COLOR_ERROR, stderr=True)
