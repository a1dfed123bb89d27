"""Test the burn-in through benchmark.yml, with real torch on the CPUs of lab hosts."""

import os
import re
import signal
from dataclasses import replace

import pytest
from support import eventually, hardware
from support.benchmarks import Benchmark, assert_nothing_is_left, benchmark
from support.burn import faulty_torch, plant
from support.catalogue import CATALOGUE
from support.node_files import NodeFiles, write

UTC = r"; seen at 20\d\d-\d\d-\d\d \d\d:\d\d:\d\d UTC$"
ONE_FLIP = "flip 4"  # the first timed product; on a busy machine, any later one may be that of whole numbers


@pytest.fixture
def burn(torch_env):
    return {"benchmark_tests": ["burn"], "benchmark_burn_seconds": 2, "launch_venv": torch_env}


def with_faults(lab, *faults):
    for host, own in zip(lab.hosts, faults, strict=True):
        plant(host.home, own)
    return {"benchmark_env": faulty_torch(lab.dir / "plant")}


def workers(host):
    return [process for process in host.processes() if "load" in process.argv]


def test_a_slowed_worker_and_a_single_flipped_bit_are_named_and_the_healthy_node_is_not(make_lab, burn):
    lab = make_lab(hosts=3)

    run = benchmark(lab, "--forks=2", **burn, **with_faults(lab, {"cpu": "slow"}, {}, {"cpu": ONE_FLIP}))

    assert run.code != 0 and "--limit node-1" in run.output
    slow, flipped = run.findings("fail", "warn", "unknown")
    assert slow[:2] == ("node-0", "burn_speed") and "where peers reach" in slow[2]
    assert flipped[:2] == ("node-2", "burn_results")
    assert re.search(rf", 1 of \d+ times: value 773 was wrong, 0x\w+ instead of 0x\w+ \(1 bit\){UTC}", flipped[2])
    assert flipped[2] in run.output
    records = run.report["measurements"]["burn"]
    assert [record["verdict"] for record in records] == ["fail", "pass", "fail"]
    assert len({record["hash"] for record in records}) == 1
    assert "For the provider" in (run.folder / "report.html").read_text()
    assert 'burn_flops_per_second{node="node-1",device="the CPU"}' in (run.folder / "report.prom").read_text()
    assert_nothing_is_left(lab)


@pytest.mark.slow
def test_a_worker_that_is_paused_for_most_of_the_time_is_named(make_lab, burn):
    lab = make_lab(hosts=2)
    pause = "while :; do pid=$(pgrep -f '[b]urn.py load'); kill -STOP $pid; sleep 0.4; kill -CONT $pid; sleep 0.1; done"
    pauser = lab.hosts[1].popen(["sh", "-c", f"exec 2>/dev/null; {pause}"])

    run = benchmark(lab, **burn | {"benchmark_burn_seconds": 4})

    lab.hosts[1].kill_all()
    pauser.wait()
    [paused] = run.findings("fail", "warn", "unknown")
    assert paused[:2] == ("node-1", "burn_speed") and "was paused or throttled for" in paused[2]


@pytest.mark.slow
def test_nobody_is_accused_on_busy_cpus_and_without_a_fabric(make_lab, burn):
    lab = make_lab(hosts=4)
    for host in lab.hosts:
        host.run(["ip", "link", "delete", host.fabric_interface])
    rivals = [lab.hosts[0].popen(["sh", "-c", "while :; do :; done"]) for _ in range(4)]

    run = benchmark(lab, **burn)

    lab.hosts[0].kill_all()
    for rival in rivals:
        rival.wait()
    assert run.code == 0 and "4 nodes: 4 passed" in run.output, run.output
    assert "For the provider" not in (run.folder / "report.html").read_text()


@pytest.mark.slow
def test_the_burn_in_follows_the_other_tests_and_keeps_a_faulty_node_out_of_the_last_round(make_lab, burn):
    lab = make_lab(hosts=3)
    variables = burn | {"benchmark_tests": ["burn", "torch"], "benchmark_max_size": "256K"}

    run = benchmark(
        lab, benchmark_thresholds={"cpu_peers": 0}, **variables, **with_faults(lab, {}, {"cpu": "flip always"}, {})
    )

    assert [finding[:2] for finding in run.findings("fail", "warn", "unknown")] == [("node-1", "burn_results")]
    assert run.report["measurements"]["curves"][-1]["nodes"] == ["node-0", "node-2"]


@pytest.mark.slow
def test_gpus_that_hang_or_crash_are_named_with_their_serials_and_the_others_finish(make_lab, burn):
    lab = make_lab(hosts=1)
    (host,) = lab.hosts
    serials = "--query-gpu=uuid,serial) for i in 0 1 2 3; do echo GPU-$i, 165292300000$i; done ;;\nesac"
    host.install("nvidia-smi", hardware.nvidia_smi(gpus=4).replace("esac", serials))
    # The Xid appears once the workers have started.
    xid = "[1.0] NVRM: Xid (PCI:0000:02:00): 48, pid=1, An uncorrectable double bit error"
    started = f"ls {host.home}/.muster/benchmarks/*/*/*/1.out >/dev/null 2>&1"
    host.install("dmesg", f"#!/bin/sh\nif {started}; then echo '{xid}'; fi")
    faults = with_faults(lab, {"cuda:0": "hang", "cuda:2": "crash"})

    run = benchmark(lab, benchmark_timeout=45, benchmark_thresholds={"peers": 0}, **burn, **faults)

    hung, crashed, logged = run.findings("fail", "warn")
    assert hung[2].startswith("GPU 0 (serial 1652923000000, PCI 0000:00:00.0, UUID GPU-0) hung during matrix products")
    assert crashed[2].startswith("GPU 2 (serial 1652923000002, ") and "uncorrectable ECC error" in crashed[2]
    assert logged[1] == "burn_errors" and logged[2].startswith("GPU 2 ") and "): 48, " in logged[2]
    records = run.report["measurements"]["burn"]
    assert [bool(record["peer_copy_rate"]) for record in records] == [False, True, False, True]
    assert (records[1]["power_w"], records[1]["throttle_reasons"]) == (612.4, ["power cap"])
    assert_nothing_is_left(lab)


@pytest.mark.slow
def test_the_errors_that_an_amd_gpu_has_under_load_are_named_with_its_serial(make_lab, burn, tmp_path):
    lab = make_lab(hosts=1)
    files = NodeFiles(replace(CATALOGUE["mi300x-broadcom"], gpus=2, nics=()), tmp_path)
    for index, folder in enumerate(files.gpu_folders):
        write(folder, {"serial_number": f"69235100{index}", "ras/umc_err_count": "ue: 0\nce: 40"})
    files.log("[2.0] amdgpu 0000:13:00.0: amdgpu: GPU reset begin!")  # before the burn-in
    files.mount_on(lab.hosts[0])
    faults = with_faults(lab, {"slots": ["0000:23:00", "0000:13:00"], "cuda:0": ONE_FLIP})
    play = lab.start_playbook("benchmark", burn | faults | {"benchmark_thresholds": {"peers": 0}})
    eventually(lambda: workers(lab.hosts[0]), "the workers")

    write(files.gpu_folders[1], {"ras/umc_err_count": "ue: 1\nce: 40"})
    files.log("[9.0] amdgpu 0000:23:00.0: amdgpu: 1 uncorrectable hardware errors detected in umc block")

    run = Benchmark(play.wait(timeout=300), play.log.read_text(), lab.dir / "runs/benchmark")
    details = [detail for _, _, detail in run.findings("fail", "warn")]
    assert all(detail.startswith("GPU 1 (serial 692351001, PCI 0000:23:00.0, ") for detail in details), details
    for detail, words in zip(details, ("different bits", "1 uncorrected ECC error", "in umc block"), strict=True):
        assert words in detail
    healthy = run.report["measurements"]["burn"][1]
    assert (healthy["serial"], healthy["power_w"], healthy["throttle_reasons"]) == ("692351000", 139, None)


@pytest.mark.parametrize(
    "how", ["interrupted", *(pytest.param(how, marks=pytest.mark.slow) for how in ("killed", "disconnected"))]
)
def test_nothing_keeps_running_without_the_controller(make_lab, burn, how):
    lab = make_lab(hosts=2)
    # With one fork, no task of Ansible's is waiting on the second node.
    play = lab.start_playbook("benchmark", burn | {"benchmark_burn_seconds": 3600}, ["--forks=1"])
    eventually(lambda: all(map(workers, lab.hosts)), "the workers")

    if how == "disconnected":
        lab.hosts[1].unplug()
        eventually(lambda: not lab.hosts[1].processes(), "the node to stop by itself", timeout=200)
        assert workers(lab.hosts[0])
    os.killpg(play.pid, signal.SIGKILL if how == "killed" else signal.SIGINT)

    play.wait(timeout=60)
    for host in lab.hosts:  # sooner than the heartbeat expires
        eventually(lambda host=host: not host.processes(), f"{host.name} to have no processes", timeout=45)


@pytest.mark.slow
def test_a_node_that_restarts_under_load_fails_and_the_other_is_still_judged(make_lab, burn):
    lab = make_lab(hosts=2)
    play = lab.start_playbook("benchmark", burn | {"benchmark_burn_seconds": 10})
    eventually(lambda: workers(lab.hosts[0]), "the worker")

    lab.hosts[0].reboot()

    assert play.wait(timeout=200) != 0
    assert "the node restarted" in play.log.read_text() and "--limit node-1" in play.log.read_text()


@pytest.mark.slow
def test_busy_gpus_are_refused_and_a_torch_without_cuda_accuses_no_gpu(make_lab, burn):
    lab = make_lab(hosts=1)
    lab.hosts[0].install("nvidia-smi", hardware.nvidia_smi(gpus=2, busy=[1]))

    refused = benchmark(lab, **burn)
    assert refused.code != 0 and "python holds a GPU on node-0" in refused.output

    run = benchmark(lab, benchmark_allow_busy=True, **burn)
    assert run.code != 0 and "Nothing could be measured" in run.output and "cannot use this node's GPUs" in run.output
    assert run.findings("fail", "warn") == []
