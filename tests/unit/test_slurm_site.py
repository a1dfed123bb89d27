"""What a Slurm site decides: its login profile, and how it counts CPUs."""

import os
import signal
import subprocess

import pytest
from ansible_collections.muster.cluster.plugins.module_utils.slurm import login_shell
from ansible_collections.muster.cluster.plugins.module_utils.slurm.partitions import cpu_count
from ansible_collections.muster.cluster.plugins.module_utils.slurm.scontrol import read_fields
from ansible_collections.muster.cluster.plugins.plugin_utils.launch.backends.slurm import node_share


@pytest.fixture(params=["/bin/bash", "/bin/sh"])
def after_profile(request, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SHELL", request.param)

    def read(text):
        (tmp_path / ".profile").write_bytes(os.fsencode(text))
        return login_shell.login_environment()

    return read


def test_a_noisy_profile_gives_its_variables_unchanged(after_profile):
    noise = "echo FAKE=1; printf 'quota \\377'; echo module: not found >&2; read answer; false\n"
    variables, warning = after_profile(f"{noise}export NCCL_IB_HCA='=mlx5_0\n\"a\" \udcff'; trap 'echo bye' EXIT")
    assert (variables["NCCL_IB_HCA"], warning) == ('=mlx5_0\n"a" \udcff', None)
    assert "FAKE" not in variables


def test_what_the_user_has_set_outranks_the_profile_and_search_paths_are_joined(after_profile, monkeypatch):
    for name, value in {"NCCL_DEBUG": "TRACE", "LD_LIBRARY_PATH": "/mine", "CUDA_PATH": "/mine"}.items():
        monkeypatch.setenv(name, value)
    variables, __ = after_profile("export NCCL_DEBUG=WARN LD_LIBRARY_PATH=/site CUDA_PATH=/site")
    assert [variables[name] for name in ("NCCL_DEBUG", "LD_LIBRARY_PATH", "CUDA_PATH")] == [
        "TRACE",
        "/site:/mine",
        "/mine",
    ]


def test_a_function_that_the_profile_exports_reaches_a_later_bash(after_profile, monkeypatch):
    monkeypatch.setenv("SHELL", "/bin/bash")
    variables, __ = after_profile('module() {\n echo "did $*"\n}; export -f module')
    assert subprocess.check_output(["bash", "-c", "module load cuda"], env=variables) == b"did load cuda\n"


def test_an_agent_that_the_profile_leaves_running_is_not_waited_for(after_profile):
    variables, __ = after_profile("sleep 1000 & export AGENT=$!")
    os.kill(int(variables["AGENT"]), signal.SIGKILL)  # fails if it has ended


@pytest.mark.parametrize("line", ["sleep 1000", "exec sh", "exit 1"])
def test_a_profile_that_never_finishes_is_a_warning(after_profile, monkeypatch, line):
    monkeypatch.setattr(login_shell, "TIMEOUT", 0.3)
    variables, warning = after_profile(f"export HALF=1; {line}")
    assert variables == dict(os.environ)
    assert "the job lacks its variables" in warning


def test_only_what_slurm_s_commands_need_is_stored(tmp_path):
    login_shell.store(tmp_path, {"PATH": "/opt/it's here:/bin", "SLURM_JWT": "secret", "HF_TOKEN": "secret"})
    assert login_shell.stored(tmp_path) == {**os.environ, "PATH": "/opt/it's here:/bin"}


DGX = "NodeName=a CoresPerSocket=56 CPUAlloc=0 CPUEfctv=224 CPUTot=224 Sockets=2 ThreadsPerCore=2 Comment=x CPUTot=1"


@pytest.mark.parametrize(
    ("node", "gpus", "options", "limit", "share"),
    [
        (DGX, 8, [], None, (224, "1800M")),
        (DGX, 1, [], None, (28, "225M")),
        (DGX, 0, [], None, (16, "128M")),
        (DGX, 1, ["--exclusive"], None, (None, "1800M")),
        (DGX, 1, ["--exclusive=user"], None, (28, "225M")),
        (DGX, 8, ["--hint=nomultithread"], None, (112, "1800M")),
        (DGX, 8, [], 200, (200, "1800M")),
        (DGX.replace("Efctv=224", "Efctv=216"), 8, [], None, (216, "1800M")),
        (DGX.replace("Efctv=224", "Efctv=216"), 1, [], None, (26, "225M")),  # Slurm would round 27 up to a core
        (DGX.replace("CPUEfctv=224", "CoreSpecCount=4"), 8, [], None, (216, "1800M")),  # before 22.05
        (DGX.replace("=224", "=112"), 8, ["--threads-per-core=1"], None, (112, "1800M")),
    ],
)
def test_the_job_asks_for_its_whole_share_of_a_node(node, gpus, options, limit, share):
    fields = read_fields(node)
    machine = {"name": "a", "cpus": int(fields["CPUTot"]), "gpus": 8, "memory_mb": 2000}
    facts = {"cpus": {"a": cpu_count(fields)}, "max_cpus": {"gpu": limit} if limit else {}}
    assert node_share([machine], gpus, gpus or 2, options, facts, "gpu") == share
