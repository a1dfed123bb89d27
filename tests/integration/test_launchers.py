"""accelerate, mpirun, and dstack's variables and task files, over SSH."""

import shutil
import sys

import pytest
from support import cache, require, shared
from support.stage import JOBS, Stage

# Stands in for nccl-tests' program, which needs a GPU.
ALL_REDUCE_PERF = (
    '#!/bin/sh\necho "rank $OMPI_COMM_WORLD_RANK of $OMPI_COMM_WORLD_SIZE on $(hostname): $NCCL_IB_HCA $*"\n'
)


def only(stage, **variables):
    stage.variables = {"launch_name": stage.name, "launch_venv": sys.prefix, **variables}
    return stage


def guides_task(lab, name):
    text = shared("guides/crusoe-dstack-clusters.txt").read_text()
    start = text.index(f"type: task\nname: {name}")
    (lab.dir / "task.dstack.yml").write_text(text[start : text.index("\n\n", text.index("resources:", start))])
    return only(Stage(lab), launch_task="task.dstack.yml")


@pytest.mark.parametrize("launcher", ["accelerate", "mpirun"])
def test_a_launcher_makes_one_world(lab, launcher):
    require("mpirun")
    stage = Stage(lab, launch_venv=cache.torch_env_with("accelerate"), launch_launcher=launcher)
    result = stage.train(launch_script=JOBS / "reduce.py", launch_args=[f"--{launcher}"], launch_nproc_per_node=2)
    assert result.returncode == 0, result.stdout
    assert all(f"rank {rank} of 4" in stage.log(f"node-{rank // 2}") for rank in range(4))
    assert [node["exit_code"] for node in stage.record["nodes"]] == [0, 0]
    stage.wait_until_clear()


def test_an_accelerate_config_that_would_split_the_world_fails_the_run(lab):
    (lab.dir / "alone.yml").write_text("compute_environment: LOCAL_MACHINE\ndistributed_type: 'NO'\nuse_cpu: true\n")
    stage = Stage(lab, launch_venv=cache.torch_env_with("accelerate"), launch_launcher="accelerate")
    assert stage.train(launch_launcher_args=["--config_file", lab.dir / "alone.yml"]).returncode != 0
    assert (stage.record["cause"]["id"], stage.events("start")) == ("split_world", [])


def test_under_mpirun_a_rank_has_its_own_node_s_settings_and_is_named_when_it_fails(lab):
    require("mpirun")
    stage = Stage(lab, launch_launcher="mpirun", launch_secrets=["KEY"], KEY="a-secret-key").start(2)
    assert stage.events("start")[1]["env"].items() >= {"GLOO_SOCKET_IFNAME": "fab1", "KEY": "a-secret-key"}.items()
    stage.tell(1, "raise ValueError('bad batch')")
    cause = stage.finish()["cause"]
    assert (cause["id"], cause["node"], cause["rank"]) == ("user_exception", "node-1", 1)
    stage.wait_until_clear()
    assert not any((host.home / ".ssh").exists() for host in lab.hosts)


def test_under_mpirun_a_slow_save_outlasts_node_0_s(lab):
    require("mpirun")
    stage = Stage(lab, launch_launcher="mpirun", launch_checkpoint_dir="out").start(2)
    stage.do([0, 1], "on_sigterm(lambda: (time.sleep(3 * RANK), save(f'shard-{RANK}', 'saved'), sys.exit(0)))")
    assert stage.play("stop").returncode == 0
    assert (stage.finish()["checkpoint"], (stage.workdir(lab.hosts[1]) / "out/shard-1").read_text()) == (1, "saved")


def test_a_command_gets_dstack_s_variables_on_the_first_nodes_in_the_order_asked_for(make_lab):
    lab = make_lab(3)
    show = 'echo $DSTACK_NODE_RANK/$DSTACK_NODES_NUM $DSTACK_MASTER_NODE_IP $DSTACK_GPUS_NUM "$DSTACK_NODES_IPS"'
    stage = only(Stage(lab), launch_command=show, launch_nodes=2, launch_startup_order="workers-first")
    assert stage.train().returncode == 0
    assert stage.log("node-1") == "1/2 fd77::10 0 fd77::10\nfd77::11\n"
    assert stage.state(lab.hosts[1])["started"] < stage.state(lab.hosts[0])["started"]
    assert ([node["name"] for node in stage.record["nodes"]], stage.state(lab.hosts[2])) == (["node-0", "node-1"], {})


def test_the_guide_s_torchrun_task_runs_unchanged(lab, torch_env):
    stage = guides_task(lab, "train-distrib")
    shutil.copy(JOBS / "reduce.py", lab.dir / "multinode.py")
    result = stage.train(launch_venv=torch_env)
    assert result.returncode == 0, result.stdout
    assert "rank 1 of 2" in stage.log("node-1")
    assert "launch_task asks for GPUs in `resources`, and the nodes have none" in result.stdout


def test_the_guide_s_mpirun_task_runs_unchanged(make_lab):
    require("mpirun")
    lab = make_lab(2)
    files = {"hpcx/hpcx-init.sh": "hpcx_load() { :; }\n", "nccl-tests/build/all_reduce_perf": ALL_REDUCE_PERF}
    for name, text in files.items():
        (lab.dir / name).parent.mkdir(parents=True)
        (lab.dir / name).write_text(text)
        (lab.dir / name).chmod(0o755)
    for host in lab.hosts:
        for name in ("hpcx", "nccl-tests"):
            host.mount(lab.dir / name, f"/opt/{name}")
    stage = guides_task(lab, "nccl-tests")
    result = stage.train(launch_nproc_per_node=2)
    assert result.returncode == 0, result.stdout
    assert "rank 3 of 4 on node-1: ^mlx5_0:1 -b 8 -e 2G" in stage.log("node-0")
    stage.wait_until_clear()
