"""Faults at random moments of a save, of its copying and of the quiet after it."""

import random
import time

import pytest
from support import eventually
from support.stage import Stage

HOSTS = 3
RANKS = range(HOSTS)
SLOW_SAVE = "save(f'shard-{{RANK}}', 'half'); time.sleep(0.2); save(f'shard-{{RANK}}', 'step {step}')"

# The job restarts after these, and the record must give this cause.
WORKER_FAULTS = {
    "raise RuntimeError('CUDA error: unspecified launch failure')": "cuda_fault",
    "os.kill(os.getpid(), signal.SIGKILL)": "host_oom",
    "os.kill(os.getpid(), signal.SIGSEGV)": "segfault",
}
# These end the run, with this state and cause.
NODE_FAULTS = {
    "supervisor": ("lost", "supervisor_died"),
    "reboot": ("lost", "node_lost"),
    "unplug": ("lost", "node_lost"),
    "stop": ("stopped", "stopped"),
}


class Soak:
    def __init__(self, lab, seed):
        self.lab, self.chance = lab, random.Random(seed)
        self.stage = Stage(lab, launch_checkpoint_dir="out", launch_max_restarts=1000, launch_peer_timeout=6)
        self.step = self.safe_step = 0
        self.launch()

    def launch(self):
        (self.stage.folder / "events").unlink(missing_ok=True)
        result = self.stage.train(launch_detach=True)
        assert result.returncode == 0, result.stdout
        self.attempt = 0
        self.check_next_attempt()

    def summary(self):
        return self.stage.state(self.lab.hosts[0])["summary"]

    def check_next_attempt(self):
        self.attempt += 1
        found = [start["found"] for start in self.stage.started(HOSTS, self.attempt)]
        steps = range(max(self.safe_step, 1), self.step + 1)
        whole = [{f"shard-{rank}": f"step {step}" for rank in RANKS} for step in steps]
        assert found == found[:1] * HOSTS
        assert found[0] in (whole if self.safe_step else [{}, *whole])
        for host in self.lab.hosts:
            assert {each.environ.get("MUSTER_ATTEMPT", "") for each in host.processes()} <= {"", str(self.attempt)}
            assert not [each for each in host.processes() if each.argv[:1] == ["sleep"]]
        self.stage.do(RANKS, "leave_orphan()")

    def one_fault(self):
        stage, chance = self.stage, self.chance
        fault, rank = chance.choice([*WORKER_FAULTS] * 2 + [*NODE_FAULTS]), chance.choice(RANKS)
        host, announced = self.lab.hosts[rank], self.summary()["checkpoint"]
        self.step += 1
        stage.tell(RANKS, SLOW_SAVE.format(step=self.step))
        time.sleep(chance.choice([chance.uniform(0, 0.3), chance.uniform(2, 4), chance.uniform(0, 5)]))
        if self.summary()["checkpoint"] != announced:
            self.safe_step = self.step
        print(f"step {self.step}, safe {self.safe_step}: {fault} on {host.name}")
        if fault in WORKER_FAULTS:
            stage.tell(rank, fault)
            self.check_next_attempt()
            eventually(lambda: self.summary()["attempts"] == self.attempt)
            cause = self.summary()["restarts"][-1]["cause"]
            assert (cause["id"], cause["node"]) == (WORKER_FAULTS[fault], host.name)
            return
        {
            "supervisor": lambda: stage.kill(host, "muster_node.supervisor.main"),
            "reboot": host.reboot,
            "unplug": lambda: host.unplug(management=False),
            "stop": lambda: stage.play("stop"),
        }[fault]()
        stage.wait_until_clear()
        host.plug()
        record = stage.status()
        assert (record["state"], record["cause"]["id"]) == NODE_FAULTS[fault]
        assert record["cause"]["node"] == (None if fault == "stop" else host.name)
        self.launch()


@pytest.mark.parametrize(
    ("seed", "faults"), [(0, 8), *(pytest.param(seed, 50, marks=pytest.mark.slow) for seed in (1, 2, 3, 4))]
)
@pytest.mark.timeout(1800)
def test_no_orphan_no_false_record_and_no_lost_checkpoint(make_lab, seed, faults):
    soak = Soak(make_lab(HOSTS), seed)
    for _ in range(faults):
        soak.one_fault()
    assert soak.safe_step, "no checkpoint was ever finished"
