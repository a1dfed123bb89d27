"""launch_after, launch_replace, and the record's `job`."""

import json
import re
import subprocess

import pytest
from support import eventually, hardware
from support.stage import Stage


@pytest.mark.slow
def test_a_loop_of_detached_runs_is_a_sweep(lab):
    runs = []
    for rate in ("1e-3", "3e-4", "1e-4"):
        stage = Stage(lab, launch_detach=True, launch_start_timeout=5, launch_prepare="touch prepared")
        stage.variables["launch_on_end"] = "touch ended"
        result = stage.train(launch_after=runs[-1].name if runs else "", launch_extra_args=["--lr", rate])
        assert result.returncode == 0, result.stdout
        runs.append(stage)
    first, second, third = runs
    assert f"Waiting:     for {second.name} to end" in result.stdout
    assert (third.record["state"], third.record["waiting_for"]) == ("pending", second.name)
    assert third.record["job"]["args"][1:] == ["--lr", "1e-4"]

    # The third run goes on waiting for the first, past its start time-out.
    assert second.play("stop").returncode == 0
    first.do(0, "import muster; muster.log_metrics({'loss': 1.25}); time.sleep(5)")
    screen = lab.playbook("status").stdout
    assert re.search(rf"^{first.name} +running .* 1\.25 +\.\.\.\S+ --lr 1e-3 ", screen, re.MULTILINE), screen
    assert re.search(rf"^{third.name} +pending .* --lr 1e-4 +waits for {first.name}", screen, re.MULTILINE)
    assert f"{first.name} is running" in screen
    assert not any((third.workdir(host) / "prepared").exists() for host in lab.hosts)

    first.tell(1, "sys.exit(1)")
    third.started(2, attempt=1)
    assert all(first.state(host)["ending"] for host in lab.hosts)
    third.tell([0, 1], "sys.exit(0)")
    third.wait_until_clear()
    assert [(each.workdir(lab.hosts[0]) / "ended").exists() for each in runs] == [True, False, True]
    assert (second.events("start"), third.status()["state"]) == ([], "succeeded")


def test_launch_replace_lets_the_live_run_save_and_keeps_its_record(lab):
    stage = Stage(lab, launch_checkpoint_dir="out", launch_port=23456, launch_extra_args="--save-on-sigterm").start(2)
    old_id = stage.state(lab.hosts[0])["run"]["id"]
    result = stage.train(launch_replace=True, launch_detach=True, launch_extra_args="--new")
    assert result.returncode == 0, result.stdout
    eventually(lambda: len(stage.events("start", args=["--new"])) == 2, "the new workers")
    assert all(each["found"][f"rank-{each['rank']}"] == "saved" for each in stage.events("start", args=["--new"]))
    stage.controller.wait(timeout=60)
    assert f"{stage.name} was replaced by a new run of that name." in stage.screen
    old = json.loads((stage.output / f"earlier/{old_id}/run.json").read_text())
    assert (old["state"], stage.record["state"]) == ("stopped", "running")
    assert "rank 1 is up" in (stage.output / f"earlier/{old_id}/node-1.log").read_text()
    assert stage.play("stop").returncode == 0


@pytest.mark.slow
def test_the_new_run_waits_for_a_slow_hook_of_the_one_that_it_replaces(lab):
    stage = Stage(lab, launch_on_end="sleep 8", launch_start_timeout=4, launch_detach=True)
    stage.train()
    result = stage.train(launch_replace=True, launch_on_end=None)
    assert (result.returncode, stage.record["state"]) == (0, "running"), result.stdout
    assert stage.play("stop").returncode == 0


@pytest.mark.slow
def test_gpus_that_the_earlier_run_holds_do_not_block_the_next(make_lab):
    lab = make_lab(hosts=1)
    first = Stage(lab).start(1)
    lab.hosts[0].install("nvidia-smi", hardware.nvidia_smi(gpus=1, busy=[0]))
    assert "GPU 0 is held by" in Stage(lab).train("--check").stdout
    assert Stage(lab, launch_after=first.name).train("--check").returncode == 0
    assert "would be stopped first" in first.train("--check", launch_replace=True).stdout
    assert first.state(lab.hosts[0])["ending"] is None


@pytest.mark.slow
def test_a_node_that_is_lost_during_the_wait_ends_the_waiting_run(make_lab):
    lab = make_lab(hosts=2)
    first = Stage(lab, launch_nodes=1).start(1)
    second = Stage(lab, launch_after=first.name)
    second.attach()
    eventually(lambda: f"Waiting for {first.name} to end." in second.screen, "the wait")
    lab.hosts[1].kill_all()
    assert second.finish()["cause"]["node"] == "node-1"


def test_the_record_has_the_commit_of_the_source(lab):
    project = lab.dir / "project"
    project.mkdir()
    (project / "train.py").write_text("pass")

    def git(*args):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.org"]
        return subprocess.check_output(["git", *identity, *args], cwd=project, text=True).strip()

    git("init", "-q"), git("add", "."), git("commit", "-qm", "First")
    (project / "train.py").write_text("print(1)")
    stage = Stage(lab, launch_src="project", launch_script="train.py", launch_args="--lr 1")
    assert stage.train().returncode == 0
    assert stage.record["job"] == {
        "script": "train.py",
        "args": ["--lr", "1"],
        "command": None,
        "image": None,
        "commit": git("rev-parse", "HEAD"),
        "dirty": True,
    }
