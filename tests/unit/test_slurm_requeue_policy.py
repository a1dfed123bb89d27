"""When a Slurm job is requeued, and what it takes over from its last allocation."""

import asyncio
import json

import pytest
from ansible_collections.muster.cluster.plugins.module_utils.common.run_model import RunState, cause, first_summary
from ansible_collections.muster.cluster.plugins.module_utils.metrics.recorder import MetricsRecorder
from ansible_collections.muster.cluster.plugins.module_utils.operations.slurm_handover import (
    RunIsOver,
    begin_allocation,
)
from ansible_collections.muster.cluster.plugins.module_utils.operations.slurm_requeue import RequeueMonitor
from ansible_collections.muster.cluster.plugins.module_utils.slurm import allocations, job_control
from ansible_collections.muster.cluster.plugins.module_utils.slurm.requeue_policy import JobFacts, decide_requeue

SAVE = {"name": "step-1", "time": 200, "unproven": None}
STOPPED = {"cause": cause("stopped", None, "", ""), "is_out_of_time": False, "faulty": [], "newest_save": SAVE}
OUT_OF_TIME = STOPPED | {"is_out_of_time": True}
LOST = STOPPED | {"cause": cause("node_lost", "b", "", ""), "faulty": ["b"]}
XID = STOPPED | {"cause": cause("gpu_hardware", "b", "", ""), "faulty": ["b"]}
DOWN = ({"name": "b", "state": "down*", "reason": "Not responding"},)


def decide(request, used=0, limit=2, time_limit=None, **job):
    allocation = allocations.first_allocation("id", ["a", "b"]) | {"began": 100, "requeues_used": used}
    return decide_requeue(
        request, JobFacts("7", **job), allocation, {"slurm_requeues": limit, "time_limit": time_limit}
    )


@pytest.mark.parametrize(
    ("request_", "facts"),
    [
        (STOPPED, {}),
        (STOPPED | {"cause": cause("user_exception", "b", "", "")}, {"other_nodes": 1}),
        *((each, {"is_ending": True, "other_nodes": 1}) for each in (STOPPED, OUT_OF_TIME, LOST, XID)),
        (STOPPED, {"is_ending": True, "down": DOWN}),
    ],
)
def test_a_job_that_fails_by_itself_or_is_cancelled_is_not_requeued(request_, facts):
    assert decide(request_, **facts) is None


@pytest.mark.parametrize(
    ("request_", "facts", "cause_id", "exclude"),
    [
        (XID, {"other_nodes": 1}, "gpu_hardware", ("b",)),
        (LOST, {"other_nodes": 1}, "node_lost", ("b",)),
        (LOST, {}, "node_lost", ()),  # it could never start without that node
        (LOST, {"other_nodes": 1, "required": ("b",)}, "node_lost", ()),
        (LOST, {"other_nodes": 1, "is_preempted": True, "is_requeued": True, "is_ending": True}, "preempted", ()),
        (STOPPED, {"other_nodes": 1, "down": DOWN, "is_requeued": True, "is_ending": True}, "node_lost", ("b",)),
        (STOPPED, {"is_timed_out": True, "is_ending": True}, "time_limit", ()),
        (OUT_OF_TIME | {"newest_save": SAVE | {"time": 50, "unproven": "step-2"}}, {}, "time_limit", ()),
        (OUT_OF_TIME, {"used": 2, "time_limit": 1e6, "allows_requeue": False}, "time_limit", ()),
    ],
)
def test_a_job_is_requeued_without_its_bad_nodes(request_, facts, cause_id, exclude):
    decision = decide(request_, **facts)
    assert (decision.requeue, decision.cause["id"], decision.exclude) == (True, cause_id, exclude)


@pytest.mark.parametrize(
    ("request_", "facts", "reason"),
    [
        (XID, {}, "no other node"),
        (LOST, {"limit": 0}, "launch_slurm_requeues is 0"),
        (OUT_OF_TIME, {"used": 2, "allows_requeue": False}, "is used up"),
        (OUT_OF_TIME | {"newest_save": SAVE | {"time": 50}}, {}, "saved nothing"),
        (STOPPED, {"is_ending": True, "allows_requeue": False, "down": DOWN}, "Requeue=0"),
        (STOPPED, {"is_preempted": True, "is_ending": True}, "has cancelled it"),
    ],
)
def test_a_job_that_is_not_requeued_says_why(request_, facts, reason):
    decision = decide(request_, **facts)
    assert not decision.requeue
    assert reason in decision.cause["advice"]


@pytest.fixture
def batch(tmp_path, monkeypatch):
    """The folder of the job 7 on a and b, where Slurm's commands fail."""
    for name, value in {"JOB_ID": "7", "JOB_PARTITION": "gpu", "JOB_NODELIST": "a,b", "RESTART_COUNT": "1"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setenv("PATH", str(tmp_path))
    allocations.save(tmp_path / "sbatch", allocations.first_allocation("id", ["a", "b"]))
    (tmp_path / "sbatch/state.json").write_text('{"format_version": 1, "slurm_job": "7"}')
    return tmp_path / "sbatch"


def test_the_bound_holds_even_where_slurm_does_not_let_requeueing_be_turned_off(batch):
    spec = {"run": {"id": "id"}, "limits": {"slurm_requeues": 2, "time_limit": None}}
    begin_allocation(batch, spec, ["b", "c"])
    last = begin_allocation(batch, spec, ["a", "c"])
    assert (last["number"], last["former_nodes"]) == (2, ["b"])
    assert [restart["cause"]["node"] for restart in last["summary"]["restarts"]] == ["a", "b"]
    with pytest.raises(RunIsOver, match="used up"):
        begin_allocation(batch, spec, ["a", "c"])
    assert allocations.read_answer(batch, last)["ending"]["state"] == "stopped"


def test_a_job_whose_name_has_a_newer_run_does_not_start_again(batch, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "6")
    with pytest.raises(RunIsOver):
        begin_allocation(batch, {"run": {"id": "id"}, "limits": {}}, ["a", "b"])


def test_srun_s_complaint_names_the_lost_node_when_it_has_killed_the_leader(batch, monkeypatch):
    (batch / "orders.json").write_text(json.dumps({"run": {"id": "id"}}))
    line = "srun: error: step_launch_notify_io_failure: aborting, io error with slurmstepd on node 1\n"
    (batch / "output-000000000000000.log").write_text(line)
    monkeypatch.setattr(job_control, "slurm", lambda *argv: argv[-1].replace(",", "\n"))
    assert RequeueMonitor(batch, 8)._request_without_leader(None)["faulty"] == ["b"]


@pytest.mark.parametrize("dies", [False, True])
@pytest.mark.parametrize("sees_saves", [False, True])
def test_the_goodput_and_the_history_go_on_in_the_next_allocation(tmp_path, dies, sees_saves):
    """Each allocation starts for 10 s and trains for 20. It saves after 15, and the queue takes 70."""
    summary, warnings, clock = first_summary(["a"]), {}, [0.0]

    async def allocate(number, is_last):
        spec = {"run": {"id": "id", "nodes": ["a"], "checkpoint_dir": sees_saves and "out"}}
        recorder = MetricsRecorder(spec, tmp_path, warnings.__setitem__, summary.update)
        recorder._now = lambda: clock[0]
        clock[0] = began = 100 * number
        if number > 1:
            await recorder.resume(summary)
        summary["attempts"], first = number, 15 * (number - 1)
        recorder.begin_attempt(number, ["a"], f"step-{first}" if sees_saves else None)
        for second in range(1, 21):
            clock[0] = began + 10 + second
            recorder.receive("a", {"attempt": number, "readings": [[0, first + second, {"loss": 1}]]})
            if second == 15 and sees_saves:
                recorder.note_save({"name": f"step-{first + 15}", "time": 1e12, "unproven": None})
        if dies and not is_last:
            await recorder.flush()
            with open(tmp_path / "metrics.jsonl", "a") as history:
                history.write('{"kind":"progr')
        else:
            recorder.end_attempt(RunState.SUCCEEDED if is_last else RunState.STOPPED)
            await recorder.close()

    for number in (1, 2, 3):
        asyncio.run(allocate(number, is_last=number == 3))
    assert warnings == {}
    seconds = [summary["goodput"][name] for name in ("kept", "repeated", "starts", "faults")]
    assert seconds == pytest.approx([50, 10, 30, 140], abs=0.1)
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [row["attempt"] for row in rows if row["kind"] == "progress"] == [1] * 20 + [2] * 20 + [3] * 20
