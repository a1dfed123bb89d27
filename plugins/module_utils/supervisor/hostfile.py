"""Tell a job that starts its own ranks, as mpirun does, who its nodes are and how to start a process on them."""

from __future__ import annotations

import hmac
import shlex
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from ..common.files import write_atomic
from ..common.ports import listen
from ..common.run_model import SupervisorSpec

AGENT = "muster-shell"


class HostEntry(NamedTuple):
    address: str
    interface: str
    workers: int
    shell_port: int | None


def shell_token(spec: SupervisorSpec) -> str:
    """The job sees this one, and it must not open the supervisors' ports."""
    return hmac.new(spec["token"].encode(), b"shell", "sha256").hexdigest()


def host_names(hosts: list[HostEntry]) -> list[str]:
    """Open MPI takes neither an IPv6 address for a host, nor one address for two."""
    uses = Counter(host.address for host in hosts)
    return [
        host.address if uses[host.address] == 1 and ":" not in host.address else f"muster-node-{rank}"
        for rank, host in enumerate(hosts)
    ]


class HostfileWriter:
    def __init__(self, spec: SupervisorSpec, folder: Path) -> None:
        self._spec, self._folder = spec, folder
        # Opened here and served by the job, so that it is there before any node's command starts.
        self._door = listen(spec["address"]) if spec["run"]["mpi"] else None

    @property
    def descriptors(self) -> list[int]:
        return [self._door.fileno()] if self._door else []

    def describe(self) -> HostEntry:
        spec = self._spec
        port = self._door.getsockname()[1] if self._door else None
        return HostEntry(spec["address"], spec["interface"], spec["workers"], port)

    def write(self, hosts: list[HostEntry]) -> dict[str, str]:
        """The files for one attempt, since a spare changes them. Returns the variables that go with them."""
        named = list(zip(host_names(hosts), hosts))
        write_atomic(self._folder / "hostfile", "".join(f"{name} slots={host.workers}\n" for name, host in named))
        rows = (f"{name} {host.address} {host.interface} {host.shell_port or '-'}\n" for name, host in named)
        write_atomic(self._folder / "hosts", "".join(rows))
        if not self._door:
            return {}
        module = shlex.join([sys.executable, "-E", "-S", "-m", f"{__package__.partition('.')[0]}.supervisor.mpi_shell"])
        script = f'#!/bin/sh\ncd {shlex.quote(str(Path.cwd()))} && exec {module} "$@"\n'
        write_atomic(self._folder / "bin" / AGENT, script, 0o700)
        return {
            "MUSTER_SHELL_SOCKET": str(self._door.fileno()),
            "MUSTER_SHELL_HOSTS": str(self._folder / "hosts"),
            "MUSTER_SHELL_TOKEN": shell_token(self._spec),
        }
