"""From a fault until the job's last process is gone."""

import statistics
import time

from lab import Lab
from support import cache
from support.stage import Stage

from .measure import Figure

PEER_TIMEOUT = 5


def until_clear(stage, hosts):
    """Supervisors are not the job's, and leave a moment after it."""
    while any("MUSTER_JOB_ID" in each.environ for host in hosts for each in host.processes()):
        time.sleep(0.05)
    ended = time.time()
    stage.wait_until_clear()
    return ended


def blocked_in_a_collective(lab):
    stage = Stage(lab, launch_venv=cache.torch_env(), launch_launcher="torchrun", launch_peer_timeout=PEER_TIMEOUT)
    stage.train(launch_detach=True, launch_grace=15)
    stage.started(2, attempt=1)
    stage.do([0, 1], "import torch, torch.distributed as dist; dist.init_process_group('gloo')")
    stage.tell(0, "dist.all_reduce(torch.ones(1))")
    return stage


def faults(rounds):
    cases = {
        "A rank raises while another is blocked": (lambda stage: stage.tell(1, "raise ValueError", until=None), 2),
        "A worker gets SIGKILL": (lambda stage: stage.tell(1, "os.kill(os.getpid(), 9)", until=None), None),
        "A supervisor gets SIGKILL": (lambda stage: stage.kill(lab.hosts[1], "muster_node.supervisor.main"), None),
        f"Node 1 is unplugged, with a time-out of {PEER_TIMEOUT} s": (
            lambda _: lab.hosts[1].unplug(),
            PEER_TIMEOUT + 5,
        ),
        f"Node 0 is unplugged, with a time-out of {PEER_TIMEOUT} s": (
            lambda _: lab.hosts[0].unplug(),
            PEER_TIMEOUT + 5,
        ),
    }
    with Lab(2) as lab:
        for what, (fault, must) in cases.items():
            seconds = []
            for _ in range(min(rounds, 3)):
                stage = blocked_in_a_collective(lab)
                began = time.time()
                fault(stage)
                seconds.append(until_clear(stage, lab.hosts) - began)
                for host in lab.hosts:
                    host.plug()
            yield Figure(f"{what}: until no process is left", statistics.median(seconds), "s", must)
