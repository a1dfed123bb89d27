"""The NCCL settings that a node or its cloud's image brings, on the host and in a container."""

import os

import pytest
from ansible_collections.muster.cluster.plugins.module_utils.probe import cloud_images, site
from ansible_collections.muster.cluster.plugins.module_utils.topology.placement import place_nodes
from ansible_collections.muster.cluster.plugins.plugin_utils.launch.image_checks import _site_in_container
from support.hardware import adapter, facts, interface, rails
from support.node_files import write

EFA = [adapter("rdmap79s0", driver="efa", layer="Unknown")]


@pytest.fixture
def root(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("NCCL_", "LD_LIBRARY"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SHELL", "/bin/bash")
    monkeypatch.setattr(cloud_images, "ROOT", tmp_path)
    monkeypatch.setattr(site, "SYSTEM_CONF", tmp_path / "etc/nccl.conf")
    return tmp_path


def read(adapters=None, gpu="NVIDIA H100 80GB HBM3", memory=81559):
    gpus = [device | {"name": gpu, "memory_mib": memory} for device in facts(gpus=8)["gpus"]["devices"]]
    found = site.site(gpus, rails() if adapters is None else adapters)
    return found | {"values": {name: setting["value"] for name, setting in found["settings"].items()}}


def test_each_setting_comes_from_the_place_that_wins_by_hand(root, monkeypatch):
    lines = "".join(f"NCCL_{name}={{0}}\r\n" for name in "ABCD").format
    write(root, {"etc/nccl.conf": "#NCCL_A=off\n" + lines("system") + "NCCL_A=again\nNCCL_DEBUG=WARN\nNCCL_E=a=b"})
    write(
        root,
        {".nccl.conf": lines("own").partition("\n")[2], ".bash_profile": "echo Hello; export NCCL_D=profile KEY=1"},
    )
    monkeypatch.setenv("NCCL_C", "session")
    monkeypatch.setenv("NCCL_D", "session")
    found = read()
    assert found["values"] == {
        "NCCL_A": "system",
        "NCCL_B": "own",
        "NCCL_C": "session",
        "NCCL_D": "profile",
        "NCCL_E": "a=b",
    }
    assert [name for name, setting in found["settings"].items() if not setting["inherited"]] == ["NCCL_D"]


@pytest.mark.parametrize("profile", ["exit 1", "read answer; sleep 5", "exec sh"])
def test_a_profile_that_fails_or_hangs_is_named_and_costs_only_its_own_settings(root, monkeypatch, profile):
    monkeypatch.setattr(f"{site.login_variables.__module__}.TIMEOUT", 0.5)
    write(root, {".bash_profile": f"export NCCL_B=1; {profile}", "etc/nccl.conf": "NCCL_A=1"})
    found = read()
    assert (found["values"], found["warning"]) == ({"NCCL_A": "1"}, site.UNREAD_PROFILE)


def test_a_profile_may_leave_a_program_running(root):
    write(root, {".bash_profile": "export NCCL_B=1; sleep 12 &"})
    assert read()["values"] == {"NCCL_B": "1"}


def test_the_site_beats_the_images_defaults(root):
    write(root, {"opt/microsoft/ndv5-topo.xml": "", "etc/nccl.conf": "NCCL_TOPO_FILE=/mine.xml"})
    assert read()["values"] == {"NCCL_TOPO_FILE": "/mine.xml", "NCCL_IB_PCI_RELAXED_ORDERING": "1"}


@pytest.mark.parametrize(
    ("file", "variables"),
    [
        ("opt/aws-ofi-nccl/install/lib/libnccl-net.so", {}),
        ("opt/amazon/ofi-nccl/lib64/libnccl-net-ofi.so", {"NCCL_NET_PLUGIN": "ofi"}),
        ("elsewhere/libnccl-net.so", {}),
    ],
)
def test_the_efa_plugin_is_found_in_its_usual_folders_and_through_the_profile(root, file, variables):
    write(root, {".bash_profile": f"export LD_LIBRARY_PATH={root}/cuda:{root}/elsewhere", "cuda/libcudart.so": ""})
    assert read(EFA)["efa_plugin"] is None
    write(root, {file: ""})
    found = read(EFA)
    assert (found["efa_plugin"], found["values"]) == (str(root / file), variables)
    assert found["library_folders"] == [str((root / file).parent)]


def test_googles_profile_is_not_used_without_its_daemon(root):
    write(root, {"var/lib/tcpxo/lib64/nccl-env-profile.sh": "export NCCL_FASTRAK_IFNAME=eth1"})
    found = read([])
    assert (found["values"], found["library_folders"], "is not running" in found["warning"]) == ({}, [], True)


def test_a_container_gets_a_plugins_settings_only_with_its_folder(root):
    write(root, {"usr/local/gib/scripts/set_nccl_env.sh": "export NCCL_NET=gIB", "etc/nccl.conf": "NCCL_A=1"})
    found = read()
    without = _site_in_container(found, [{"source": str(root / "usr/local/gib"), "target": "/gib"}])
    assert (list(without["settings"]), without["library_folders"]) == (["NCCL_A"], [])
    assert f"add {root}/usr/local/gib/lib64 to launch_mounts" in without["warning"]
    mounted = _site_in_container(found, [{"source": str(root / "usr/local/gib"), "target": None}])
    assert (mounted["settings"], mounted["library_folders"]) == (found["settings"], found["library_folders"])


@pytest.fixture
def crusoe(root):
    models = ("a100-80gb", "h100-80gb", "h200-141gb", "b200-180gb", "b300-288gb")
    write(root / "etc/crusoe/nccl_topo", {f"{name}-sxm-ib-cloud-hypervisor.xml": "" for name in models})
    return root / "etc/crusoe/nccl_topo"


@pytest.mark.parametrize(
    ("gpu", "memory", "name"),
    [
        ("NVIDIA A100-SXM4-80GB", 81920, "a100-80gb"),
        ("NVIDIA H100 80GB HBM3", 81559, "h100-80gb"),
        ("NVIDIA H200", 143771, "h200-141gb"),
        ("NVIDIA B200", None, "b200-180gb"),
        ("NVIDIA B300 SXM6 AC", 275040, "b300-288gb"),
        ("NVIDIA GB200", 189471, None),
        ("NVIDIA A100-SXM4-40GB", 40960, None),
        ("NVIDIA A100 80GB PCIe", 81920, None),
    ],
)
def test_crusoes_topology_file_is_found_by_the_gpu(crusoe, gpu, memory, name):
    found = read(gpu=gpu, memory=memory)
    expected = name and f"{crusoe}/{name}-sxm-ib-cloud-hypervisor.xml"
    assert (found["values"].get("NCCL_TOPO_FILE"), found["values"]["NCCL_IB_MERGE_VFS"]) == (expected, "0")
    assert bool(found["warning"]) == (name is None)


def test_of_two_topology_files_for_one_gpu_the_fabric_decides(crusoe):
    write(crusoe, {f"z9-sxm-{fabric}-cloud-hypervisor.xml": "" for fabric in ("ib", "roce")})
    assert read(gpu="NVIDIA Z9")["values"]["NCCL_TOPO_FILE"] == f"{crusoe}/z9-sxm-ib-cloud-hypervisor.xml"


def test_a_type_without_a_fabric_gets_nothing_from_the_image(crusoe):
    found = read([adapter("mlx5_0", layer="Ethernet")])
    assert (found["values"], found["warning"]) == ({}, None)


@pytest.mark.parametrize(("slow", "first"), [(0, 1), (4, 5)], ids=["H100", "B200"])
def test_the_hcas_are_those_of_crusoes_examples(slow, first):
    ports = [adapter("mlx5_0", layer="Ethernet", rate=100, interfaces=["eth0"])]
    ports += [adapter(f"mlx5_{n}", rate=100 if n <= slow else 400) for n in range(1, 9 + slow)]
    node = facts(interface("eth0", "172.27.0.10/20", default_route=True), adapters=ports, gpus=8)
    assert place_nodes({"a": node}, {})[0].ib_ports == [f"mlx5_{number}:1" for number in range(first, first + 8)]
