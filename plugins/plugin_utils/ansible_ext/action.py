"""The base class of Muster's action plugins: dispatch steps, read settings, and call nodes."""

import base64
import contextlib
import copy
import functools
import json
import os
import re
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

from ansible import constants
from ansible.errors import AnsibleConnectionFailure, AnsiblePromptInterrupt, AnsiblePromptNoninteractive
from ansible.plugins.action import ActionBase
from ansible.utils.display import Display

from ...module_utils.common.errors import MusterError
from ...module_utils.common.home import LIBRARIES, READY
from ...module_utils.common.names import listed
from ...module_utils.operations.dispatch import CALLS
from ..config.settings import Settings, read_settings
from . import node_bundle, worker_exit
from .connections import open_connection
from .front_end import as_option
from .play_state import PlayState, temp_path
from .progress import Progress, erase_bar
from .run_once import enforce_run_once
from .stdout import flush_each_line
from .variable_sources import check_extra_variables, name_warnings

Result = dict[str, Any]

# Without these, a call to a node that has been unplugged waits for ever on the shared SSH connection.
KEEP_ALIVE = "-o ServerAliveInterval=5 -o ServerAliveCountMax=6"

HIDDEN = "The reason is hidden, because the task has no_log."

# For a call that does nothing slow.
CALL_TIMEOUT = 60

# The most bytes of a file that one call carries.
CHUNK_BYTES = 8 << 20

flush_each_line()  # Ansible imports this module in the process that prints


class Unreachable(MusterError):
    """The node did not answer."""


class AlreadyReported(MusterError):
    """The step has printed this failure in full, so the `brief` callback adds nothing."""


class PlayFailure(MusterError):
    """One host's step has failed at work that it did for all hosts, so the failure is not put down to that host."""


class NodeAction(ActionBase):
    """An action whose `step` argument names one of its `step_*` methods.

    A step returns the task's result or raises MusterError. Steps that run for each host store what they learn in
    `state`, and a `run_once` step then judges all hosts together. `play_state` says how to declare it.
    """

    _VALID_ARGS = frozenset({"step"})
    _supports_check_mode = True

    state = PlayState()
    FIRST_STEP: ClassVar[str | None] = None  # it resets `state`; None for an action that has no state

    @enforce_run_once
    def run(self, tmp: None = None, task_vars: dict[str, Any] | None = None) -> Result:
        super().run(tmp, task_vars)
        self.variables: dict[str, Any] = task_vars or {}
        self.host = str(self._task.delegate_to or self.variables["inventory_hostname"])
        self._facts: dict[str, Any] = {}
        self._parent = os.getppid()
        worker_exit.handle_signals()
        self._is_first_to_join = False
        step = self._task.args["step"]
        result: Result = {"failed": True}  # stands if an error of Ansible's passes through
        try:
            self._open_state(step)
            if self._task.get_play().strategy.endswith(("free", "host_pinned")):
                raise MusterError("Muster's roles need all nodes to keep in step. Give this play `strategy: linear`.")
            result = getattr(self, f"step_{step}")()
        except MusterError as error:
            # Ansible prints the message of a failure even under no_log, and ours may quote the job's output.
            result["msg"] = HIDDEN if self._task.no_log else str(error)
            # For the `brief` callback, which names the host only if the failure is one host's.
            scope = "play" if self._task.run_once or isinstance(error, PlayFailure) else "host"
            result["muster_error"] = "reported" if isinstance(error, AlreadyReported) else scope
        finally:
            if result.get("failed") and self.FIRST_STEP:
                self.state.leave(str(self.variables["inventory_hostname"]))
            with contextlib.suppress(AnsibleConnectionFailure):
                self._remove_tmp_path(self._connection._shell.tmpdir)
        if step == self.FIRST_STEP:
            result["joined"] = True
        if self._facts and not self._task.run_once:
            result["ansible_facts"] = self._facts  # the interpreter, so that later tasks need not discover it again
        return result

    def step_join(self) -> Result:
        """The first step of a role that has nothing to do on each host before its first `run_once` step."""
        return {}

    def _open_state(self, step: str) -> None:
        host, all_hosts = str(self.variables["inventory_hostname"]), self._names("ansible_play_hosts_all")
        if step == self.FIRST_STEP:
            self._is_first_to_join = self.state.join(host, self._task._uuid, all_hosts, self.other_batches)
            if self._is_first_to_join:
                # From the task's source, since the type of `Task.register` differs between releases.
                self.state.register = str(self._task.get_ds().get("register", ""))
        elif self.FIRST_STEP:
            self.state.resume(host, all_hosts)
            if self._task.run_once:
                self._raise_refusals()

    @contextlib.contextmanager
    def refusing_once(self) -> Iterator[None]:
        """Leave a MusterError for the next `run_once` step to raise, so that it is not printed for every host."""
        try:
            yield
        except MusterError as error:
            self.state.refusals[self.host] = str(error)

    def _raise_refusals(self) -> None:
        hosts_by_message: dict[str, list[str]] = {}
        for host, message in self.state.refusals.all().items():
            hosts_by_message.setdefault(message, []).append(host)
        lines = [
            message if hosts == self.hosts else f"{listed(hosts)}: {message}"
            for message, hosts in hosts_by_message.items()
        ]
        if lines:
            raise MusterError("\n".join(lines[:10]))

    @property
    def check_mode(self) -> bool:
        return bool(self._task.check_mode)

    @property
    def hosts(self) -> list[str]:
        """The hosts that run this role and have not failed. The list is complete only after the first step."""
        return self.state.members if self.FIRST_STEP else self._names("ansible_play_batch")

    @property
    def other_batches(self) -> list[str]:
        """The hosts that `serial` has already run, or holds back."""
        batch = set(self._names("ansible_play_batch"))
        return [host for host in self._names("ansible_play_hosts") if host not in batch]

    @property
    def failed_hosts(self) -> list[str]:
        """The hosts that have left the play at an error, in this role or before it."""
        alive = {*self._names("ansible_play_hosts"), *self.hosts}
        return [host for host in self._names("ansible_play_hosts_all") if not (host in alive or self._skipped(host))]

    def _skipped(self, host: str) -> bool:
        """Whether `when:` skipped the role's first task on the host."""
        register = self.FIRST_STEP and self.state.register
        return bool(register and self.variables["hostvars"][host].get(register, {}).get("skipped"))

    def _names(self, variable: str) -> list[str]:
        return [str(name) for name in self.variables[variable]]

    def settings(self, *roles: str) -> Settings:
        if "playbook_dir" in self.variables:  # a copy from `for_host` has too few variables to judge by
            check_extra_variables(self.variables)
            if self._task.run_once or self._is_first_to_join:  # one host is enough, and the search is slow
                self.warn_of_typos(*roles)
        return read_settings(roles, self.variables, self._templar.template)

    def warn_of_typos(self, *roles: str) -> None:
        for warning in name_warnings(roles, self.variables):
            self.warn(warning)

    def variable(self, name: str) -> Any:
        return self._templar.template(self.variables.get(name))

    def given(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: self.variable(name) for name in names if name in self.variables}

    def home_args(self, settings: Settings) -> dict[str, Any]:
        return {"home": settings["muster_home"], "scratch": settings["muster_scratch"], "node": self.host}

    def say(self, text: str, color: str | None = None) -> None:
        """Print at once. This bypasses the callbacks, which would apply no_log."""
        if not self._task.no_log:
            erase_bar()
            Display().display(text, color=color)

    def draw(self, text: str) -> None:
        """Write to the terminal without a newline, as for a progress bar."""
        if not self._task.no_log:
            Display().display(text, newline=False, screen_only=True)

    def progress(
        self, what: str, total_bytes: int = 0, measure: Callable[[], int] | None = None
    ) -> contextlib.AbstractContextManager[None]:
        """Show the progress of the block if it is slow, added up over the hosts that give the same `what`."""
        if self._task.no_log:
            return contextlib.nullcontext()
        return Progress(self._task._uuid, self.host, what, total_bytes, measure).shown()

    def warn(self, text: str) -> None:
        erase_bar()
        Display().warning(text)

    def warn_at_once(self, text: str) -> None:
        """Ansible holds a task's warnings back until the task ends."""
        if self._task.no_log:
            NodeAction.warn(self, text)
        else:
            self.say(f"[WARNING]: {text}", constants.COLOR_WARN)

    def confirm(self, question: str, variable: str) -> None:
        """Return only if the user types yes. For a `run_once` step, after it has shown what would happen."""
        if self._task.no_log:
            self.warn(f"no_log hides what would be changed, so Muster cannot ask. To go ahead, set {variable}=true.")
            raise MusterError("Nothing was changed.")
        try:
            answer = Display().prompt_until(f"{question} Type yes to go ahead: ")
        except (AnsiblePromptNoninteractive, AnsiblePromptInterrupt):
            answer = b""
        if answer.strip().lower() not in (b"y", b"yes"):
            raise MusterError(f"Nothing was changed. To go ahead without being asked, add {as_option(variable)}.")

    def end_if_orphaned(self) -> None:
        """For steps that wait: Ansible's workers outlive a controller that was killed."""
        if os.getppid() != self._parent:
            worker_exit.end_worker()

    def for_host(self, host: str) -> "NodeAction":
        """A copy of this action that calls another host, over a connection of its own and with the same `become`."""
        host_vars = self.variables["hostvars"][host]
        other = copy.copy(self)
        other.host = host
        other.variables = {name: host_vars[name] for name in host_vars if name.startswith(("ansible_", "muster_"))}
        other.variables["inventory_hostname"] = host
        other._templar = self._templar.copy_with_new_env(available_variables=other.variables)
        other._connection = open_connection(other._templar)
        if self._connection.become:
            other._connection.set_become_plugin(self._connection.become)
        return other

    def shell(self, command: str) -> Result:
        """Run a shell line on the host, without Python. The result has `rc`, `stdout_lines` and `stderr`."""
        self._tune_connection(secret=False)
        with self._traced("shell"):
            result: Result = self._low_level_execute_command(command)
        return result

    def received_bytes(self) -> Callable[[], int]:
        """A function for `progress`: what the host's busiest interface has received since the function's first call."""
        at_first: dict[str, int] = {}

        @functools.lru_cache(maxsize=1)
        def ask(period: int) -> int:
            with contextlib.suppress(AnsibleConnectionFailure):
                table = self._connection.exec_command("cat /proc/net/dev", sudoable=False)[1].decode(errors="replace")
                counts = {
                    name: int(count) for name, count in re.findall(r"(?m)^ *(\S+): *(\d+) ", table) if name != "lo"
                }
                return max((count - at_first.setdefault(name, count) for name, count in counts.items()), default=0)
            return 0

        return lambda: ask(int(time.monotonic() / 2))

    def call(self, module: str, args: dict[str, Any], *, timeout: float = 0, secret: bool = False) -> Result:
        """Run a module, or a function of `CALLS`, on this task's host. With `secret`, no disk sees the arguments."""
        # An inventory source sets this on a node that it lists but that cannot be used yet, with the reason.
        if reason := self.variable("muster_unavailable"):
            raise Unreachable(str(reason))
        self._tune_connection(secret)
        try:
            with self._traced(module), _deadline(timeout):
                return self._call_function(module, args) if module in CALLS else self._call_module(module, args)
        except AnsibleConnectionFailure as error:
            raise Unreachable(" ".join(error.message.split())) from error

    @contextlib.contextmanager
    def _traced(self, name: str) -> Iterator[None]:
        """Print a node call with -vvv. Its arguments, result and error are left out, since they may hold secrets."""
        began, outcome = time.monotonic(), "interrupted"
        try:
            yield
            outcome = "ok"
        except Exception as error:
            outcome = "unreachable" if isinstance(error, AnsibleConnectionFailure) else "failed"
            raise
        finally:
            if not self._task.no_log:
                Display().vvv(f"muster call {name}: {outcome} in {time.monotonic() - began:.2f} s", host=self.host)

    def _call_function(self, name: str, args: dict[str, Any]) -> Result:
        home = args.get("home") or self.settings("common")["muster_home"]
        request = {"name": name, "args": args, "ready": f"{home}/{LIBRARIES}/{node_bundle.VERSION}/{READY}"}
        call = {"request": base64.b64encode(json.dumps(request).encode()).decode()}
        lacking = temp_path(f"lacks-code@{self.host}")
        if not lacking.exists() and "lacks_code" not in (result := self._call_module("node_call", call)):
            return result
        result = self._call_module("node_call", {**call, "code": node_bundle.packed()})
        if result["has_code"]:
            lacking.unlink(missing_ok=True)
        else:
            lacking.touch()
        return result

    def _call_module(self, module: str, args: dict[str, Any]) -> Result:
        name = module if "." in module else f"muster.cluster.{module}"
        result: Result = self._execute_module(name, args, task_vars=self.variables)
        self._facts.update(result.pop("ansible_facts", {}))
        if result.get("failed"):
            raise MusterError(
                f"{result.get('msg', '')} {result.get('module_stderr') or result.get('stderr', '')}".strip()
            )
        result.pop("invocation", None)
        return result

    def _remote_expand_user(self, path: str, sudoable: bool = True, pathsep: str | None = None) -> str:
        """Leave `~` to `mkdir`'s shell: a login banner without a final newline corrupts Ansible's expansion."""
        return path if path.startswith("~/") and not sudoable else super()._remote_expand_user(path, sudoable, pathsep)

    def _tune_connection(self, secret: bool) -> None:
        """Turn on pipelining and SSH keep-alives, so that users need no ansible.cfg."""
        connection = self._connection
        # Some sudo set-ups need a terminal, which rules out pipelining, so under `become` the user's setting stands.
        if connection.has_option("pipelining") and (secret or not connection.become):
            connection.set_option("pipelining", True)
        if secret and not self._is_pipelining_enabled("new"):
            raise MusterError(
                "launch_secrets needs pipelining, or Ansible would write the secrets to a file on the node. "
                "Use the ssh connection without -t, and unset ANSIBLE_KEEP_REMOTE_FILES."
            )
        if connection.transport == "ssh" and KEEP_ALIVE not in (given := connection.get_option("ssh_common_args")):
            connection.set_option("ssh_common_args", f"{given} {KEEP_ALIVE}")
        if constants.config.get_config_value("INTERPRETER_PYTHON", variables=self.variables) == "auto":
            self.variables["ansible_python_interpreter"] = "auto_silent"  # any Python from 3.9 on will do


@contextlib.contextmanager
def _deadline(seconds: float) -> Iterator[None]:
    """Limit the time of one call. A task's `timeout:` uses the same timer, so that is put back afterwards."""
    task_timeout = signal.getitimer(signal.ITIMER_REAL)[0]
    if not seconds or 0 < task_timeout <= seconds:
        yield
        return

    def expire(*_: object) -> None:
        raise AnsibleConnectionFailure(f"No answer within {seconds:g} s.")

    began = time.monotonic()
    signal.setitimer(signal.ITIMER_REAL, seconds)
    task_handler = signal.signal(signal.SIGALRM, expire)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, task_handler)
        if task_timeout:
            signal.setitimer(signal.ITIMER_REAL, max(0.001, task_timeout - (time.monotonic() - began)))
