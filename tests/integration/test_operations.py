"""status, logs, stop, fetch and clean."""

import json
import re
import shutil

import pytest
from support import eventually
from support.stage import Stage


@pytest.fixture
def lab(make_lab):
    return make_lab(2)


def detached(lab, **variables):
    stage = Stage(lab, launch_detach=True, **variables)
    result = stage.train()
    assert result.returncode == 0, result.stdout
    assert "muster.cluster.stop" in result.stdout
    stage.started(len(lab.hosts), attempt=1)
    return stage


def test_another_controller_sees_a_run_and_stops_it_after_a_save(lab):
    stage = detached(lab, launch_checkpoint_dir="out")
    stage.do([0, 1], "print(f'step 7 on {RANK}'); on_sigterm(lambda: (time.sleep(2), save('last', '7'), sys.exit(0)))")
    stage.do(0, "leave_orphan()")  # it ignores SIGTERM, but gets no five minutes to save in
    shutil.rmtree(lab.dir / "runs")
    status = lab.playbook("status")
    assert any(
        line.split()[:3] == ["node-1", "1", "running"] and "step 7 on 1" in line for line in status.stdout.split("\n")
    )
    assert lab.playbook("stop").returncode == 0
    record = stage.record
    assert (record["state"], [node["exit_code"] for node in record["nodes"]], record["checkpoint"]) == (
        "stopped",
        [0, 0],
        1,
    )
    stage.wait_until_clear()


def test_the_next_command_works_as_printed_for_a_run_in_another_place(lab):
    inventory = lab.dir / "bare.ini"
    inventory.write_text("[cluster]\nnode-0\nnode-1\n")
    stage = Stage(lab, inventory, launch_detach=True, muster_home="~/my home", muster_output="records", KEY="hush")
    started = stage.train("--ssh-common-args", f"-F {lab.ssh_config}", "-u", "root")
    command = re.findall(r"Next: +(.*stop.*)", started.stdout)[0]
    assert "hush" not in command
    assert lab.run(["sh", "-c", command]).returncode == 0
    assert json.loads((lab.dir / "records" / stage.name / "run.json").read_text())["state"] == "stopped"


def test_stop_does_not_guess_between_two_runs(lab):
    first, second = detached(lab), detached(lab)
    refused = lab.playbook("stop")
    assert refused.returncode != 0 and first.name in refused.stdout and second.name in refused.stdout
    assert first.play("stop").returncode == 0
    assert (first.record["state"], second.status()["state"]) == ("stopped", "running")


def test_logs_follows_every_node_with_one_fork_and_shows_each_line_once(lab):
    stage = detached(lab)
    stage.do([0, 1], "print('early'); print('before')")
    logs = lab.start_playbook("logs", {"logs_follow": True, "logs_lines": 1}, ["--forks", "1"])
    eventually(lambda: "node-1 | before" in logs.log.read_text())
    stage.do([0, 1], "print('after \\x1b]0;title\\x07')")
    eventually(lambda: all(f"node-{rank} | after" in logs.log.read_text() for rank in (0, 1)))
    stage.tell([0, 1], "sys.exit(0)")
    assert logs.wait(timeout=90) == 0
    text = logs.log.read_text()
    assert (text.count("| early"), text.count("| before"), text.count("| after"), "\x1b" in text) == (0, 2, 2, False)


def test_all_work_with_node_0_out_of_reach(lab):
    stage = detached(lab, launch_checkpoint_dir="out")
    stage.do(0, "save('model', 'step 100')")
    stage.wait_for_checkpoint(1)
    lab.hosts[0].stop_sshd()
    assert [node["state"] for node in stage.status()["nodes"]] == ["unreachable", "running"]
    assert "node-1 | rank 1 is up" in stage.play("logs").stdout
    assert stage.play("fetch").returncode == 0
    assert (stage.output / "files/out/model").read_text() == "step 100"
    assert stage.play("stop").returncode == 0
    assert stage.record["state"] == "stopped"
    stage.wait_until_clear()


def test_fetch_gathers_shards_and_clean_warns_until_it_has(lab):
    stage = detached(lab, launch_checkpoint_dir="out")
    stage.tell(
        [0, 1], "save(f'shard-{RANK}', str(RANK) * 5_000_000 ** RANK); open('note', 'w').write(str(RANK)); exit()"
    )
    stage.wait_until_clear()
    refused = lab.playbook("clean")
    assert refused.returncode != 0 and "never fetched" in refused.stdout and "clean_confirm=true" in refused.stdout
    assert stage.play("fetch").returncode == 0
    files = stage.output / "files"
    assert [(files / f"out/shard-{rank}").read_text() for rank in (0, 1)] == ["0", "1" * 5_000_000]
    assert stage.play("fetch", fetch_paths="note").returncode == 0
    assert ((files / "note").read_text(), (files / "by-node/node-1/note").read_text()) == ("0", "1")

    live = detached(lab)
    cleaned = lab.playbook("clean", {"clean_confirm": True})
    assert cleaned.returncode == 0 and "never fetched" not in cleaned.stdout
    assert [path.name for path in lab.hosts[1].home.glob(".muster/*/run-*")] == [live.name] * 2
    live.do([0, 1], "print('still here')")


def test_a_reused_process_id_is_not_running_and_is_not_killed(make_lab):
    lab = make_lab(1)
    (host,), stage = lab.hosts, detached(lab)
    state = stage.state(host)
    host.kill_all()
    stranger = host.popen(["sh", "-c", "echo $$; exec sleep 1000"])
    state["supervisor"]["pid"] = int(stranger.stdout.readline())
    (stage.node_folder(host) / "state.json").write_text(json.dumps(state))
    assert stage.play("stop").returncode == 0
    assert (stage.record["state"], stranger.poll()) == ("lost", None)


def test_a_shared_home_protects_a_live_name_and_a_borrowed_folder(make_lab):
    lab = make_lab(2, shared_home=True)
    ended = Stage(lab, launch_script=None, launch_args=None, launch_command="touch model")
    assert ended.train().returncode == 0
    borrower = Stage(lab, launch_workdir=ended.workdir(lab.hosts[0]), launch_detach=True)
    assert borrower.train("--limit", "node-0").returncode == 0
    assert "is still live" in borrower.train("--limit", "node-1").stdout
    assert ended.play("clean", clean_confirm=True).returncode == 0
    assert (ended.workdir(lab.hosts[0]) / "model").exists()
