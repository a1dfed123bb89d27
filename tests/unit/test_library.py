"""The parts of the library for training scripts that need no peers."""

import json
import os
import subprocess
import sys

import pytest
from support import ROOT, eventually

LIBRARY = ROOT / "training_library"


def start(code, **env):
    env = {"PYTHONPATH": LIBRARY, "PYTHONDONTWRITEBYTECODE": "1", **env}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", f"import muster\n{code}"], env=env, text=True, **pipes)


def run(code, **env):
    """Returns the output and the errors. This Python has no torch."""
    return start(code, **env).communicate()


@pytest.fixture
def file(tmp_path):
    return tmp_path / "metrics.json"


def test_a_single_process_needs_neither_torch_nor_variables():
    code = """
@muster.once_per_node
def add(a, b): return a + b
muster.log_metrics({"loss": 1})
muster.log(add.__name__, add(1, b=2), muster.rank(), muster.world_size(), sep="/")
"""
    assert run(code) == ("add/3/0/1\n", "")


def test_other_workers_neither_print_nor_write(file):
    code = "muster.log('hello'); muster.log_metrics({'loss': 1})"
    assert run(code, RANK="1", LOCAL_RANK="1", WORLD_SIZE="2", MUSTER_METRICS=file) == ("", "")
    assert not file.exists()


@pytest.mark.parametrize("counter", ["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "MUSTER_NODES"])
def test_copies_that_would_train_alone_are_refused(counter):
    assert f"{counter} is 4, so each copy of this script would train alone" in run("muster.init()", **{counter: "4"})[1]


def test_the_newest_values_arrive_while_the_job_runs_and_at_its_end(file):
    code = """
for step in range(1000): muster.log_metrics({"loss": -step}, step)
input()
muster.log_metrics({"précision": 0.5})
raise SystemExit(3)
"""
    job = start(code, MUSTER_METRICS=file)
    eventually(lambda: file.exists() and json.loads(file.read_bytes())["step"] == 999)
    assert (job.communicate("\n"), job.returncode) == (("", ""), 3)
    assert json.loads(file.read_bytes()) == {
        "format_version": 1,
        "step": 999,
        "values": {"loss": -999, "précision": 0.5},
    }
    assert list(file.parent.iterdir()) == [file]


def test_a_diverged_value_takes_the_last_good_one_away(file):
    code = "for loss in (1, 'nan', 'inf'): muster.log_metrics({'loss': float(loss), 'rate': 2})"
    assert run(code, MUSTER_METRICS=file)[1].count("the metric 'loss' is") == 1
    assert json.loads(file.read_text())["values"] == {"rate": 2}


def test_names_past_the_limits_are_left_out_with_one_warning(file):
    code = "muster.log_metrics({'x' * 129: 1} | {f'm{n}': n for n in range(99)}); muster.log_metrics({'m0': 7})"
    assert run(code, MUSTER_METRICS=file)[1].count("The record holds 64 names") == 1
    assert json.loads(file.read_text())["values"] == {f"m{n}": n for n in range(64)} | {"m0": 7}


def test_a_file_that_cannot_be_written_does_not_end_the_job(tmp_path):
    job = start("muster.log_metrics({'loss': 1})", MUSTER_METRICS=tmp_path / "gone/metrics.json")
    assert (job.communicate()[1].count("metrics cannot be saved"), job.returncode) == (1, 0)


def test_what_is_not_a_number_is_named_even_without_a_file():
    assert "TypeError: The metric 'loss' must be one number" in run("muster.log_metrics({'loss': [1, 2]})")[1]


def test_the_paths_that_the_first_release_gave_for_pythonpath_still_work():
    path = os.pathsep.join(str(ROOT / "roles/launch/files" / name) for name in ("python", "aliases"))
    command = [sys.executable, "-c", "import muster, sf_tensor; print(muster.world_size())"]
    assert subprocess.check_output(command, env={"PYTHONPATH": path}, text=True) == "1\n"
