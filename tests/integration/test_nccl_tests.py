"""Test the role nccl_tests, and all_reduce_perf under the real mpirun. The program itself is a stand-in."""

import re

import pytest
from support import hardware
from support.benchmarks import assert_nothing_is_left, benchmark, build_variables, give_rails

OWN_KEYS = "# mine\nssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA no newline"


@pytest.fixture(scope="module")
def variables(tmp_path_factory):
    return build_variables(tmp_path_factory.mktemp("build"))


def role(lab, variables):
    play = lab.dir / "role.yml"
    play.write_text("- {hosts: cluster, gather_facts: false, roles: [muster.cluster.nccl_tests]}\n")
    return lab.playbook(play, variables)


def gpu_lab(make_lab, hosts, **options):
    lab = make_lab(hosts=hosts, **options)
    for host in lab.hosts:
        host.install("nvidia-smi", hardware.nvidia_smi(gpus=2))
        give_rails(host, hardware.rails(2))
        (host.home / ".ssh").mkdir(exist_ok=True)
        (host.home / ".ssh/authorized_keys").write_text(OWN_KEYS)
    return lab


def ssh_files(lab):
    """A file that is changed and then restored has a new ctime, and so has the folder if a file came and went."""
    paths = [host.home / name for host in lab.hosts for name in (".ssh", ".ssh/authorized_keys")]
    return [(path.stat().st_ino, path.stat().st_ctime_ns) for path in paths]


def assert_no_key_is_left(lab):
    assert_nothing_is_left(lab)
    assert [(host.home / ".ssh/authorized_keys").read_text() for host in lab.hosts] == [OWN_KEYS] * len(lab.hosts)


def test_the_role_builds_once_for_the_nodes_gpu_and_the_jobs_nccl(make_lab, variables):
    lab = make_lab(hosts=1)
    (host,) = lab.hosts
    host.install("nvidia-smi", "#!/bin/sh\necho 8.0; echo 8.0\n")
    variables = variables | {"nccl_tests_arch": None}

    first, second = role(lab, variables), role(lab, variables)

    assert (first.returncode, second.returncode) == (0, 0), first.stdout
    assert "changed=1" in first.stdout and "changed=0" in second.stdout
    (program,) = host.home.glob(".muster/nccl-tests/*/all_reduce_perf")
    (library,) = variables["launch_venv"].glob("lib/*/site-packages/nvidia/nccl/lib")
    said = host.run([program, "--help"], env={"LD_LIBRARY_PATH": str(library)}).stdout
    assert said == "-gencode=arch=compute_80,code=sm_80 with NCCL 4711\n"

    unreachable = variables | {"nccl_tests_repo": "/nowhere"}
    failed = role(lab, unreachable)
    assert failed.returncode and "node-0: Could not get v1 of /nowhere" in failed.stdout

    (host.home / "nccl-tests/build").mkdir(parents=True)
    program.rename(host.home / "nccl-tests/build/all_reduce_perf")
    found = role(lab, unreachable)
    assert found.returncode == 0 and "changed=0" in found.stdout


def test_mpirun_reaches_every_gpu_over_ipv6_and_authorized_keys_is_untouched(make_lab, variables):
    lab = gpu_lab(make_lab, 3, shared_home=True)
    before = ssh_files(lab)

    run = benchmark(lab, "--forks=2", benchmark_tests=["nccl_tests"], muster_home="~/my home", **variables)

    assert run.code == 0 and run.findings("fail", "warn", "unknown") == [], run.output + run.log("node-0")
    assert ("node-2", "nccl_tests_cluster", "370 GB/s at 4.29 GB over 6 ranks on ib") in run.findings("pass")
    assert ("node-2", "nccl_tests_node", "370 GB/s at 4.29 GB over 2 ranks") in run.findings("pass")
    ranks = re.findall(r"Rank +\d on (.*)", run.log("node-0").partition("Round 3")[2])
    assert ranks == [f"node-{index} with =fab{index}" for index in (0, 0, 1, 1, 2, 2)]
    assert ssh_files(lab) == before
    assert_no_key_is_left(lab)


def test_ranks_that_hang_are_ended_on_every_node(make_lab, variables):
    lab = gpu_lab(make_lab, 2)
    hanging = {"benchmark_env": {"STAND_IN_HANGS": 1}, "benchmark_timeout": 8}

    run = benchmark(lab, benchmark_tests=["nccl_tests"], **hanging, **variables)

    # On a busy machine the time may be up before the ranks have started, which is `unknown`.
    assert ("node-1", "nccl_tests_cluster") in [finding[:2] for finding in run.findings("fail", "unknown")]
    assert_no_key_is_left(lab)
