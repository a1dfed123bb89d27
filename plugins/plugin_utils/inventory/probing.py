"""Probe many hosts in parallel through Ansible's connection plugins, so that a play can reuse the SSH connections.

Each host gets a process, as in a play. Connection plugins are not thread-safe, and a hung process can be killed.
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

from ...module_utils.common.names import listed
from ...module_utils.probe.facts import Facts
from ..ansible_ext.action import KEEP_ALIVE
from ..ansible_ext.connections import open_connection
from . import payload

MAX_PARALLEL = 64
REFUSED = "the login was refused"

# Text from ssh or the shell, the cause that it shows, and the advice. The first match wins.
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


@dataclass(frozen=True)
class _ProbeResult:
    facts: Facts | None = None
    error: str = ""


def probe_hosts(hosts: dict[str, Templar], timeout: float) -> tuple[dict[str, Facts], dict[str, str]]:
    """Return the facts of the hosts that answered, and the others' errors. Each templar holds a host's variables."""
    payload.script()  # built once, before the forks
    waiting = deque(hosts)
    running: dict[Connection, _Child] = {}
    results: dict[str, _ProbeResult] = {}
    try:
        while waiting or running:
            while waiting and len(running) < MAX_PARALLEL:
                host = waiting.popleft()
                reader, writer = multiprocessing.Pipe(duplex=False)
                process = multiprocessing.get_context("fork").Process(target=_run_child, args=(hosts[host], writer))
                process.start()
                writer.close()
                running[reader] = _Child(host, process, time.monotonic() + timeout)
            ready = wait(list(running), min(child.deadline for child in running.values()) - time.monotonic())
            for reader, child in list(running.items()):
                if reader in ready:
                    results[child.host] = _receive(reader)
                    child.process.join()
                elif time.monotonic() > child.deadline and not reader.poll():
                    results[child.host] = _ProbeResult(error=f"no facts came within {timeout:g} s (probe_timeout)")
                    _kill(child.process)
                else:
                    continue
                reader.close()
                del running[reader]
    finally:
        for child in running.values():
            _kill(child.process)
    facts = {host: host_facts for host in hosts if (host_facts := results[host].facts)}
    return facts, {host: results[host].error for host in hosts if host not in facts}


def explain(errors: dict[str, str], unreachable_advice: str, refused_advice: str) -> list[str]:
    """Return one warning for each cause. The provider's advice is used where CAUSES has none."""
    hosts_by_cause = defaultdict(list)
    for host, error in errors.items():
        last_line = (error.strip().splitlines() or ["it printed nothing"])[-1].rstrip(".")
        cause, advice = next(
            ((cause, advice) for pattern, cause, advice in CAUSES if pattern in error), (last_line, None)
        )
        hosts_by_cause[cause, advice or (refused_advice if cause == REFUSED else unreachable_advice)].append(host)
    return [f"Could not probe {listed(hosts)}: {cause}. {advice}" for (cause, advice), hosts in hosts_by_cause.items()]


def _run_child(templar: Templar, writer: Connection) -> None:
    # A new session has no terminal, so ssh fails instead of prompting. It also lets us kill ssh with this process.
    os.setsid()
    try:
        writer.send(_probe(templar))
    except (AnsibleError, OSError, ValueError) as error:
        writer.send(_ProbeResult(error=str(error)))


def _probe(templar: Templar) -> _ProbeResult:
    connection = open_connection(templar)
    if connection.transport == "ssh":
        connection.set_option("ssh_common_args", f"{connection.get_option('ssh_common_args')} {KEEP_ALIVE}")
    interpreter = templar.template(templar.available_variables.get("ansible_python_interpreter"))
    command = payload.command(interpreter)
    if connection.has_pipelining:
        __, output, errors = connection.exec_command(command, payload.script(), sudoable=False)
    else:  # a connection without pipelining, such as podman's, does not forward stdin
        piped = shlex.join(["/bin/sh", "-c", f'printf %s "$0" | {command}', payload.script().decode()])
        __, output, errors = connection.exec_command(piped, sudoable=False)
    if facts := payload.read_facts(output):
        return _ProbeResult(facts=facts)
    return _ProbeResult(error=(errors.strip() or output).decode(errors="replace"))


def _receive(reader: Connection) -> _ProbeResult:
    try:
        return reader.recv()
    except EOFError:
        return _ProbeResult(error="its connection plugin crashed")


def _kill(process: BaseProcess) -> None:
    if process.pid is None:  # never started
        return
    with contextlib.suppress(ProcessLookupError):  # it may not have its own group yet
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join()
