"""Run the real scheduler, parsers and verdicts on simulated clusters, with generated program output."""

import pytest
from ansible_collections.muster.cluster.plugins.module_utils.common.errors import MusterError
from ansible_collections.muster.cluster.plugins.module_utils.diagnosis.transport import nccl_transport
from ansible_collections.muster.cluster.plugins.plugin_utils.benchmark import options
from ansible_collections.muster.cluster.plugins.plugin_utils.benchmark.nodes import build_nodes
from ansible_collections.muster.cluster.plugins.plugin_utils.benchmark.scheduler import BenchmarkScheduler
from ansible_collections.muster.cluster.plugins.plugin_utils.config.settings import read_settings
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import hardware

DEAD = " Failed status 12: wr_id 0 syndrom 0x81"


def read_options(**variables):
    return options.read_options(read_settings(options.ROLES, variables, lambda value: value))


def perftest_text(mode, value):
    if isinstance(value, str):
        return value
    heading = "t_typical[usec]" if mode == "latency" else "BW average[Gb/sec]"
    return f" #bytes #iterations {heading}\n 65536 1000 {value}\n------\n"


class FakeCluster:
    """`faults` maps (node, port, test), (node, port) or (node, kind of all-reduce) to a value or to program output."""

    def __init__(self, count, faults=None, rails=2, gpus=8, usual=None, adapters=None, gpu_facts=None):
        self.faults, self.gpus = faults or {}, gpus
        self.usual = {"gpu": 390, "host": 385, "latency": 1.8, "torch": 370, "nccl_tests": 370} | (usual or {})
        all_facts = {}
        for index in range(count):
            name = f"node-{index}"
            link = hardware.interface("ib0", f"fd00::{index + 1:x}/64")
            facts = hardware.facts(link, adapters=(adapters or {}).get(name, hardware.rails(rails)), gpus=gpus)
            facts["gpus"] = (gpu_facts or {}).get(name, facts["gpus"])
            all_facts[name] = {"probe": facts, "port": 15000}
        self.nodes = build_nodes(all_facts, {})

    def run(self, *modes, **variables):
        scheduler = BenchmarkScheduler(self.nodes, read_options(benchmark_tests=list(modes), **variables), {})
        self.rounds = []
        for _ in range(3):
            self.rounds.append(scheduler.next_round())
            results = {name: [] for name in self.nodes}
            for test in self.rounds[-1]:
                names = [member["name"] for member in test["members"]]
                outputs = self._perftest(test, names) if test["kind"] == "perftest" else self._all_reduce(test, names)
                cut_off = any(self.faults.get((name, "fabric")) for name in names) and len(names) > 1
                for name, (runs, transport) in zip(names, outputs, strict=True):
                    runs = [{"label": label, "output": text, "code": 0, "timed_out": False} for label, text in runs]
                    result = {
                        "programs": [] if cut_off else runs,
                        "connection_error": "no connection" if cut_off else None,
                    }
                    results[name].append({"test_id": test["id"], "node_error": None, "transport": transport, **result})
            scheduler.record(results)
        findings, self.measurements = scheduler.judge()
        self.problems = [(node, own) for node, each in findings.items() for own in each if own.verdict != "pass"]
        return [(node, own.check, own.verdict) for node, own in self.problems]

    @property
    def detail(self):
        return self.problems[0][1].detail

    def _worst(self, keys, mode):
        values = [self.faults[key] for key in keys if key in self.faults] or [self.usual[mode]]
        return min(values)

    def _perftest(self, test, names):
        runs = []
        for mode in ["gpu"] * bool(self.gpus) + ["host", "latency"]:
            ends = list(zip(names, test["ports"], strict=True))
            value = self._worst([(*end, mode) for end in ends] + ends * (mode != "latency"), mode)
            runs += [(f"{mode} {sender}", perftest_text(mode, value)) for sender in (0, 1)]
        return [(runs, None)] * 2

    def _all_reduce(self, test, names):
        scope = "alone" if len(names) == 1 else "together"
        value = self._worst([(name, test["kind"], *more) for name in names for more in ([], [scope])], test["kind"])
        ranks = sum(member["ranks"] for member in test["members"])
        row = f"{test['sizes'][-1]} 1 float sum 1.0 1.0 {value} 0"
        text = value if isinstance(value, str) else f"#  Rank {ranks - 1} on\n{row}\n# Out of bounds values : 0 OK"
        networks = [f"NCCL INFO Using network {self.faults.get((name, 'network'), 'IB')}" for name in names]
        return [([("rank 0", text)], nccl_transport([network])) for network in networks]


@st.composite
def one_fault(draw):
    count = draw(st.integers(3, 12) | st.integers(3, 1024))
    ports = draw(st.sampled_from([[0], [1], [0, 1]]))  # a rail, or the whole node
    return count, draw(st.integers(0, count - 1)), ports, draw(st.just(DEAD) | st.integers(1, 350))


@settings(max_examples=15)
@given(one_fault())
@example((3, 0, [0, 1], 100))
@example((1023, 0, [1], DEAD))
@example((1024, 1023, [0, 1], 350))
def test_two_rounds_name_one_bad_node_or_rail_and_no_other(fault):
    count, index, rails, value = fault
    node, ports = f"node-{index}", [f"mlx5_{rail}:1" for rail in rails]
    cluster = FakeCluster(count, {(node, port): value for port in ports}, gpus=0)
    assert cluster.run("perftest") == [(node, "ib_write_bw", "fail")] * len(ports)
    assert [own.detail.partition(": ")[0] for _, own in cluster.problems] == ports
    assert "either end" not in cluster.detail and cluster.rounds[2] == []


@settings(max_examples=8)
@given(one_fault())
@example((3, 0, [], 0))
def test_two_rounds_of_torch_name_one_slow_node_by_its_peers_alone(fault):
    count, index, *_ = fault
    cluster = FakeCluster(count, {(f"node-{index}", "torch"): 100}, rails=0, gpus=0)
    assert cluster.run("torch") == [(f"node-{index}", "torch_pair", "fail")]
    assert len(cluster.rounds[2][0]["members"]) == count - 1


def test_a_healthy_cluster_raises_no_alarm_and_needs_no_second_round():
    cluster = FakeCluster(5, rails=8)
    assert cluster.run("perftest", "nccl_tests", "torch") == []
    assert cluster.rounds[1] == []
    assert {(cell["gbps"], cell["latency_us"]) for cell in cluster.measurements["rails"]} == {(390, 1.8)}
    curves = cluster.measurements["curves"]
    assert len({curve["name"] for curve in curves}) == len(curves) == 5 + 5 + 3 + 1 + 1
    assert {curve["expected_busbw"] for curve in curves} == {368}


def test_a_table_of_zeros_counts_against_the_link():
    assert FakeCluster(4, {("node-1", "mlx5_1:1"): 0}).run("perftest") == [("node-1", "ib_write_bw", "fail")]


def test_with_two_nodes_either_end_may_be_at_fault():
    cluster = FakeCluster(2, {("node-1", "mlx5_1:1"): 90})
    assert cluster.run("perftest") == [("node-0", "ib_write_bw", "fail"), ("node-1", "ib_write_bw", "fail")]
    assert cluster.detail.startswith("mlx5_1:1") and "either end may be at fault" in cluster.detail


def test_with_two_nodes_a_port_that_shows_a_low_rate_takes_the_blame():
    cluster = FakeCluster(2, {("node-1", "mlx5_1:1"): 90}, adapters={"node-1": hardware.rails(2, mlx5_1={"rate": 100})})
    assert cluster.run("perftest") == [("node-0", "ib_write_bw", "unknown"), ("node-1", "ib_write_bw", "fail")]


def test_a_port_that_is_down_or_missing_shifts_no_other_rail():
    cluster = FakeCluster(
        4, adapters={"node-1": hardware.rails(2, mlx5_0={"state": "DOWN"}), "node-2": hardware.rails(2)[1:]}
    )
    assert cluster.run("perftest") == [("node-1", "ib_write_bw", "fail"), ("node-2", "ib_write_bw", "warn")]
    assert all(len(set(test["ports"])) == 1 for test in cluster.rounds[0])


@pytest.mark.parametrize(
    ("faults", "check", "verdict", "words"),
    [
        ({("node-2", "mlx5_0:1"): "Couldn't allocate MR"}, "ib_write_bw", "unknown", "Couldn't allocate MR"),
        ({("node-2", "mlx5_0:1", "gpu"): "Couldn't allocate MR"}, "ib_write_bw", "warn", "385 Gb/s in host memory"),
        ({("node-2", "mlx5_0:1", "gpu"): 120}, "ib_write_bw", "fail", "host memory reaches that"),
        ({("node-2", "mlx5_0:1", "latency"): 30}, "ib_write_lat", "warn", "30 us, where peers take 1.8"),
    ],
)
def test_a_fault_of_the_tool_or_the_gpu_is_not_blamed_on_the_link(faults, check, verdict, words):
    cluster = FakeCluster(4, faults)
    assert cluster.run("perftest") == [("node-2", check, verdict)]
    assert words in cluster.detail


@pytest.mark.parametrize(
    ("gpus", "usual", "verdict"),
    [
        (8, {"gpu": 200, "host": 200}, "fail"),
        (8, {"gpu": 200}, "warn"),
        (0, {"host": 250}, "warn"),
        (0, {"host": 90}, "fail"),
    ],
)
def test_a_shortfall_on_all_rails_names_no_link(gpus, usual, verdict):
    cluster = FakeCluster(4, gpus=gpus, usual=usual)
    assert cluster.run("perftest") == [(f"node-{index}", "ib_write_bw", verdict) for index in range(4)]
    assert len({own for _, own in cluster.problems}) == 1 and "mlx5" not in cluster.detail


def test_a_node_that_its_peers_cannot_reach_is_named_and_its_rails_are_not_blamed():
    found = FakeCluster(4, {("node-1", "fabric"): True}).run("perftest")
    assert found == [("node-1", "peer_connection", "fail"), *[("node-1", "ib_write_bw", "unknown")] * 2]


def test_a_pair_that_is_slow_only_once_gets_a_warning():
    class SlowOnce(FakeCluster):
        def _worst(self, keys, mode):
            return 100 if len(self.rounds) == 1 and ("node-0", "torch") in keys else 370

    assert SlowOnce(6, gpus=0).run("torch") == [("node-0", "torch_pair", "warn"), ("node-1", "torch_pair", "warn")]


@pytest.mark.parametrize(
    ("output", "verdict", "words"),
    [
        (250, "fail", "where peers reach 370 and 368 is expected"),
        ("# Out of bounds values : 2 FAILED", "fail", "Some results were wrong"),
        ("# nThread 1\nnode: Test NCCL failure common.cu:1 'unhandled cuda error'", "fail", "unhandled cuda error"),
        ("#  Rank  0 on\n8 2 float sum 1.0 9.0 0.00 0\n# Out of bounds values : 0 OK", "unknown", "1 rank took part"),
        ("node: Test CUDA failure util.cu:1 'CUDA driver version is insufficient'", "unknown", "is insufficient"),
        ("error while loading shared libraries: libmpi.so.40", "unknown", "libmpi.so.40"),
    ],
)
def test_all_reduce_perf_inside_a_node(output, verdict, words):
    cluster = FakeCluster(3, {("node-1", "nccl_tests", "alone"): output}, rails=8)
    assert cluster.run("nccl_tests") == [("node-1", "nccl_tests_node", verdict)]
    assert words in cluster.detail


def test_the_node_on_which_nccl_chose_sockets_is_named():
    found = FakeCluster(2, {("node-1", "network"): "Socket"}, rails=8).run("nccl_tests")
    assert found == [("node-0", "nccl_tests_cluster", "unknown"), ("node-1", "nccl_tests_cluster", "fail")]


def test_a_network_that_nccl_did_not_name_is_no_pass():
    found = FakeCluster(2, {("node-1", "network"): "Mystery"}, rails=8).run("nccl_tests")
    assert {verdict for _, _, verdict in found} == {"unknown"}


def test_published_figures_judge_nodes_that_are_all_slow_but_only_at_a_large_size():
    cluster = FakeCluster(3, rails=8, usual={"torch": 200})
    assert ("node-0", "torch_node", "fail") in cluster.run("torch")
    assert cluster.run("torch", benchmark_max_size="64M") == []


def amd_cluster(faults=None, **usual):
    gpus = hardware.facts(gpus=8)["gpus"]
    gpus |= {"vendor": "amd", "devices": [gpu | {"name": "AMD Instinct MI300X"} for gpu in gpus["devices"]]}
    return FakeCluster(3, faults, rails=8, usual=usual, gpu_facts={f"node-{index}": gpus for index in range(3)})


def test_amd_nodes_have_a_figure_of_their_own_and_a_torch_without_their_kernels_accuses_no_link():
    healthy = amd_cluster(torch=300)
    assert healthy.run("torch", "nccl_tests") == []
    assert {test["kind"] for tests in healthy.rounds for test in tests} == {"torch"}  # nccl-tests needs CUDA
    assert ("node-0", "torch_node", "fail") in amd_cluster(torch=250).run("torch")
    unsuited = amd_cluster({("node-1", "torch"): "RuntimeError: HIP error: invalid device function"}, torch=300)
    assert {(node, verdict) for node, _, verdict in unsuited.run("torch")} == {("node-1", "unknown")}


def test_fewer_rails_lower_what_is_expected_across_nodes():
    cluster = FakeCluster(3, {(f"node-{index}", "torch", "together"): 90 for index in range(3)}, rails=2)
    assert cluster.run("torch") == []


def test_a_node_without_torch_does_not_cost_the_others_their_result():
    cluster = FakeCluster(4, {("node-1", "torch"): "cannot run: No module named 'torch'"}, gpus=0)
    assert cluster.run("torch") == [("node-1", "torch_pair", "unknown")]
    assert len(cluster.rounds[2][0]["members"]) == 3


def test_a_node_whose_driver_fails_does_not_pass_as_a_cpu_node():
    broken = {"vendor": "nvidia", "devices": [], "error": "nvidia-smi did not answer within 20 s", "without_driver": 0}
    assert FakeCluster(3, rails=8, gpu_facts={"node-2": broken}).run("torch") == [("node-2", "gpu_driver", "fail")]


def test_a_single_node_without_gpus_is_not_passed():
    assert FakeCluster(1, rails=0, gpus=0).run("perftest", "torch") == [("node-0", "measured", "unknown")]


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"benchmark_thresholds": {"link": 90}}, "a share from 0 to 1"),
        ({"benchmark_thresholds": {"lnk": 0.9}}, "lnk"),
        ({"benchmark_tests": "torch,iperf"}, "iperf"),
        ({"benchmark_tests": []}, "is empty"),
        ({"benchmark_max_size": 4}, "from 1K to 64G"),
        ({"benchmark_timeout": 0}, "above 0"),
        ({"benchmark_env": {"A B": 1}}, "Names are letters"),
        ({"benchmark_bw_args": "-x '3"}, "cannot be split"),
    ],
)
def test_a_bad_setting_is_refused(variables, words):
    with pytest.raises(MusterError, match=words):
        read_options(**variables)


@pytest.mark.parametrize(
    ("test", "cluster_options", "threshold"),
    [
        ("perftest", {"usual": {"gpu": 300, "host": 300}}, {"link": 0.7}),
        ("perftest", {"usual": {"latency": 6}}, {"latency_us": 7}),
        ("torch", {"rails": 8, "usual": {"torch": 200}}, {"published": 0.5}),
        ("torch", {"gpus": 4, "faults": {("node-1", "torch"): 250}}, {"peers": 0.6}),
        ("torch", {"gpus": 0, "faults": {("node-1", "torch"): 150}}, {"cpu_peers": 0.3}),
    ],
)
def test_each_threshold_changes_its_verdict(test, cluster_options, threshold):
    cluster = FakeCluster(4, **cluster_options)
    assert cluster.run(test) != []
    assert cluster.run(test, benchmark_thresholds=threshold) == []


@pytest.mark.parametrize(("max_size", "sizes"), [("5M", [256 << 10, 1 << 20, 4 << 20]), ("1K", [1 << 10])])
def test_the_message_sizes_end_at_benchmark_max_size(max_size, sizes):
    cluster = FakeCluster(2, gpus=0)
    cluster.run("torch", benchmark_max_size=max_size)
    assert cluster.rounds[0][0]["sizes"] == sizes


@pytest.mark.parametrize(
    "variable", [{"benchmark_tests": "torch"}, {"benchmark_thresholds": {"link": 0.5}}, {"benchmark_max_size": "1M"}]
)
def test_a_variable_of_the_whole_benchmark_must_not_differ_by_host(variable):
    by_host = {"a": read_options(), "b": read_options(benchmark_timeout=5), "c": read_options(**variable)}
    with pytest.raises(MusterError, match=f"{next(iter(variable))} differs between a and c,"):
        options.shared_options(by_host)
