"""A supervisor that is alive and does not run: its guard ends the node's part of the job."""

import signal
import time

import pytest
from support import eventually
from support.slurm import ask, slurm_lab
from support.stage import Stage

SUPERVISOR, GUARD = "muster_node.supervisor.main", "muster_node.supervisor.guard"


def assert_blamed(record, node):
    assert (record["state"], record["cause"]["id"], record["cause"]["node"]) == ("lost", "supervisor_died", node)
    assert "was frozen for" in record["cause"]["evidence"]


@pytest.mark.parametrize(
    ("hosts", "node", "frozen"),
    [(2, 0, [SUPERVISOR]), (2, 0, [GUARD, SUPERVISOR]), (1, 0, [SUPERVISOR]), (2, 1, [SUPERVISOR])],
)
def test_the_play_ends_and_blames_the_frozen_node(make_lab, hosts, node, frozen):
    lab = make_lab(hosts)
    stage = Stage(lab, launch_peer_timeout=6).start(hosts)
    stage.do(node, "on_sigterm(lambda: None); leave_orphan()")
    for process in frozen:
        stage.kill(lab.hosts[node], process, signal.SIGSTOP)
    assert_blamed(stage.finish(), f"node-{node}")
    stage.wait_until_clear()


def test_a_detached_job_ends_although_the_guard_is_stopped_too(make_lab):
    lab = make_lab(2)
    stage = Stage(lab, launch_peer_timeout=6)
    assert stage.train(launch_detach=True).returncode == 0
    for process in (GUARD, SUPERVISOR):
        stage.kill(lab.hosts[0], process, signal.SIGSTOP)
    stage.wait_until_clear()
    assert_blamed(stage.status(), "node-0")


def test_a_spare_replaces_a_frozen_node(make_lab):
    lab = make_lab(3)
    stage = Stage(lab, launch_peer_timeout=6, launch_spares=1).start(2)
    stage.kill(lab.hosts[1], SUPERVISOR, signal.SIGSTOP)
    assert [each["node"] for each in stage.started(2, attempt=2)] == ["node-0", "node-2"]
    stage.wait_until_clear(lab.hosts[1:2])
    stage.tell([0, 1], "sys.exit(0)")
    (restart,) = stage.finish()["restarts"]
    assert (stage.record["state"], restart["cause"]["node"], restart["replacement"]) == (
        "succeeded",
        "node-1",
        "node-2",
    )


def test_a_shorter_pause_changes_nothing(make_lab):
    lab = make_lab(2)
    stage = Stage(lab, launch_peer_timeout=30).start(2)
    for host in lab.hosts:
        stage.kill(host, SUPERVISOR, signal.SIGSTOP)
        time.sleep(4)  # the pause itself, long enough for the nodes to give up on their connection
        stage.kill(host, SUPERVISOR, signal.SIGCONT)
    stage.tell([0, 1], "sys.exit(0)")
    record = stage.finish()
    assert (record["state"], record["attempts"], record["warnings"]) == ("succeeded", 1, [])


def test_a_job_that_slurm_suspends_is_not_frozen(make_lab):
    cluster = slurm_lab(make_lab)
    stage = Stage(cluster, launch_peer_timeout=4, launch_nodes=1, launch_time_limit=600).start(2)
    job = ask(cluster, "squeue", "-h", "-o", "%i").strip()
    ask(cluster, "scontrol", "suspend", job)
    eventually(lambda: "SUSPENDED" in ask(cluster, "squeue", "-h", "-o", "%T"))
    time.sleep(8)  # the suspension itself, which Slurm takes two seconds to begin
    ask(cluster, "scontrol", "resume", job)
    stage.tell([0, 1], "sys.exit(0)")
    assert stage.finish()["state"] == "succeeded"
