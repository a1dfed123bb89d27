"""Test the role nccl_tests, and all_reduce_perf under the real mpirun. The program itself is a stand-in."""

import json
import re

import pytest
from support import hardware
from support.benchmarks import assert_nothing_is_left, benchmark, build_variables, give_rails

USER_KEYS = "# mine\nssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA no newline"


@pytest.fixture(scope="module")
def variables(tmp_path_factory):
    return build_variables(tmp_path_factory.mktemp("build"))


def write_play(lab, tasks):
    play = lab.dir / "play.yml"
    play.write_text(json.dumps([{"hosts": "cluster", "gather_facts": False, "tasks": tasks}]))
    return play


def run_role(lab, variables):
    return lab.playbook(write_play(lab, [{"import_role": {"name": "muster.cluster.nccl_tests"}}]), variables)


def gpu_lab(make_lab, hosts, **options):
    lab = make_lab(hosts=hosts, **options)
    for host in lab.hosts:
        host.install("nvidia-smi", hardware.nvidia_smi(gpus=2))
        give_rails(host, hardware.rails(2))
        (host.home / ".ssh").mkdir(exist_ok=True)
        (host.home / ".ssh/authorized_keys").write_text(USER_KEYS)
    return lab


def ssh_files(lab):
    """A file that is changed and then restored has a new ctime, and so has the folder if a file came and went."""
    paths = [host.home / name for host in lab.hosts for name in (".ssh", ".ssh/authorized_keys")]
    return [(path.stat().st_ino, path.stat().st_ctime_ns) for path in paths]


def assert_hosts_are_clean(lab):
    assert_nothing_is_left(lab)
    assert [(host.home / ".ssh/authorized_keys").read_text() for host in lab.hosts] == [USER_KEYS] * len(lab.hosts)


def test_the_role_builds_once_for_the_nodes_gpu_and_the_jobs_nccl(make_lab, variables):
    lab = make_lab(hosts=1)
    (host,) = lab.hosts
    host.install("nvidia-smi", "#!/bin/sh\necho 8.0; echo 8.0\n")
    variables = variables | {"nccl_tests_arch": None}

    first, second = run_role(lab, variables), run_role(lab, variables)

    assert (first.returncode, second.returncode) == (0, 0), first.stdout
    assert "changed=1" in first.stdout and "changed=0" in second.stdout
    (program,) = host.home.glob(".muster/nccl-tests/*/all_reduce_perf")
    (library,) = variables["launch_venv"].glob("lib/*/site-packages/nvidia/nccl/lib")
    help_text = host.run([program, "--help"], env={"LD_LIBRARY_PATH": str(library)}).stdout
    assert help_text == "-gencode=arch=compute_80,code=sm_80 with NCCL 4711\n"

    unreachable = variables | {"nccl_tests_repo": "/nowhere"}
    failed = run_role(lab, unreachable)
    assert failed.returncode and "node-0: Could not get v1 of /nowhere" in failed.stdout

    (host.home / "nccl-tests/build").mkdir(parents=True)
    program.rename(host.home / "nccl-tests/build/all_reduce_perf")
    found = run_role(lab, unreachable)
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
    assert_hosts_are_clean(lab)


def test_ranks_that_hang_are_ended_on_every_node(make_lab, variables):
    lab = gpu_lab(make_lab, 2)
    hanging = {"benchmark_env": {"STAND_IN_HANGS": 1}, "benchmark_timeout": 8}

    run = benchmark(lab, benchmark_tests=["nccl_tests"], **hanging, **variables)

    # On a busy machine the time may be up before the ranks have started, which is `unknown`.
    assert ("node-1", "nccl_tests_cluster") in [finding[:2] for finding in run.findings("fail", "unknown")]
    assert_hosts_are_clean(lab)


def test_the_variables_choose_each_hosts_program_and_mpi_and_a_wrong_one_is_named(make_lab, variables):
    lab = make_lab(hosts=5)
    _, custom, *_ = lab.hosts
    for name, text in {"mine/build/all_reduce_perf": 'echo "$OPAL_PREFIX" >~/mpi-used', "mpi/bin/mpirun": ""}.items():
        (custom.home / name).parent.mkdir(parents=True)
        (custom.home / name).write_text(f"#!/bin/sh\n{text}\n")
        (custom.home / name).chmod(0o755)
    by_host = {
        "nccl_tests_path": {"node-1": "~/mine", "node-2": "/nowhere"},
        "nccl_tests_mpi_home": {"node-1": "~/mpi", "node-3": "/nowhere"},
        "nccl_tests_cuda_home": {"node-4": "/nowhere"},
    }
    templates = {name: f"{{{{ by_host.{name}.get(inventory_hostname) }}}}" for name in by_host}
    tasks = [
        {"import_role": {"name": "muster.cluster.nccl_tests"}, "when": "inventory_hostname != 'node-0'"},
        {"debug": {"msg": "{{ inventory_hostname }} has {{ nccl_tests_result.program | default('nothing') }}"}},
    ]

    output = lab.playbook(write_play(lab, tasks), variables | templates | {"by_host": by_host}).stdout

    assert "node-0 has nothing" in output, output
    assert f"node-1 has {custom.home}/mine/build/all_reduce_perf" in output
    assert (custom.home / "mpi-used").read_text() == f"{custom.home}/mpi\n"
    assert "node-2: nccl_tests_path is /nowhere, and this node has no all_reduce_perf there" in output
    assert "node-3: /nowhere has no bin/mpirun" in output
    assert "node-4: nccl_tests_cuda_home is /nowhere" in output


def test_the_benchmark_role_runs_on_the_hosts_that_when_selects_over_ipv4_with_their_own_arguments(make_lab, variables):
    lab = gpu_lab(make_lab, 3)
    for index, host in enumerate(lab.hosts):
        host.sandbox.must("ip", "address", "add", f"10.77.200.1{index}/24", "dev", host.fabric_interface)
    before = ssh_files(lab)
    role = {"name": "muster.cluster.benchmark"}
    perftest, both = {"benchmark_tests": ["perftest"]}, {"benchmark_tests": ["perftest", "nccl_tests"]}
    tasks = [
        {"import_role": role, "when": "inventory_hostname != 'node-2'", "vars": perftest, "check_mode": True},
        {"import_role": role, "when": "inventory_hostname != 'node-0'", "vars": both},
    ]
    by_host = {
        "fabric_address": "10.77.200.1{{ inventory_hostname[-1] }}",
        "benchmark_bw_args": "--tclass 10{{ inventory_hostname[-1] }}",
        "benchmark_lat_args": ["-n", 77],
    }

    run = benchmark(lab, playbook=write_play(lab, tasks), **by_host, **variables)

    assert run.code == 0 and run.findings("fail", "warn", "unknown") == [], run.output + run.log("node-1")
    assert "would run 2 tests" in run.output
    assert list(run.report["nodes"]) == ["node-1", "node-2"]
    assert ("node-2", "nccl_tests_cluster", "370 GB/s at 4.29 GB over 4 ranks on ib") in run.findings("pass")
    assert re.search(r"ib_write_bw .* --tclass 101 -p \d+ 10.77.200.12\n", run.log("node-1"))
    assert re.search(r"ib_write_bw .* --tclass 102 -p", run.log("node-2"))
    assert re.search(r"ib_write_lat .* -n 77 -p", run.log("node-1"))
    (program,) = lab.hosts[1].home.glob(".muster/nccl-tests/*/all_reduce_perf")
    assert b"arch=compute_90" in program.read_bytes()  # from nccl_tests_arch
    assert not (lab.hosts[0].home / ".muster").exists()
    assert ssh_files(lab) == before
    assert_hosts_are_clean(lab)
