"""Jobs that a real Slurm preempts, that lose a node or that run out of time. The site has JobRequeue=0."""

import json
import re
import signal

import pytest
from support import eventually
from support.slurm import RESTART_SLURMD, ask, slurm_lab
from support.stage import Stage
from support.webhook import webhook

TWO_NODES = {"launch_nodes": 2, "launch_slurm_gpus": 1, "launch_checkpoint_dir": "out"}


def preempt(cluster):
    """A job of a higher partition takes all nodes for a moment."""
    whole = ["--exclusive", f"--nodes={len(cluster.hosts) - 1}", "--output=/dev/null"]
    assert "Submitted" in ask(cluster, "sbatch", "--partition=urgent", *whole, "--wrap=true")


def save_on_sigterm(stage, step):
    stage.do([0, 1], f"on_sigterm(lambda: (dcp_save({step}), sys.exit(0)))")


def save_on_first_sigterm(stage, step):
    """With proctrack/linuxproc, Slurm itself signals a preempted job's processes twice."""
    stage.do([0, 1], f"on_sigterm(lambda: (signal.signal(15, signal.SIG_IGN), dcp_save({step}), sys.exit(0)))")


def train_and_save(stage, step):
    stage.do([0, 1], f"train(); dcp_save({step}); train()")


def resumed(stage, attempt):
    """The node of each rank, and the save that it is given."""
    starts = stage.started(2, attempt=attempt)
    return [(start["node"], start["env"]["MUSTER_CHECKPOINT"].rpartition("/")[2]) for start in starts]


def finish(stage):
    stage.tell([0, 1], "train(); sys.exit(0)")
    record = stage.finish()
    assert record["state"] == "succeeded", stage.screen
    return record


def requeues(record):
    return [(each["requeue"], each["cause"]["id"], each["cause"]["node"]) for each in record["restarts"]]


def wait_for_save(stage, host, name):
    eventually(lambda: (stage.state(host)["summary"]["newest_save"] or {}).get("name") == name, name)


def test_a_preempted_job_saves_and_finishes_from_that_save_as_one_run(make_lab):
    cluster = slurm_lab(make_lab)
    secret = {"launch_secrets": ["HF_TOKEN"], "HF_TOKEN": "hf_not-for-slurm-to-keep"}
    with webhook(cluster) as hook:
        ends = {"launch_notify_url": hook.address, "launch_on_end": "echo $MUSTER_STATE >>ended"}
        stage = Stage(cluster, **TWO_NODES, **secret, **ends, launch_fresh=True).start(2)
        train_and_save(stage, 1)
        save_on_first_sigterm(stage, 2)
        preempt(cluster)
        assert resumed(stage, attempt=2) == [("gpu01", "step-2"), ("gpu02", "step-2")]
        assert {start["env"]["HF_TOKEN"] for start in stage.events("start")} == {secret["HF_TOKEN"]}
        record = finish(stage)
        eventually(lambda: not ask(cluster, "squeue", "-h"), "the queue to empty")
        assert hook.events == [("restart", "pending", "preempted"), ("end", "succeeded", None)]
    assert (record["attempts"], record["resumed_save"], record["warnings"]) == (2, "step-2", [])
    assert requeues(record) == [(1, "preempted", None)]
    assert (stage.workdir(cluster.hosts[0]) / "ended").read_text() == "succeeded\n"
    assert stage.log("gpu02").count("rank 1 is up") == stage.screen.count("rank 0 is up") == 2
    assert "The job was requeued after preempted" in stage.screen
    assert "Workers can save until Slurm kills them" in stage.log("gpu01")
    assert "Workers have" not in stage.log("gpu01")
    assert "it would survive the loss of a node" in stage.screen
    assert not (stage.output / "earlier").exists()
    assert not list(cluster.hosts[0].home.glob(".muster/runs/*/sbatch/pad"))
    rows = list(map(json.loads, (stage.output / "metrics.jsonl").read_text().splitlines()))
    assert {row["attempt"] for row in rows if row["kind"] == "progress"} == {1, 2}
    parts = [record["goodput"][name] for name in ("kept", "starts", "faults", "repeated")]
    assert sum(parts) == pytest.approx(record["seconds"], abs=2)
    assert record["goodput"]["faults"] > 0


def kill_second_node(cluster, stage):
    """Returns once the job waits for nothing but that node, as it does long before a real SlurmdTimeout is over."""
    cluster.hosts[2].kill_all()
    eventually(lambda: stage.state(cluster.hosts[1])["ending"], "node 0 to end")
    waiting = ("RUNNING gpu[01-02]", "COMPLETING gpu02")  # before Slurm 23.02.2, and since
    eventually(lambda: ask(cluster, "squeue", "-h", "-o", "%T %N") in waiting, "the job to wait for gpu02")


@pytest.mark.slow
def test_a_job_whose_node_is_drained_and_killed_finishes_without_it(make_lab):
    cluster = slurm_lab(make_lab, nodes=3)
    stage = Stage(cluster, **TWO_NODES).start(2)
    logs = cluster.start_playbook("logs", {"launch_name": stage.name, "logs_follow": True})
    eventually(lambda: "rank 1 is up" in logs.log.read_text(), "the logs")
    train_and_save(stage, 1)
    ask(cluster, "scontrol", "update", "node=gpu02", "state=drain", "reason=bad memory")
    kill_second_node(cluster, stage)
    assert (stage.status()["state"], requeues(stage.record)) == ("pending", [(1, "node_lost", "gpu02")])
    ask(cluster, "scontrol", "update", "node=gpu02", "state=down", "reason=Not responding")  # as SlurmdTimeout does
    assert resumed(stage, attempt=2) == [("gpu01", "step-1"), ("gpu03", "step-1")]
    assert "ExcNodeList=gpu02" in ask(cluster, "scontrol", "show", "job")
    assert "gpu02" not in stage.play("exec", exec_command="hostname").stdout
    record = finish(stage)
    assert requeues(record) == [(1, "node_lost", "gpu02")]
    nodes = [(node["name"], node["node_rank"], node["state"]) for node in record["nodes"]]
    assert nodes == [("gpu01", 0, "ended"), ("gpu03", 1, "ended"), ("gpu02", None, "replaced")]
    assert re.search(rf"{stage.name} +succeeded +2 ", stage.play("status").stdout)
    assert "rank 1 is up" in stage.log("gpu02")
    assert logs.wait(60) == 0
    shown = logs.log.read_text()
    assert [shown.count(f"gpu0{node}  | rank {rank} is up") for node, rank in ((1, 0), (2, 1), (3, 1))] == [2, 1, 1]
    assert f"{stage.name} succeeded." in shown
    assert stage.play("fetch").returncode == 0
    assert (stage.output / "files/out/step-1/__1_0.distcp").exists()


@pytest.mark.slow
def test_a_job_goes_on_if_its_dead_node_returns_before_slurm_has_missed_it(make_lab):
    cluster = slurm_lab(make_lab, nodes=3)
    stage = Stage(cluster, **TWO_NODES).start(2)
    train_and_save(stage, 1)
    kill_second_node(cluster, stage)
    assert cluster.hosts[2].run(["bash", "-c", RESTART_SLURMD]).returncode == 0
    # A newer Slurm has requeued the job already, and asks that node again after KillWait and twice MessageTimeout.
    eventually(lambda: stage.events("start", attempt=2), "the next allocation", timeout=300)
    assert resumed(stage, attempt=2) == [("gpu01", "step-1"), ("gpu03", "step-1")]
    assert requeues(finish(stage)) == [(1, "node_lost", "gpu02")]


@pytest.mark.slow
def test_stop_does_not_wait_for_slurm_to_give_up_on_another_dead_node(make_lab):
    cluster = slurm_lab(make_lab, nodes=3)
    stage = Stage(cluster, **TWO_NODES).start(2)
    kill_second_node(cluster, stage)
    assert stage.play("stop").returncode == 0
    assert ask(cluster, "squeue", "-h", "-o", "%T") == "COMPLETING"
    assert stage.finish()["cause"]["evidence"] == "Slurm's job 1 was cancelled by `stop`."
    ask(cluster, "scontrol", "update", "node=gpu02", "state=down", "reason=Not responding")
    eventually(lambda: not ask(cluster, "squeue", "-h"), "the queue to empty")
    assert (stage.status()["state"], len(stage.events("start"))) == ("stopped", 2)


@pytest.mark.slow
def test_a_step_that_slurm_refuses_at_once_is_reported_in_its_words(make_lab):
    cluster = slurm_lab(make_lab)
    cluster.hosts[1].install("srun", "#!/bin/sh\necho 'srun: error: Unable to create step' >&2; exit 1")
    stage = Stage(cluster, **TWO_NODES)
    assert stage.train().returncode != 0
    cause = stage.record["cause"]
    assert (cause["id"], cause["evidence"]) == ("start_failed", "srun: error: Unable to create step")


@pytest.mark.slow
def test_a_job_whose_node_0_dies_finishes_from_its_last_save(make_lab):
    cluster = slurm_lab(make_lab, nodes=3)
    with webhook(cluster) as hook:
        stage = Stage(cluster, **TWO_NODES, launch_notify_url=hook.address).start(2)
        train_and_save(stage, 1)
        wait_for_save(stage, cluster.hosts[1], "step-1")
        history = stage.node_folder(cluster.hosts[1]) / "metrics.jsonl"
        eventually(lambda: history.exists() and '"save"' in history.read_text(), "the history")
        cluster.hosts[1].kill_all()
        eventually(lambda: stage.state(cluster.hosts[2])["ending"], "the other node to stop")
        ask(cluster, "scontrol", "update", "node=gpu01", "state=down", "reason=Not responding")
        assert resumed(stage, attempt=2) == [("gpu02", "step-1"), ("gpu03", "step-1")]
        record = finish(stage)
        eventually(lambda: len(hook.events) > 1, "the end to be posted")
        assert hook.events == [("restart", "pending", "node_lost"), ("end", "succeeded", None)]
    assert requeues(record) == [(1, "node_lost", "gpu01")]
    assert "Not responding" in record["restarts"][0]["cause"]["evidence"]
    assert (record["attempts"], record["warnings"], stage.screen.count("rank 0 is up")) == (2, [], 2)
    assert "rank 1 is up" not in stage.screen
    assert '"attempt":1' in (stage.output / "metrics.jsonl").read_text()


@pytest.mark.slow
def test_a_job_goes_on_after_the_partition_s_time_until_its_own_limit(make_lab):
    cluster = slurm_lab(make_lab)
    stage = Stage(cluster, **TWO_NODES, launch_slurm_partition="minute", launch_time_limit=75, launch_slurm_requeues=1)
    stage.start(2)
    for attempt in (1, 2):
        save_on_sigterm(stage, attempt)
        assert resumed(stage, attempt + 1) == [("gpu01", f"step-{attempt}"), ("gpu02", f"step-{attempt}")]
    record = stage.finish()
    assert requeues(record) == [(1, "time_limit", None), (2, "time_limit", None)]
    assert (record["state"], record["cause"]["evidence"]) == ("stopped", "The job reached launch_time_limit, 75 s.")


@pytest.mark.slow
def test_a_job_that_runs_out_of_time_finishes_from_its_save_unless_it_has_made_none(make_lab):
    cluster = slurm_lab(make_lab)
    saving, idle = (Stage(cluster, **TWO_NODES, launch_slurm_partition="minute").start(2) for __ in range(2))
    save_on_sigterm(saving, 1)
    assert resumed(saving, attempt=2) == [("gpu01", "step-1"), ("gpu02", "step-1")]
    assert requeues(finish(saving)) == [(1, "time_limit", None)]
    record = idle.finish()
    assert (record["state"], record["attempts"], record["cause"]["id"]) == ("stopped", 1, "time_limit")
    assert "not requeued, since it saved nothing" in record["cause"]["advice"]


@pytest.mark.slow
@pytest.mark.parametrize("partition", ["gpu", "grace"])
def test_requeues_are_bounded(make_lab, partition):
    cluster = slurm_lab(make_lab)
    stage = Stage(cluster, **TWO_NODES, launch_slurm_requeues=1, launch_slurm_partition=partition).start(2)
    save_on_first_sigterm(stage, 1)
    preempt(cluster)
    assert resumed(stage, attempt=2) == [("gpu01", "step-1"), ("gpu02", "step-1")]
    preempt(cluster)
    record = stage.finish()
    assert (record["state"], record["cause"]["id"], len(requeues(record))) == ("stopped", "preempted", 1)
    assert "launch_slurm_requeues, 1, is used up" in record["cause"]["advice"]
    eventually(lambda: not ask(cluster, "squeue", "-h"), "the queue to empty")
    assert len(stage.events("start")) == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("partition", "reason"),
    [("cancel", "PreemptMode=CANCEL"), ("cancel-grace", "PreemptMode=CANCEL"), ("gpu", "Requeue=0")],
)
def test_a_site_that_does_not_requeue_is_named(make_lab, partition, reason):
    cluster = slurm_lab(make_lab)
    with webhook(cluster) as hook:
        stage = Stage(cluster, **TWO_NODES, launch_slurm_partition=partition, launch_notify_url=hook.address).start(2)
        if reason == "Requeue=0":  # as a site's job_submit plugin may
            ask(cluster, "scontrol", "update", "job=1", reason)
        save_on_first_sigterm(stage, 1)
        preempt(cluster)
        record = stage.finish()
        eventually(lambda: not ask(cluster, "squeue", "-h"), "the queue to empty")
        assert hook.events == [("end", "stopped", "preempted")]
    assert (record["state"], record["restarts"], record["newest_save"]["name"]) == ("stopped", [], "step-1")
    assert reason in record["cause"]["advice"]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["stop", "scancel"])
def test_a_job_that_is_killed_before_it_has_saved_is_requeued_and_can_be_stopped_in_the_queue(make_lab, how):
    cluster = slurm_lab(make_lab)
    stage = Stage(cluster, **TWO_NODES).start(2)
    train_and_save(stage, 1)
    wait_for_save(stage, cluster.hosts[1], "step-1")
    stage.do([0, 1], "on_sigterm(lambda: time.sleep(1000))")
    ask(cluster, "scontrol", "requeuehold", "1")
    eventually(lambda: "requeued once, is " in stage.screen, "the job to wait")
    assert (stage.status()["state"], requeues(stage.record)) == ("pending", [(1, "requeued", None)])
    assert stage.play("stop").returncode == 0 if how == "stop" else ask(cluster, "scancel", "1") == ""
    record = stage.finish()
    assert (record["state"], record["attempts"], record["slurm"]["state"]) == ("stopped", 1, "CANCELLED")
    assert record["newest_save"]["name"] == "step-1"
    assert ["Slurm killed attempt 1 before its workers had exited" in text for text in record["warnings"]] == [True]


@pytest.mark.slow
def test_a_killed_supervisor_s_node_is_left_out(make_lab):
    cluster = slurm_lab(make_lab, nodes=3)
    stage = Stage(cluster, **TWO_NODES).start(2)
    train_and_save(stage, 1)
    stage.kill(cluster.hosts[2], "muster_node.supervisor.main", signal.SIGKILL)
    assert resumed(stage, attempt=2) == [("gpu01", "step-1"), ("gpu03", "step-1")]
    assert [node for *__, node in requeues(finish(stage))] == ["gpu02"]


@pytest.mark.slow
def test_a_run_that_has_ended_is_not_started_again_by_slurm(make_lab):
    cluster = slurm_lab(make_lab)
    stage = Stage(cluster, **TWO_NODES).start(2)
    finish(stage)
    eventually(lambda: not ask(cluster, "squeue", "-h"), "the queue to empty")
    assert "disabled" in ask(cluster, "scontrol", "requeue", "1")
    assert stage.status()["state"] == "succeeded"


@pytest.mark.slow
def test_a_crash_after_a_requeue_is_the_job_s_own_and_restarts_are_counted_over_the_run(make_lab):
    cluster = slurm_lab(make_lab)
    stage = Stage(cluster, launch_slurm_gpus=1, launch_max_restarts=1).start(2)
    stage.tell(1, "sys.exit(7)")
    stage.started(2, attempt=2)
    preempt(cluster)
    stage.started(2, attempt=3)
    stage.tell(1, "sys.exit(7)")
    record = stage.finish()
    assert (record["state"], record["cause"]["node"], record["attempts"]) == ("failed", "gpu02", 3)
    assert [restart.get("requeue") for restart in record["restarts"]] == [None, 1]
    assert record["warnings"] == ["Without launch_checkpoint_dir, a requeued job may start from zero."]


@pytest.mark.slow
def test_a_node_whose_gpu_fails_is_left_out_but_a_full_disk_ends_the_run(make_lab):
    cluster = slurm_lab(make_lab, nodes=4)
    stage = Stage(cluster, **TWO_NODES).start(2)
    train_and_save(stage, 1)
    stage.tell(0, "raise RuntimeError('CUDA error: uncorrectable ECC error encountered')")
    assert resumed(stage, attempt=2) == [("gpu02", "step-1"), ("gpu03", "step-1")]
    stage.tell(1, "raise OSError(28, 'No space left on device')")
    record = stage.finish()
    assert (requeues(record), record["cause"]["id"]) == ([(1, "gpu_hardware", "gpu01")], "disk_full")


@pytest.mark.slow
def test_a_job_that_slurm_itself_ends_for_time_is_requeued(make_lab):
    cluster = slurm_lab(make_lab)
    stage = Stage(cluster, **TWO_NODES).start(2)
    save_on_sigterm(stage, 1)
    assert ask(cluster, "scontrol", "update", "job=1", "TimeLimit=1") == ""
    eventually(lambda: stage.events("start", attempt=2) or stage.controller.poll(), "the time to be up", timeout=200)
    assert resumed(stage, attempt=2) == [("gpu01", "step-1"), ("gpu02", "step-1")]
    assert requeues(finish(stage)) == [(1, "time_limit", None)]


@pytest.mark.slow
def test_workers_under_torchrun_can_use_a_long_grace_time(make_lab, torch_env):
    """Slurm signals torchrun too, which by default passes that on and kills its workers 30 s later."""
    cluster = slurm_lab(make_lab)
    torchrun = {"launch_launcher": "torchrun", "launch_venv": torch_env, "launch_save_grace": 100}
    stage = Stage(cluster, **TWO_NODES, **torchrun, launch_slurm_partition="grace").start(2)
    stage.do([0, 1], "on_sigterm(lambda: (report('sigterm'), time.sleep(35), dcp_save(1), sys.exit(0)))")
    preempt(cluster)
    assert resumed(stage, attempt=2) == [("gpu01", "step-1"), ("gpu02", "step-1")]
    assert requeues(finish(stage)) == [(1, "preempted", None)]
    assert [event["rank"] for event in stage.events("sigterm")] == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["direct", "torchrun"])
@pytest.mark.parametrize("proctrack", ["linuxproc", "pgid"])  # pgid signals no worker, like cgroup by default
def test_workers_get_one_sigterm_and_their_own_exit_code(make_lab, torch_env, proctrack, launcher):
    cluster = slurm_lab(make_lab, proctrack=proctrack)
    stage = Stage(cluster, **TWO_NODES, launch_launcher=launcher, launch_venv=torch_env).start(2)
    handler = "on_sigterm(lambda: (report('sigterm'), time.sleep(3), dcp_save({}), sys.exit(0)))"
    stage.do([0, 1], handler.format(1))
    if proctrack == "linuxproc":  # where Slurm itself would signal a preempted job twice
        ask(cluster, "scontrol", "requeue", "1")
    else:
        preempt(cluster)
    assert resumed(stage, attempt=2) == [("gpu01", "step-1"), ("gpu02", "step-1")]
    stage.do([0, 1], handler.format(2))
    ask(cluster, "scancel", "1")
    record = stage.finish()
    signalled = [(event["rank"], event["attempt"]) for event in stage.events("sigterm")]
    assert signalled == [(0, 1), (0, 2), (1, 1), (1, 2)]
    assert ([node["exit_code"] for node in record["nodes"]], record["warnings"]) == ([0, 0], [])
    assert "Traceback" not in stage.log("gpu01") + stage.log("gpu02")
    assert stage.play("status").stdout.count("job 1 was cancelled from outside, as by `scancel`.") == 2


@pytest.mark.slow
def test_a_job_whose_node_0_is_dead_names_it_and_is_stopped_at_once(make_lab):
    cluster = slurm_lab(make_lab)
    stage = Stage(cluster, **TWO_NODES, launch_detach=True)
    assert stage.train().returncode == 0
    stage.started(2, attempt=1)
    cluster.hosts[1].kill_all()
    eventually(lambda: stage.state(cluster.hosts[2])["ending"], "the other node to stop")
    record = stage.status()
    assert (record["state"], [node["state"] for node in record["nodes"]]) == ("pending", ["lost", "pending"])
    assert "until it marks gpu01 down" in record["warnings"][0]
    ask(cluster, "scontrol", "update", "node=gpu01", "state=down", "reason=Not responding")
    assert stage.status()["nodes"][0]["state"] == "lost"
    assert stage.play("stop").returncode == 0
    assert (stage.record["state"], [node["state"] for node in stage.record["nodes"]]) == ("stopped", ["lost", "ended"])


@pytest.mark.slow
def test_stop_does_not_wait_for_slurm_to_give_up_on_a_dead_node_0(make_lab):
    cluster = slurm_lab(make_lab)
    stage = Stage(cluster, **TWO_NODES).start(2)
    cluster.hosts[1].kill_all()
    eventually(lambda: stage.state(cluster.hosts[2])["ending"], "the other node to stop")
    assert stage.play("stop").returncode == 0
    assert ask(cluster, "squeue", "-h", "-o", "%T") == "COMPLETING"
    assert stage.finish()["cause"]["evidence"] == "Slurm's job 1 was cancelled by `stop`."


@pytest.mark.slow
def test_a_single_node_s_save_is_safe_and_one_that_outlasts_the_grace_is_named(make_lab):
    cluster = slurm_lab(make_lab)
    stage = Stage(cluster, launch_nodes=1, launch_checkpoint_dir="out", launch_save_grace=2).start(2)
    train_and_save(stage, 1)
    wait_for_save(stage, cluster.hosts[1], "step-1")
    stage.do([0, 1], "on_sigterm(lambda: time.sleep(1000))")
    assert "it would survive the loss of a node" in stage.play("stop").stdout
    assert ["cut short. launch_save_grace gives them 2 s" in text for text in stage.finish()["warnings"]] == [True]
    assert "Workers have 2 s to save." in stage.log("gpu01")
