"""The bundled model, with real torch."""

import os
import re
import shutil
import signal
import subprocess

import pytest
from ansible_collections.muster.cluster.plugins.module_utils.common.errors import MusterError
from ansible_collections.muster.cluster.plugins.plugin_utils.workloads.setup_plan import chosen_workload
from support.workloads import settings


def smoke(**variables):
    return chosen_workload(settings(train_workload="smoke", **variables))


def start_ranks(lab, torch_env, workload, *extra):
    """One plain process on each host, with a rendezvous at a bare IPv6 address."""
    ranks = []
    for rank, host in enumerate(lab.hosts):
        env = {"RANK": str(rank), "LOCAL_RANK": "0", "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": host.fabric_interface}
        env |= {"MASTER_ADDR": lab.hosts[0].fabric_address, "MASTER_PORT": "29500"}
        command = [torch_env / "bin/python", workload.source / workload.script, *workload.args(2, False), *extra]
        ranks.append(host.popen(command, env | {"PYTHONDONTWRITEBYTECODE": "1"}, stdout=subprocess.PIPE, text=True))
    return ranks


def finish(ranks):
    outputs = [rank.communicate(timeout=300)[0] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0], outputs
    return outputs


def test_ranks_stop_together_on_one_sigterm_and_resume(lab, torch_env):
    ranks = start_ranks(lab, torch_env, smoke(smoke_steps=10**9, smoke_save_every=10**9))
    assert any(line.startswith("step 1:") for line in ranks[0].stdout)
    (worker,) = [process for process in lab.hosts[1].processes() if process.environ.get("RANK") == "1"]
    os.kill(worker.pid, signal.SIGTERM)
    step = int(re.search(r"saved step (\d+)", finish(ranks)[0])[1])

    workload = smoke(smoke_steps=step + 5)
    shutil.copytree(*(host.home / workload.checkpoint_dir for host in lab.hosts))
    outputs = finish(start_ranks(lab, torch_env, workload, *workload.resume_args))
    assert all(f"resumed from step {step}\n" in output for output in outputs)
    assert "world size 2" in outputs[0]
    assert re.findall(r"^step (\d+):", outputs[0], re.MULTILINE)[-1] == str(step + 5)


def test_one_process_without_numpy_learns_to_write(tmp_path, torch_env):
    workload = smoke(smoke_steps=400, smoke_save_every=150)
    shutil.copytree(workload.source, tmp_path, dirs_exist_ok=True)
    (tmp_path / "numpy.py").write_text("raise ModuleNotFoundError(\"No module named 'numpy'\")")

    def run(*words):
        done = subprocess.run([torch_env / "bin/python", *words], cwd=tmp_path, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    output = run(workload.script, *workload.args(1, False))
    losses = [float(loss) for loss in re.findall(r"^step \d+: loss (\d\.\d{3})$", output, re.MULTILINE)]
    assert losses[0] > 4 > 0.5 > losses[-1]
    assert re.findall(r"saved step (\d+)", output) == ["150", "300", "400"]
    text = run(*workload.sample_args(False, "The cook", 200))
    assert text.startswith("The cook")
    assert len(text) == len("The cook") + 200 + 1
    words, known = re.findall("[a-z]{3,}", text.lower()), (tmp_path / "smoke_corpus.py").read_text().lower()
    assert sum(word in known for word in words) > 0.8 * len(words) > 10


def test_a_run_of_no_steps_is_refused():
    with pytest.raises(MusterError, match="smoke_steps is 0"):
        smoke(smoke_steps=0)
