"""Typed state that one step of a role leaves for the next.

Ansible runs each task of each host in a process of its own. Registered variables could carry these values, but they
are copied to every host, templated on each read and printed with -v. So the values are pickled into a private folder
inside Ansible's temporary one, which is removed when the playbook ends.

A role declares its values, and its action names them and the step that resets them:

    class HealthState(PlayState):
        report = Shared[Report]()  # state.report = ..., state.report
        facts = PerHost[Facts]()  # state.facts[host] = ..., state.facts.get(host), state.facts.all()

    class ActionModule(NodeAction):
        state = HealthState()
        FIRST_STEP = "probe"

The first step runs on each host, and the hosts that run it are the role's members. A role that has no such step of its
own starts with `step: join`. Reading returns a copy, so assign a value again after changing it.

With `run_once: true`, Ansible skips a step for all hosts if the user's `when:` skips the first one. So the first task
has `register: __health`, and a step that judges all hosts has `run_once: "{{ __health.joined is defined }}"`, which
runs it on the first member. Do not register such a step: a skipped host's result may replace the real one.
"""

import pickle
import shutil
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Generic, TypeVar
from urllib.parse import quote

from ansible import constants

from ...module_utils.common.errors import MusterError
from ...module_utils.common.files import locked

T = TypeVar("T")


def temp_path(name: str) -> Path:
    """A private path on the controller that all tasks of this playbook share."""
    folder = Path(constants.DEFAULT_LOCAL_TMP, "muster")
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder / quote(name, safe="@")


def _missing(what: str) -> MusterError:
    return MusterError(
        f"An earlier task of this role failed or was skipped ({what} is missing). If it failed, see its error. "
        "Muster's roles must run from their first task, which --list-tasks shows, and a `when:` must not change "
        "during the role."
    )


def _load(path: Path, what: str) -> Any:
    try:
        return pickle.loads(path.read_bytes())
    except FileNotFoundError:
        raise _missing(what) from None


class _Field:
    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name


class Shared(_Field, Generic[T]):
    """Declare one value for the whole role."""

    def __get__(self, state: "PlayState", owner: type) -> T:
        value: T = _load(state.path(self._name), f"the value '{self._name}'")
        return value

    def __set__(self, state: "PlayState", value: T) -> None:
        state.path(self._name).write_bytes(pickle.dumps(value))


class HostValues(Generic[T]):
    """The values of one `PerHost` field, by host."""

    def __init__(self, state: "PlayState", name: str) -> None:
        self._state = state
        self._name = name

    def __contains__(self, host: str) -> bool:
        return self._state.path(self._name, host).exists()

    def __getitem__(self, host: str) -> T:
        value: T = _load(self._state.path(self._name, host), f"the value '{self._name}' of {host}")
        return value

    def __setitem__(self, host: str, value: T) -> None:
        self._state.path(self._name, host).write_bytes(pickle.dumps(value))

    def get(self, host: str) -> T | None:
        return self[host] if host in self else None  # noqa: SIM401 (this is get)

    def discard(self, host: str) -> None:
        self._state.path(self._name, host).unlink(missing_ok=True)

    def all(self) -> dict[str, T]:
        """The value of each member that has one, in the play's order."""
        return {host: self[host] for host in self._state.members if host in self}


class PerHost(_Field, Generic[T]):
    """Declare a value that each host may have."""

    def __get__(self, state: "PlayState", owner: type) -> HostValues[T]:
        return HostValues(state, self._name)


class PlayState:
    """The values of one use of a role. `NodeAction` calls `join` or `resume` before each step."""

    refusals = PerHost[str]()  # see NodeAction.refusing_once
    register = Shared[str]()  # the variable in which the first task is registered, if any
    _joined = PerHost[bool]()
    _first_task = Shared[str]()

    def join(self, host: str, task_id: str, all_hosts: Sequence[str], other_batches: Iterable[str]) -> bool:
        """Make the host a member. The first host to arrive resets the state, and gets True.

        Under `serial` each batch runs the same task again, so a member from another batch also calls for a reset.
        """
        self._all_hosts = all_hosts
        with self.lock():
            is_stale = not self.has("_first_task") or self._first_task != task_id
            is_first = is_stale or any(other in self._joined for other in other_batches)
            if is_first:
                shutil.rmtree(self._folder, ignore_errors=True)
                self._folder.mkdir()
                self._first_task = task_id
            self._joined[host] = True
        return is_first

    def resume(self, host: str, all_hosts: Sequence[str]) -> None:
        self._all_hosts = all_hosts
        if host not in self._joined:
            raise _missing(f"the state of {host}")

    def leave(self, host: str) -> None:
        self._joined.discard(host)

    @property
    def members(self) -> list[str]:
        """The hosts that ran the role's first step and have not failed since, in the play's order.

        Ansible's own list will not do: after a `run_once` task has failed and been rescued, it lacks hosts that go on.
        """
        return [host for host in self._all_hosts if host in self._joined]

    def has(self, field: str) -> bool:
        """Whether the `Shared` field of this name is set."""
        return self.path(field).exists()

    def path(self, name: str, host: str = "") -> Path:
        """A file that is removed when the state is reset."""
        return self._folder / f"{name}@{quote(host, safe='')}"

    def lock(self) -> AbstractContextManager[None]:
        """Keep the other hosts of this step waiting."""
        return locked(temp_path(f"{type(self).__name__}.lock"))

    @property
    def _folder(self) -> Path:
        return temp_path(type(self).__name__)
