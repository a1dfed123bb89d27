"""AMD's GPUs, from captures of the kernel driver's topology and from the catalogue's MI300X."""

import re

import pytest
from ansible_collections.muster.cluster.plugins.module_utils.diagnosis.transport import nccl_transport
from ansible_collections.muster.cluster.plugins.module_utils.metrics.hardware import GpuSampler
from ansible_collections.muster.cluster.plugins.module_utils.probe import amd, pci
from ansible_collections.muster.cluster.plugins.module_utils.probe.deep.amd import read_vitals
from ansible_collections.muster.cluster.plugins.module_utils.probe.deep.kernel_events import read_events
from ansible_collections.muster.cluster.plugins.module_utils.probe.gpus import gpus
from support import shared
from support.catalogue import CATALOGUE
from support.node_files import NodeFiles, write


@pytest.fixture
def root(tmp_path, monkeypatch):
    for name, path in (("KFD", "sys/class/kfd/kfd"), ("DRM", "sys/class/drm"), ("DEVICE_FILES", "dev")):
        monkeypatch.setattr(amd, name, tmp_path / path)
    monkeypatch.setattr(pci, "DEVICES", tmp_path / "sys/bus/pci/devices")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    return tmp_path


@pytest.fixture
def mi300x(root):
    return NodeFiles(CATALOGUE["mi300x-broadcom"], root)


def unpack(root, capture):
    text = shared(f"field/other-hardware/{capture}.txt").read_text()
    parts = re.split(r"==> (.+) <==\n", text)[1:]
    write(amd.KFD / "topology", dict(zip(parts[::2], parts[1::2], strict=True)))
    write(root / "dev", {"kfd": "", **{f"dri/renderD{n}": "" for n in re.findall(r"drm_render_minor (\d+)", text)}})


def test_a_real_mi210_host_with_two_hives_of_four(root):
    unpack(root, "kfd-mi210-xgmi")
    devices = gpus(60)["devices"]
    assert {(gpu["name"], gpu["compute_cap"], gpu["partition"]) for gpu in devices} == {
        ("AMD Instinct MI210", "gfx90a", None)
    }
    assert [gpu["pci"][5:7] for gpu in devices[:4]] == ["63", "43", "03", "26"]
    assert [gpu["xgmi_peers"] for gpu in read_vitals()] == [3] * 8


def test_a_real_mi300x_host_in_cpx_mode(root):
    unpack(root, "kfd-mi300x-cpx")
    devices = gpus(60)["devices"]
    assert (len({gpu["uuid"] for gpu in devices}), len({gpu["pci"] for gpu in devices})) == (63, 8)
    assert {(gpu["name"], bool(gpu["partition"])) for gpu in devices} == {("AMD Instinct MI300X", True)}
    assert read_vitals()[0]["xgmi_peers"] == 7


def test_the_graphics_of_a_desktop_processor_are_no_gpu_to_train_on(root):
    write(amd.KFD, {"topology/nodes/1/properties": "simd_count 4\ngfx_target_version 100306\ndrm_render_minor 128"})
    write(root / "dev", {"kfd": "", "dri/renderD128": ""})
    assert gpus(60)["vendor"] is None


def test_a_container_has_the_gpus_whose_files_it_was_given_and_without_any_the_cause_is_named(root, mi300x):
    for index in range(2, 8):
        (root / f"dev/dri/renderD{128 + 8 * index}").unlink()
    assert [gpu["index"] for gpu in gpus(60)["devices"]] == [0, 1]
    (root / "dev/kfd").unlink()
    assert gpus(60)["error"] == "this login cannot open /dev/kfd"
    amd.KFD.rename(root / "unloaded")
    assert gpus(60)["without_driver"] == 8


def test_an_nvidia_smi_without_its_driver_does_not_hide_amds_gpus(root, mi300x):
    write(root, {"bin/nvidia-smi": "#!/bin/sh\necho NVIDIA-SMI has failed; exit 9"})
    (root / "bin/nvidia-smi").chmod(0o755)
    assert (gpus(60)["vendor"], gpus(60)["error"]) == ("amd", None)


def test_a_process_holds_only_the_gpus_on_which_it_has_memory(mi300x):
    write(amd.KFD / "proc/4194999", {"vram_100": 0, "vram_101": 5 << 30})
    holder = {"pid": 4194999, "name": "a process", "used_mib": 5120}
    assert [gpu["processes"] for gpu in gpus(60)["devices"][:2]] == [[], [holder]]


def test_ras_counts_are_summed_over_blocks_and_bad_pages_are_read(mi300x):
    pages = "0x00000001 : 0x00001000 : R\n0x00000002 : 0x00001000 : P"
    counts = {"umc_err_count": "ue: 1\nce: 5\nde: 3", "aca_sdma": "ue: 2\nce: 0", "aca_umc": "ue: 1\nce: 5"}
    write(mi300x.gpu_folders[1] / "ras", counts | {"gpu_vram_bad_pages": pages})
    expected = {"ecc_uncorrected": 3, "ecc_corrected": 5, "retirement_pending": True, "remap_failed": False}
    assert read_vitals()[1].items() >= expected.items()


def test_a_running_jobs_gpus_are_sampled(mi300x):
    write(mi300x.gpu_folders[0], {"gpu_busy_percent": 98})
    row = GpuSampler(workers=8).sample(0)
    assert [row[key][0] for key in ("use", "memory_mib", "power_w", "temperature_c")] == [98, 283, 139, 45]


def test_kernel_lines_that_report_no_error_and_an_adapter_that_recovered():
    log = (
        "amdgpu 0000:05:00.0: amdgpu: 0 uncorrectable hardware errors detected in umc block\n"
        "amdgpu 0000:05:00.0: amdgpu: 10 new uncorrectable hardware errors detected in umc block\n"
        "mlx5_core 0000:10:00.0: poll_health:800:(pid 0): device's health compromised - reached miss count\n"
        "mlx5_core 0000:20:00.0: poll_health:819:(pid 0): Fatal error 1 detected\n"
        "mlx5_core 0000:10:00.0: mlx5_health_try_recover:352:(pid 9): health recovery succeeded\n"
    )
    assert [(event["kind"], event["slot"], event["count"], event["recovered"]) for event in read_events(log)] == [
        ("uncorrected_error", "0000:05:00", 1, False),
        ("adapter_fatal", "0000:10:00", 1, True),
        ("adapter_fatal", "0000:20:00", 1, False),
    ]


def test_rccls_transport_and_a_provider_that_does_not_fit_the_driver():
    banner = "RCCL version : 2.21.5-HEAD:648a58d"
    ports = "node:1:1 [0] NCCL INFO NET/IB : Using [0]bnxt_re0:1/RoCE [RO]; OOB eth0:10.0.0.1<0>"
    found = nccl_transport([banner, ports, "node:1:1 [0] NCCL INFO Using network IB-CAST"])
    assert (found["transport"], found["version"], found["devices"]) == ("roce", "2.21.5", ["bnxt_re0"])
    warnings = shared("field/other-hardware/verbs-abi-mismatch.txt").read_text().splitlines()
    found = nccl_transport([*warnings, "NCCL INFO NET/IB : No device found.", "NCCL INFO Using network Socket"])
    assert "does not fit the adapter's kernel driver" in found["reason"]
