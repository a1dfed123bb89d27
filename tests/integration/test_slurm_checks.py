"""The preflight and the proof of torch on the nodes that a real Slurm allocates."""

from dataclasses import replace

import pytest
from support import eventually, stand_in_torch
from support.catalogue import CATALOGUE, NVSWITCH_PORTS
from support.hardware import nvidia_smi
from support.node_files import NodeFiles
from support.slurm import ask, slurm_lab
from support.stage import Stage


@pytest.mark.slow
def test_a_detached_job_leaves_out_the_nodes_that_fail_their_checks(make_lab):
    cluster = slurm_lab(make_lab, nodes=4)
    environment = stand_in_torch.environment(cluster.dir / "env")
    (environment / "cuda-error-gpu03").write_text("Error 802: system not yet initialized")
    cluster.hosts[1].install("nvidia-smi", nvidia_smi(2, busy=[0]))
    cluster.hosts[2].install("nvidia-smi", nvidia_smi(2, busy=[1]))  # another job's
    options = {"launch_nodes": 2, "launch_slurm_gpus": 1, "launch_slurm_options": ["--hold"], "launch_detach": True}
    stage = Stage(cluster, launch_venv=str(environment), **options)
    assert stage.train().returncode == 0
    ask(cluster, "scontrol", "release", "1")
    assert [start["node"] for start in stage.started(2, attempt=1)] == ["gpu02", "gpu04"]
    shown = stage.play("status").stdout
    busy, broken = (restart["cause"] for restart in stage.record["restarts"])
    assert (busy["id"], busy["node"], broken["id"], broken["node"]) == (
        *("preflight_failed", "gpu01"),
        *("torch_check_failed", "gpu03"),
    )
    assert "gpu01: GPU 0 is held by python" in shown and "Error 802" in shown
    assert (stage.record["state"], stage.record["attempts"], stage.record["warnings"]) == ("running", 1, [])


def test_a_torch_that_fits_no_node_ends_the_run_before_its_workers(make_lab):
    cluster = slurm_lab(make_lab, nodes=2)
    environment = stand_in_torch.environment(cluster.dir / "env")
    for host in cluster.hosts[1:]:
        NodeFiles(replace(CATALOGUE["hgx-a100"], gpus=2, nics=()), cluster.dir / host.name).mount_on(host)
        (environment / f"cuda-error-{host.name}").write_text("The NVIDIA driver on your system is too old")
    stage = Stage(cluster, launch_venv=str(environment), launch_nodes=1)
    result = stage.train()
    record = stage.record
    assert (record["state"], record["cause"]["id"], record["restarts"]) == ("failed", "torch_check_failed", [])
    assert "built for cu126" in result.stdout
    assert stage.events("start") == []


@pytest.mark.slow
def test_the_checks_can_be_turned_off(make_lab):
    cluster = slurm_lab(make_lab)
    environment = stand_in_torch.environment(cluster.dir / "env")
    (environment / "cuda-error-gpu01").write_text("Error 802: system not yet initialized")
    cluster.hosts[2].install("nvidia-smi", nvidia_smi(2, busy=[0]))
    stage = Stage(cluster, launch_venv=str(environment), launch_script=None, launch_args=[], launch_command="true")
    for variables, node in (({"launch_preflight": False}, "gpu01"), ({"venv_check_cuda": False}, "gpu02")):
        assert stage.train(**variables).returncode != 0
        assert stage.record["cause"]["node"] == node
        assert "no other node of the partition" in stage.record["cause"]["advice"]
    assert stage.train(launch_preflight=False, venv_check_cuda=False).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "has_rdma", "ports"),
    [
        (replace(CATALOGUE["b200-ib"], nics=NVSWITCH_PORTS), False, "^=mlx5_0:1,mlx5_1:1,mlx5_2:1,mlx5_3:1"),
        (CATALOGUE["b200-roce"], True, "=mlx5_4:1,mlx5_5:1,mlx5_6:1,mlx5_7:1"),
        (CATALOGUE["h200-roce"], True, None),
        (CATALOGUE["aws-p5"], True, None),
    ],
    ids=["nvswitch", "b200-roce", "roce", "efa"],
)
def test_rdma_is_required_where_the_nodes_have_a_fabric(make_lab, kind, has_rdma, ports):
    cluster = slurm_lab(make_lab)
    for number, host in enumerate(cluster.hosts[1:]):
        NodeFiles(kind, cluster.dir / host.name, number).mount_on(host)
    stage = Stage(cluster, launch_preflight=False, launch_slurm_gpus=1).start(2)
    assert [start["env"].get("NCCL_IB_HCA") for start in stage.events("start")] == [ports] * 2
    stage.tell([0, 1], "print('gpu01:1:1 [0] NCCL INFO Using network Socket'); sys.exit(0)")
    assert (stage.finish()["cause"] or {}).get("id") == ("socket_fallback" if has_rdma else None)
    eventually(lambda: not ask(cluster, "squeue", "-h"), "the queue to empty")
