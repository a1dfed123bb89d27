"""Each parser of the probe, on small inputs written for this test, so that it runs without ../shared."""

import os
import shlex
import socket
import subprocess
import sys

import pytest
from ansible_collections.muster.cluster.plugins.module_utils.probe import network, rdma
from ansible_collections.muster.cluster.plugins.module_utils.probe import nvidia as quick_nvidia
from ansible_collections.muster.cluster.plugins.module_utils.probe.deep import (
    gather,
    neighbours,
    nvidia,
    software,
    sweep,
)
from ansible_collections.muster.cluster.plugins.module_utils.probe.deep.ports import port_details
from ansible_collections.muster.cluster.plugins.module_utils.probe.deep.xids import read_xids
from support import hardware
from support.node_files import write


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Put a program on the PATH. It prints the text of the first shell pattern that matches its arguments, or fails."""

    def put(name, answers):
        cases = "".join(f"{pattern}) printf %s {shlex.quote(text)} ;;\n" for pattern, text in answers.items())
        (tmp_path / name).write_text(f'#!/bin/sh\ncase "$*" in\n{cases}*) echo Unknown query; exit 2 ;;\nesac\n')
        (tmp_path / name).chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    software._loader_cache.cache_clear()
    yield put
    software._loader_cache.cache_clear()


def devices(driver="570.1"):
    return [{"index": index, "uuid": f"GPU-{name}", "driver": driver} for index, name in enumerate("ab")]


def test_an_adapter_its_device_file_and_its_counters(tmp_path, monkeypatch):
    root = hardware.write_sysfs(tmp_path / "devices", [hardware.adapter("hca3", "INIT", rate=56)])
    write(root / "hca3", {"hca_type": "MT1234", "fw_ver": "1.2.3", "board_id": "B_1", "device/net/ib7/mtu": 2044})
    write(root / "hca3", {"device/current_link_width": 8, "ports/1/counters/link_downed": 5})
    write(root / "hca3/ports/1", {"hw_counters/rnr_nak_retry_err": 9, "gids/0": ":".join(["0000"] * 8)})
    write(tmp_path, {"verbs/uverbs93/ibdev": "hca3"})
    monkeypatch.setattr(rdma, "VERBS", tmp_path / "verbs")
    [adapter] = rdma.adapters(root)
    expected = {"model": "MT1234", "firmware": "1.2.3", "interfaces": ["ib7"], "device_file_usable": False}
    assert adapter == hardware.adapter("hca3", "INIT", 56, device_file="/dev/infiniband/uverbs93", **expected)
    counters = {"link_downed": 5, "rnr_nak_retry_err": 9}
    assert port_details(root, [adapter]) == {
        "hca3:1": {"guid": None, "partition_keys": [], "counters": counters, "board": "B_1", "pcie_width": 8}
    }


def test_a_verbs_library_that_does_not_load_is_reported(tmp_path):
    (tmp_path / "libibverbs.so.1").write_text("not a library")
    code = f"from {rdma.__name__} import verbs_devices; print(verbs_devices())"
    env = {"LD_LIBRARY_PATH": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-c", code], env=os.environ | env, capture_output=True, text=True)
    assert f"{tmp_path}/libibverbs.so.1" in result.stdout, result.stderr


def test_the_login_address_is_the_servers_end(monkeypatch):
    monkeypatch.setenv("SSH_CONNECTION", "192.0.2.1 50000 192.0.2.2 22")
    assert network.login_address() == "192.0.2.2"


def test_gpu_vitals_are_matched_by_uuid_and_a_failed_query_loses_only_its_fields(install):
    install(
        "nvidia-smi",
        {
            "*ecc.mode*": "GPU-b, 00000000:2F:00.0, Disabled, [N/A], [N/A], Yes, 8, 90\n"
            "GPU-a, 00000000:1E:00.0, Enabled, 12, 3, [N/A], 16, 35\n",
            "*clocks_event_reasons*": "GPU-a, 0x0000000000000044\nGPU-b, [Not Supported]\n",
            "*recovery_action*": "GPU-a, Reset\n",
            "*remapped-rows*": "GPU-a, 1, 0\n",
            "nvlink*": "GPU 0: Test (UUID: GPU-a)\n\t Link 0: 25 GB/s\n\t Link 1: <inactive>\n",
        },
    )
    (first, second), errors = nvidia.read_vitals(devices(), 60)
    assert first == {
        "index": 0,
        "slot": "0000:1e:00",
        "ecc_enabled": True,
        "ecc_corrected": 12,
        "ecc_uncorrected": 3,
        "retirement_pending": None,
        "remap_pending": True,
        "remap_failed": False,
        "pcie_width": 16,
        "temperature": 35,
        "slowdown_reasons": 0x44,
        "fabric_state": None,
        "fabric_status": None,
        "nvlinks_up": 1,
        "xgmi_peers": None,
        "recovery_action": "Reset",
    }
    expected = {"ecc_enabled": False, "ecc_corrected": None, "retirement_pending": True, "slowdown_reasons": None}
    assert second.items() >= {"pcie_width": 8, "nvlinks_up": None, **expected}.items()
    assert errors == {"fabric": "Unknown query", "rows": "it answered for only 1 of 2 GPUs"}


def test_a_driver_before_535_is_asked_for_throttle_reasons(install):
    install("nvidia-smi", {"*clocks_throttle_reasons*": "GPU-a, 0x8\nGPU-b, 0x0\n"})
    vitals, errors = nvidia.read_vitals(devices("525.60"), 60)
    assert [gpu["slowdown_reasons"] for gpu in vitals] == [8, 0]
    assert sorted(errors) == ["basics", "fabric", "nvlink", "rows"]


def test_nvlinks_that_are_up_asleep_inactive_or_absent():
    listing = (
        "GPU 0: Test\n\t Link 0: 50 GB/s\n\t Link 1: 50 GB/s\n\t Link 2: 0 GB/s\n\t Link 3: Sleep\n"
        "GPU 1: Test\nNo status, as all links are inActive\n"
        "GPU 10: A card without NVLink\n"
    )
    assert nvidia.read_nvlinks(listing) == {0: 3, 1: 0}


def test_the_versions_of_the_kernel_module_and_of_libcuda(install, tmp_path, monkeypatch):
    write(tmp_path, {"version": "NVRM version: Test Open Kernel Module for x86_64  571.2.03  Release\nGCC 12.3.0 "})
    (tmp_path / "libcuda.so.1").symlink_to("libcuda.so.569.8")
    monkeypatch.setattr(quick_nvidia, "MODULE_VERSION", tmp_path / "version")
    install("ldconfig", {"-p": f"2 libs\n\tlibcuda.so.1 (libc6,x86-64) => {tmp_path}/libcuda.so.1\n"})
    install("dmesg", {})
    install("journalctl", {})
    facts = hardware.facts()
    facts["gpus"] |= {"vendor": "nvidia", "without_driver": 1}
    options = {"timeout": 60, "home": str(tmp_path), "scratch": None, "node": "a", "sweep": False}
    detail = gather.deepen(facts, 0, options)["gpus"]
    assert (detail["module_version"], detail["open_module"]) == ("571.2.03", True)
    assert (detail["cuda_library_version"], detail["errors"]) == ("569.8", {"xids": "Unknown query"})


def test_the_rdma_stack_is_ofeds_version_or_else_rdma_cores(install, tmp_path):
    install("ldconfig", {"-p": f"\tlibibverbs.so.1 (libc6,x86-64) => {tmp_path}/libibverbs.so.1.15.61.2\n"})
    install("ofed_info", {"-s": "MLNX_OFED_LINUX-9.9-0.1:\n"})
    assert software.rdma_software(60)["stack"] == "MLNX_OFED_LINUX-9.9-0.1"
    install("ofed_info", {})
    assert software.rdma_software(60)["stack"] == "rdma-core 61.2"


SWEEP = """\
CA     4  1 0x00000000000000a1 4x NDR - SW     1  5 0x00000000000000b1 ( 'one hca0' - 'left' )
CA     5  1 0x00000000000000a2 2x NDR - SW     2  6 0x00000000000000b2 ( 'two hca0' - 'right' )
SW     1  5 0x00000000000000b1 4x NDR - CA     4  1 0x00000000000000a1 ( 'left' - 'one hca0' )
SW     1  9 0x00000000000000b1 4x HDR - SW     2  8 0x00000000000000b2 ( 'left' - 'right' )
SW     2  8 0x00000000000000b2 4x HDR - SW     1  9 0x00000000000000b1 ( 'right' - 'left' )
SW     2  7 0x00000000000000b2 4x SDR                                    'right'
"""


def test_a_sweep_lists_each_adapter_and_each_link_between_switches_once():
    assert sweep.read_sweep(SWEEP) == {
        "adapters": {
            "00000000000000a1": {"rate": "4x NDR", "near": "one hca0 port 1", "far": "left port 5"},
            "00000000000000a2": {"rate": "2x NDR", "near": "two hca0 port 1", "far": "right port 6"},
        },
        "trunks": [{"rate": "4x HDR", "near": "left port 9", "far": "right port 8"}],
    }


def test_each_subnet_is_swept_once_and_a_port_that_is_down_or_forbidden_is_not(install):
    install("ibnetdiscover", {"*mlx5_[012]*": SWEEP})
    adapters = hardware.rails(4, mlx5_2={"state": "DOWN"})
    details = {f"mlx5_{index}:1": {"guid": f"00000000000000a{index + 1}"} for index in range(4)}
    assert sweep.sweeps(adapters, details, 60) == [sweep.read_sweep(SWEEP)]


def test_xids_with_a_cause_an_old_prefix_or_no_code():
    log = (
        "[ 1.0] NVRM: Xid (PCI:0000:3A:00): 45, pid=7, channel 2 caused by previous Xid 94\n"
        "NVRM: Xid (0000:3b:00): 62, a driver that prints no prefix\n"
        "[ 3.0] NVRM: The NVIDIA GPU 0000:3c:00.0\n[ 3.0] NVRM: (test card) in this system has\n"
        "[ 3.0] NVRM: fallen off the bus.\n"
    )
    found = [(xid["code"], xid["slot"], xid["age"] is None) for xid in read_xids(log)]
    assert found == [(94, "0000:3a:00", False), (62, "0000:3b:00", True), (79, "0000:3c:00", False)]


def test_the_deep_probe_lists_each_disk_once_and_names_the_slurm_job_on_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(gather, "gpu_detail", lambda *_: None)
    facts = hardware.facts(gpus=1)
    options = {"timeout": 60, "home": str(tmp_path / "new/home"), "scratch": None, "node": "a", "sweep": True}
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env=os.environ | {"SLURM_JOB_ID": "41"}) as job:
        facts["gpus"]["devices"][0]["processes"] = [{"pid": job.pid, "name": "cat"}]
        deep = gather.deepen(facts, 0, options)
    assert deep["jobs"] == {str(job.pid): "Slurm job 41"}
    assert [(disk["path"], disk["writable"]) for disk in deep["disks"]] == [(options["home"], True)]


def test_a_refused_connection_counts_as_reached_and_another_error_does_not(monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setattr(neighbours, "PORTS", (closed.getsockname()[1],))
        assert neighbours.attempts(["127.0.0.1"], None) == [None]
        assert neighbours.attempts(["127.0.0.1"], "::1") != [None]  # an IPv6 source cannot reach an IPv4 address
