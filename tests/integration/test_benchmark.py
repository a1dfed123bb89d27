"""Test benchmark.yml in the lab: real torch over real links, and a stand-in perftest on stand-in rails."""

import os
import re
import signal
import subprocess
from dataclasses import replace

import pytest
from ansible_collections.muster.cluster.plugins.filter.nccl_tests import nccl_tests
from ansible_collections.muster.cluster.plugins.module_utils.common.home import READY
from support import eventually, hardware, require
from support.benchmarks import STANDINS, assert_nothing_is_left, benchmark, give_rails
from support.catalogue import CATALOGUE
from support.node_files import NodeFiles
from support.stage import PLAIN

PERFTEST = {"benchmark_tests": ["perftest"]}


def servers(host):
    return [one for one in host.processes() if "ib_write_bw" in " ".join(one.argv) and "-p" in one.argv]


@pytest.mark.slow
def test_torch_names_the_one_of_eight_hosts_whose_link_is_slow(make_lab, torch_env):
    lab = make_lab(hosts=8)
    for host in lab.hosts:  # so that the links are the bottleneck, however busy the cores are
        host.slow(1 if host.name == "node-5" else 20)

    variables = {"benchmark_max_size": "256K", "benchmark_thresholds": {"cpu_peers": 0.2}}
    run = benchmark(lab, "--forks=3", launch_venv=torch_env, **variables)

    assert run.code != 0
    ((node, check, detail),) = run.findings("fail")
    assert (node, check) == ("node-5", "torch_pair")
    assert "tried with node-4 and node-" in detail
    healthy = [host.name for host in lab.hosts if host.name != "node-5"]
    assert f"--limit {','.join(healthy)}" in run.output
    (together,) = [curve for curve in run.report["measurements"]["curves"] if curve["check"] == "torch_cluster"]
    assert together["nodes"] == healthy
    (row,) = nccl_tests(run.log("node-0").partition("Round 3")[2])["rows"]
    assert row["busbw"] == pytest.approx(row["size_bytes"] / row["time_us"] / 1000 * 2 * 6 / 7, rel=0.02)
    assert "skipping" not in run.output and "WARNING" not in run.output
    assert_nothing_is_left(lab)


def test_a_slow_rail_a_dead_rail_and_an_unreachable_node_are_named(make_lab):
    lab = make_lab(hosts=6)
    new = ["--ipv6-addr", "--use_cuda="]
    give_rails(lab.hosts[0], hardware.rails(2), options=new)
    give_rails(lab.hosts[1], hardware.rails(2), options=new, gbps={"mlx5_1": 95})
    give_rails(lab.hosts[2], hardware.rails(2), gbps={"mlx5_0": 0})
    give_rails(lab.hosts[3], hardware.rails(2), options=new)
    give_rails(lab.hosts[4], hardware.rails(2))
    for host in lab.hosts[:2]:
        host.install("nvidia-smi", hardware.nvidia_smi(gpus=2))
    lab.hosts[5].unplug()

    run = benchmark(lab, "--forks=2", "--timeout=5", **PERFTEST)

    assert run.code != 0
    slow, dead, absent = run.findings("fail", "warn", "unknown")
    assert slow[:2] == ("node-1", "ib_write_bw") and slow[2].startswith("mlx5_1:1: 95 Gb/s")
    assert dead[:2] == ("node-2", "ib_write_bw") and dead[2].startswith("mlx5_0:1:") and "status 12" in dead[2]
    assert absent[:2] == ("node-5", "reachable")
    assert "--ipv6-addr --report_gbits" in run.log("node-0") and "--use_cuda=" in run.log("node-0")
    assert " 127.0.0.1\n" in run.log("node-2") and "--ipv6-addr" not in run.log("node-2")
    assert_nothing_is_left(lab)


@pytest.mark.slow
def test_data_direct_is_used_where_the_adapter_and_perftest_have_it(make_lab):
    require("gcc")
    lab = make_lab(hosts=2)
    for name in ("libibverbs.so.1", "libmlx5.so.1"):
        subprocess.run(["gcc", "-shared", "-fPIC", STANDINS / "data_direct.c", "-o", lab.dir / name], check=True)
    for host, options in zip(lab.hosts, (["--use_cuda_dmabuf", "--use_data_direct"], []), strict=True):
        give_rails(host, hardware.rails(2), options=["--use_cuda=", *options])
        host.install("nvidia-smi", hardware.nvidia_smi(gpus=2))
        host.configure_sshd(f"SetEnv LD_LIBRARY_PATH={lab.dir}")

    def direct(run, node):
        return set(re.findall(r"-d (\w+) .* --use_cuda=\d --use_cuda_dmabuf --use_data_direct", run.log(node)))

    run = benchmark(lab, **PERFTEST)
    assert run.findings("fail", "warn", "unknown") == []
    assert (direct(run, "node-0"), direct(run, "node-1")) == ({"mlx5_1"}, set())
    assert direct(benchmark(lab, benchmark_env={"NCCL_IB_DATA_DIRECT": 0}, **PERFTEST), "node-0") == set()


@pytest.mark.slow
def test_on_amd_each_rail_is_tested_in_the_memory_of_its_own_gpu(make_lab, tmp_path):
    lab = make_lab(hosts=2)
    kind = CATALOGUE["mi300x-broadcom"]
    for number, host in enumerate(lab.hosts):
        give_rails(host, hardware.rails(1), options=["--use_cuda=", "--use_rocm=", "--use_rocm_dmabuf"])
        NodeFiles(replace(kind, nics=kind.nics[5:7]), tmp_path / host.name, number).mount_on(host)

    run = benchmark(lab, benchmark_tests=["perftest", "nccl_tests"])

    assert run.findings("fail", "warn", "unknown") == []
    used = re.findall(r"-d (\w+) .* --use_rocm=(\d) --use_rocm_dmabuf", run.log("node-0"))
    assert set(used) == {("bnxt_re5", "5"), ("bnxt_re6", "6")}


def test_a_server_that_hangs_is_ended_and_no_link_is_blamed(make_lab):
    lab = make_lab(hosts=2)
    for host in lab.hosts:
        give_rails(host, hardware.rails(1), hang=True)

    run = benchmark(lab, benchmark_timeout=2, **PERFTEST)

    assert run.code != 0 and "Nothing could be measured" in run.output
    assert run.findings("fail") == []
    assert [node for node, check, _ in run.findings("unknown") if check == "ib_write_bw"] == ["node-0", "node-1"]
    assert_nothing_is_left(lab)


def test_a_running_benchmark_is_not_disturbed_and_leaves_no_server_when_it_is_killed(make_lab):
    lab = make_lab(hosts=2)
    for host in lab.hosts:
        give_rails(host, hardware.rails(1), hang=True)
    first = lab.start_playbook("benchmark", PERFTEST)
    (server,) = eventually(lambda: servers(lab.hosts[1]), "the server")

    second = benchmark(lab, **PERFTEST)
    assert second.code != 0 and "Another benchmark is running on node-0 and node-1" in second.output
    job = lab.playbook("train", PLAIN | {"launch_command": "true"})
    assert job.returncode != 0 and "A benchmark is running on node-0 and node-1" in job.stdout
    (ready := lab.hosts[0].home / ".muster/envs/in-use" / READY).parent.mkdir(parents=True)
    ready.touch()
    (other_version := lab.hosts[0].home / ".muster/lib/other-version").mkdir()
    assert lab.playbook("clean", {"clean_confirm": True}).returncode == 0 and ready.exists()
    assert other_version.exists()  # the benchmark may be running from any version of the code

    os.killpg(first.pid, signal.SIGKILL)
    with open(f"/proc/{server.pid}/stat") as stat:
        os.kill(int(stat.read().rpartition(") ")[2].split()[1]), signal.SIGKILL)  # its parent, the agent
    for host in lab.hosts:
        eventually(lambda host=host: not host.processes(), f"{host.name} to have no processes")


def test_busy_gpus_are_refused_unless_allowed_and_check_mode_runs_nothing(make_lab):
    lab = make_lab(hosts=2)
    for host in lab.hosts:
        give_rails(host, hardware.rails(2))
    lab.hosts[1].install("nvidia-smi", hardware.nvidia_smi(busy=[3]))

    refused = benchmark(lab, **PERFTEST)
    assert refused.code != 0 and "python holds a GPU on node-1" in refused.output

    allowed = benchmark(lab, "--check", benchmark_allow_busy=True, **PERFTEST)
    assert allowed.code == 0 and "would run 2 tests" in allowed.output
    assert not allowed.folder.exists() and not (lab.hosts[0].home / ".muster").exists()


def test_a_live_job_is_not_disturbed(make_lab, torch_env):
    lab = make_lab(hosts=1)
    job = {"launch_name": "gpt", "launch_command": "sleep 600", "launch_venv": torch_env, "launch_detach": True}
    started = lab.playbook("train", job)
    assert started.returncode == 0, started.stdout

    run = benchmark(lab)

    assert run.code != 0 and "The run gpt is live on node-0" in run.output
