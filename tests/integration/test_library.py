"""The library for training scripts and its alias, with real torch."""

import json
import subprocess

import pytest
from ansible_collections.muster.cluster.plugins.module_utils.diagnosis.reader import diagnose
from support import ROOT

LIBRARY = ROOT / "training_library"
ENV = {"PYTHONPATH": f"{LIBRARY}:{LIBRARY}/aliases", "PYTHONDONTWRITEBYTECODE": "1", "OMP_NUM_THREADS": "1"}

# Every name of the vendor's guide, used as the guide uses it.
TENSOR_CLOUD = """
import sf_tensor as sft
import os, torch
from sf_tensor.persist import dataDownload

sft.initialize_distributed_training()

@dataDownload
def fetch():
    with open("fetched", "a") as file:
        print(os.environ.get("RANK"), file=file)

fetch()
device = sft.get_device()
net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).to(device), device_ids=[device])
net(torch.ones(1, device=device)).backward()
share = torch.utils.data.DistributedSampler(range(12))
sft.log(f"{len(share)} of 12 items, fetched by {open('fetched').read().split()}")
sft.logAccuracy(torch.tensor(0.75, requires_grad=True))
"""

# Has no process group, as a script that leaves that to its framework has none yet.
WAITING = """
import os, pathlib, time, muster

@muster.once_per_node
def inner():
    return "inner"

@muster.once_per_node(shared=True)
def slow():
    earlier = sorted(os.listdir("done"))
    time.sleep(0.3)  # so that a worker that did not wait would be caught
    pathlib.Path("done", str(muster.rank())).touch()
    return inner(), earlier

@muster.once_per_node
def broken():
    if muster.rank():
        raise OSError("the disk is full")

print(slow(), sorted(os.listdir("done")))
try:
    broken()
except Exception as error:
    print(repr(error))
print(inner())
"""
TOLD = "Waited for another worker to run broken(), which failed. See the error of rank 2 on node-1."


def test_a_worker_that_only_waited_is_not_blamed():
    log = f'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\nRuntimeError: {TOLD}\n'
    assert diagnose(log.splitlines())["id"] == "peer_lost"


def python(torch_env, folder, *words):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run([torch_env / "bin/python", *words], cwd=folder, env=ENV, text=True, **pipes)
    assert done.returncode == 0, done.stdout
    return done.stdout


@pytest.fixture
def source(tmp_path):
    (tmp_path / "train.py").write_text(TENSOR_CLOUD)
    return tmp_path


def test_the_guides_script_runs_in_a_single_process(source, torch_env):
    assert python(torch_env, source, "train.py") == "12 of 12 items, fetched by ['None']\naccuracy 0.75\n"


@pytest.mark.slow
def test_the_guides_script_runs_under_plain_torchrun(source, torch_env):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    assert python(torch_env, source, *torchrun, "train.py") == "6 of 12 items, fetched by ['0']\naccuracy 0.75\n"


def test_the_guides_script_runs_as_a_job_only_with_the_alias(lab, source, torch_env):
    job = {"launch_name": "guide", "launch_src": source, "launch_script": "train.py", "launch_venv": torch_env}
    job["launch_launcher"] = "direct"
    assert "No module named 'sf_tensor'" in lab.playbook("train", job).stdout
    result = lab.playbook("train", job | {"launch_sf_tensor": True})
    assert result.returncode == 0, result.stdout
    assert [(host.home / ".muster/work/guide/fetched").read_text() for host in lab.hosts] == ["0\n", "1\n"]
    record = json.loads((lab.dir / "runs/guide/run.json").read_text())
    assert record["metrics"] == {"step": None, "values": {"accuracy": 0.75}}
    assert "accuracy 0.75" in lab.playbook("status", {"launch_name": "guide"}).stdout


def test_all_workers_wait_for_all_nodes_and_share_a_failure(lab, tmp_path, torch_env):
    (tmp_path / "done").mkdir()
    workers = []
    for rank, (node, local_rank) in enumerate([(0, 0), (0, 1), (1, 0)]):
        env = {"RANK": str(rank), "LOCAL_RANK": str(local_rank), "WORLD_SIZE": "3"}
        env |= {"MASTER_ADDR": lab.hosts[0].fabric_address, "MASTER_PORT": "29500"}
        command = ["env", "-C", tmp_path, torch_env / "bin/python", "-c", WAITING]
        workers.append(lab.hosts[node].popen(command, ENV | env, stdout=subprocess.PIPE, stderr=None, text=True))
    outputs = [worker.communicate(timeout=300)[0].splitlines() for worker in workers]
    told = repr(RuntimeError(TOLD))
    assert outputs == [
        ["('inner', []) ['0', '2']", told, "inner"],
        ["None ['0', '2']", told, "None"],
        ["('inner', ['0']) ['0', '2']", "OSError('the disk is full')", "inner"],
    ]
    assert [worker.returncode for worker in workers] == [0, 0, 0]


@pytest.mark.parametrize(("hidden", "raises"), [({}, True), ({"CUDA_VISIBLE_DEVICES": ""}, False)])
def test_a_run_with_gpus_that_torch_cannot_use_does_not_train_on_cpus(torch_env, hidden, raises):
    command = [torch_env / "bin/python", "-c", "import muster; muster.init()"]
    result = subprocess.run(command, env=ENV | {"MUSTER_ON_GPUS": "1"} | hidden, capture_output=True, text=True)
    assert (result.returncode != 0, "was given GPUs that torch" in result.stderr) == (raises, raises)
    if raises:
        assert diagnose(result.stderr.splitlines())["id"] == "wrong_build"
