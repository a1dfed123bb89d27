"""Each kind of node in the catalogue, through the playbooks: its settings, no false alarm, and its faults by name."""

import json
import sys
from dataclasses import replace

import pytest
from support import shared
from support.catalogue import AWS_PLUGIN, CATALOGUE, DGX_COMPUTE, EFA_NAMES, mlx5
from support.health import run_health
from support.inventories import write_inventory
from support.node_files import NodeFiles, write
from support.packages import uv_wheels, wheel

JOB = {"launch_name": "kind", "launch_command": "env -0 >~/env", "launch_venv": sys.prefix}
# The lab's own: it has no NVIDIA library, and may lack the right to lock memory.
SKIPPED = {"health_skip": ["memlock_limit", "gpu_cuda_library"]}


def pinned(names):
    return {"NCCL_IB_HCA": "=" + ",".join(f"{name}:1" for name in names)}


# The NCCL variables that a job on two such nodes gets, and whether a fall back to TCP stops it.
SETTINGS = {
    "hgx-a100": (pinned(mlx5(*range(8))), True),
    "hgx-h100": (pinned(mlx5(0, 1, 4, 5, 6, 7, 8, 9)), True),
    "dgx-h100": (pinned(DGX_COMPUTE), True),
    "h200-roce": (pinned(mlx5(*range(8))), True),
    "b200-ib": (pinned(mlx5(*range(4, 12))), True),
    "b200-roce": (pinned(mlx5(4, 5, 6, 7)), True),
    "gb200": (pinned(mlx5(0, 1, 4, 5)), True),
    "mi300x-broadcom": (pinned(f"bnxt_re{number}" for number in range(8)), True),
    "aws-p5": ({"LD_LIBRARY_PATH": f"{AWS_PLUGIN.rpartition('/')[0]}:/opt/amazon/efa/lib"}, True),
    "azure-nd": (
        pinned(f"mlx5_ib{number}" for number in range(8))
        | {"NCCL_TOPO_FILE": "/opt/microsoft/ndv5-topo.xml", "NCCL_IB_PCI_RELAXED_ORDERING": "1"},
        True,
    ),
    "azure-nc": ({"NCCL_IB_HCA": "^=mlx5_8:1"}, False),
    "gcp-a3-mega": (
        {
            "NCCL_FASTRAK_IFNAME": "eth1,eth2,eth3,eth4,eth5,eth6,eth7,eth8",
            "NCCL_FASTRAK_CTRL_DEV": "eth0",
            "NCCL_TUNER_CONFIG_PATH": "/var/lib/tcpxo/lib64/a3plus_tuner_config.textproto",
            "LD_LIBRARY_PATH": "/var/lib/tcpxo/lib64",
        },
        True,
    ),
    "gcp-a3-ultra": (
        {"NCCL_NET": "gIB", "NCCL_CROSS_NIC": "0", "NCCL_IB_TC": "52", "LD_LIBRARY_PATH": "/usr/local/gib/lib64"},
        True,
    ),
    "container": (pinned(mlx5(0, 1, 2, 3)), True),
    "desktop": ({}, False),
}


def nodes(make_lab, tmp_path, *kinds):
    lab = make_lab(len(kinds))
    lab.files = [
        NodeFiles(kind, tmp_path / host.name, number).mount_on(host)
        for number, (kind, host) in enumerate(zip(kinds, lab.hosts, strict=True))
    ]
    return lab


def launched(lab, variables=None, **options):
    """Run a job, and return the play's result with each host's network variables and the run's require_rdma."""
    result = lab.playbook("train", JOB | (variables or {}), **options)
    assert result.returncode == 0, result.stdout
    hosts = [host for host in lab.hosts if (host.home / "env").exists()]
    result.env = [
        dict(entry.partition("=")[::2] for entry in (host.home / "env").read_text().split("\0")) for host in hosts
    ]
    result.nccl = [
        {name: value for name, value in env.items() if name.startswith(("NCCL_", "LD_")) and "SOCKET" not in name}
        for env in result.env
    ]
    assert {env.pop("NCCL_DEBUG") for env in result.nccl} == {"INFO"}
    [state] = lab.hosts[0].home.glob(".muster/runs/kind/*/state.json")
    result.requires_rdma = json.loads(state.read_text())["limits"]["require_rdma"]
    return result


def give_host_routes(lab):
    """As on Google Cloud: each address is a /32, and the default route leads to the other nodes."""
    for number, host in enumerate(lab.hosts):
        commands = (
            f"address flush dev {host.fabric_interface}\naddress flush dev eth0\n"
            f"address add {host.address}/32 dev eth0\nroute add 10.77.0.0/16 dev eth0\n"
            f"address add 10.128.0.{number + 2}/32 dev {host.fabric_interface}\n"
            f"route add default dev {host.fabric_interface}\nrule add priority 1 to 10.128.0.0/16 lookup main\n"
        )
        host.sandbox.must("ip", "-batch", "-", input=commands)


def plant_a100(files):
    files.set_gpu(2, {"mig.mode.current": "Enabled"})
    files.log("NVRM: Xid (PCI:0000:43:00): 46, GPU stopped processing")
    (files.root / "sys/module/nvidia_peermem").rename(files.root / "unloaded")
    return {
        "gpu_partitions": ("fail", "MIG is enabled on GPU 2"),
        "gpu_xid": ("fail", "Xid 46 on GPU 3"),
        "gpu_direct": ("unknown", "no nvidia_peermem"),
    }


def plant_h100(files):
    files.log(shared("field/missed/reset-required-no-xid.txt").read_text().partition("] ")[2])
    files.log(shared("field/missed/mlx5-health.txt").read_text().partition("] ")[2])
    files.set_gpu(5, {"gpu_recovery_action": "Drain and Reset"})
    return {
        "gpu_kernel_log": ("fail", "a GPU needs a reset"),
        "ib_kernel_log": ("fail", "the adapter 0000:10:00 had a fatal firmware error"),
        "gpu_recovery_action": ("fail", "'Drain and Reset' on GPU 5"),
    }


def plant_dgx(files):
    for name in ("mlx5_7", "mlx5_9"):  # for storage, and for GPU 5
        write(files.port(name), {"state": "1: DOWN", "phys_state": "2: Polling"})
    return {"ib_port_state": ("fail", "mlx5_9 port 1 is Down (Polling); peers have 8 active ports")}


def plant_missing_address(files):
    write(files.port("mlx5_5"), {"gids/3": ":".join(["0000"] * 8)})
    return {"roce_address": ("fail", "no IP address on mlx5_5 port 1")}


def plant_b200(files):
    write(files.port("mlx5_6"), {"rate": "100 Gb/sec (1X NDR)"})
    files.set_gpu(0, {"nvlinks": ["Sleep"] * 18})
    return {"ib_link_rate": ("fail", "mlx5_6 port 1 runs at 100 Gb/s where others reach 400")}


def plant_gb200(files):
    files.set_gpu(1, {"fabric.state": "In Progress", "nvlinks": ["53.125 GB/s"] * 16 + ["<inactive>"] * 2})
    return {"gpu_fabric_manager": ("fail", "GPU 1 not registered"), "gpu_nvlink": ("fail", "GPU 1 has 16 NVLinks")}


def plant_mi300x(files):
    write(files.gpu_folders[3], {"ras/umc_err_count": "ue: 2\nce: 9\nde: 0", "current_compute_partition": "CPX"})
    write(files.root, {"sys/class/infiniband_verbs/uverbs2/abi_version": 6})
    files.cut_xgmi_link(1, 6)
    files.log("amdgpu 0000:43:00.0: amdgpu: 2 uncorrectable hardware errors detected in umc block")
    return {
        "gpu_ecc": ("fail", "GPU 3 has 2 uncorrected"),
        "gpu_partitions": ("fail", "partitioned as CPX/NPS1"),
        "gpu_xgmi": ("fail", "GPU 1 has XGMI links to 6 GPUs and GPU 6 has"),
        "gpu_kernel_log": ("fail", "GPU 3 had an uncorrectable error"),
        "ib_verbs_library": ("fail", "loads but does not list bnxt_re2,"),
    }


def plant_missing(name):
    def plant(files):
        (files.root / "sys/class/infiniband" / name).rename(files.root / "removed")
        return {"ib_device_count": ("fail", f"({name}:1 missing)")}

    return plant


def plant_ecc(files):
    files.set_gpu(1, {"ecc.errors.uncorrected.volatile.total": 1})
    return {"gpu_ecc": ("fail", "GPU 1 has 1 uncorrected")}


def plant_closed_file(files):
    (files.root / "dev/infiniband/uverbs3").unlink()
    return {"ib_device_files": ("fail", "cannot open /dev/infiniband/uverbs3")}


FAULTS = {
    "hgx-a100": plant_a100,
    "hgx-h100": plant_h100,
    "dgx-h100": plant_dgx,
    "h200-roce": plant_missing_address,
    "b200-ib": plant_b200,
    "b200-roce": plant_missing_address,
    "gb200": plant_gb200,
    "mi300x-broadcom": plant_mi300x,
    "aws-p5": plant_missing(EFA_NAMES[9]),
    "azure-nd": plant_missing("mlx5_ib3"),
    "azure-nc": plant_ecc,
    "gcp-a3-mega": plant_ecc,
    "gcp-a3-ultra": plant_missing_address,
    "container": plant_closed_file,
}


def test_every_kind_has_its_settings_and_its_faults():
    assert CATALOGUE.keys() == SETTINGS.keys() == {*FAULTS, "desktop"}


IN_CI = ("b200-ib", "mi300x-broadcom", "aws-p5", "gcp-a3-mega", "container")


@pytest.mark.parametrize(
    "name", [name if name in IN_CI else pytest.param(name, marks=pytest.mark.slow) for name in FAULTS]
)
def test_a_healthy_cluster_launches_quietly_and_only_the_faulty_node_is_named(make_lab, tmp_path, name):
    kind = CATALOGUE[name]
    lab = nodes(make_lab, tmp_path, kind, kind)
    if name.startswith("gcp"):
        give_host_routes(lab)
    result = launched(lab)
    expected, requires_rdma = SETTINGS[name]
    assert (result.nccl, result.requires_rdma) == ([expected] * 2, requires_rdma)
    assert {env["MUSTER_NPROC_PER_NODE"] for env in result.env} == {str(kind.visible_gpus or kind.gpus)}
    assert result.env[1]["MASTER_ADDR"] == ("10.128.0.2" if name.startswith("gcp") else lab.hosts[0].fabric_address)
    assert "WARNING" not in result.stdout

    planted = FAULTS[name](lab.files[1])
    alarms = run_health(lab, SKIPPED).alarms
    assert {key: finding["verdict"] for key, finding in alarms.items()} == {
        ("node-1", check): verdict for check, (verdict, _) in planted.items()
    }
    for check, (_, words) in planted.items():
        assert words in alarms["node-1", check]["detail"]


@pytest.mark.slow
def test_a_desktop_trains_beside_its_remote_desktop_and_not_beside_another_job(make_lab, tmp_path):
    lab = nodes(make_lab, tmp_path, CATALOGUE["desktop"])
    result = launched(lab)
    assert (result.nccl, result.requires_rdma, "WARNING" in result.stdout) == ([{}], False, False)
    assert run_health(lab, SKIPPED).alarms == {}

    lab.files[0].add_process(0, "/usr/libexec/gnome-remote-desktop-daemon", 157)
    lab.files[0].set_gpu(1, {"pcie.link.width.current": 4})
    assert "gnome-remote-desktop-daemon" in launched(lab).stdout
    assert run_health(lab, SKIPPED).verdicts == {("node-0", "gpu_busy"): "warn", ("node-0", "gpu_pcie_width"): "warn"}
    lab.files[0].add_process(1, "python", 9000)
    assert "GPU 1 is held by python (pid 4242)" in lab.playbook("train", JOB).stdout


def test_a_b200_with_a_dead_fabric_is_stopped_and_the_advice_gets_it_going_on_tcp(make_lab, tmp_path):
    dead = CATALOGUE["b200-ib"].with_nics(*mlx5(*range(4, 12)), state="INIT")
    lab = nodes(make_lab, tmp_path, dead, dead)
    assert run_health(lab, SKIPPED).verdicts == {(host.name, "ib_port_state"): "fail" for host in lab.hosts}
    refused = lab.playbook("train", JOB)
    assert refused.returncode != 0
    assert "mlx5_4 port 1 is Initializing" in refused.stdout
    assert "set ib_devices to []" in refused.stdout
    result = launched(lab, {"ib_devices": []})
    assert (result.nccl, result.requires_rdma) == ([{"NCCL_NET": "Socket"}] * 2, False)


def test_check_says_why_each_port_is_taken_or_left_and_the_inventory_agrees(make_lab, tmp_path):
    lab = nodes(make_lab, tmp_path, CATALOGUE["b200-ib"], CATALOGUE["mi300x-broadcom"])
    shown = lab.playbook("train", JOB, args=["--check", "--limit", "node-0"]).stdout
    rows = [" ".join(line.split()) for line in shown.partition("NCCL's network on node-0:\n")[2].splitlines()[:4]]
    assert rows == [
        "USE PORTS WHY",
        "taken mlx5_4:1, mlx5_5:1, mlx5_6:1, mlx5_7:1, mlx5_8:1, mlx5_9:1, mlx5_10:1 and mlx5_11:1 "
        "the fastest ports: InfiniBand of 400 Gb/s, beside the GPUs",
        "left mlx5_0:1, mlx5_1:1, mlx5_2:1 and mlx5_3:1 manages the node's NVSwitches, and leads to no other node",
        "left mlx5_bond_0:1 runs at 200 Gb/s, and others at 400",
    ]
    inventory = write_inventory(lab.dir, source="hosts", hosts="node-[0-1]", ssh_args=f"-F {lab.ssh_config}")
    listing = lab.run(["ansible-inventory", "-i", inventory, "--list"]).stdout
    hosts = json.loads(listing[listing.index("{") :])["_meta"]["hostvars"].values()
    assert [(host["gpu_vendor"], host["gpu_count"], host["ib_devices"][0]) for host in hosts] == [
        ("nvidia", 8, "mlx5_4"),
        ("amd", 8, "bnxt_re0"),
    ]


def test_the_users_variables_beat_the_sites_settings_which_beat_our_choice(make_lab, tmp_path):
    files = {"/etc/nccl.conf": "# the site's\nNCCL_IB_HCA=^=mlx5_bond_0,mlx5_9\nNCCL_SOCKET_IFNAME=fab\nNCCL_IB_SL=1"}
    files["/etc/profile.d/site.sh"] = "echo Welcome\nexport NCCL_IB_SL=2 LD_LIBRARY_PATH=/opt/cuda:/opt/plugin"
    kind = replace(CATALOGUE["hgx-h100"], files=files | {"/opt/plugin/libnccl-net.so": ""})
    lab = nodes(make_lab, tmp_path, kind, kind.with_nics("mlx5_9", state="DOWN"))
    result = launched(lab)
    assert result.nccl == [{"NCCL_IB_SL": "2", "LD_LIBRARY_PATH": "/opt/plugin"}] * 2
    assert [name for name in result.env[0] if name.startswith("NCCL_SOCKET")] == []
    assert "WARNING" not in result.stdout

    result = launched(lab, {"ib_devices": ["mlx5_0"], "fabric_kind": "ethernet", "launch_env": {"NCCL_IB_SL": 3}})
    assert result.nccl[1] == {"NCCL_IB_HCA": "=mlx5_0:1", "NCCL_IB_SL": "3", "LD_LIBRARY_PATH": "/opt/plugin"}
    assert result.env[1]["NCCL_SOCKET_IFNAME"] == "=fab1"


def test_efa_without_its_plugin_is_named_its_counters_are_read_and_perftest_is_not_run(make_lab, tmp_path):
    kind = replace(CATALOGUE["aws-p5"], files={})
    lab = nodes(make_lab, tmp_path, kind, kind)
    assert "NCCL needs the plugin aws-ofi-nccl" in launched(lab).stdout
    missing = {(host.name, "efa_plugin"): "fail" for host in lab.hosts}
    assert run_health(lab, SKIPPED).verdicts == missing
    write(lab.files[1].port(EFA_NAMES[3]), {"hw_counters/unresponsive_remote_events": 4})
    assert run_health(lab, SKIPPED).verdicts == missing | {("node-1", "ib_error_counters"): "warn"}

    for host in lab.hosts:
        host.install("ib_write_bw", "#!/bin/sh\ntouch ~/perftest-ran\n")
    result = lab.playbook("benchmark", {"benchmark_tests": ["perftest"], "launch_venv": sys.prefix})
    assert "unknown  node-0 and node-1  ib_write_bw  perftest is not run on EFA" in result.stdout
    assert not (lab.hosts[0].home / "perftest-ran").exists()


@pytest.mark.slow
def test_an_environment_from_before_the_driver_worked_is_not_used_on_gpus_that_it_does_not_fit(make_lab, tmp_path):
    lab = make_lab(2)
    wheel(tmp_path / "wheels", "nvidia_cuda_runtime", "13.0.96")
    code = "import types; version = types.SimpleNamespace(cuda='13.0')"
    wheel(tmp_path / "wheels", "torch", "2.13.0", code=code, requires=["nvidia_cuda_runtime"])
    job = {"launch_name": "kind", "launch_command": "true", "venv_packages": ["torch"]}
    env = {"PIP_FIND_LINKS": f"{tmp_path / 'wheels'} {uv_wheels()}", "PIP_NO_INDEX": "1"}
    assert lab.playbook("setup", job, env=env).returncode == 0
    for host, name in zip(lab.hosts, ("hgx-a100", "mi300x-broadcom"), strict=True):
        NodeFiles(CATALOGUE[name], tmp_path / name).mount_on(host)
    refused = lab.playbook("train", job, args=["--check"], env=env).stdout
    assert "node-1: The environment's torch is built for CUDA 13.0, and this node has AMD Instinct MI300X" in refused
    assert "venv_torch_backend=rocm7.2" in refused
    old_driver = lab.playbook("train", job, args=["--check", "--limit", "node-0"], env=env)
    assert (old_driver.returncode, "needs driver 580" in " ".join(old_driver.stdout.split())) == (0, True)
    mixed = lab.playbook("train", job | {"venv_check_cuda": False}, args=["--check"], env=env).stdout
    assert "The GPUs are AMD's on node-1 and NVIDIA's on node-0" in " ".join(mixed.split())
