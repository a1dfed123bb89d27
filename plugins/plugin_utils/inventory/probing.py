"""Probes many hosts at once, through Ansible's own connection plugins.

A play then finds the SSH connections open and shares them. Each host gets a process, as in a play: connection plugins
are not made for threads, and only a process can be ended when its host hangs.
"""

import contextlib
import multiprocessing
import os
import shlex
import signal
import time
from collections import defaultdict, deque
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from ansible.errors import AnsibleError
from ansible.template import Templar

from ...module_utils.probe.facts import Facts
from ..ansible_ext.action import KEEP_ALIVE
from ..ansible_ext.connections import open_connection
from ..text.names import listed
from . import payload

AT_ONCE = 64
REFUSED = "the login was refused"

# What ssh or the shell says, what that means, and what to do. The first match counts.
CAUSES = (
    (
        "IDENTIFICATION HAS CHANGED",
        "the host key is not the expected one",
        "If the node was rebuilt, remove its line from the known_hosts file, which -vvv shows. If not, do not log in.",
    ),
    (
        "Host key verification failed",
        "the host key is not known",
        "Log in once with ssh to accept it, or set `ssh_args: -o StrictHostKeyChecking=accept-new`.",
    ),
    ("Permission denied (", REFUSED, None),
    ("Could not resolve hostname", "the name does not resolve", "Check its spelling, or set ansible_host."),
    ("no Python 3.9", "there is no Python 3.9 or later", "Install one, or set ansible_python_interpreter."),
    ("Connection refused", "the SSH port is closed", None),
    ("timed out", "the connection timed out", None),
    ("No route to host", "there is no route", None),
)


@dataclass(frozen=True)
class _Child:
    host: str
    process: BaseProcess
    deadline: float


def probe_hosts(hosts: dict[str, Templar], timeout: float) -> tuple[dict[str, Facts], dict[str, str]]:
    """The facts of the hosts that answered, and the errors of the rest. Each templar holds a host's variables."""
    payload.script()  # built once, before the forks
    waiting = deque(hosts)
    running: dict[Connection, _Child] = {}
    answers: dict[str, Facts | str] = {}
    try:
        while waiting or running:
            while waiting and len(running) < AT_ONCE:
                host = waiting.popleft()
                reader, writer = multiprocessing.Pipe(duplex=False)
                process = multiprocessing.get_context("fork").Process(target=_work, args=(hosts[host], writer))
                process.start()
                writer.close()
                running[reader] = _Child(host, process, time.monotonic() + timeout)
            ready = wait(list(running), min(child.deadline for child in running.values()) - time.monotonic())
            for reader, child in list(running.items()):
                if reader in ready:
                    answers[child.host] = _receive(reader)
                    child.process.join()
                elif time.monotonic() > child.deadline and not reader.poll():
                    answers[child.host] = f"no facts came within {timeout:g} s (probe_timeout)"
                    _end(child.process)
                else:
                    continue
                reader.close()
                del running[reader]
    finally:
        for child in running.values():
            _end(child.process)
    facts = {host: answer for host in hosts if not isinstance(answer := answers[host], str)}
    return facts, {host: answer for host in hosts if isinstance(answer := answers[host], str)}


def explain(errors: dict[str, str], no_answer: str, key_refused: str) -> list[str]:
    """One warning per cause. The provider gives the advice where it knows better."""
    alike = defaultdict(list)
    for host, error in errors.items():
        last_line = (error.strip().splitlines() or ["it printed nothing"])[-1].rstrip(".")
        cause, advice = next(((cause, advice) for sign, cause, advice in CAUSES if sign in error), (last_line, None))
        alike[cause, advice or (key_refused if cause == REFUSED else no_answer)].append(host)
    return [f"Could not probe {listed(hosts)}: {cause}. {advice}" for (cause, advice), hosts in alike.items()]


def _work(templar: Templar, writer: Connection) -> None:
    # A session of its own has no terminal, so ssh fails rather than asks, and can be ended along with its ssh.
    os.setsid()
    try:
        writer.send(_probe(templar))
    except (AnsibleError, OSError, ValueError) as error:
        writer.send(str(error))


def _probe(templar: Templar) -> Facts | str:
    connection = open_connection(templar)
    if connection.transport == "ssh":
        connection.set_option("ssh_common_args", f"{connection.get_option('ssh_common_args')} {KEEP_ALIVE}")
    interpreter = templar.template(templar.available_variables.get("ansible_python_interpreter"))
    command = payload.command(interpreter)
    if connection.has_pipelining:
        _, output, errors = connection.exec_command(command, payload.script(), sudoable=False)
    else:  # such a connection, as podman's, passes no input on
        fed = shlex.join(["/bin/sh", "-c", f'printf %s "$0" | {command}', payload.script().decode()])
        _, output, errors = connection.exec_command(fed, sudoable=False)
    return payload.read_facts(output) or (errors.strip() or output).decode(errors="replace")


def _receive(reader: Connection) -> Facts | str:
    try:
        return reader.recv()
    except EOFError:
        return "its connection plugin crashed"


def _end(process: BaseProcess) -> None:
    if process.pid is None:  # never started
        return
    with contextlib.suppress(ProcessLookupError):  # it may not have its own group yet
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join()
