"""The probe, on this machine and on samples from real ones."""

import csv
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
from ansible_collections.muster.cluster.plugins.module_utils.probe import gpus, nvidia, pci, rdma
from ansible_collections.muster.cluster.plugins.module_utils.probe.gather import probe
from ansible_collections.muster.cluster.plugins.plugin_utils.inventory import payload
from support import hardware, shared
from support.catalogue import B200, CATALOGUE, H100, mlx5
from support.node_files import NodeFiles


@pytest.fixture
def install_smi(tmp_path, monkeypatch):
    def install(text):
        (tmp_path / "nvidia-smi").write_text(text)
        (tmp_path / "nvidia-smi").chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return install


def printing(listing, holders="", status=0):
    return (
        f'#!/bin/sh\ncase "$1" in --query-gpu=*) echo {shlex.quote(listing)} ;;\n'
        f"*) echo {shlex.quote(holders)} ;; esac\nexit {status}\n"
    )


def test_a_real_h100_nodes_sysfs():
    devices = {device["name"]: device for device in rdma.adapters(shared("field/sysfs-h100"))}
    assert len(devices) == 9
    assert (devices["mlx5_4"]["model"], devices["mlx5_4"]["firmware"]) == ("MT4129", "28.41.1000")
    assert devices["mlx5_4"]["ports"] == hardware.adapter("mlx5_4")["ports"]
    assert devices["mlx5_bond_0"]["ports"] == hardware.adapter("mlx5_bond_0", rate=200, layer="Ethernet")["ports"]


def test_files_that_are_missing_or_unreadable_give_none(tmp_path):
    hardware.write_sysfs(tmp_path, [hardware.adapter("rxe0", rate=2.5), hardware.adapter("mlx5_0")])
    port = tmp_path / "mlx5_0/ports/1"
    (port / "state").unlink()
    (port / "rate").unlink()
    (port / "rate").mkdir()
    [[broken], [soft]] = (device["ports"] for device in rdma.adapters(tmp_path))
    assert (broken["state"], broken["rate_gbps"], soft["rate_gbps"]) == (None, None, 2.5)


@pytest.mark.parametrize(
    ("sample", "name", "memory"),
    [("h100", "NVIDIA H100 80GB HBM3", 81559), ("h200-mig", "NVIDIA H200", 143771), ("l40s", "NVIDIA L40S", 46068)],
)
def test_real_drivers_know_the_fields_that_we_ask_for(install_smi, sample, name, memory):
    lines = shared(f"field/outputs/nvidia-smi-csv/{sample}-all-fields.txt").read_text().splitlines()
    header, row = list(csv.reader(lines, skipinitialspace=True))[:2]
    cells = {title.partition(" [")[0]: cell for title, cell in zip(header, row, strict=True)}
    install_smi(printing(", ".join(cells[field] for field in nvidia.GPU_FIELDS)))
    found = gpus.gpus(60)
    assert [(gpu["name"], gpu["memory_mib"], gpu["processes"]) for gpu in found["devices"]] == [(name, memory, [])]
    assert found["error"] is None


@pytest.mark.parametrize("status", [0, 15])
def test_a_lost_gpu_is_an_error_and_not_a_gpu(install_smi, status):
    lost = "Unable to determine the device handle for GPU0000:A1:00.0: Unknown Error"
    install_smi(printing(f"{lost}\n0, GPU-a, H100, 590.48, 81559, 0", status=status))
    found = gpus.gpus(60)
    assert (len(found["devices"]), found["error"]) == (1, lost)


def test_warnings_absent_values_and_commas_in_a_process_name(install_smi):
    listing = "0, GPU-a, GB10, 580.95, [N/A], [N/A]\nWARNING: infoROM is corrupted at gpu 0000:00:04.0"
    install_smi(printing(listing, "GPU-a, 77, /opt/a,b/python"))
    found = gpus.gpus(60)
    assert found["error"] is None
    assert [(gpu["memory_mib"], gpu["processes"]) for gpu in found["devices"]] == [
        (None, [{"pid": 77, "name": "/opt/a,b/python", "used_mib": None}])
    ]


@pytest.mark.parametrize(
    ("program", "timeout", "error"),
    [
        ("#!/bin/sh\nsleep 600 & wait", 0.2, "nvidia-smi did not answer within 0.2 s"),
        ("#!/bin/sh\nexit 9", 60, "nvidia-smi exited with 9"),
        ("", 60, "nvidia-smi could not be run: Exec format error"),
    ],
)
def test_a_broken_nvidia_smi_is_reported(install_smi, program, timeout, error):
    install_smi(program)
    expected = {"vendor": "nvidia", "devices": [], "error": error, "without_driver": 0, "gpudirect": None}
    assert probe(timeout)["gpus"] == expected


def test_gpus_without_a_driver_are_counted_but_not_their_switches(tmp_path, monkeypatch):
    for slot, (vendor, kind) in enumerate([("0x10de", "0x030200"), ("0x10de", "0x068000"), ("0x1a03", "0x030000")]):
        (tmp_path / str(slot)).mkdir()
        (tmp_path / str(slot) / "vendor").write_text(vendor)
        (tmp_path / str(slot) / "class").write_text(kind)
    monkeypatch.setattr(pci, "DEVICES", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert gpus.gpus(60)["without_driver"] == 1


@pytest.mark.parametrize("interpreter", [None, "auto_silent", f"{shutil.which('env')} {sys.executable}"])
def test_the_inventorys_script_gives_the_modules_facts(tmp_path, interpreter):
    (tmp_path / "json.py").write_text("raise SystemExit('a file in the home folder was imported')")
    command = f"printf 'Welcome {{'; {payload.command(interpreter)}; echo Bye"
    result = subprocess.run(command, shell=True, input=payload.script(), capture_output=True, cwd=tmp_path)
    found = payload.read_facts(result.stdout)
    assert found, result.stderr
    assert found.keys() == probe().keys()
    assert found["limits"] == probe()["limits"]
    assert "127.0.0.1/8" in found["interfaces"][0]["addresses"]


def test_the_inventorys_script_holds_exactly_the_modules_that_the_probe_imports():
    report = b"print(sorted(SOURCES) == sorted(name for name in sys.modules if name.split('.')[0] == 'muster'))"
    result = subprocess.run([sys.executable, "-I", "-"], input=payload.script() + report, capture_output=True)
    assert result.stdout.splitlines()[-1] == b"True", result.stderr


@pytest.fixture
def h100(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    return NodeFiles(CATALOGUE["hgx-h100"], tmp_path)


@pytest.mark.parametrize(
    ("sample", "expected"), [("h100", ("9.0", None)), ("h200-mig", ("9.0", "MIG")), ("l40s", ("8.9", None))]
)
def test_the_compute_capability_and_mig_of_real_gpus(h100, sample, expected):
    lines = shared(f"field/outputs/nvidia-smi-csv/{sample}-all-fields.txt").read_text().splitlines()
    header, row = list(csv.reader(lines, skipinitialspace=True))[:2]
    cells = dict(zip(header, row, strict=True))
    h100.set_gpu(0, {field: cells[field] for field in nvidia.NEWER_FIELDS})
    gpu = gpus.gpus(60)["devices"][0]
    assert (gpu["compute_cap"], gpu["partition"], gpu["pci"]) == (*expected, cells["pci.bus_id"][4:])


def test_a_driver_that_lacks_newer_fields_or_has_renamed_one_or_warns_of_the_inforom_still_lists_its_gpus(h100):
    for row in h100.smi["gpus"]:
        row["kmd_version"] = row.pop("driver_version")
        del row["compute_cap"]
    h100.smi |= {"warning": "WARNING: infoROM is corrupted at gpu 0000:13:00.0\n", "status": 14}
    h100.save_smi()
    found = gpus.gpus(60)
    assert [(gpu["driver"], gpu["compute_cap"]) for gpu in found["devices"]] == [("580.65.06", None)] * 8
    assert found["error"] is None


@pytest.mark.parametrize(
    ("module", "kernel", "expected"),
    [
        ("Open Kernel Module", "6.8.0", "dma_buf"),
        ("Open Kernel Module", "5.4.0-150", "off"),
        ("Kernel Module", "6.8.0", "off"),
    ],
)
def test_gpudirect_without_the_peer_memory_module(h100, tmp_path, monkeypatch, module, kernel, expected):
    (tmp_path / "version").write_text(f"NVRM version: NVIDIA UNIX {module} for x86_64  580.65.06\n")
    monkeypatch.setattr(nvidia, "MODULE_VERSION", tmp_path / "version")
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(("Linux", "node", kernel, "", "x86_64")))
    assert gpus.gpus(60)["gpudirect"] == expected


@pytest.mark.parametrize(
    ("gpu", "changes", "found"),
    [
        (B200, {}, 4),
        (H100, {}, 0),
        (H100, {"vpd": "SMDL=SW_MNG"}, 4),
        (B200, {"vpd": "storage"}, 0),
        (B200, {"chip": None}, 0),
    ],
)
def test_the_nvswitches_ports_are_known_by_their_mark_or_else_by_the_board(tmp_path, monkeypatch, gpu, changes, found):
    NodeFiles(replace(CATALOGUE["b200-ib"], gpu=gpu).with_nics(*mlx5(0, 1, 2, 3), **changes), tmp_path)
    monkeypatch.setattr(pci, "DEVICES", tmp_path / "sys/bus/pci/devices")
    local = [device["name"] for device in rdma.adapters(tmp_path / "sys/class/infiniband") if device["node_local"]]
    assert local == mlx5(*range(found))
