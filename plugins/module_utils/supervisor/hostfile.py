"""Tell a job that starts its own ranks, as mpirun does, who its nodes are and how to start a process on them."""

from __future__ import annotations

import hmac
import shlex
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from ..common.files import write_atomic
from ..common.ports import open_door
from ..common.run_model import Orders

AGENT = "muster-shell"


class Mate(NamedTuple):
    address: str
    interface: str
    workers: int
    shell_port: int | None


def shell_token(orders: Orders) -> str:
    """The job sees this one, and it must not open the supervisors' ports."""
    return hmac.new(orders["token"].encode(), b"shell", "sha256").hexdigest()


def host_names(mates: list[Mate]) -> list[str]:
    """Open MPI takes neither an IPv6 address for a host, nor one address for two."""
    uses = Counter(mate.address for mate in mates)
    return [
        mate.address if uses[mate.address] == 1 and ":" not in mate.address else f"muster-node-{rank}"
        for rank, mate in enumerate(mates)
    ]


class Crew:
    def __init__(self, orders: Orders, folder: Path) -> None:
        self._orders, self._folder = orders, folder
        # Opened here and served by the job, so that it is there before any node's command starts.
        self._door = open_door(orders["address"]) if orders["run"]["mpi"] else None

    @property
    def descriptors(self) -> list[int]:
        return [self._door.fileno()] if self._door else []

    def introduce(self) -> Mate:
        orders = self._orders
        port = self._door.getsockname()[1] if self._door else None
        return Mate(orders["address"], orders["interface"], orders["workers"], port)

    def write(self, mates: list[Mate]) -> dict[str, str]:
        """The files for one attempt, since a spare changes them. Returns the variables that go with them."""
        named = list(zip(host_names(mates), mates))
        write_atomic(self._folder / "hostfile", "".join(f"{name} slots={mate.workers}\n" for name, mate in named))
        rows = (f"{name} {mate.address} {mate.interface} {mate.shell_port or '-'}\n" for name, mate in named)
        write_atomic(self._folder / "hosts", "".join(rows))
        if not self._door:
            return {}
        module = shlex.join([sys.executable, "-E", "-S", "-m", f"{__package__.partition('.')[0]}.supervisor.mpi_shell"])
        script = f'#!/bin/sh\ncd {shlex.quote(str(Path.cwd()))} && exec {module} "$@"\n'
        write_atomic(self._folder / "bin" / AGENT, script, 0o700)
        return {
            "MUSTER_SHELL_SOCKET": str(self._door.fileno()),
            "MUSTER_SHELL_HOSTS": str(self._folder / "hosts"),
            "MUSTER_SHELL_TOKEN": shell_token(self._orders),
        }
