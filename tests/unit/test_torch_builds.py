"""The build of torch is chosen before the download, and proved with a kernel. uv is real; the wheels are ours."""

import os
from dataclasses import replace

import pytest
from ansible_collections.muster.cluster.plugins.module_utils.common.errors import MusterError
from ansible_collections.muster.cluster.plugins.module_utils.environments import build, uv
from ansible_collections.muster.cluster.plugins.module_utils.probe import amd
from ansible_collections.muster.cluster.plugins.plugin_utils.setup.same_versions import differences
from support.catalogue import B200, CATALOGUE, H100, MI300X, RTX_4090
from support.node_files import NodeFiles, write
from support.packages import wheel

TORCH = """
from types import SimpleNamespace
version = SimpleNamespace(cuda={cuda!r}, hip={hip!r})
def fail(message):
    if message:
        raise RuntimeError(message)
cuda = SimpleNamespace(init=lambda: fail({start!r}), device_count=lambda: 8, get_device_capability=lambda index: 9)
def arange(count, device):
    fail({kernel!r})
    return SimpleNamespace(sum=lambda: SimpleNamespace(item=lambda: sum(range(count)) + {wrong}))
"""
# With a backend, uv takes torch from that index of PyTorch's alone. This gives it a folder for each in its place.
UV = """#!/bin/bash
echo "$*" >>{root}/calls
for word; do
  shift
  case $word in
  --torch-backend=*) UV_FIND_LINKS=file://{root}/${{word#*=}} ;;
  *) set -- "$@" "$word" ;;
  esac
done
exec {uv} "$@"
"""
V100 = replace(H100, name="Tesla V100", compute_cap="7.0")
RTX_5090 = replace(RTX_4090, name="NVIDIA GeForce RTX 5090", compute_cap="12.0")


def torch_wheel(folder, version, cuda=None, hip=None, start="", kernel="", wrong=0, requires=()):
    code = TORCH.format(cuda=cuda, hip=hip, start=start, kernel=kernel, wrong=wrong)
    wheel(folder, "torch", version, code=code, requires=requires)


@pytest.fixture
def node(building_node, tmp_path, monkeypatch):
    """Its index has the two releases of torch as PyPI does: one for CUDA 13.0, and an older one for 12.4."""
    real = building_node.home.root / f"tools/uv-{uv.VERSION}/uv"
    write(tmp_path, {"uv-program": UV.format(root=tmp_path, uv=real)})
    (tmp_path / "uv-program").chmod(0o755)
    monkeypatch.setattr(build, "pinned_uv", lambda *_: tmp_path / "uv-program")
    for version, runtime, cuda in (
        ("2.13.0", "nvidia_cuda_runtime", "13.0"),
        ("2.5.1", "nvidia_cuda_runtime_cu12", "12.4"),
    ):
        wheel(building_node.wheels, runtime, f"{cuda}.96")
        torch_wheel(building_node.wheels, version, cuda, requires=[runtime])
    for backend, options in {"cu126": {"cuda": "12.6"}, "cu129": {"cuda": "12.9"}, "rocm7.1": {"hip": "7.1"}}.items():
        torch_wheel(tmp_path / backend, f"2.13.0+{backend}", **options)
    for folder in (building_node.wheels, *(tmp_path / name for name in ("cu126", "cu129", "rocm7.1"))):
        wheel(folder, "numpy")
        wheel(folder, "trainer", requires=["torch"])

    def with_gpus(gpu, driver="580.65.06"):
        NodeFiles(replace(CATALOGUE["hgx-h100"], gpu=gpu, driver=driver, nics=()), tmp_path / "node")
        monkeypatch.setenv("PATH", f"{tmp_path}/node/bin:{os.environ['PATH']}")
        monkeypatch.setattr(amd, "KFD", tmp_path / "node/sys/class/kfd/kfd")
        monkeypatch.setattr(amd, "DEVICE_FILES", tmp_path / "node/dev")

    building_node.with_gpus = with_gpus
    return building_node


def installs(tmp_path):
    calls = (tmp_path / "calls").read_text().splitlines()
    return [call for call in calls if call.startswith(("pip install", "sync")) and "--dry-run" not in call]


@pytest.mark.parametrize(
    ("gpu", "driver", "version"),
    [
        (H100, "580.65.06", "2.13.0"),
        (H100, "535.183.01", "2.13.0+cu126"),
        (B200, "580.65.06", "2.13.0"),
        (B200, "570.148.08", "2.13.0+cu129"),
        (RTX_5090, "575.57.08", "2.13.0+cu129"),
        (V100, "580.65.06", "2.13.0+cu126"),
        (MI300X, "", "2.13.0+rocm7.1"),
    ],
)
def test_the_first_build_that_is_installed_fits_the_driver_and_the_gpu(node, tmp_path, gpu, driver, version):
    node.with_gpus(gpu, driver)
    node.build()
    assert f"torch=={version}" in node.packages
    assert len(installs(tmp_path)) == 1


def test_a_users_torch_keeps_pypis_build_where_that_fits_and_another_packages_torch_is_chosen_too(node):
    node.with_gpus(H100, "535.183.01")
    node.build(venv_packages=["torch==2.5.1"])
    assert "torch==2.5.1" in node.packages
    node.build(venv_packages=["trainer"])
    assert "torch==2.13.0+cu126" in node.packages


def test_an_older_torch_is_taken_if_the_newest_has_no_build_that_fits_and_the_requirements_allow_it(node):
    torch_wheel(node.wheels, "2.14.0", "13.0", requires=["nvidia_cuda_runtime"])
    node.with_gpus(B200, "570.148.08")
    node.build(venv_packages=["torch"])
    assert "torch==2.13.0+cu129" in node.packages


def test_a_build_that_cannot_run_is_refused_before_it_is_installed(node, tmp_path):
    node.with_gpus(B200, "570.148.08")
    with pytest.raises(
        MusterError, match=r"2.5.1 is built for CUDA 12.4, and has no code for NVIDIA B200.*another version"
    ):
        node.build(venv_packages=["torch==2.5.1"])
    assert installs(tmp_path) == []
    assert node.build(venv_packages=["torch==2.5.1"], venv_check_cuda=False)


def test_a_locked_build_is_never_replaced(node, tmp_path):
    write(tmp_path, {"project/pyproject.toml": '[project]\nname = "p"\nversion = "1"\ndependencies = ["torch"]'})
    node.uv(tmp_path / "project", "lock")
    node.with_gpus(H100, "535.183.01")
    with pytest.raises(MusterError, match=r"needs driver 580 or later.*uv.lock chooses that build.*cu126"):
        node.build(venv_project=str(tmp_path / "project"))
    assert installs(tmp_path) == []


@pytest.mark.parametrize(
    ("gpu", "driver", "torch", "advice"),
    [
        (
            H100,
            "580.65.06",
            {"start": "Torch not compiled with CUDA enabled"},
            "without CUDA.*venv_torch_backend=cu130",
        ),
        (MI300X, "", {"start": "Torch not compiled with CUDA enabled"}, "without ROCm.*venv_torch_backend=rocm7.2"),
        (H100, "535.183.01", {"cuda": "13.0", "start": "driver is too old"}, "580 or later.*535.183.01.*=cu126"),
        (B200, "570.148.08", {"cuda": "12.6", "kernel": "no kernel image"}, "no code for NVIDIA B200.*=cu129"),
        (
            H100,
            "580.65.06",
            {"cuda": "12.8", "start": "Error 802: not yet initialized"},
            r"Error 802(.|\n)*fabricmanager",
        ),
        (H100, "580.65.06", {"cuda": "13.0", "wrong": 1}, "added the numbers below 1000 to 499501"),
    ],
)
def test_a_torch_that_cannot_run_a_kernel_is_refused(node, gpu, driver, torch, advice):
    torch_wheel(node.wheels, "3.0+own", **torch)
    node.with_gpus(gpu, driver)
    with pytest.raises(MusterError, match=advice):
        node.build(venv_packages=["torch"])
    assert node.build(venv_packages=["torch"], venv_check_cuda=False)


def test_a_gpu_that_another_job_fills_does_not_fail_the_build(node):
    torch_wheel(node.wheels, "3.0+own", cuda="13.0", kernel="CUDA error: out of memory")
    node.with_gpus(H100)
    assert node.build(venv_packages=["torch"])


def test_another_packages_cuda_and_cuda_compat_do_not_get_a_working_torch_replaced(node, tmp_path, monkeypatch):
    node.with_gpus(H100, "535.183.01")
    wheel(node.wheels, "cuda_toolkit", "13.0.2")
    node.build(venv_packages=["torch==2.5.1", "cuda-toolkit"])
    assert "torch==2.5.1" in node.packages
    write(tmp_path, {"compat/libcuda.so.580.65.06": ""})
    (tmp_path / "compat/libcuda.so.1").symlink_to("libcuda.so.580.65.06")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "compat"))
    node.build()
    assert "torch==2.13.0" in node.packages


def test_nodes_with_different_builds_are_told_how_to_get_one():
    ready = {
        host: {"env": {"kind": "x86_64", "packages": [f"torch==2.13.0{build}"]}}
        for host, build in (("a", ""), ("b", "+cu126"))
    }
    assert differences(ready)[0].endswith("set venv_torch_backend=cu126.")
