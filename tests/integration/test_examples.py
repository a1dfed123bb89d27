"""Each example, from its own job file, on two lab hosts that share no folder.

torchrun starts each one. The direct launcher resumes it, which spares an import of torch.
"""

import json
import re

import pytest
import yaml
from support import ROOT, cache


@pytest.fixture
def train(lab):
    def run(example, *extra, **variables):
        """Returns node 0's output and the record. `extra` follows the job file's arguments."""
        job = yaml.safe_load((ROOT / "examples" / example / "job.yml").read_text())
        own = {
            "launch_args": [*job["launch_args"], *extra],
            "launch_venv": cache.torch_env_with(*job["venv_packages"]),  # lab hosts reach no index
            "launch_env": {"OMP_NUM_THREADS": "1"},
            "muster_output": lab.dir / "runs",
        }
        result = lab.playbook("train", job | own | variables, cwd=ROOT)
        assert result.returncode == 0, result.stdout
        record = json.loads((lab.dir / "runs" / example / "run.json").read_text())
        assert (record["world_size"], record["attempts"]) == (2, 1), result.stdout
        assert result.stdout.count("world size 2 on cpu") == 1
        return result.stdout, record["metrics"]

    return run


def test_ddp_splits_the_data_learns_and_resumes(train):
    output, first = train("ddp", "--epochs=1")
    assert re.search(r"epoch 1: loss \S+ over 8192 points", output)
    output, second = train("ddp", "--epochs=3", launch_launcher="direct")
    assert "resumed from epoch 1" in output
    assert (first["step"], second["step"]) == (64, 192)
    assert second["values"]["loss"] < first["values"]["loss"] / 2


def test_fsdp_saves_a_shard_on_each_node_and_resumes_from_both(lab, train):
    def saved(host):
        folder = host.home / ".muster/work/fsdp/checkpoints"
        return {str(file.relative_to(folder)) for file in folder.glob("*/*.distcp")}

    output, _ = train("fsdp", "--steps=10")
    assert float(re.search(r"step 1: loss (\S+)", output)[1]) > 4
    own, whole = map(int, re.search(r"holds (\d+) of (\d+) parameters", output).groups())
    assert own * 2 == whole
    output, metrics = train("fsdp", "--steps=12", launch_launcher="direct")
    assert "resumed from step 10" in output
    assert float(re.search(r"step 11: loss (\S+)", output)[1]) < 3
    assert metrics["step"] == 12
    assert [saved(host) for host in lab.hosts] == [{"step-12/__0_0.distcp"}, {"step-12/__1_0.distcp"}]


def test_trainer_forms_one_world_and_resumes(train):
    _, first = train("trainer", "--max_steps=10", "--logging_steps=5")
    output, second = train("trainer", "--max_steps=20", "--logging_steps=5", launch_launcher="direct")
    assert len(re.findall(r"\{'loss':", output)) == 2, "only steps 15 and 20 are left"
    assert (first["step"], second["step"]) == (10, 20)
    assert second["values"]["loss"] < first["values"]["loss"]
