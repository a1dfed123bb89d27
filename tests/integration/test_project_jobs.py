"""Jobs that bring a uv project, or that install packages while they run, on lab hosts."""

import json
import subprocess
import sys
import zipfile

import pytest
import yaml
from support import cache
from support.packages import uv_wheels, wheel, write_files
from support.workloads import commit, git

PROJECT = """
[project]
name = "model"
version = "1"
dependencies = ["alpha"]
scripts = {model-train = "model:main"}
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"
"""
CODE = "import alpha, os, sys\ndef main(): print('{}', alpha.__version__, 'rank', os.environ['RANK'], *sys.argv[1:])"


@pytest.fixture
def wheels(tmp_path):
    return wheel(tmp_path / "wheels", "alpha").parent


def offline(*folders):
    return {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": " ".join(map(str, (uv_wheels(), *folders)))}


def versions(lab, name):
    markers = [next((host.home / name).glob("envs/*/.muster-ready")) for host in lab.hosts]
    return [json.loads(marker.read_text())["packages"] for marker in markers]


def test_a_locked_project_runs_its_console_script_and_an_edit_builds_nothing(lab, tmp_path, wheels):
    project = write_files(tmp_path / "project", {"pyproject.toml": PROJECT})
    with zipfile.ZipFile(next(uv_wheels().glob("uv-*"))) as archive:
        (tmp_path / "uv").write_bytes(archive.read(next(n for n in archive.namelist() if n.endswith("scripts/uv"))))
    (tmp_path / "uv").chmod(0o755)
    lock = [tmp_path / "uv", "lock", "--no-cache", "--no-index", f"--find-links={wheels}", f"--python={sys.executable}"]
    subprocess.run(lock, cwd=project, check=True)
    wheel(wheels, "alpha", "2.0")
    job = {"venv_project": project, "launch_script": "model-train", "launch_launcher": "direct", "launch_args": "--x"}
    for word in ("first", "edited"):
        write_files(project, {"src/model/__init__.py": CODE.format(word)})
        result = lab.playbook("train", job, env=offline(wheels))
        assert result.returncode == 0, result.stdout
        assert f"{word} 1.0 rank 0 --x" in result.stdout
        assert ("Setting up" in result.stdout) == (word == "first")

    write_files(project, {"pyproject.toml": PROJECT.replace('"alpha"', '"alpha>=2"')})
    stale = lab.playbook("train", job, ["-vvv"], env=offline(wheels))
    assert stale.returncode != 0 and "uv.lock is out of date" in stale.stdout
    assert "Using module file" not in stale.stdout


def test_a_task_that_clones_and_installs_runs_again_and_changes_no_other_run(lab, tmp_path, wheels):
    repository = tmp_path / "examples"
    repository.mkdir()
    git(repository, "init", "--initial-branch=main")
    commands = [f"git clone {repository} code", "cd code", "uv pip install -r requirements.txt", "python job.py"]
    task = {"type": "task", "name": "installs", "nodes": 2, "commands": commands}
    (tmp_path / "task.dstack.yml").write_text(yaml.safe_dump(task))
    site = {"venv_packages": [], "launch_env": {"UV_DEFAULT_INDEX": wheels.as_uri(), "UV_FIND_LINKS": str(wheels)}}
    for word in ("first", "second"):
        code = (
            f"import alpha; print('{word} commit', alpha.__version__, file=open('out', 'a')); print(open('out').read())"
        )
        commit(repository, {"requirements.txt": "alpha", "job.py": code})
        result = lab.playbook("train", site | {"launch_task": tmp_path / "task.dstack.yml"}, env=offline())
        assert result.returncode == 0, result.stdout
    assert "first commit 1.0" in result.stdout and "second commit 1.0" in result.stdout

    has_alpha = "python -c 'import alpha'"
    assert lab.playbook("exec", {"launch_name": "installs", "exec_command": has_alpha}).returncode == 0
    other = lab.playbook("train", site | {"launch_command": f"! {has_alpha}"}, env=offline())
    assert other.returncode == 0 and "Setting up" not in other.stdout, other.stdout


def test_a_node_that_joins_later_gets_the_versions_of_the_others(lab, wheels):
    job = {"launch_command": "true", "venv_packages": ["alpha"], "muster_home": "~/later"}
    assert lab.playbook("setup", job, ["--limit", "node-1"], env=offline(wheels)).returncode == 0
    wheel(wheels, "alpha", "2.0")
    result = lab.playbook("train", job, env=offline(wheels))
    assert result.returncode == 0 and "WARNING" not in result.stdout, result.stdout
    assert versions(lab, "later") == [["alpha==1.0"]] * 2


@pytest.mark.slow
def test_nodes_that_cannot_get_the_same_versions_are_named(make_lab, tmp_path):
    lab = make_lab(hosts=2)
    for number, host in enumerate(lab.hosts):
        wheel(tmp_path / host.name, "alpha", f"{number}.0")
        write_files(host.home, {".config/pip/pip.conf": f"[global]\nfind-links = {tmp_path / host.name}"})
    for playbook in ("setup", "train"):
        result = lab.playbook(playbook, {"launch_command": "true", "venv_packages": ["alpha"]}, env=offline())
        assert result.returncode == 0, result.stdout
        assert "Python environments differ" in result.stdout and "alpha==0.0" in result.stdout


@pytest.mark.slow
def test_torchrun_of_the_environment_starts_workers_that_see_what_the_job_installed(lab, wheels):
    code = "import alpha, torch.distributed as d; d.init_process_group('gloo'); print('world', d.get_world_size())"
    (lab.dir / "job.py").write_text(code)
    job = {"launch_script": "job.py", "launch_prepare": "pip install alpha", "launch_max_restarts": 1}
    env = offline(wheels, cache.wheelhouse(*cache.TORCH), cache.wheelhouse("pip"))
    result = lab.playbook("train", job | {"launch_env": env}, env=env)
    assert result.returncode == 0 and "world 2" in result.stdout, result.stdout
