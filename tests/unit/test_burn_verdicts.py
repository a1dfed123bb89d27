"""Judge the burn-in of simulated GPU nodes, from the lines that their workers would print."""

import itertools
import json

import pytest
from ansible_collections.muster.cluster.plugins.module_utils.benchmark.burn_sensors import new_xids
from ansible_collections.muster.cluster.plugins.module_utils.common.errors import MusterError
from ansible_collections.muster.cluster.plugins.module_utils.probe.deep.xids import read_xids
from ansible_collections.muster.cluster.plugins.plugin_utils.benchmark import options
from ansible_collections.muster.cluster.plugins.plugin_utils.benchmark.nodes import build_nodes
from ansible_collections.muster.cluster.plugins.plugin_utils.benchmark.scheduler import BenchmarkScheduler
from ansible_collections.muster.cluster.plugins.plugin_utils.config.settings import read_settings
from ansible_collections.muster.cluster.plugins.plugin_utils.reports.page import page
from ansible_collections.muster.cluster.plugins.plugin_utils.reports.report import Report
from hypothesis import given, settings
from hypothesis import strategies as st
from support import hardware

TIME, UTC = 1_800_000_000, "2027-01-15 08:00:00 UTC"
H100 = {"name": "NVIDIA H100 80GB HBM3", "units": 132, "tflops": 680, "memory": 2950, "host": 52, "peer": 370}
MI300X = {"name": "AMD Instinct MI300X", "units": 304, "tflops": 600, "memory": 3700, "host": 55, "peer": 48}
L40S = {"name": "NVIDIA L40S", "units": 142, "tflops": 180, "memory": 650, "host": 25, "peer": 20}
FLIP = {"values": 1, "example": {"index": 9, "actual": "0x4201", "expected": "0x4200"}}


def read_options(**variables):
    return options.read_options(read_settings(options.ROLES, {"benchmark_tests": ["burn"], **variables}, lambda x: x))


def program(label, events, error="", code=0, timed_out=False):
    lines = [f"burn: {json.dumps({'event': kind, 'time': TIME, **values})}" for kind, values in events]
    return {"label": label, "command": "", "code": code, "timed_out": timed_out, "output": "\n".join([*lines, error])}


def worker(index, gpu, label):
    identity = {"name": gpu["name"], "units": gpu["units"], "software": gpu.get("software", "torch 2.13")}
    identity |= {"uuid": None, "slot": f"0000:{index:02x}:00", "renumbered": False} | gpu.get("identity", {})
    speeds = gpu.get("windows", [gpu["tflops"]] * 4)
    events = [
        ("phase", {"name": "start-up"}),
        ("device", identity),
        ("reference", {"dtype": "bfloat16", "inputs": "in", "result": gpu.get("hash", "aa")}),
        ("host_copy", {"to_host": gpu["host"], "to_device": 55}),
        ("phase", {"name": "matrix products"}),
        *(("mismatch", FLIP | where) for where in gpu.get("mismatches", [])),
        *(("window", {"tflops": x, "best_tflops": gpu.get("best", x), "products": 900, "wrong": 0}) for x in speeds),
        ("memory", {"rate": gpu["memory"], "tested_bytes": 70e9}),
        ("done", {}),
    ]
    return program(label, events[: gpu.get("lines")], **gpu.get("ending", {}))


def readings(index, gpu):
    before = {"ecc_corrected": 5, "ecc_uncorrected": 0, "remap_pending": False}
    bits = gpu.get("bits", [4])
    throttles = bits and [{"bit": bit, "reason": f"reason {bit}", "samples": 3, "first": TIME} for bit in bits]
    return {
        "index": index,
        "uuid": f"GPU-{index}",
        "slot": f"0000:{index:02x}:00",
        "serial": f"S{index}",
        "before": before,
        "after": None if gpu.get("lost") else before | gpu.get("after", {}),
        "load": {"samples": 60, "max_temperature_c": 70, "power_w": 699, "clock_mhz": 1500, "throttles": throttles},
    }


class Burn:
    """`changes` maps (node, GPU) to how that GPU differs, and a node to its `sensors` and its `copies` by pair."""

    def __init__(self, changes=None, nodes=2, gpus=8, model=H100, **variables):
        self.changes, self.gpus, self.model = changes or {}, gpus, model
        link = hardware.interface("ib0", "fd00::1/64")
        facts = {f"node-{n}": {"probe": hardware.facts(link, gpus=gpus), "port": 1} for n in range(nodes)}
        scheduler = BenchmarkScheduler(build_nodes(facts, {}, need_network=False), read_options(**variables))
        scheduler.record({f"node-{n}": [self._result(n, test)] for n, test in enumerate(scheduler.next_round())})
        self.findings, self.measurements = scheduler.judge()
        problems = [(node, own) for node, each in self.findings.items() for own in each if own.verdict != "pass"]
        self.problems = [(node, own.check, own.verdict) for node, own in problems]
        self.details = [own.detail for _, own in problems]

    def _result(self, node, test):
        gpus = [self.model | self.changes.get((node, index), {}) for index in range(self.gpus or 1)]
        programs = [worker(index, gpu, f"cuda:{index}" if self.gpus else "cpu") for index, gpu in enumerate(gpus)]
        own, copies = self.changes.get(node, {}), []
        for pair in itertools.permutations([n for n, gpu in enumerate(gpus) if "ending" not in gpu], 2):
            ends = {"source": pair[0], "target": pair[1]}
            rate = own.get("copies", {}).get(pair, min(gpus[end]["peer"] for end in pair))
            copies.append(("phase", {"name": "peer copies", **ends}))
            if rate == "hang":
                programs.append(program("peers", copies, code=None, timed_out=True))
                break
            if rate == "flip":
                copies.append(("mismatch", {"test": "peer_copy", **FLIP, **ends}))
            copies.append(("peer_copy", {"rate": self.model["peer"] if rate == "flip" else rate, **ends}))
        else:
            programs += [program("peers", [*copies, ("done", {})])] * bool(copies)
        if self.gpus:
            sensors = {"gpus": list(itertools.starmap(readings, enumerate(gpus))), "xids": [], "unreadable": {}}
            sensors |= {"driver_error": None, "ended": TIME, "kernel_events": [], **own.get("sensors", {})}
            programs.append(program("sensors", [], json.dumps(sensors)))
        return {"test_id": test["id"], "node_error": own.get("error"), "connection_error": None, "programs": programs}


@settings(max_examples=20)
@given(st.sampled_from([H100, MI300X, L40S]), st.lists(st.floats(0.96, 1.04), min_size=16, max_size=16))
def test_healthy_gpus_that_differ_by_a_few_percent_pass(model, factors):
    rates = ("tflops", "memory", "host", "peer")
    changes = {divmod(n, 8): {key: model[key] * factor for key in rates} for n, factor in enumerate(factors)}
    assert Burn(changes, model=model).problems == []


@pytest.mark.parametrize(
    ("fault", "check", "verdict", "words"),
    [
        ({"tflops": 530}, "speed", "fail", "sustained 530 TFLOP/s, where peers reach 680"),
        ({"tflops": 600}, "speed", "warn", "sustained 600 TFLOP/s"),
        ({"windows": [700, 700, 700, 690, 500, 490]}, "speed", "fail", "sustained 500 TFLOP/s"),
        ({"memory": 2200}, "memory", "fail", "2200 GB/s, where peers reach 2950"),
        ({"host": 26}, "host_copy", "warn", "26 GB/s"),
        ({"peer": 200}, "peer_copy", "fail", "200 GB/s with GPU 0, GPU 1, GPU 2, GPU 4"),
        ({"hash": "bb"}, "results", "fail", "the hash bb, where 15 others of its model gave aa"),
        ({"mismatches": [{"test": "product", "product": 7}]}, "results", "fail", "1 of 900 times: value 9 was wrong"),
        ({"mismatches": [{"test": "exact"}], "hash": "bb"}, "results", "fail", "0x4201 instead of 0x4200 (1 bit)"),
        ({"mismatches": [{"test": "memory", "block": 4}]}, "results", "fail", "in block 4 of its memory"),
        ({"mismatches": [{"test": "host_copy", "example": None}]}, "results", "fail", "gone when the data was read"),
        ({"after": {"ecc_uncorrected": 2}}, "errors", "fail", "2 uncorrected ECC errors"),
        ({"after": {"ecc_corrected": 6}}, "errors", "warn", "had 1 corrected ECC error "),
        ({"after": {"remap_pending": True}}, "errors", "fail", "remap"),
        ({"lost": True}, "errors", "fail", "disappeared"),
        ({"bits": [0x40, 4]}, "throttling", "fail", "in 3 of 60 samples at up to 70 C"),
        ({"bits": [0x20]}, "throttling", "warn", "reason 32"),
        ({"lines": 6, "ending": {"code": None, "timed_out": True}}, "worker", "fail", "hung during matrix products"),
        ({"lines": 6, "ending": {"code": -11}}, "worker", "fail", "signal 11"),
        (
            {"lines": 1, "ending": {"code": 1, "error": "failed: CUDA error"}},
            "worker",
            "fail",
            'start-up: "CUDA error"',
        ),
    ],
)
def test_one_faulty_gpu_is_named_with_all_that_the_provider_needs(fault, check, verdict, words):
    burn = Burn({(1, 3): fault})
    assert burn.problems == [("node-1", f"burn_{check}", verdict)]
    (detail,) = burn.details
    assert detail.startswith("GPU 3 (serial S3, PCI 0000:03:00.0, UUID GPU-3) ") and detail.endswith(f" at {UTC}")
    assert words in detail
    assert [(gpu["node"], gpu["serial"]) for gpu in burn.measurements["burn"] if gpu["evidence"]] == [("node-1", "S3")]


@pytest.mark.parametrize(
    "ending",
    [
        {"lines": 2, "ending": {"code": 1, "error": "cannot run: OutOfMemoryError: CUDA out of memory"}},
        {"lines": 0, "ending": {"code": None, "timed_out": True}},  # torch is on a slow file system
        {"lines": 0, "ending": {"code": 1, "error": "SyntaxError"}},
        {"lines": 4, "ending": {"code": None}},  # the controller was lost
    ],
)
def test_a_test_that_could_not_run_accuses_no_gpu(ending):
    assert Burn({(0, 0): ending}).problems == [("node-0", "burn_worker", "unknown")]


def test_the_data_sheet_judges_a_single_gpu_and_a_fault_that_all_share():
    assert Burn(nodes=1, gpus=1).problems == []
    slow = H100 | {"tflops": 400}
    assert Burn(nodes=1, gpus=1, model=slow).problems == [("node-0", "burn_speed", "fail")]
    assert len(Burn(model=slow).problems) == 16
    assert Burn(model=slow, benchmark_thresholds={"published": 0}).problems == []
    assert Burn(nodes=1, gpus=1, model=MI300X | {"tflops": 450}).problems == []  # as on ROCm 6.1


@pytest.mark.parametrize("model", [L40S, MI300X | {"units": 38, "tflops": 80, "memory": 600}])
def test_a_single_gpu_or_partition_without_a_data_sheet_has_unknown_speeds(model):
    checks = ("burn_speed", "burn_memory", "burn_host_copy")
    assert Burn(nodes=1, gpus=1, model=model).problems == [("node-0", check, "unknown") for check in checks]


def test_other_models_and_other_software_are_not_peers():
    other = {(1, index): L40S | {"hash": "bb"} for index in range(8)} | {
        (2, n): L40S | {"hash": "bb"} for n in range(8)
    }
    assert Burn(other, nodes=3).problems == []
    assert Burn({(1, 0): {"hash": "bb", "software": "torch 2.4"}}, nodes=3, gpus=1).problems == []


def test_different_hashes_without_a_lone_dissenter_only_warn():
    assert [verdict for *_, verdict in Burn({(1, 0): {"hash": "bb"}}, gpus=1).problems] == ["warn", "warn"]
    whole_node = Burn({(2, index): {"hash": "bb"} for index in range(8)}, nodes=3)
    assert set(whole_node.problems) == {("node-2", "burn_results", "warn")}


def test_a_bad_link_between_two_gpus_names_both_ends():
    for fault, check in ((20, "burn_peer_copy"), ("flip", "burn_results"), ("hang", "burn_worker")):
        burn = Burn({0: {"copies": {(2, 5): fault}}}, nodes=1, model=MI300X)
        assert burn.problems == [("node-0", check, "fail")] * 2
        assert [detail[:5] for detail in burn.details] == ["GPU 2", "GPU 5"] and "either" in burn.details[0]


def test_pairs_on_pcie_are_compared_only_with_the_same_pair_of_other_nodes():
    bridged = {"copies": {(0, 1): 90, (1, 0): 90}}
    assert Burn({0: bridged, 1: bridged}, gpus=4, model=L40S).problems == []
    assert set(Burn({0: bridged}, gpus=4, model=L40S).problems) == {("node-1", "burn_peer_copy", "warn")}


def test_the_serial_is_that_of_the_gpu_that_torch_used():
    swapped = {(0, n): {"identity": {"slot": f"0000:0{1 - n}:00", "renumbered": True}} for n in (0, 1)}
    swapped[0, 0]["tflops"] = 100
    assert Burn(swapped, gpus=2).details[0].startswith("GPU 1 (serial S1, ")
    unplaced = {(0, n): {"identity": {"slot": None, "renumbered": True}, "tflops": 680 - 500 * n} for n in (0, 1)}
    assert Burn(unplaced, gpus=2).details[0].startswith("cuda:1 sustained")


def xid(slot, code):
    return f"[5.0] NVRM: Xid (PCI:0000:{slot}:00): {code}, pid=7\n"


def test_only_new_xids_of_the_nodes_own_gpus_count():
    old = xid("01", 79) + xid("02", 48)
    found = new_xids(read_xids(old), read_xids(old + xid("02", 48) + xid("03", 13) + xid("04", 45) + xid("c1", 79)))
    burn = Burn({0: {"sensors": {"xids": found}}})
    assert burn.problems == [("node-0", "burn_errors", "fail"), ("node-0", "burn_errors", "warn")]
    assert [detail[:5] for detail in burn.details] == ["GPU 2", "GPU 3"]
    closed = Burn({0: {"sensors": {"unreadable": {"xids": "Operation not permitted"}}}})
    assert closed.problems == [("node-0", "burn_errors", "unknown")]


def test_a_gpu_that_reports_no_throttle_reasons_does_not_pass_that_check():
    burn = Burn(nodes=1, gpus=1, model=MI300X | {"bits": None})
    assert "burn_throttling" not in [finding.check for finding in burn.findings["node-0"]]
    assert burn.measurements["burn"][0]["throttle_reasons"] is None


def test_a_gpu_with_ecc_whose_counts_cannot_be_read_does_not_pass():
    unread = {(0, 0): {"after": {"ecc_uncorrected": None}}}
    assert Burn(unread, model=MI300X).problems == [("node-0", "burn_errors", "unknown")]
    assert Burn(unread, model=L40S | {"name": "NVIDIA GeForce RTX 4090"}).problems == []


def test_a_cpu_that_others_slow_down_is_not_accused_while_any_product_is_fast():
    cpu = H100 | {"name": "AMD EPYC", "tflops": 0.09}
    assert Burn({(0, 0): {"tflops": 0.01, "best": 0.06}}, gpus=0, model=cpu).problems == []
    slowed = Burn({(0, 0): {"tflops": 0.03, "best": 0.04}}, gpus=0, model=cpu)
    assert slowed.problems == [("node-0", "burn_speed", "fail")]


def test_the_page_has_a_ticket_for_the_faulty_gpu_and_keeps_a_nodes_text_as_text():
    burn = Burn({(8, 3): {"lines": 6, "ending": {"code": 1, "error": "<script>"}}}, nodes=9)
    html = page(Report.of("benchmark", burn.findings, burn.measurements))
    ticket = html.partition('class="ticket">')[2].partition("</pre>")[0]
    assert ticket.count("Serial:") == 1 and "<script>" not in html
    assert all(words in ticket for words in ("node-8 (hostname node)", "S3", "GPU-3", "0000:03:00.0", "590.48.01", UTC))
    assert html.count("<code>aa</code>") == 72


@pytest.mark.parametrize("seconds", [0, -1, "inf", "nan"])
def test_the_burn_in_needs_a_time(seconds):
    with pytest.raises(MusterError, match="benchmark_burn_seconds"):
        read_options(benchmark_burn_seconds=seconds)
