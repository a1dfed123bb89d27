"""Restarts, checkpoints and spares, on nodes that share no disk."""

import re

import pytest
from support import eventually
from support.stage import Stage

SAVING = {"launch_checkpoint_dir": "out", "launch_resume_args": ["--resume"]}
CRASH = "os.kill(os.getpid(), signal.SIGSEGV)"


def found(starts):
    return [start["found"] for start in starts]


@pytest.mark.parametrize("hosts, shared_home", [(1, False), (2, False), (2, True)])
def test_a_crash_during_a_save_resumes_from_the_earlier_one(make_lab, hosts, shared_home):
    lab = make_lab(hosts, shared_home=shared_home)
    stage = Stage(lab, **SAVING, launch_max_restarts=1).start(hosts)
    assert stage.events("start")[0]["args"] == []
    stage.do(0, "save('model', 'step 100')")
    stage.wait_for_checkpoint(1)
    stage.tell(0, f"save('model', 'ste'); {CRASH}")
    second = stage.started(hosts, attempt=2)
    assert found(second) == [{"model": "step 100"}] * hosts
    assert {tuple(start["args"]) for start in second} == {("--resume",)}
    assert [path.read_text() for path in stage.workdir(lab.hosts[0]).glob("muster-set-aside/*/out/model")] == ["ste"]
    stage.tell(range(hosts), "sys.exit(0)")
    record = stage.finish()
    assert (record["state"], record["attempts"], record["resumed_from"]) == ("succeeded", 2, 1)


def test_a_spare_takes_a_lost_node_s_place_with_every_shard_and_no_controller(make_lab):
    lab = make_lab(4)
    stage = Stage(lab, **SAVING, launch_spares=1, launch_peer_timeout=6)
    assert stage.train(launch_detach=True).returncode == 0
    stage.do(range(3), "save(f'step-1/shard-{RANK}', f'weights {RANK}')")
    stage.wait_for_checkpoint(1)
    lab.hosts[1].unplug()
    second = stage.started(3, attempt=2)
    assert [start["node"] for start in second] == ["node-0", "node-3", "node-2"]
    assert found(second) == [{f"step-1/shard-{rank}": f"weights {rank}" for rank in range(3)}] * 3
    stage.wait_until_clear(lab.hosts[1:2])
    stage.tell(range(3), "sys.exit(0)")
    stage.wait_until_clear()
    lab.hosts[1].plug()
    record = stage.status()
    assert (record["state"], record["restarts"][0]["replacement"]) == ("succeeded", "node-3")
    assert [node["node_rank"] for node in record["nodes"]] == [0, None, 2, 1]


def test_the_remaining_nodes_resume_when_node_0_is_gone(make_lab):
    lab = make_lab(3)
    stage = Stage(lab, **SAVING)
    stage.train(launch_detach=True)
    stage.do(0, "save('model', 'step 100')")
    stage.wait_for_checkpoint(1)
    lab.hosts[0].reboot()
    stage.wait_until_clear()
    (stage.folder / "events").unlink()
    stage.start(2, "--limit", "!node-0")
    assert found(stage.events("start")) == [{"model": "step 100"}] * 2
    stage.tell([0, 1], "sys.exit(0)")
    assert stage.finish()["resumed_from"] == 1


def test_the_older_snapshot_is_tried_when_the_newer_cannot_be_loaded(make_lab):
    stage = Stage(make_lab(2), **SAVING, launch_max_restarts=2).start(2)
    for number in (1, 2):
        stage.do(0, f"save('model', 'step {number}')")
        stage.wait_for_checkpoint(number)
    stage.tell(1, CRASH)
    assert found(stage.started(2, attempt=2)) == [{"model": "step 2"}] * 2
    stage.tell(
        0, "raise RuntimeError('PytorchStreamReader failed reading zip archive: failed finding central directory')"
    )
    assert found(stage.started(2, attempt=3)) == [{"model": "step 1"}] * 2


def test_a_damaged_copy_is_replaced_by_a_good_one(make_lab):
    lab = make_lab(2)
    stage = Stage(lab, **SAVING, launch_max_restarts=1).start(2)
    stage.do(0, "save('model', 'step 100')")
    stage.wait_for_checkpoint(1)
    store = lab.hosts[1].home / ".muster/scratch/checkpoints" / stage.name
    (copy,) = (path for path in store.glob("blobs/*") if path.read_bytes() == b"step 100")
    copy.write_bytes(b"step 1\0\0")
    stage.tell(1, CRASH)
    assert found(stage.started(2, attempt=2)) == [{"model": "step 100"}] * 2


def test_a_file_that_stays_open_is_not_copied_and_stays_on_its_node(make_lab):
    lab = make_lab(2)
    stage = Stage(lab, **SAVING, launch_max_restarts=1).start(2)
    stage.do(0, "save('model', 'step 100'); progress = open('out/progress.csv', 'w'); progress.write('1')")
    stage.wait_for_checkpoint(1)
    stage.tell(1, CRASH)
    own, other = found(stage.started(2, attempt=2))
    assert (own.keys(), other) == ({"model", "progress.csv"}, {"model": "step 100"})
    stage.tell([0, 1], "sys.exit()")
    assert stage.finish()["state"] == "succeeded"


def test_no_restart_is_spent_on_a_cause_that_will_repeat(make_lab):
    stage = Stage(make_lab(2), launch_max_restarts=3).start(2)
    stage.tell(1, "import flash_attn")
    record = stage.finish()
    assert (record["cause"]["id"], record["attempts"]) == ("missing_module", 1)


def test_the_trace_shows_each_decision_and_no_secret(make_lab):
    lab = make_lab(2)
    stage = Stage(lab, **SAVING, launch_max_restarts=1, launch_secrets=["KEY"], KEY="hush-hush-hush").start(2)
    stage.do(0, "dcp_save(10, finish=False)")
    for attempt in (1, 2):
        stage.started(2, attempt)
        stage.tell(1, "raise RuntimeError('CUDA error: unspecified launch failure ' + os.environ['KEY'])")
    stage.finish()
    leader, other = ((stage.node_folder(host) / "trace.log").read_text() for host in lab.hosts)
    assert "'step-10' is torn: it lacks .metadata" in leader
    assert re.findall(r": ((?:no )?restart) after cuda_fault on node-1", leader) == ["restart", "no restart"]
    assert "this node ends: cause cuda_fault" in other
    assert "hush" not in leader + other


def test_restarts_that_fail_at_once_back_off_and_a_stop_among_them_is_recorded(make_lab):
    job = {"launch_script": None, "launch_args": None, "launch_launcher": None, "launch_command": "exit 3"}
    stage = Stage(make_lab(1), **job, launch_max_restarts=100)
    stage.attach()
    eventually(lambda: "Restarting in 2 s" in stage.screen, "the third restart")
    assert stage.play("stop").returncode == 0
    record = stage.finish()
    assert (record["state"], record["cause"]["id"]) == ("stopped", "stopped")
    pauses = re.findall(r"Restarting(?: in (\d+) s)? after", stage.screen)
    assert pauses[:3] == ["", "1", "2"]


@pytest.mark.slow
def test_a_spare_takes_over_the_workers_of_node_0_when_its_gpu_is_bad(make_lab, torch_env):
    lab = make_lab(3)
    stage = Stage(lab, **SAVING, launch_spares=1, launch_venv=torch_env, launch_launcher="torchrun").start(2)
    stage.do(0, "save('model', 'step 100')")
    stage.tell(0, "raise RuntimeError('CUDA error: uncorrectable ECC error encountered')")
    second = stage.started(2, attempt=2)
    assert [start["node"] for start in second] == ["node-2", "node-1"]
    assert found(second) == [{"model": "step 100"}] * 2
    assert {start["env"]["MASTER_ADDR"] for start in second} == {lab.hosts[2].fabric_address}
    stage.do(0, "print('hello from the new rank 0'); save('model', 'step 200')")
    stage.tell([0, 1], "sys.exit(0)")
    record = stage.finish()
    assert (record["state"], record["restarts"][0]["replacement"]) == ("succeeded", "node-2")
    assert [node["node_rank"] for node in record["nodes"]] == [None, 1, 0]
    assert "hello from the new rank 0" in stage.screen
    by_rank = stage.play("logs", logs_ranks=0).stdout
    assert re.findall(".*hello.*", by_rank) == ["rank 0 on node-2 | hello from the new rank 0"]
    assert stage.play("fetch").returncode == 0
    assert (stage.output / "files/out/model").read_text() == "step 200"
    (stage.folder / "events").unlink()
    assert found(stage.start(2, launch_launcher="direct").events("start")) == [{"model": "step 200"}] * 2


def test_restarts_run_out(make_lab):
    stage = Stage(make_lab(2), launch_max_restarts=1).start(2)
    stage.tell(1, CRASH)
    stage.started(2, attempt=2)
    stage.tell(0, CRASH)
    record = stage.finish()
    assert (record["state"], record["attempts"], record["cause"]["node"]) == ("failed", 2, "node-0")
    assert record["restarts"][0]["cause"]["node"] == "node-1"


@pytest.mark.slow
def test_the_smoke_workload_comes_wired_to_resume_and_to_be_sampled(make_lab, torch_env):
    stage = Stage(make_lab(2))
    stage.variables = {"launch_name": stage.name, "launch_venv": torch_env, "train_workload": "smoke"}
    for steps in (20, 40):
        result = stage.train(launch_launcher="direct", smoke_steps=steps)
        assert result.returncode == 0, result.stdout
    assert "resumed from step 20" in stage.log("node-1")
    assert "\nThe sea" in stage.play("sample", sample_prompt="The sea").stdout


def test_settings_alone_are_no_checkpoint_and_a_growing_table_does_not_hold_one_up(make_lab):
    stage = Stage(make_lab(1), **SAVING, launch_max_restarts=2, launch_prepare="mkdir -p out; touch out/.gitkeep")
    stage.start(1).do(0, "save('config.json', '{}'); time.sleep(3)")
    stage.tell(0, CRASH)
    assert [start["args"] for start in stage.started(1, attempt=1) + stage.started(1, attempt=2)] == [[], []]
    stage.do(0, "save('model', 'step 1')")
    stage.do(0, "subprocess.Popen(['sh', '-c', 'while sleep 0.2; do echo 1 >>out/metrics.jsonl; done'])")
    stage.wait_for_checkpoint(1)
    stage.tell(0, CRASH)
    assert stage.started(1, attempt=3)[0]["args"] == ["--resume"]


def test_a_last_save_that_could_not_be_copied_is_not_lost_to_an_older_snapshot(make_lab):
    lab = make_lab(1)
    (host,), stage = lab.hosts, Stage(lab, **SAVING, muster_scratch="~/small")
    host.small_disk(host.home / "small", "1m")
    stage.start(1).do(0, "save('model', 'step 1')")
    stage.wait_for_checkpoint(1)
    stage.tell(0, "save('model', 'step 2'.ljust(600_000)); sys.exit(0)")
    assert "could not keep a copy" in stage.finish()["warnings"][0]
    assert stage.play("fetch").returncode == 0
    assert (stage.output / "files/out/model").read_text() == "step 2".ljust(600_000)
    host.run(["mount", "-o", "remount,size=8m", host.home / "small"])
    (stage.folder / "events").unlink()
    assert found(stage.start(1).events("start")) == [{"model": "step 2".ljust(100)}]


def test_a_name_with_only_some_of_its_shards_is_not_started_over(make_lab):
    stage = Stage(make_lab(2), **SAVING, launch_replicate=False).start(2)
    stage.do([0, 1], "save(f'shard-{RANK}', 'weights')")
    stage.wait_for_checkpoint(1)
    stage.tell(1, CRASH)
    stage.finish()
    assert stage.train("--limit", "node-0").returncode != 0
    assert "out cannot be restored: these nodes lack its files from node rank 1" in stage.record["cause"]["evidence"]
    (stage.folder / "events").unlink()
    assert found(stage.start(1, "--limit", "node-0", launch_fresh=True).events("start")) == [{}]
    assert [path.name for path in stage.workdir(stage.lab.hosts[0]).glob("muster-set-aside/*/out/*")] == ["shard-0"]
