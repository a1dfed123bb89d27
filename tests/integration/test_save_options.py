"""What a script or a job file can say about saves, and how much disk saves take."""

import pytest
from support import eventually
from support.saving import BOTH, CRASH, SavingJob

SHARD = 1_000_000


def launched(lab, **variables):
    job = SavingJob(lab, **variables)
    job.launch()
    return job


def warnings(job):
    return " ".join(job.state(job.lab.hosts[0])["summary"]["warnings"])


def shards_on_disk(job, hosts):
    """The bytes of the job's folders and copies, in shards. A file with two links counts once."""
    folders = [top for host in hosts for top in (job.workdir(host), host.home / ".muster/scratch/checkpoints")]
    stats = (path.stat() for folder in folders for path in folder.rglob("*") if path.is_file())
    return sum({info.st_ino: info.st_size for info in stats}.values()) / SHARD


def test_the_script_says_which_saves_are_whole(lab):
    job = launched(lab)
    job.do(0, "import muster; save('step-1/state', 'one'); muster.checkpoint_saved('out/step-1')")
    job.wait_for_save("step-1")
    job.do(0, "save('step-2/state', 'two')")
    assert job.crash() == ("out/step-1", [{"step-1/state": "one"}] * 2)
    job.do(1, "import muster; muster.checkpoint_saved('elsewhere')")
    eventually(lambda: "elsewhere, which is not in launch_checkpoint_dir" in warnings(job), "the warning")
    job.end()


def test_a_marker_says_which_saves_are_whole(lab):
    job = launched(lab, launch_checkpoint_marker="*.done")
    job.do(0, "save('step-1/state', 'one'); save('step-1/all.done', '')")
    job.wait_for_save("step-1")
    job.do(0, "save('step-2/state', 'two'); train(5)")
    assert job.crash() == ("out/step-1", [{"step-1/state": "one", "step-1/all.done": ""}] * 2)
    assert job.set_aside() == {"step-2/state"}
    job.end()


def test_saves_that_cannot_be_proven_get_one_warning_and_are_still_resumed_from(lab):
    job = launched(lab)
    for step in (1, 2, 3):
        job.do(0, f"save('step-{step}/state', 'raw')")
        job.wait_for_save(f"step-{step}", whole=False, number=step)
    assert "step-3, not proven whole" in job.play("status").stdout
    assert job.crash()[0] == "out/step-3"
    job.end()
    assert job.log("node-0").count("Call muster.checkpoint_saved(path) after each save") == 1


def test_a_state_that_is_no_weights_file_is_copied_once_the_job_trains_on(lab):
    job = launched(lab)
    job.do(0, "train(); save('position.json', '[100]'); time.sleep(1); train()")
    job.wait_for_save("position.json")
    assert job.crash(0, f"save('position.json', '[20'); {CRASH}")[1] == [{"position.json": "[100]"}] * 2
    job.end()


def test_a_path_with_a_dollar_and_a_space_reaches_the_script_under_torchrun(lab, torch_env):
    job = launched(lab, launch_launcher="torchrun", launch_venv=torch_env)
    job.do(0, "weights('my $HOME ${local_rank}.pt', 1)")
    assert job.crash()[0] == "out/my $HOME ${local_rank}.pt"
    job.end()


@pytest.mark.parametrize("gather", [True, False])
def test_a_sharded_save_takes_three_times_its_size_and_a_restart_adds_only_what_a_node_needs(make_lab, gather):
    lab = make_lab(4)
    job = launched(lab, launch_checkpoint_gather=gather)
    for number, step in enumerate((10, 20), 1):
        job.do(range(4), f"weights(f'step-{step}/shard-{{RANK}}.pt', {step}, size={SHARD}); train()")
        job.do(range(4), f"shutil.rmtree('out/step-{step - 10}', ignore_errors=True)")
        job.wait_for_save(f"step-{step}", number=number)
    assert shards_on_disk(job, lab.hosts) <= 3.1 * 4
    for _ in range(2):
        _, found = job.crash()
        assert found == [{f"step-20/shard-{n}.pt": 20 for n in (range(4) if gather else [rank])} for rank in range(4)]
        # Without gathering, a node has its own shard and the copies that protect two other nodes.
        assert max(shards_on_disk(job, [host]) for host in lab.hosts) <= (4.1 if gather else 3.1)
    job.end()


def test_a_shared_folder_gets_no_copies_of_saves_that_are_never_overwritten(make_lab):
    lab = make_lab(2, shared_home=True)
    job = launched(lab)
    job.do(BOTH, f"weights(f'step-10/shard-{{RANK}}.pt', 10, size={SHARD}); train()")
    job.wait_for_save("step-10")
    job.crash()
    assert job.end()["newest_save"]["replicated"]
    assert shards_on_disk(job, lab.hosts) < 2.1


def test_the_first_save_warns_if_a_restore_would_not_fit(make_lab):
    lab = make_lab(2)
    job = SavingJob(lab, launch_replicate=False)
    lab.hosts[1].small_disk(lab.hosts[1].home / ".muster/work", "3m")
    job.launch()
    job.do(0, "weights('step-10/model.pt', 10, size=4_000_000); train()")
    eventually(lambda: "A restore would not fit on node-1" in warnings(job), "the warning")
    assert "it would not survive the loss of a node" in job.play("status").stdout
