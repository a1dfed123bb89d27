"""Find the dead nodes that an old Slurm must mark down before their job may be requeued.

A requeued job is COMPLETING until all its nodes have let go of it. If the last of them does so by being marked down,
Slurm before 23.02.2 keeps the job's old GPU allocation. The job then starts, cannot create a step, and ends without
giving its GPUs back. That does not happen if the job is still running when the node is marked down.
"""

from __future__ import annotations

import re
import socket
from collections.abc import Sequence
from typing import NamedTuple

from . import scontrol

FIXED_IN = (23, 2, 2)
CONNECT_TIMEOUT = 3


class DeadNodes(NamedTuple):
    names: list[str]
    timeout: int  # by which Slurm will have marked them down, unless its controller can reach them


def to_wait_for(suspects: Sequence[str]) -> DeadNodes | None:
    """None if the job can be requeued now."""
    if not suspects:
        return None
    config = scontrol.config()
    version = tuple(map(int, re.findall(r"\d+", config["SLURM_VERSION"])))
    # Slurm looks at its nodes every third of SlurmdTimeout. With 0, it never marks one down.
    timeout = 2 * int(config["SlurmdTimeout"])
    if version >= FIXED_IN or not timeout:
        return None
    names = [
        node["NodeName"]
        for node in scontrol.show("node", ",".join(suspects))
        if not _accepts_connection(node["NodeAddr"], int(node.get("Port") or config["SlurmdPort"]))
    ]
    return DeadNodes(names=names, timeout=timeout) if names else None


def _accepts_connection(address: str, port: int) -> bool:
    try:
        socket.create_connection((address, port), CONNECT_TIMEOUT).close()
    except OSError:
        return False
    return True
