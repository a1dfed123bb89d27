"""Jobs through a real Slurm with two nodes, which take no SSH."""

import contextlib
import json
import re

import pytest
from lab import Lab
from support import cache, eventually
from support.slurm import ask, slurm_lab
from support.stage import JOBS, Stage
from support.webhook import webhook

# pyxis cannot run here. This takes its options, notes them, and runs the rest on the host.
SRUN_WITH_PYXIS = """#!/bin/bash
[[ $1 == --help ]] && exec echo --container-image
for word; do
  shift
  [[ $word == --container-* ]] && echo "pyxis got $word" || set -- "$@" "$word"
done
[[ $* == *slurm_task* ]] && /usr/bin/srun test -d ~/local/scratch && echo pyxis found the scratch folder on each node
exec /usr/bin/srun "$@"
"""


@pytest.fixture(scope="module")
def cluster(lab):  # the plain lab shows that one can run
    with contextlib.ExitStack() as labs:
        yield slurm_lab(lambda *args, **options: labs.enter_context(Lab(*args, **options)))


@pytest.fixture(autouse=True)
def empty_queue(cluster):
    yield
    ask(cluster, "scancel", "--user=root")
    eventually(lambda: not ask(cluster, "squeue", "-h"), "the queue to empty")


def job_of(cluster, record):
    def over():
        job = ask(cluster, "scontrol", "-o", "show", "job", record["slurm"]["job_id"])
        return "JobState=RUNNING" not in job and "JobState=COMPLETING" not in job and job

    return eventually(over, "Slurm to end the job")


def test_the_inventory_lists_the_partition(cluster):
    listed = json.loads(cluster.run(["ansible-inventory", "-i", cluster.inventory, "--list"]).stdout)
    assert (listed["cluster"]["hosts"], listed["slurm_login"]["hosts"]) == (["gpu01", "gpu02"], ["login"])
    assert listed["_meta"]["hostvars"]["gpu02"].items() >= {"gpu_count": 2, "node_rank": 1}.items()


@pytest.mark.parametrize("launcher", ["direct", "torchrun", pytest.param("accelerate", marks=pytest.mark.slow)])
def test_each_form_makes_one_world(cluster, launcher):
    stage = Stage(cluster, launch_venv=cache.torch_env_with("accelerate"), launch_launcher=launcher)
    result = stage.train(launch_script=JOBS / "reduce.py", launch_args=[f"--{launcher}"], launch_time_limit=600)
    assert result.returncode == 0, result.stdout
    assert all(f"rank {rank} of 4 sees GPUs [0,1]" in stage.log(f"gpu0{1 + rank // 2}") for rank in range(4))
    assert "rank 0 of 4" in result.stdout and "WARNING" not in result.stdout
    job = job_of(cluster, stage.record)
    assert all(word in job for word in ("JobState=COMPLETED", "TimeLimit=00:25:00", "CPUs/Task=32"))
    assert "gres:gpu:2" in job or "gres/gpu:2" in job  # Slurm 22.05, and 26.05
    assert (stage.output / "job.sbatch").read_text().splitlines()[-1].startswith("srun --kill-on-bad-exit=1 ")


def test_the_partition_the_account_and_the_cpu_count_reach_slurm(cluster):
    stage = Stage(cluster, launch_slurm_partition="short", launch_slurm_account="vision", launch_slurm_cpus=3)
    result = stage.train(launch_script=JOBS / "greet.py", launch_args=[])
    assert result.returncode == 0, result.stdout
    assert {"Partition=short", "Account=vision", "CPUs/Task=3"} <= set(job_of(cluster, stage.record).split())


@pytest.mark.slow
def test_slurm_and_the_site_s_variables_come_from_the_login_profile(cluster):
    login = cluster.hosts[0]
    site = login.home / "site/bin"
    site.mkdir(parents=True)
    commands = ("sinfo", "scontrol", "squeue", "sbatch", "scancel", "srun")
    for name in commands:
        (site / name).symlink_to(f"/usr/bin/{name}")
    profile = login.home / ".bash_profile"
    profile.write_text(
        f"printf 'Welcome | to the cluster'; hostname >>~/logins; PATH={site}:$PATH\n"
        "export NCCL_ALGO=Ring FI_PROVIDER=efa LD_LIBRARY_PATH=/opt/efa/lib SBATCH_PARTITION=short\n"
        'module() { echo "$*" >>~/modules; }; export -f module\n'
    )
    stage = Stage(cluster, launch_detach=True, launch_prepare="module load cuda")
    missing = [login.install(name, "#!/bin/sh\nexit 127\n") for name in commands]
    try:
        result = stage.train()
        assert result.returncode == 0, result.stdout
        wanted = {"NCCL_ALGO": "Ring", "FI_PROVIDER": "efa", "LD_LIBRARY_PATH": "/opt/efa/lib"}
        for start in stage.started(4, attempt=1):
            assert start["env"].items() >= (wanted | {"SLURM_JOB_PARTITION": "gpu"}).items()
        assert "gpu02" in stage.play("exec", exec_command="hostname").stdout
        assert stage.play("stop").returncode == 0
    finally:
        for path in (*missing, profile):
            path.unlink()
    assert "JobState=CANCELLED" in job_of(cluster, stage.record)
    assert (login.home / "modules").read_text() == "load cuda\n" * 2
    # Each playbook's inventory, the facts and sbatch, but none of the many squeue calls.
    assert (login.home / "logins").read_text().split().count("login") == 5


@pytest.mark.slow
def test_an_exclusive_job_s_step_gets_the_whole_node(cluster):
    stage = Stage(cluster, launch_slurm_gpus=1, launch_slurm_options=["--exclusive"]).start(2)
    assert "CPUs=64 " in ask(cluster, "scontrol", "-o", "show", "step")
    stage.tell([0, 1], "sys.exit(0)")
    assert "MinMemoryNode=7200M" in job_of(cluster, stage.finish())


def test_a_crashed_rank_ends_the_job_and_is_named_with_its_true_exit_code(cluster):
    stage = Stage(cluster).start(4)
    stage.tell(3, "print('bad batch'); sys.exit(7)")
    record = stage.finish()
    assert (record["state"], record["cause"]["node"], record["cause"]["rank"]) == ("failed", "gpu02", 3)
    assert [(node["name"], node["exit_code"]) for node in record["nodes"]] == [("gpu01", 143), ("gpu02", 7)]
    assert "ExitCode=7:0" in job_of(cluster, record)


@pytest.mark.slow
def test_a_run_waits_for_another_and_is_replaced_and_its_end_is_posted(cluster):
    small = {"launch_slurm_gpus": "0", "launch_slurm_cpus": 1, "launch_slurm_memory": "10M", "launch_detach": True}
    with webhook(cluster) as hook:
        first = Stage(cluster, **small)
        second = Stage(cluster, launch_after=first.name, launch_notify_url=hook.address, **small)
        assert first.train().returncode == 0
        assert "(Dependency)" in second.train().stdout
        assert second.train(launch_replace=True, launch_on_end="echo $MUSTER_STATE >ended").returncode == 0
        assert len(ask(cluster, "squeue", "-h").splitlines()) == 2
        for host in cluster.hosts:
            assert host.run(["grep", "-rl", hook.SECRET, "/run/slurm", host.home]).stdout == ""
        first.started(2, attempt=1)
        assert second.events("start") == []
        first.tell([0, 1], "sys.exit(0)")
        second.started(2, attempt=1)
        second.tell([0, 1], "sys.exit(0)")
        eventually(lambda: not ask(cluster, "squeue", "-h"), "the queue to empty")
        assert hook.events == [("end", "succeeded", None)]
    assert (second.workdir(cluster.hosts[0]) / "ended").read_text() == "succeeded\n"


def test_status_logs_stop_fetch_and_clean_work_from_the_login_node(cluster):
    secret = "hf_not-for-slurm-to-keep"
    stage = Stage(cluster, launch_checkpoint_dir="out", launch_secrets=["HF_TOKEN"], HF_TOKEN=secret)
    assert stage.train(launch_detach=True, launch_prepare_once="echo $MUSTER_NODE >>filled").returncode == 0
    assert {start["env"]["HF_TOKEN"] for start in stage.started(4, attempt=1)} == {secret}
    assert (stage.workdir(cluster.hosts[0]) / "filled").read_text() == "gpu01\n"
    for host in cluster.hosts:
        assert host.run(["grep", "-rl", secret, "/run/slurm", host.home]).stdout == ""
    stage.do(range(4), "on_sigterm(lambda: (time.sleep(1), save(f'shard-{RANK}', 'saved'), sys.exit(0)))")

    waiting = Stage(cluster)
    assert "(Resources): the nodes that it needs are busy" in waiting.train(launch_detach=True).stdout
    assert "Resources" in stage.play("status").stdout
    assert [node["state"] for node in stage.record["nodes"]] == ["running"] * 2
    assert waiting.play("stop").returncode == 0
    assert (waiting.record["state"], waiting.record["slurm"]["state"]) == ("stopped", "CANCELLED")

    assert "gpu02  | rank 3 is up" in stage.play("logs").stdout
    assert re.findall(r".* \| .*", stage.play("logs", logs_ranks=3).stdout) == ["rank 3 on gpu02  | rank 3 is up"]
    assert stage.play("stop").returncode == 0
    assert (stage.record["state"], stage.record["checkpoint"]) == ("stopped", 1)
    assert "JobState=CANCELLED" in job_of(cluster, stage.record)
    assert stage.play("fetch").returncode == 0
    assert (stage.output / "files/out/shard-3").read_text() == "saved"
    assert stage.play("clean", clean_confirm=True).returncode == 0
    assert not stage.workdir(cluster.hosts[0]).exists()


def test_someone_else_s_scancel_is_a_stop(cluster):
    stage = Stage(cluster, launch_max_restarts=2).start(4)
    ask(cluster, "scancel", "--user=root")
    record = stage.finish()
    assert (record["state"], record["attempts"], "cancelled" in record["cause"]["evidence"]) == ("stopped", 1, True)


def test_slurm_s_refusal_is_passed_on(cluster):
    stage = Stage(cluster, launch_slurm_memory="1T")
    assert stage.train().returncode != 0
    assert "Memory specification can not be satisfied" in stage.record["cause"]["evidence"]


def test_the_container_form_as_far_as_it_runs_without_pyxis(cluster):
    stage = Stage(cluster, launch_slurm_image="~/pt.sqsh", launch_venv=None, launch_slurm_gpus=1)
    stage.variables |= {"launch_mounts": ["/data:/d:ro"], "launch_slurm_options": ["--container-mounts=/fsx:/fsx"]}
    stage.variables["muster_scratch"] = "~/local/scratch"
    for host in cluster.hosts[1:]:
        host.small_disk(host.home / "local", "8m")
    assert "srun here has no --container-image" in stage.train().stdout
    stand_ins = [host.install("srun", SRUN_WITH_PYXIS) for host in cluster.hosts]
    try:
        stage.start(2).tell([0, 1], "sys.exit(0)")
        assert stage.finish()["state"] == "succeeded"
    finally:
        for path in stand_ins:
            path.unlink()
    home = cluster.hosts[0].home
    assert f"--container-image={home}/pt.sqsh" in stage.log("sbatch")
    assert f"--container-mounts={home}/.muster:{home}/.muster," in stage.log("sbatch")
    assert ",/data:/d:ro,/fsx:/fsx\n" in stage.log("sbatch")
    assert not (home / ".muster/envs").exists()
    assert stage.log("sbatch").count("pyxis found the scratch folder on each node") == 1
