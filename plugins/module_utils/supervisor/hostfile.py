"""Write the MPI hostfile of a job or a benchmark, and set mpirun up to start its daemons through muster-shell."""

from __future__ import annotations

import hmac
import shlex
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from ..common.files import write_atomic
from ..common.ports import listen

SHELL = "muster-shell"


class HostEntry(NamedTuple):
    address: str
    interface: str
    workers: int
    shell_port: int | None


def shell_token(token: str) -> str:
    """Derive the token for muster-shell. The job can read it, so it must not be valid on the supervisors' ports."""
    return hmac.new(token.encode(), b"shell", "sha256").hexdigest()


def host_names(hosts: list[HostEntry]) -> list[str]:
    """Open MPI accepts neither an IPv6 address as a host name, nor one address for two hosts."""
    uses = Counter(host.address for host in hosts)
    return [
        host.address if uses[host.address] == 1 and ":" not in host.address else f"muster-node-{rank}"
        for rank, host in enumerate(hosts)
    ]


class HostfileWriter:
    """Without a `token`, there is a hostfile but no muster-shell."""

    def __init__(self, folder: Path, address: str, interface: str, workers: int, token: str | None) -> None:
        self._folder, self._token = folder, token
        # `muster-shell --serve` inherits this socket. Opening it here makes it listen before any mpirun can start.
        self._listener = listen(address) if token else None
        port = self._listener.getsockname()[1] if self._listener else None
        self._entry = HostEntry(address=address, interface=interface, workers=workers, shell_port=port)

    @property
    def descriptors(self) -> list[int]:
        return [self._listener.fileno()] if self._listener else []

    def describe(self) -> HostEntry:
        return self._entry

    def close(self) -> None:
        if self._listener:
            self._listener.close()

    def write(self, hosts: list[HostEntry]) -> dict[str, str]:
        """Write `hostfile`, `hosts` and `bin/muster-shell`. Returns the environment for mpirun and for the shell."""
        named = list(zip(host_names(hosts), hosts))
        write_atomic(self._folder / "hostfile", "".join(f"{name} slots={host.workers}\n" for name, host in named))
        rows = (f"{name} {host.address} {host.interface} {host.shell_port or '-'}\n" for name, host in named)
        write_atomic(self._folder / "hosts", "".join(rows))
        if not (self._listener and self._token):
            return {}
        module = shlex.join([sys.executable, "-E", "-S", "-m", f"{__package__}.mpi_shell"])
        script = f'#!/bin/sh\ncd {shlex.quote(str(Path.cwd()))} && exec {module} "$@"\n'
        write_atomic(self._folder / "bin" / SHELL, script, 0o700)
        interfaces = ",".join(sorted({host.interface for host in hosts}))
        return {
            "MUSTER_SHELL_SOCKET": str(self._listener.fileno()),
            "MUSTER_SHELL_HOSTS": str(self._folder / "hosts"),
            "MUSTER_SHELL_TOKEN": self._token,
            "OMPI_MCA_plm_rsh_agent": SHELL,
            "OMPI_MCA_plm_rsh_no_tree_spawn": "1",
            "OMPI_MCA_routed": "direct",
            "OMPI_MCA_oob_tcp_if_include": interfaces,
            "OMPI_MCA_btl_tcp_if_include": interfaces,
            "PRTE_MCA_plm_ssh_agent": SHELL,  # Open MPI 5
            "PRTE_MCA_plm_ssh_no_tree_spawn": "1",
        }
