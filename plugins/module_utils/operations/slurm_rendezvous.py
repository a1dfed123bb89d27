"""The batch script's first step, on node 0: choose the rendezvous, and print it for srun to pass on."""

from __future__ import annotations

import json
import os
import re
import socket
import sys
from pathlib import Path
from typing import TypedDict

from ..common.errors import MusterError
from ..common.ports import free_ports
from ..runs.backends.slurm import SPEC_FILE
from ..slurm import secret_transfer
from ..slurm.commands import slurm
from .slurm_handover import RunIsOver, begin_allocation

VARIABLE = "MUSTER_MEETING"


class SlurmRendezvous(TypedDict):
    address: str
    supervisor_port: int
    worker_port: int
    token: str
    secrets: dict[str, str]


def address_towards(host: str) -> str:
    """The local address of the route to `host`. Cloud images resolve the node's own name to 127.0.1.1."""
    family, kind, _protocol, _name, place = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as route:
        route.connect(place)  # sends nothing
        return route.getsockname()[0]


def choose_rendezvous(folder: Path) -> SlurmRendezvous:
    spec = json.loads((folder / SPEC_FILE).read_bytes())
    me = os.environ["SLURMD_NODENAME"]
    others = [name for name in slurm("scontrol", "show", "hostnames").split() if name != me]
    address = "127.0.0.1"
    if others:
        named = re.search(r"\bNodeAddr=(\S+)", slurm("scontrol", "--oneliner", "show", "node", others[0]))
        address = address_towards(named[1] if named else others[0])
    begin_allocation(folder, spec, [me, *others])
    worker_port, supervisor_port = free_ports(int(sys.argv[2]) if sys.argv[2:] else None)
    return {
        "address": address,
        "supervisor_port": supervisor_port,
        "worker_port": worker_port,
        "token": os.urandom(32).hex(),
        "secrets": secret_transfer.unseal(folder, keep=bool(spec["limits"]["slurm_requeues"])),
    }


if __name__ == "__main__":
    try:
        print(json.dumps(choose_rendezvous(Path(sys.argv[1]))))
    except RunIsOver as reason:
        sys.exit(f"Slurm started the job again, but the run does not go on, since {reason}.")
    except (MusterError, OSError) as error:
        sys.exit(f"The rendezvous failed: {error}. muster_home must be a folder that they share with the login node.")
