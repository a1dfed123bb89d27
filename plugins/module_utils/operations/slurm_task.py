"""The task that srun starts on each node. It starts a supervisor, as over SSH, and waits for it."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

from ..common import processes
from ..common.errors import MusterError, not_none
from ..common.files import write_atomic
from ..common.run_model import NodeState, SupervisorSpec
from ..probe.network import interfaces
from ..runs import state
from ..runs.backends.slurm import SPEC_FILE
from ..runs.spawn import spawn_supervisor
from ..slurm import allocations, secret_transfer
from ..slurm.signals import SignalProbe
from . import slurm_rendezvous, start
from .slurm_rendezvous import SlurmRendezvous

# After a stop, how long node 0 waits for the scancel that makes Slurm's accounts say CANCELLED.
CANCEL_TIMEOUT = 15

# Slurm kills the notifier when this task exits, so we wait this long for its last post.
NOTIFY_TIMEOUT = 15


def complete_spec(batch: Path, rendezvous: SlurmRendezvous, node: str) -> SupervisorSpec:
    spec: SupervisorSpec = json.loads((batch / SPEC_FILE).read_bytes())
    os.listdir(batch)  # makes NFS show the file that node 0 has just written
    allocation = not_none(allocations.load(batch, spec["run"]["id"]))
    nodes = spec["run"]["nodes"] = allocation["nodes"]
    address = rendezvous["address"] if node == nodes[0] else slurm_rendezvous.address_towards(rendezvous["address"])
    owners = (each["name"] for each in interfaces() if any(own.startswith(f"{address}/") for own in each["addresses"]))
    if allocation["summary"] and allocation["summary"]["attempts"]:
        spec["limits"]["fresh"] = False  # the saves are now this run's own
    return {
        **spec,
        "node": node,
        "address": address,
        "interface": next(owners),
        "head_address": rendezvous["address"],
        "head_port": rendezvous["supervisor_port"],
        "token": rendezvous["token"],
        "secrets": rendezvous["secrets"],
        # Importing a container image can take minutes of the job's time.
        "deadline": (spec["deadline"] or 0) - (time.time() - allocation["began"]),
        "slurm_job": os.environ["SLURM_JOB_ID"],
        "allocation": allocation,
    }


def write_scripts(batch: Path, folder: Path, spec: SupervisorSpec, rendezvous: SlurmRendezvous) -> None:
    start.write_scripts(folder, {script.name: script.read_text() for script in batch.glob("*.sh")})
    values = {
        "MUSTER_NODE": spec["node"],
        "MUSTER_NODE_RANK": spec["run"]["nodes"].index(spec["node"]),
        "MASTER_ADDR": rendezvous["address"],
        "MASTER_PORT": rendezvous["worker_port"],
        "GLOO_SOCKET_IFNAME": spec["interface"],
    }
    write_atomic(folder / "node.sh", "".join(f"export {name}={shlex.quote(str(v))}\n" for name, v in values.items()))


def forward_stops(batch: Path, folder: Path, guard: subprocess.Popen[bytes], cancelled: list[bool]) -> None:
    """Pass on Slurm's SIGTERM, and on node 0 the login node's stop file. Listing the folder makes NFS show that."""
    probe, node_state, is_forwarded = SignalProbe(), state.load(folder), False
    while node_state and (supervisor := processes.find(node_state["supervisor"])):
        if cancelled and not is_forwarded:
            processes.send([supervisor], probe.reach())
            is_forwarded = True
        if node_state["node"] == node_state["run"]["nodes"][0]:
            # Slurm's time limit bounds the start, so we stand in for an attached controller.
            processes.send([supervisor], signal.SIGTERM if allocations.STOP in os.listdir(batch) else signal.SIGUSR1)
        with contextlib.suppress(subprocess.TimeoutExpired):
            guard.wait(0.3)
            return


def exit_code(node_state: NodeState | None) -> int:
    """The task's exit code. A failure makes srun kill the other nodes, so only node 0, the last, reports the job's."""
    ending = node_state["ending"] if node_state else None
    if not (node_state and ending and ending["agreed"]):
        return 1
    if not (node_state["summary"] and ending["cause"]):
        return 0
    return node_state["summary"]["exit_codes"].get(ending["cause"]["node"] or "") or 1


def main(batch: Path) -> int:
    rendezvous: SlurmRendezvous = json.loads(os.environ.pop(slurm_rendezvous.VARIABLE))
    os.environ.pop(secret_transfer.VARIABLE, None)
    node = os.environ["SLURMD_NODENAME"]
    folder, spec = batch.parent / node, complete_spec(batch, rendezvous, node)
    cancelled: list[bool] = []
    signal.signal(signal.SIGTERM, lambda *_: cancelled.append(True))
    write_scripts(batch, folder, spec, rendezvous)
    guard, notifier = spawn_supervisor(Path.cwd(), folder, spec)
    forward_stops(batch, folder, guard, cancelled)
    guard.wait()
    if node == spec["run"]["nodes"][0]:
        deadline = time.monotonic() + CANCEL_TIMEOUT
        while (batch / allocations.STOP).exists() and not cancelled and time.monotonic() < deadline:
            time.sleep(0.1)
    if notifier:
        with contextlib.suppress(subprocess.TimeoutExpired):
            notifier.wait(NOTIFY_TIMEOUT)
    # srun signals the other tasks when node 0's fails. Python drops its handlers as it exits, and 143 would win.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    return exit_code(state.load(folder))


if __name__ == "__main__":
    try:
        sys.exit(main(Path(sys.argv[1])))
    except (MusterError, OSError) as error:
        sys.exit(f"{os.environ['SLURMD_NODENAME']}: {error}")
