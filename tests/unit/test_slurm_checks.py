"""The preflight and the proof of torch on the nodes of a Slurm allocation."""

from dataclasses import replace

import pytest
from ansible_collections.muster.cluster.plugins.module_utils.operations.slurm_check import allocated_gpus, torch_error
from ansible_collections.muster.cluster.plugins.module_utils.supervisor.allocation_checks import judge_allocation
from support import stand_in_torch
from support.catalogue import CATALOGUE
from support.hardware import facts, interface, rails
from support.node_files import NodeFiles

OPTIONS = {"preflight": True, "allow_busy_gpus": False, "ib_devices": None, "env": {}}


def report(adapters=(), devices=8, busy=(), **changes):
    found = facts(interface("eth0", "10.0.0.1/24"), adapters=adapters, gpus=devices)
    for index in busy:
        found["gpus"]["devices"][index]["processes"] = [{"pid": 1, "name": "python", "used_mib": 70000}]
    return {"facts": found, "gpus": list(range(8)), "is_finished": True, "torch_error": None} | changes


def judge(*reports, **options):
    return judge_allocation(dict(zip("abc", reports, strict=False)), OPTIONS | options)


@pytest.mark.parametrize(
    ("present", "count", "visible", "indices"),
    [
        (8, 2, "4,5", [4, 5]),
        (2, 2, "4,5", [0, 1]),
        (8, 2, "GPU-6,GPU-7", [6, 7]),
        (1, 2, "0,1", [0, 1]),
        (2, 2, "MIG-a,MIG-b", None),
        (8, 2, "", None),
        (8, 0, "", []),
    ],
)
def test_the_job_s_share_of_the_gpus(present, count, visible, indices):
    devices = facts(gpus=present)["gpus"]["devices"]
    assert allocated_gpus(devices, count, {"CUDA_VISIBLE_DEVICES": visible}) == indices


def test_only_the_job_s_own_gpus_must_be_free():
    assert judge(report(busy=[0], gpus=[4, 5]), report(busy=[0], gpus=None))[:3] == (None, [], [])
    assert judge(report(), report(busy=[4], gpus=[4, 5])).faulty == ["b"]
    assert judge(report(busy=[4]), allow_busy_gpus=True).cause is None
    assert judge(report(busy=[4]), preflight=False).cause is None


def test_a_node_with_a_port_down_is_named_with_advice_for_slurm():
    verdict = judge(report(rails()), report(rails(mlx5_3={"state": "DOWN"})), report(rails()))
    assert (verdict.faulty, verdict.cause["id"], verdict.cause["node"]) == (["b"], "preflight_failed", "b")
    assert verdict.cause["evidence"].startswith("b: mlx5_3 port 1 is Down")
    assert "--exclude" in verdict.cause["advice"] and "--limit" not in verdict.cause["advice"]


@pytest.mark.parametrize("devices", [0, 7])
def test_a_node_that_lacks_gpus_which_slurm_has_given_fails(devices):
    assert judge(report(), report(devices=devices)).faulty == ["b"]


def test_a_fault_of_all_nodes_is_not_cured_by_others_but_that_of_the_only_one_may_be():
    verdict = judge(report(busy=[0]), report(busy=[0]))
    assert (verdict.faulty, verdict.cause["evidence"][:8]) == ([], "a and b:")
    assert judge(report(busy=[0])).faulty == ["a"]


def test_a_proof_that_does_not_finish_only_warns():
    verdict = judge(report(is_finished=False))
    assert verdict.cause is None and "did not finish" in verdict.warnings[0]


def test_ib_devices_can_turn_rdma_off_and_otherwise_the_ports_are_the_site_s():
    nodes = report(rails()), report(rails())
    assert judge(*nodes)[3:] == (True, {"a": {}, "b": {}})
    assert judge(*nodes, ib_devices=[])[3:] == (False, {name: {"NCCL_NET": "Socket"} for name in "ab"})
    assert not judge(*nodes, env={"NCCL_IB_DISABLE": "1"}).expects_rdma


@pytest.fixture
def proof(tmp_path, monkeypatch):
    def run(kind, error, source="built", cuda="13.0", **changes):
        files = NodeFiles(replace(CATALOGUE[kind], **changes), tmp_path / "node")
        environment = stand_in_torch.environment(tmp_path / "env", cuda)
        (environment / "cuda-error-").write_text(error)
        monkeypatch.setenv("PATH", f"{environment}/bin:{files.root}/bin")
        return judge(report(torch_error=torch_error(source)))

    return run


@pytest.mark.parametrize(("kind", "backend"), [("hgx-a100", "cu126"), ("b200-ib", "cu129")])
def test_the_default_torch_on_an_older_driver_ends_the_run_and_names_the_build(proof, kind, backend):
    verdict = proof(kind, "The NVIDIA driver on your system is too old")
    assert (verdict.faulty, verdict.cause["id"]) == ([], "torch_check_failed")
    assert f"set venv_torch_backend={backend}." in verdict.cause["evidence"]


def test_the_user_s_own_environment_is_not_sent_to_venv_torch_backend(proof):
    evidence = proof("hgx-a100", "too old", source="launch_venv").cause["evidence"]
    assert "put in launch_venv a torch that is built for cu126" in evidence


@pytest.mark.parametrize(("source", "fails"), [("built", True), ("launch_image", False)])
def test_a_torch_for_cpus_is_a_fault_only_if_muster_built_it(proof, source, fails):
    assert bool(proof("hgx-h100", "Torch not compiled with CUDA enabled", source, cuda=None).cause) == fails


def test_a_gpu_that_fails_the_proof_is_the_node_s_fault(proof):
    assert proof("hgx-h100", "Error 802: system not yet initialized").faulty == ["a"]
