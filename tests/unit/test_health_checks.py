"""Health checks report each fault on the right node and part, and accept unusual but healthy hardware."""

from dataclasses import replace

import pytest
from ansible_collections.muster.cluster.plugins.module_utils.common.errors import MusterError
from ansible_collections.muster.cluster.plugins.module_utils.probe.deep.xids import read_xids
from ansible_collections.muster.cluster.plugins.plugin_utils.checks import counters, health, options, xids
from ansible_collections.muster.cluster.plugins.plugin_utils.config.typos import check_spelling
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, hardware, health_data, shared
from support.health_data import NOW, cluster, history, judged


def alarms(nodes, earlier=None, unreachable=None):
    findings = judged(nodes, earlier, unreachable)
    found = {
        (name, finding.check): finding for name in findings for finding in findings[name] if finding.verdict != "pass"
    }
    assert all(finding.advice for finding in found.values())
    return found


def verdicts(*args):
    return {key: finding.verdict for key, finding in alarms(*args).items()}


def change(node, path, value):
    """Set a value in a node's facts, by a path such as `deep/gpus/vitals/*/pcie_width`."""
    root, *steps, last = path.split("/")
    places = [getattr(node, root)]
    for step in steps:
        places = [each for parent in places for each in _children(parent, step)]
    for place in places:
        place[int(last) if isinstance(place, list) else last] = value


def _children(place, step):
    if step == "*":
        return list(place.values() if isinstance(place, dict) else place)
    return [place[int(step) if isinstance(place, list) else step]]


PORT, GPU = "deep/ports/mlx5_4:1", "deep/gpus/vitals/3"
PYTHON = {"pid": 7, "name": "python", "used_mib": None}
FAULTS = [
    ("facts/rdma/devices/4/ports/0/state", "DOWN", "ib_port_state", "fail", "mlx5_4 port 1 (cabled to leaf-4 port 3)"),
    ("facts/rdma/devices/4/ports/0/state", "INIT", "ib_port_state", "fail", "is Initializing"),
    ("facts/rdma/devices/4/ports/0/rate_gbps", 200, "ib_link_rate", "fail", "200 Gb/s where others reach 400"),
    ("facts/rdma/devices/4/firmware", "28.9.1000", "ib_firmware", "warn", "mlx5_4 has 28.9.1000"),
    ("facts/rdma/verbs_error", "no such file", "ib_verbs_library", "fail", "no such file"),
    ("facts/interfaces/1/mtu", 1500, "ipoib_mtu", "warn", "ib0 has MTU 1500; peers have 2044"),
    ("deep/software/stack", "rdma-core 44.0", "ib_software", "warn", "peers have OFED-internal-24.10"),
    ("deep/software/stack", None, "ib_software", "unknown", "neither OFED nor rdma-core"),
    ("deep/software/missing_tools", ["ib_write_bw"], "ib_software", "warn", "without ib_write_bw"),
    (f"{PORT}/partition_keys", [0x8002], "ib_partition_key", "fail", "mlx5_4 port 1 is in partition 0x0002"),
    (f"{PORT}/partition_keys", [0x0001, 0xFFFF], "ib_partition_key", "warn", "NCCL_IB_PKEY=1"),
    (f"{PORT}/pcie_width", 8, "ib_pcie_width", "fail", "mlx5_4 has 8 PCIe lanes"),
    (f"{PORT}/guid", "f" * 16, "ib_hosts_seen", "fail", "3 of 4 nodes, but not mlx5_4 port 1"),
    (f"{PORT}/counters", {}, "ib_error_counters", "unknown", "mlx5_4"),
    (f"{PORT}/counters/link_downed", 16, "ib_link_flaps", "fail", "went down 2 times in the 1 h"),
    (f"{PORT}/counters/symbol_error", 200, "ib_error_counters", "fail", "gained 186 symbol_error"),
    (f"{PORT}/counters/port_rcv_errors", 50_000, "ib_error_counters", "warn", "port_rcv_errors"),
    (f"{PORT}/counters/link_error_recovery", 255, "ib_error_counters", "warn", "link_error_recovery"),
    ("facts/gpus/devices/*/driver", "550.90.07", "gpu_driver_version", "warn", "peers have 590.48.01"),
    ("facts/gpus/devices/3/processes", [PYTHON], "gpu_busy", "warn", "GPU 3 is held by python"),
    ("deep/gpus/cuda_library_version", "550.90.07", "gpu_cuda_library", "fail", "libcuda is 550.90.07"),
    ("deep/gpus/cuda_library_version", "595.80", "gpu_cuda_library", "warn", "cuda-compat"),
    ("deep/gpus/cuda_library_version", None, "gpu_cuda_library", "unknown", "no libcuda.so.1"),
    ("facts/gpus/devices/3/processes", None, "gpu_busy", "unknown", "did not list processes"),
    ("facts/limits/shared_memory_bytes", None, "shm_size", "unknown", "cannot be read"),
    ("facts/gpus/gpudirect", "off", "gpu_direct", "warn", "nvidia_peermem"),
    ("deep/gpus/errors", {"xids": "Operation not permitted"}, "gpu_xid", "unknown", "--become"),
    ("deep/gpus/errors", {"nvlink": "did not answer"}, "gpu_nvlink", "unknown", "did not answer"),
    (f"{GPU}/ecc_uncorrected", 2, "gpu_ecc", "fail", "GPU 3 has 2 uncorrected"),
    (f"{GPU}/ecc_corrected", 10**8, "gpu_ecc", "warn", "GPU 3"),
    (f"{GPU}/ecc_enabled", False, "gpu_ecc", "warn", "off on GPU 3"),
    (f"{GPU}/remap_pending", True, "gpu_remapped_rows", "fail", "Reset"),
    (f"{GPU}/remap_failed", True, "gpu_remapped_rows", "fail", "replaced"),
    (f"{GPU}/slowdown_reasons", 0x48, "gpu_throttling", "fail", "GPU 3 is slowed by its hardware's heat"),
    (f"{GPU}/slowdown_reasons", 0x24, "gpu_throttling", "warn", "41 C"),
    (f"{GPU}/nvlinks_up", 16, "gpu_nvlink", "fail", "GPU 3 has 16 NVLinks up; others have 18"),
    (f"{GPU}/pcie_width", 8, "gpu_pcie_width", "fail", "GPU 3 has 8"),
    (f"{GPU}/fabric_state", "In Progress", "gpu_fabric_manager", "fail", "GPU 3"),
    ("facts/limits/memlock_bytes", 65536, "memlock_limit", "fail", "0.0625 MiB"),
    ("deep/disks/0/free_bytes", 5 << 30, "disk_space", "warn", "5.0 GiB"),
    ("deep/disks/0/free_bytes", 5 << 20, "disk_space", "fail", "/home/ubuntu/.muster"),
    ("deep/disks/0/writable", False, "disk_space", "fail", "read-only"),
    ("deep/clock", [NOW - 90, NOW - 89.5], "clock_skew", "warn", "behind"),
]


@pytest.mark.parametrize(("path", "value", "check", "verdict", "words"), FAULTS)
def test_one_fault_gives_one_alarm(path, value, check, verdict, words):
    nodes = cluster()
    earlier = history(nodes)
    change(nodes["node-2"], path, value)
    [(key, finding)] = alarms(nodes, earlier).items()
    assert (key, finding.verdict) == (("node-2", check), verdict)
    assert words in f"{finding.detail} {finding.advice}"


def test_a_healthy_cluster_passes_every_check():
    nodes = cluster()
    found = {finding.check: finding.verdict for finding in judged(nodes, history(nodes))["node-0"]}
    assert found == dict.fromkeys(
        {*options.NAMES} - {"roce_address", "efa_plugin", "gpu_xgmi", "numa_balancing"}, "pass"
    )


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize(("gpus", "rails"), [(0, 0), (0, 8), (8, 0), (1, 1)])
def test_clusters_without_gpus_or_adapters_are_healthy(count, gpus, rails):
    nodes = cluster(count, gpus, rails)
    assert verdicts(nodes, history(nodes)) == {}


@pytest.mark.parametrize(
    "changes",
    [
        {"facts/rdma/devices/7/ports/0/state": "DOWN"},
        {"facts/rdma/devices/7/ports/0/rate_gbps": 100, "facts/rdma/devices/7/firmware": "20.1"},
        {"facts/rdma/devices/7/firmware": "32.38.3056", "deep/ports/mlx5_7:1/board": "another"},
        {f"{GPU}/pcie_width": 8, f"{GPU}/slowdown_reasons": 0x7},
        {"deep/gpus/vitals/*/nvlinks_up": 0, "deep/gpus/switches": 0, "deep/gpus/vitals/*/ecc_enabled": False},
        {"deep/software/missing_tools": ["ib_write_bw"], "deep/sweeps": []},
        {"deep/clock": [NOW + 500, NOW + 500.5]},  # the controller's is the wrong one
    ],
)
def test_an_oddity_on_all_nodes_is_not_a_fault(changes):
    nodes = cluster()
    for node in nodes.values():
        for path, value in changes.items():
            change(node, path, value)
    assert verdicts(nodes, history(nodes)) == {}


def test_a_missing_adapter_and_a_missing_gpu_are_named_even_between_two_nodes():
    nodes = cluster(2)
    del nodes["node-1"].facts["rdma"]["devices"][4], nodes["node-1"].facts["gpus"]["devices"][7]
    assert {key: (finding.verdict, finding.detail) for key, finding in alarms(nodes).items()} == {
        ("node-1", "ib_device_count"): ("fail", "7 ports on the compute fabric; peers have 8 (mlx5_4:1 missing)"),
        ("node-1", "gpu_count"): ("fail", "the node has 7 NVIDIA GPUs; peers have 8"),
    }


def test_a_slow_call_is_not_a_wrong_clock():
    nodes = cluster()
    nodes["node-1"] = replace(nodes["node-1"], call_times=(NOW - 60, NOW + 60))
    assert verdicts(nodes) == {}


def test_older_nvswitch_systems_are_judged_by_the_service():
    nodes = cluster(3)
    for node, state in zip(nodes.values(), ["active", "failed", "System has not been booted"], strict=True):
        change(node, "deep/gpus/vitals/*/fabric_state", None)
        change(node, "deep/gpus/fabric_manager", state)
    assert verdicts(nodes) == {("node-1", "gpu_fabric_manager"): "fail", ("node-2", "gpu_fabric_manager"): "unknown"}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"deep/gpus/vitals/*/nvlinks_up": 0}, {"gpu_nvlink": "fail"}),
        ({"facts/gpus/gpudirect": "peer_memory"}, {}),
        ({"facts/gpus/gpudirect": None}, {"gpu_direct": "unknown"}),
        ({"deep/gpus/vitals/*/fabric_state": None, "deep/gpus/fabric_manager": None}, {}),
        ({"facts/gpus/error": "GPU is lost"}, {"gpu_driver": "fail"}),
    ],
)
def test_gpu_faults_that_need_no_peer(changes, expected):
    nodes = cluster(1)
    for path, value in changes.items():
        change(nodes["node-0"], path, value)
    assert {check: verdict for (_, check), verdict in verdicts(nodes).items()} == expected


def test_a_live_jobs_processes_do_not_warn():
    nodes = cluster(1)
    change(nodes["node-0"], "facts/gpus/devices/*/processes", [PYTHON])
    change(nodes["node-0"], "deep/jobs", {"7": "the run gpt"})
    assert ("gpu_busy", "pass", "in use by the run gpt") in [
        (finding.check, finding.verdict, finding.detail) for finding in judged(nodes)["node-0"]
    ]


def test_counters_are_judged_by_growth_within_one_boot():
    nodes = cluster()
    earlier = history(nodes, ago=10)
    change(nodes["node-0"], f"{PORT}/counters/symbol_error", 17)  # no rate can be drawn from three errors
    change(nodes["node-1"], f"{PORT}/counters/link_downed", 0)  # cleared
    change(nodes["node-2"], f"{PORT}/counters/link_downed", 99)
    change(nodes["node-2"], "deep/boot_id", "another")
    assert verdicts(nodes, earlier) == {}


def test_a_report_that_skips_the_counters_leaves_their_growth_for_the_next():
    nodes = cluster(health_checks=["gpu_*"])
    earlier = history(nodes)
    change(nodes["node-2"], f"{PORT}/counters/link_downed", 99)
    assert health.history_of(health.build_cluster(nodes, earlier)) == earlier


def test_a_rail_that_goes_down_on_every_node_is_caught_by_the_last_report_or_an_expectation():
    nodes, expecting = cluster(2), cluster(2, health_expect={"ib_device_count": 8})
    earlier = history(nodes)
    for node in [*nodes.values(), *expecting.values()]:
        change(node, "facts/rdma/devices/4/ports/0/state", "DOWN")
    assert "mlx5_4:1 is down" in alarms(nodes, earlier)["node-0", "ib_link_flaps"].detail
    assert "you expect 8 (mlx5_4 port 1 is Down)" in alarms(expecting)["node-0", "ib_device_count"].detail


def test_a_sweep_from_an_isolated_node_fails_only_that_node():
    nodes = cluster()
    [island], [mainland] = nodes["node-0"].deep["sweeps"], nodes["node-3"].deep["sweeps"]
    island["adapters"] = {port["guid"]: mainland["adapters"].pop(port["guid"]) for port in _ports(nodes["node-0"])}
    assert verdicts(nodes) == {("node-0", "ib_hosts_seen"): "fail"}
    nodes["node-3"].deep["sweeps"].clear()
    assert set(verdicts(nodes).values()) == {"unknown"}


def _ports(node):
    return node.deep["ports"].values()


def test_a_slow_link_between_switches_is_reported_once():
    nodes = cluster()
    for name in ("node-0", "node-3"):
        change(nodes[name], "deep/sweeps/0/trunks/2/rate", "2x NDR")
    [finding] = alarms(nodes).values()
    assert (finding.verdict, finding.detail.partition(" runs")[0]) == ("warn", "leaf-2 port 64 to spine port 2")


def cut(nodes, between):
    for name, node in nodes.items():
        node.neighbours.update({peer: "no answer" for peer in node.neighbours if between(name, peer)})
    return {name: finding.detail for (name, _), finding in alarms(nodes).items()}


@given(st.data())
def test_nodes_that_are_cut_off_are_named_and_their_neighbours_are_not(data):
    nodes = cluster(data.draw(st.integers(3, 24)), 0, 0)
    bad = data.draw(st.sets(st.sampled_from(list(nodes)), min_size=1, max_size=1 if len(nodes) < 5 else 2))
    assert cut(nodes, lambda *ends: bad.intersection(ends)).keys() == bad


def test_an_ambiguous_broken_path_is_reported_as_ambiguous():
    assert ["either end" in detail for detail in cut(cluster(2), lambda *ends: True).values()] == [True, True]
    halves = cut(cluster(12), lambda one, other: (int(one[5:]) < 6) != (int(other[5:]) < 6))
    assert "though each reaches other nodes" in halves["node-5"]


def test_an_unreachable_node_and_a_stale_address_do_not_fail_their_neighbours():
    nodes = cluster(3)
    del nodes["node-2"]
    nodes["node-1"] = replace(nodes["node-1"], address="fd00::99")
    nodes["node-0"].neighbours.update({"node-1": "no answer", "node-2": "no answer"})
    assert verdicts(nodes, None, {"node-2": "timed out"}) == {
        ("node-0", "fabric_reach"): "unknown",
        ("node-1", "fabric_reach"): "fail",
        ("node-2", "node_reachable"): "fail",
    }


def test_nodes_with_no_subnet_in_common_get_a_warning():
    nodes = {name: replace(item, address=None, neighbours={}) for name, item in cluster(2, 0, 0).items()}
    nodes["node-1"].facts["interfaces"][1] = hardware.interface("eth0", "10.9.0.1/24")
    assert "share no subnet" in alarms(nodes)["node-1", "fabric_reach"].detail


def xid_finding(log, age=0, **variables):
    nodes = cluster(1, **variables)
    change(nodes["node-0"], "deep/gpus/xids", [item | {"age": age} for item in read_xids(log)])
    return next(item for item in judged(nodes)["node-0"] if item.check == "gpu_xid")


@pytest.mark.parametrize(
    ("sample", "first"),
    [
        ("119-gsp-timeout", "Xid 119 on 0000:9b:00"),
        ("13-and-109", "Xid 109 on 0000:cb:00"),
        ("149-154-nvlink", "Xid 149 on 0009:01:00"),
        ("45-secondary", "Xid 149 on 0000:dc:00"),
        ("79-old-format", "Xid 79 on 0000:02:00"),
        ("fell-off-bus-no-xid", "Xid 79 on 0000:b3:00"),
    ],
)
def test_real_kernel_logs(sample, first):
    finding = xid_finding(shared(f"field/outputs/xid/{sample}.txt").read_text())
    assert (finding.verdict, finding.detail[: len(first)]) == ("fail", first)


@pytest.mark.parametrize(
    ("report", "options", "verdict"),
    [
        ("13, Graphics Exception", {}, "pass"),
        ("13, Graphics Exception", {"health_xids": {13: "reset"}}, "fail"),
        ("79, GPU has fallen off the bus.", {"health_xids": {"79": "ignore"}}, "pass"),
        ("79, GPU has fallen off the bus.", {"age": 10**6}, "fail"),
        ("119, Timeout", {"age": 10**6}, "warn"),
        ("63, Row Remapper", {}, "warn"),
        ("63, Row Remapper", {"age": 100, "health_thresholds": {"gpu_xid": 60}}, "pass"),
        ("149, NETIR_LINK_EVT Nonfatal XC0", {}, "warn"),
        ("999, from a later driver", {}, "warn"),
    ],
)
def test_xids_go_by_class_and_age(report, options, verdict):
    finding = xid_finding(f"NVRM: Xid (PCI:0000:1b:00): {report}", **options)
    assert finding.verdict == verdict
    assert verdict == "pass" or "on GPU 3" in finding.detail


def test_nvswitch_sxids_do_not_use_the_gpu_table():
    assert xid_finding("nvidia-nvswitch3: SXid (PCI:0000:05:00.0): 13, Fatal, Link 20").verdict == "fail"


@pytest.mark.parametrize(
    ("check", "met", "unmet"),
    [
        ("ib_device_count", 8, 9),
        ("ib_link_rate", "400", 800),
        ("ib_firmware", "28.41", "28.4"),
        ("ipoib_mtu", 2044, 4092),
        ("gpu_count", 8, 16),
        ("gpu_driver_version", 590, "590.44"),
        ("gpu_nvlink", 18, 36),
    ],
)
def test_expectations(check, met, unmet):
    assert verdicts(cluster(1, health_expect={check: met})) == {}
    assert verdicts(cluster(1, health_expect={check: unmet})) == {("node-0", check): "fail"}


def test_thresholds_apply_even_without_gpus():
    limits = {"open_files_limit": 1 << 21, "shm_size": 128, "disk_space": 2048}
    nodes = cluster(1, gpus=0, health_thresholds=limits | {"ib_error_counters": {"symbol_error": 0}})
    earlier = history(nodes)
    change(nodes["node-0"], f"{PORT}/counters/symbol_error", 15)
    assert {check for _, check in verdicts(nodes, earlier)} == {*limits, "ib_error_counters"}


def test_checks_are_picked_and_skipped_and_one_that_was_named_is_never_silent():
    nodes = cluster(1, gpus=0, health_checks="ib_link_*, gpu_ecc", health_skip="[ib_link_flaps]")
    found = {finding.check: finding.verdict for finding in judged(nodes, history(nodes))["node-0"]}
    assert found == {"node_reachable": "pass", "ib_link_rate": "pass", "gpu_ecc": "unknown"}


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"health_skip": ["ib_port_stat"]}, "Did you mean ib_port_state"),
        ({"health_skip": ["*"]}, "no check to run"),
        ({"health_thresholds": {"clock": 1}}, "clock_skew"),
        ({"health_thresholds": {"disk_space": -1}}, "from 0 up"),
        ({"health_thresholds": {"ib_error_counters": {"symbol_errors": 1}}}, "Did you mean symbol_error"),
        ({"health_expect": {"gpu_driver_version": 550.90}}, "in quotes"),
        ({"health_xids": {13: "fatal"}}, "replace, reboot"),
        ({"health_thresholds": {"ib_error_counters": {"symbol_error": "many"}}}, "from 0 up"),
        ({"health_timeout": 0}, "above 0"),
    ],
)
def test_bad_variables_are_refused(variables, words):
    with pytest.raises(MusterError, match=words):
        health_data.options(**variables)


def test_a_misspelt_variable_is_refused_but_not_the_users_own():
    check_spelling("health", ["health_check_url", "health_port"])
    with pytest.raises(MusterError, match="health_thresholds"):
        check_spelling("health", ["health_threshold"])


def test_the_manual_has_one_row_for_each_check_counter_and_class():
    manual = (ROOT / "docs/health.md").read_text()
    names = [*options.NAMES, *counters.COUNTER_LIMITS, *xids.CLASSES]
    assert [name for name in names if manual.count(f"\n| `{name}` ") != 1] == []
