"""The steps of the exec role: run a shell line on a run's nodes, or build the command that opens a shell on one."""

import base64
import contextlib
import shlex
import threading
from collections.abc import Iterator
from pathlib import PurePosixPath

from ansible import constants

from ..module_utils.common.errors import MusterError
from ..module_utils.common.names import listed
from ..module_utils.common.run_model import BATCH
from ..module_utils.operations.user_commands import CommandResult
from ..module_utils.runs.backends.slurm import SCRIPT
from ..plugin_utils.ansible_ext.action import CALL_TIMEOUT, CHUNK_BYTES, KEEP_ALIVE, AlreadyReported, Result
from ..plugin_utils.ansible_ext.connections import connection_of, login_argv
from ..plugin_utils.ansible_ext.front_end import invocation, report_outcome
from ..plugin_utils.ansible_ext.play_state import PerHost, Shared
from ..plugin_utils.config.settings import Settings
from ..plugin_utils.config.typos import check_spelling
from ..plugin_utils.runs.action import RunsAction, RunsState
from ..plugin_utils.shell.folding import fold
from ..plugin_utils.shell.forwarding import PortForward, forward_options, read_forwards
from ..plugin_utils.shell.targets import Target, TargetChoice, choose_targets, container_options

MAX_COMMAND_BYTES = 100_000  # Linux takes 128 KiB for one argument
MAX_TIMEOUT = 10**8
# A node that hangs must not hide the others' output, so what has arrived is shown this often.
SHOW_INTERVAL = 5


class ExecState(RunsState):
    choice = Shared[TargetChoice]()
    targets = PerHost[list[Target]]()
    results = PerHost[dict[str, CommandResult]]()  # by node
    errors = PerHost[str]()  # why the host could not run the command
    shown = Shared[set[str]]()  # the hosts whose results are on the screen


class ActionModule(RunsAction):
    state = ExecState()

    def step_choose(self) -> Result:
        choice = self._choose(self._settings()["exec_nodes"] or [])
        self.state.choice, self.state.shown = choice, set()
        for host in {target.host for target in choice.targets}:
            self.state.targets[host] = [target for target in choice.targets if target.host == host]
        if choice.note:
            self.say(choice.note)
        return {}

    def step_run(self) -> Result:
        targets = self.state.targets.get(self.host)
        if not targets:
            return {}
        with self.refusing_once():
            settings = self._settings()
            if not (settings["exec_command"] or "").strip():
                raise MusterError(
                    "exec_command is not set. Give a shell line, as in -e \"exec_command='nvidia-smi -L'\"."
                )
            if not self.check_mode:
                self._run(targets, settings["exec_command"], settings["exec_timeout"])
        return {"changed": self.host not in self.state.refusals}

    def _run(self, targets: list[Target], line: str, timeout: float | None) -> None:
        try:
            srun_options = self._container_options(targets[0])
            args = {"commands": {target.node: target.argv(line, srun_options) for target in targets}}
            with self.progress("Running the command"), self._showing_other_hosts():
                results = self.call("run_exec", args | {"timeout": timeout})["by_node"]
            with self.state.lock():  # another host may be reading them
                self.state.results[self.host] = results
        except MusterError as error:
            with self.state.lock():
                self.state.errors[self.host] = str(error)

    @contextlib.contextmanager
    def _showing_other_hosts(self) -> Iterator[None]:
        is_done = threading.Event()

        def show() -> None:
            while not is_done.wait(SHOW_INTERVAL):
                self.end_if_orphaned()
                with self.state.lock():
                    if self._show_new_results():
                        answered = self.state.shown | self.state.errors.all().keys()
                        self.say(
                            f"Waiting for {listed(each for each in self.state.targets.all() if each not in answered)}."
                        )

        thread = threading.Thread(target=show, daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_done.set()
            thread.join()

    def _show_new_results(self) -> bool:
        """Returns whether there were any."""
        shown = self.state.shown
        new = {host: results for host, results in self.state.results.all().items() if host not in shown}
        self.state.shown = shown | new.keys()
        in_order = {each.node: new[each.host][each.node] for each in self.state.choice.targets if each.host in new}
        for group in fold(in_order):
            self.say(group.heading, constants.COLOR_ERROR if group.failed else constants.COLOR_OK)
            if group.lines:
                self.say("\n".join(group.lines) + "\n")
        return bool(new)

    def step_report(self) -> Result:
        choice = self.state.choice
        if self.check_mode:
            self.say(f"Would run on {listed(each.node for each in choice.targets)}: {self._settings()['exec_command']}")
            return {}
        self._show_new_results()
        results, errors = self.state.results.all(), self.state.errors.all()
        codes = {
            each.node: results[each.host][each.node]["exit_code"] for each in choice.targets if each.host in results
        }
        if missed := [*choice.unreachable, *(each.node for each in choice.targets if each.node not in codes)]:
            reason = next((f" {host}: {error}" for host, error in errors.items()), "")
            raise MusterError(f"There is no result from {listed(missed)}.{reason}")
        if timed_out := [node for node, code in codes.items() if code is None]:
            raise MusterError(f"The command was ended on {listed(timed_out)}, after exec_timeout.")
        if failed := {node: code for node, code in codes.items() if code}:
            report_outcome(exit_code=max(failed.values()))
            raise AlreadyReported(f"The command failed on {listed(failed)}.")
        return {}

    def step_login(self) -> Result:
        """A play has no terminal to give, so this prints the command line, or hands it to `muster ssh`."""
        settings, typed = self._settings(), invocation()
        forwards, asked = read_forwards(settings["exec_forward"] or []), settings["exec_nodes"] or []
        if len(asked) > 1:
            raise MusterError(f"A shell opens on one node, and exec_nodes names {listed(asked)}.")
        choice = self._choose(asked)
        if not choice.targets:
            raise MusterError(f"No shell can be opened on {listed(choice.unreachable)}.")
        target, has_terminal = choice.targets[0], typed["has_terminal"] if typed else True
        connection, address = connection_of(self.for_host(target.host)), self._address(target)
        srun_options = self._container_options(target) + (["--pty"] if has_terminal else [])
        ssh_options = [
            "-t" if has_terminal else "-T",
            "-o",
            "LogLevel=ERROR",
            *KEEP_ALIVE.split(),
            *forward_options(forwards, address),
        ]
        argv = login_argv(connection, target.argv(settings["exec_command"] or None, srun_options), ssh_options)
        is_local = connection.transport == "local"
        notes = [*filter(None, [choice.note]), *_forward_notes(forwards, target, address, is_local)]
        if typed and not self.check_mode:
            report_outcome(argv=argv, notes=notes)
        else:
            self.say("\n".join([*notes, f"This opens a shell on {target.node}:", shlex.join(argv)]))
        return {}

    def _settings(self) -> Settings:
        check_spelling("exec", self.variables)
        settings = self.settings("exec")
        line = (settings["exec_command"] or "").encode(errors="replace")
        if len(line) > MAX_COMMAND_BYTES or b"\0" in line:
            raise MusterError(f"exec_command must be text of at most {MAX_COMMAND_BYTES} bytes. Put more in a file.")
        if not 0 <= (settings["exec_timeout"] or 0) <= MAX_TIMEOUT:
            raise MusterError(f"exec_timeout must be from 0 to {MAX_TIMEOUT} seconds.")
        return settings

    def _choose(self, asked: list[str]) -> TargetChoice:
        catalog = self.catalog()
        info = catalog.named_or_latest(self.run_name) if catalog.runs or self.run_name else None
        return choose_targets(info, self.hosts, list(catalog.unreachable), asked)

    def _container_options(self, target: Target) -> list[str]:
        """A run under Slurm has one host, so that is this task's."""
        if not (target.slurm_job and target.status):
            return []
        path = PurePosixPath(target.status["folder"]).with_name(BATCH) / SCRIPT
        answer = self.call("run_piece", {"path": str(path), "offset": 0, "size": CHUNK_BYTES}, timeout=CALL_TIMEOUT)
        return container_options(base64.b64decode(answer["data"]).decode(errors="replace"))

    def _address(self, target: Target) -> str:
        """Where the target's ports are, as seen from its host."""
        if not target.slurm_job:
            return "localhost"
        host_vars = self.variables["hostvars"]
        return str(host_vars[target.node].get("ansible_host", target.node) if target.node in host_vars else target.node)


def _forward_notes(forwards: list[PortForward], target: Target, address: str, is_local: bool) -> Iterator[str]:
    for each in forwards:
        if is_local:
            yield f"Port {each.remote} needs no forwarding from here: http://{address}:{each.remote}"
        else:
            yield f"Port {each.remote} of {target.node} is at http://localhost:{each.local} while this runs."
    if forwards and target.slurm_job:
        yield f"{target.host} connects to it, so the server must listen on more than loopback."
