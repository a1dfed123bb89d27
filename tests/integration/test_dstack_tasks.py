"""dstack tasks on lab hosts. Only the GPUs, nvcc and all_reduce_perf are stand-ins."""

import shutil
import sys

import pytest
import yaml
from support import hardware, require
from support.slurm import slurm_lab
from support.stage import JOBS, Stage

SERVE = "import socket; s = socket.create_server(('::', 7001), family=socket.AF_INET6); " + (
    "print(*sorted(s.accept()[0].recv(99).decode() for _ in 'ab'))"
)
# The address stands inside single quotes, where no variable of the shell could.
CONNECT = """until python -c 'import os, socket
s = socket.create_connection(("${{ groups[0].nodes[0].IP_ADDRESS }}", 7001))
s.send((os.environ["DSTACK_NODE_RANK"] + ":" + os.environ["CUDA_VISIBLE_DEVICES"]).encode())'; do sleep 0.2; done"""
COUNTS = "echo $DSTACK_GPUS_PER_NODE of $DSTACK_GPUS_NUM"


def staged(lab, **task):
    stage = Stage(lab)
    (stage.folder / "task.dstack.yml").write_text(yaml.safe_dump({"type": "task", **task}))
    stage.variables = {
        "launch_name": stage.name,
        "launch_venv": sys.prefix,
        "launch_task": stage.folder / "task.dstack.yml",
    }
    return stage


def test_groups_run_their_own_commands_on_their_own_gpus_and_find_each_other(make_lab):
    lab = make_lab(3)
    for host in lab.hosts[1:]:
        host.install("nvidia-smi", hardware.nvidia_smi(4))
    head = {"name": "head", "commands": [COUNTS, f'python -c "{SERVE}"']}
    workers = {"name": "workers", "nodes": 2, "commands": [COUNTS, CONNECT], "resources": {"gpu": "H100:2"}}
    stage = staged(lab, groups=[head, workers])
    result = stage.train()
    assert result.returncode == 0, result.stdout
    assert stage.log("node-0") == "0 of 4\n1:0,1 2:0,1\n"
    assert stage.log("node-2").startswith("2 of 4\n")
    assert f"Command: from task.dstack.yml\n  # group head, 1 node\n  {COUNTS}\n" in result.stdout


def test_an_error_is_retried_and_an_idle_gpu_stops_the_run(make_lab):
    lab = make_lab(1)
    lab.hosts[0].install("nvidia-smi", hardware.nvidia_smi(2))  # they are 97% busy
    policy = {"min_gpu_utilization": 98, "time_window": "1s"}
    commands = ["((MUSTER_ATTEMPT > 1))", "sleep 1234"]
    stage = staged(lab, commands=commands, retry={"on_events": ["error"]}, utilization_policy=policy)
    assert "The use of GPU 0 on node-0 stayed below 98% for 1 s." in stage.train().stdout
    assert (stage.record["state"], stage.record["cause"]["id"], stage.record["attempts"]) == ("stopped", "gpu_idle", 2)


def test_the_programs_of_dstack_s_image_are_found_on_the_nodes_or_no_node_starts(make_lab):
    require("mpirun")
    lab = make_lab(2)
    mpirun = (
        "mpirun --allow-run-as-root --hostfile $DSTACK_MPI_HOSTFILE -n 2 /opt/nccl-tests/build/all_reduce_perf -b 8"
    )
    groups = [{"commands": [mpirun]}, {"commands": ["sleep infinity"]}]
    stage = staged(lab, groups=groups, startup_order="workers-first", stop_criteria="master-done")
    assert "lacks all_reduce_perf, which dstack's image has" in stage.train().stdout
    assert (stage.record["cause"]["id"], stage.record["attempts"]) == ("prepare_failed", 0)

    (build := lab.dir / "builds/0123").mkdir(parents=True)
    (build / "all_reduce_perf").write_text('#!/bin/sh\necho "measured on $(hostname) with $*"\n')
    (build / "all_reduce_perf").chmod(0o755)
    for host in lab.hosts:
        host.mount(build.parent, lab.dir / "home/nccl-tests")
    result = stage.train(muster_home=lab.dir / "home")
    assert result.returncode == 0, result.stdout
    assert "measured on node-1 with -b 8" in stage.log("node-0")


@pytest.mark.slow
def test_nvcc_is_taken_from_the_node_s_toolkit(make_lab):
    lab = make_lab(1)
    stage = staged(lab, commands=["nvcc"], nvcc=True, env={"CUDA_HOME": str(lab.dir / "cuda"), "PATH": "/usr/bin:/bin"})
    assert "this node has no nvcc. Install the CUDA toolkit" in stage.train().stdout
    (lab.dir / "cuda/bin").mkdir(parents=True)
    (lab.dir / "cuda/bin/nvcc").symlink_to(shutil.which("true"))
    assert stage.train().returncode == 0


@pytest.mark.slow
def test_a_torchrun_task_makes_one_world(lab, torch_env):
    torchrun = "torchrun --nproc-per-node=$DSTACK_GPUS_PER_NODE --node-rank=$DSTACK_NODE_RANK \\\n"
    torchrun += "  --nnodes=$DSTACK_NODES_NUM --master-addr=$DSTACK_MASTER_NODE_IP ${{ run.args }} reduce.py"
    stage = staged(lab, nodes=2, shell="bash", commands=[torchrun])
    shutil.copy(JOBS / "reduce.py", stage.folder)
    result = stage.train(launch_venv=torch_env, launch_args="--master-port=12345")
    assert result.returncode == 0, result.stdout
    assert "rank 1 of 2" in stage.log("node-1")


@pytest.mark.slow
def test_groups_and_a_gpu_count_under_slurm(make_lab):
    lab = slurm_lab(make_lab)
    first = {"commands": ["echo first: $DSTACK_NODES_IPS"], "resources": {"gpu": 1}}
    second = {"commands": [COUNTS, "echo '${{ groups[1].nodes[0].IP_ADDRESS }}'"], "resources": {"gpu": 1}}
    stage = staged(lab, groups=[first, second])
    result = stage.train()
    assert result.returncode == 0, result.stdout
    addresses = stage.log("gpu01").partition("first: ")[2].split()
    assert f"1 of 2\n{addresses[1]}\n" in stage.log("gpu02")
