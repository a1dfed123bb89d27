"""Preflight checks: which faults stop a launch, and which only warn."""

import re

import pytest
from ansible_collections.muster.cluster.plugins.module_utils.preflight.preflight import check_rdma, preflight
from ansible_collections.muster.cluster.plugins.module_utils.preflight.registry import CHECKS
from ansible_collections.muster.cluster.plugins.module_utils.probe import rdma
from ansible_collections.muster.cluster.plugins.module_utils.topology.placement import place_nodes
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, shared
from support.hardware import adapter, facts, interface, rails


def node(number, adapters=None, gpus=8):
    ipoib = interface("ib0", f"fd00::{number + 1}/64", link_type=32)
    ethernet = interface("eth0", f"fd01::{number + 1}/64")
    return facts(ethernet, ipoib, adapters=rails() if adapters is None else adapters, gpus=gpus)


def findings(*nodes, variables=None, gpus=None, allow_busy=False):
    """Those that are not a pass, by node number and check. `variables` and `gpus` hold for every node."""
    cluster = {str(number): item for number, item in enumerate(nodes)}
    placed = place_nodes(cluster, dict.fromkeys(cluster, variables or {}))
    judged = preflight(cluster, placed, dict.fromkeys(cluster, gpus), allow_busy)
    found = {(int(name), item.check): item for name in judged for item in judged[name] if item.verdict != "pass"}
    assert all(finding.advice for finding in found.values())
    return found


def verdicts(*nodes, **options):
    return {key: finding.verdict for key, finding in findings(*nodes, **options).items()}


@pytest.mark.parametrize("adapters", [[], rails()])
def test_a_cpu_cluster_with_low_limits_and_no_verbs_library_raises_nothing(adapters):
    nodes = [node(number, adapters, gpus=0) for number in range(2)]
    nodes[0]["rdma"]["verbs_error"] = "no such file"
    nodes[0]["limits"] |= {"memlock_bytes": 65536, "open_files": 1024, "shared_memory_bytes": 64 << 20}
    assert verdicts(*nodes) == {}


def test_a_real_h100_node_raises_no_warning():
    adapters = rdma.adapters(shared("field/sysfs-h100"))
    assert set(verdicts(node(0, adapters), node(1, adapters)).values()) <= {"unknown"}
    [placed] = place_nodes({"a": node(0, adapters)}, {})
    assert placed.ib_devices == [f"mlx5_{index}" for index in (0, 1, 4, 5, 6, 7, 8, 9)]


def test_ports_that_are_down_or_slow_on_every_node_are_not_faults():
    adapters = rails(mlx5_2={"state": "DOWN"}, mlx5_3={"rate": 100})
    assert verdicts(node(0, adapters), node(1, adapters)) == {}


@given(st.integers(2, 24), st.data())
def test_one_bad_port_is_named_and_no_other_node_is_reported(count, data):
    bad, device = data.draw(st.integers(0, count - 1)), f"mlx5_{data.draw(st.integers(0, 7))}"
    fault, check, verdict = data.draw(
        st.sampled_from(
            [({"state": "DOWN", "rate": 10}, "ib_port_state", "fail"), ({"rate": 200}, "ib_link_rate", "warn")]
        )
    )
    found = findings(*(node(number, rails(**{device: fault}) if number == bad else None) for number in range(count)))
    assert [(key, item.verdict) for key, item in found.items()] == [((bad, check), verdict)]
    assert f"{device} port 1" in found[bad, check].detail


def test_a_missing_subnet_manager_and_a_dead_link_get_different_advice():
    waiting = findings(*(node(number, [adapter("mlx5_0", "INIT")]) for number in range(2)))[0, "ib_port_state"]
    assert (waiting.verdict, waiting.detail) == ("fail", "mlx5_0 port 1 is Initializing")
    assert "subnet manager" in waiting.advice
    dead = findings(node(0), node(1, rails(mlx5_4={"state": "DOWN"})))[1, "ib_port_state"]
    assert dead.detail == "mlx5_4 port 1 is Down (Polling); peers have 8 active ports"
    assert "cable" in dead.advice


def test_rdma_faults_block_only_gpu_jobs_across_nodes_with_adapters():
    down = [adapter("mlx5_0", "DOWN")]
    assert verdicts(node(0, [adapter("mlx5_0", "INIT")])) == {(0, "ib_port_state"): "warn"}
    assert verdicts(node(0, rails(1), gpus=0), node(1, down, gpus=0)) == {(1, "ib_port_state"): "warn"}
    assert verdicts(node(0), node(1, [])) == {(1, "ib_device_count"): "warn"}
    assert verdicts(node(0), node(1, rails(7))) == {(1, "ib_device_count"): "fail"}


def test_the_ofed_role_fails_what_a_launch_only_warns_of():
    cluster = {"good": node(0), "slow": node(1, rails(mlx5_1={"rate": 200})), "cpu": node(2, gpus=0)}
    cluster["cpu"]["rdma"]["verbs_error"] = "no such file"
    judged = check_rdma(cluster, place_nodes(cluster, {}))
    found = {
        (name, finding.check, finding.verdict)
        for name in judged
        for finding in judged[name]
        if finding.verdict != "pass"
    }
    assert found == {("slow", "ib_link_rate", "fail"), ("cpu", "ib_verbs_library", "warn")}


def test_only_the_users_ib_devices_are_checked():
    nodes = node(0), node(1, rails(mlx5_4={"state": "DOWN"}))
    assert verdicts(*nodes, variables={"ib_devices": "mlx5_0,mlx5_1"}) == {}
    assert verdicts(*nodes, variables={"ib_devices": []}) == {}
    assert verdicts(*nodes, variables={"ib_devices": ["mlx5_4"]}) == {(1, "ib_port_state"): "fail"}
    assert "mlx5_40:1" in findings(*nodes, variables={"ib_devices": ["mlx5_40"]})[0, "ib_device_count"].detail


def test_a_node_that_is_slower_throughout_stands_out():
    slow = [adapter(f"ibp{index}", rate=200) for index in range(8)]
    assert verdicts(node(0), node(1, slow)) == {(1, "ib_link_rate"): "warn"}


@pytest.mark.parametrize(
    ("odd", "expected"),
    [
        ({"state": None}, {(1, "ib_port_state"): "unknown"}),
        ({"rate": None}, {(1, "ib_link_rate"): "unknown"}),
        ({"layer": None}, {}),
        ({"device_file": None, "device_file_usable": None}, {(1, "ib_device_files"): "unknown"}),
        ({"device_file_usable": False}, {(1, "ib_device_files"): "fail"}),
    ],
)
def test_what_cannot_be_read_is_unknown(odd, expected):
    assert verdicts(node(0), node(1, rails(mlx5_3=odd))) == expected


@pytest.mark.parametrize(
    ("part", "changes", "expected"),
    [
        ("rdma", {"verbs_error": "no such file"}, {"ib_verbs_library": "warn"}),
        ("limits", {"memlock_bytes": 8 << 20}, {"memlock_limit": "fail"}),
        ("limits", {"memlock_bytes": 8 << 20, "memlock_exempt": True}, {}),
        ("limits", {"memlock_bytes": 1 << 30}, {"memlock_limit": "warn"}),
        ("limits", {"memlock_bytes": 1 << 37}, {}),
        ("limits", {"open_files": 1024}, {"open_files_limit": "warn"}),
        ("limits", {"shared_memory_bytes": 64 << 20}, {"shm_size": "warn"}),
        ("gpus", {"devices": [], "error": "Driver/library version mismatch"}, {"gpu_driver": "fail"}),
        ("gpus", {"devices": [], "without_driver": 8}, {"gpu_driver": "warn", "gpu_count": "warn"}),
    ],
)
def test_one_nodes_stack(part, changes, expected):
    odd = node(1)
    odd[part] |= changes
    assert verdicts(node(0), odd) == {(1, check): verdict for check, verdict in expected.items()}


def test_a_node_without_its_ipoib_address_is_named():
    odd = node(1)
    odd["interfaces"][-1]["addresses"] = []
    assert verdicts(node(0), odd) == {(1, "ipoib_address"): "warn"}
    assert verdicts(node(0), odd, variables={"fabric_interface": "eth0"}) == {}


def test_a_broken_driver_does_not_stop_a_job_that_wants_no_gpus():
    broken = node(0, gpus=0)
    broken["gpus"]["error"] = "No devices were found"
    assert verdicts(broken, variables={"gpu_count": 0}) == {}


def test_gpus_that_are_not_there():
    assert verdicts(node(0), node(1, gpus=7)) == {(1, "gpu_count"): "warn"}
    assert verdicts(node(0), node(1, gpus=7), variables={"gpu_count": 8}) == {(1, "gpu_count"): "fail"}
    assert verdicts(node(0), node(1, gpus=7), gpus=[0, 7]) == {(1, "gpu_count"): "fail"}
    assert verdicts(node(0), node(1, gpus=7), gpus=[0, 1]) == {}


def test_a_busy_gpu_fails_only_a_job_that_wants_it_alone():
    busy = node(0)
    busy["gpus"]["devices"][0]["processes"] = [{"pid": 5, "name": "/usr/bin/nvidia-cuda-mps-server", "used_mib": 900}]
    busy["gpus"]["devices"][5]["processes"] = [{"pid": 4242, "name": "python", "used_mib": 522}]
    finding = findings(busy)[0, "gpu_busy"]
    assert (finding.verdict, finding.detail) == ("fail", "GPU 5 is held by python (pid 4242)")
    assert verdicts(busy, allow_busy=True) == verdicts(busy, gpus=[0, 1]) == {}
    assert verdicts(busy, variables={"gpu_count": 4}) == {}


def test_memory_held_by_a_process_that_cannot_be_seen():
    busy = node(0)
    busy["gpus"]["devices"][2]["memory_used_mib"] = 70000
    assert verdicts(busy) == {(0, "gpu_busy"): "warn"}


def test_the_manual_lists_every_check():
    marked = re.findall(r"^\| `(\w+)` †", (ROOT / "docs/health.md").read_text(), re.MULTILINE)
    assert sorted(marked) == sorted(check.name for check in CHECKS)
