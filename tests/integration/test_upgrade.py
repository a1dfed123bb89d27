"""Jobs that release 0.1.0 started, and that are still live after an upgrade."""

import subprocess

import pytest
from support import ROOT, eventually
from support.slurm import ask, slurm_lab
from support.stage import Stage

RELEASE = "afe925f"


@pytest.fixture
def released(tmp_path):
    """The environment in which playbooks are those of the release."""
    archive = subprocess.run(
        ["git", "archive", RELEASE, "meta", "playbooks", "plugins", "roles"], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"this clone lacks the commit {RELEASE}")
    folder = tmp_path / "released/ansible_collections/muster/cluster"
    folder.mkdir(parents=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return {"ANSIBLE_COLLECTIONS_PATH": tmp_path / "released"}


@pytest.mark.slow
def test_a_live_job_of_the_release_is_followed_awaited_and_replaced(lab, released):
    old = Stage(lab, launch_detach=True, launch_checkpoint_dir="out")
    assert old.train(env=released).returncode == 0
    old.started(2, attempt=1)
    assert "job" not in old.state(lab.hosts[0])["run"]
    assert old.status()["state"] == "running"
    assert old.name in old.play("exec", exec_command="pwd").stdout

    follower = lab.start_playbook("logs", {"launch_name": old.name, "logs_follow": True})
    old.do(1, "print('still here')")
    eventually(lambda: "still here" in follower.log.read_text(), "the new line")

    waiting = Stage(lab, launch_after=old.name, launch_detach=True)
    assert waiting.train().returncode == 0 and waiting.record["waiting_for"] == old.name
    assert waiting.play("stop").returncode == 0
    result = old.train(launch_replace=True)
    assert result.returncode == 0, result.stdout
    assert follower.wait(timeout=60) == 0
    assert len(list(old.output.glob("earlier/*/run.json"))) == 1
    assert old.play("stop").returncode == 0


@pytest.mark.slow
def test_a_live_slurm_job_of_the_release_is_followed_and_stopped(make_lab, released):
    cluster = slurm_lab(make_lab)
    old = Stage(cluster, launch_detach=True, launch_checkpoint_dir="out")
    assert old.train(env=released).returncode == 0
    old.started(4, attempt=1)
    assert "allocation" not in old.state(cluster.hosts[1])
    assert [node["state"] for node in old.status()["nodes"]] == ["running"] * 2
    assert "gpu02" in old.play("exec", exec_command="hostname").stdout
    follower = cluster.start_playbook("logs", {"launch_name": old.name, "logs_follow": True})
    old.do(3, "print('still here'); on_sigterm(lambda: (save('last', 'saved'), sys.exit(0)))")
    eventually(lambda: "still here" in follower.log.read_text(), "the new line")
    assert old.play("stop").returncode == 0
    assert (old.record["state"], (old.workdir(cluster.hosts[0]) / "out/last").read_text()) == ("stopped", "saved")
    assert follower.wait(timeout=60) == 0
    assert f"{old.name} stopped." in follower.log.read_text()
    eventually(lambda: not ask(cluster, "squeue", "-h"), "the queue to empty")
