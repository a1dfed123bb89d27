"""From a worker's SIGKILL to the next training step, beside torchrun's own `--max-restarts`."""

import itertools
import os
import shlex
import signal
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from lab import Lab
from support import cache, eventually
from support.stage import JOBS, Stage

from .measure import paired, ratio

KILL_AT_STEP = 80  # the job saves at step 50

_ports = itertools.count(29600)


class Step(NamedTuple):
    rank: int
    pid: int  # as its host knows it
    number: int
    time: float


def steps_of_rank_1(path):
    rows = [line.split() for line in path.read_text().split("\n")[:-1]] if path.exists() else []
    return [step for *whole, at in rows if (step := Step(*map(int, whole), float(at))).rank == 1]


def kill_and_time(lab, path):
    """Kill rank 1, and return the seconds until its successor has made a step."""
    old = eventually(lambda: [step for step in steps_of_rank_1(path) if step.number >= KILL_AT_STEP], "training")[0]
    (worker,) = (each for host in lab.hosts for each in host.processes() if each.environ.get("RANK") == "1")
    killed = time.time()
    os.kill(worker.pid, signal.SIGKILL)
    new = eventually(lambda: [step for step in steps_of_rank_1(path) if step.pid != old.pid], "the restart")[0]
    assert new.number > 1, "the job did not resume"
    return new.time - killed


def with_torchrun_alone(lab):
    """The hosts share the folder, since torchrun would not bring the save to node 1."""
    folder = Path(tempfile.mkdtemp(dir=lab.dir))
    meeting = f"--master-addr={lab.hosts[0].fabric_address} --master-port={next(_ports)}"
    agents = []
    for rank, host in enumerate(lab.hosts):
        line = (
            f"cd {folder} && GLOO_SOCKET_IFNAME={host.fabric_interface} exec {cache.torch_env()}/bin/python "
            f"-m torch.distributed.run --nnodes=2 --node-rank={rank} {meeting} --max-restarts=3 "
            f"{shlex.quote(str(JOBS / 'resuming.py'))} steps >log-{rank} 2>&1"
        )
        agents.append(host.popen(["bash", "-c", line]))
    try:
        return kill_and_time(lab, folder / "steps")
    finally:
        for host, agent in zip(lab.hosts, agents, strict=True):
            host.kill_all()
            agent.wait()


def with_muster(lab, **variables):
    # Detached, because the controller of a real cluster is not on the nodes' cores.
    stage = Stage(lab, launch_venv=cache.torch_env(), launch_script=JOBS / "resuming.py", launch_detach=True)
    path = stage.folder / "steps"
    result = stage.train(
        launch_args=[path], launch_checkpoint_dir="out", launch_max_restarts=3, launch_grace=15, **variables
    )
    assert result.returncode == 0, result.stdout
    seconds = kill_and_time(lab, path)
    stage.kill(lab.hosts[0], "muster_node.supervisor.main", signal.SIGTERM)
    stage.wait_until_clear()
    return seconds


def restarts(rounds):
    with Lab(2) as lab:
        taken = paired(
            rounds,
            alone=lambda: with_torchrun_alone(lab),
            torchrun=lambda: with_muster(lab, launch_launcher="torchrun"),
            direct=lambda: with_muster(lab),
            preload=lambda: with_muster(lab, launch_preload=["torch"]),
        )
    alone = taken["alone"]
    yield ratio("Restart with torchrun, against torchrun's own --max-restarts", taken["torchrun"], alone, 1.25, 1.0)
    yield ratio("Restart with direct, against the same", taken["direct"], alone)
    yield ratio("Restart with direct and launch_preload, against the same", taken["preload"], alone, 0.35, 0.2)
