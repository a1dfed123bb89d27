"""Test the filters perftest and nccl_tests, on captured output and on small made-up tables."""

import pytest
from ansible.errors import AnsibleFilterError
from ansible_collections.muster.cluster.plugins.filter.nccl_tests import nccl_tests
from ansible_collections.muster.cluster.plugins.filter.perftest import perftest
from hypothesis import given
from hypothesis import strategies as st
from support import shared

RULE = "-" * 87
BANDWIDTH = f"""{RULE}
                    RDMA_Write BW Test
{RULE}
 #bytes     #iterations    BW peak[MiB/sec]    BW average[MiB/sec]   MsgRate[Mpps]
 4096       5000             9000.00            8000.00\t\t     2.048000
 65536      5000             12000.00            11920.93\t\t     0.190735
{RULE}
"""
ALL_REDUCE = """# nThread 1 nGpus 2 minBytes 1024 maxBytes 4096
#  Rank  0 Group  0 Pid 7 on a device  0 [0000:0f:00] NVIDIA H200
#  Rank  1 Group  0 Pid 7 on a device  1 [0000:1f:00] NVIDIA H200
#       size         count      type   redop    root     time   algbw   busbw #wrong     time   algbw   busbw #wrong
        1024           256     float     sum      -1    10.00    0.10    0.10      0    10.00    0.10    0.10      0
        4096          1024     float     sum      -1     1.00    4.10    4.25      0     1.00    4.10    4.50      0
# Out of bounds values : 0 OK
"""
END = "\n# Out of bounds values : 0 OK\n"


def field(name):
    return shared(f"field/{name}").read_text()


@pytest.mark.parametrize(
    ("name", "gbps"),
    [
        ("outputs/ib_write_bw/gbits-all-sizes.txt", 196.55),
        ("outputs/ib_write_bw/gbits-roce-4qp.txt", 98.01),
        ("outputs/ib_write_bw/gbits-run-infinitely.txt", 92.57),
        ("outputs/ib_write_bw/mb-all-sizes.txt", 194.96),
        ("outputs/ib_write_bw/mb-loopback.txt", 201.8),
        ("outputs/ib_write_bw/mib-cuda-cpu-warning.txt", 125.4),
        ("captured/rxe/write_bw-bidir.client.txt", 0.070342),
        ("captured/rxe/write_bw-duration.client.json", 0.015608),
    ],
)
def test_real_bandwidths(name, gbps):
    assert perftest(field(name))["gbps"] == pytest.approx(gbps, rel=1e-4)


def test_every_real_perftest_run_is_ok_unless_it_failed():
    paths = [*shared("field/outputs/ib_write_bw").iterdir(), *shared("field/captured/rxe").glob("[we][r]*")]
    assert len(paths) > 30
    for path in paths:
        failed = any(word in path.name for word in ("fail-", "err-", "help", "ipv6-address", "output-bandwidth"))
        parsed = perftest(path.read_text())
        assert parsed["ok"] != failed, (path.name, parsed["reason"])
        assert bool(parsed["reason"]) == failed == (parsed["gbps"] is parsed["latency_us"] is None)


def test_real_latency():
    parsed = perftest(field("captured/rxe/write_lat.client.txt"))
    assert (parsed["gbps"], parsed["latency_us"], parsed["rows"][0]["p99_us"]) == (None, 11993.75, 21837.25)


@pytest.mark.parametrize(
    ("name", "busbw", "reason"),
    [
        ("debug-interleaved-roce", 2.84, None),
        ("newest-gb300", 701.33, None),
        ("newest-header", 189.60, None),
        ("old-error-column", 235.26, None),
        ("wrong-column-large-sizes", 386.56, None),
        ("wrong-na-infiniband", 187.22, None),
        ("wrong-na-ipoib-slow", 3.15, None),
        ("fail-mid-table", None, "remote process exited"),
        ("one-rank-zero-busbw", None, "one rank"),
        ("wrong-values-failed", None, "2 FAILED"),
    ],
)
def test_real_all_reduces(name, busbw, reason):
    parsed = nccl_tests(field(f"outputs/all_reduce_perf/{name}.txt"))
    assert (parsed["ok"], parsed["busbw"]) == (reason is None, busbw)
    assert reason is None or reason in parsed["reason"]


@pytest.mark.parametrize(
    ("heading", "row", "key", "value"),
    [
        ("#sl #iterations BW peak[Gb/sec] BW average[Gb/sec] MsgRate[Mpps]", "3 100 9.5 9.25 0.1", "gbps", 9.25),
        ("#iterations BW peak[Gb/sec] BW average[Gb/sec] MsgRate[Mpps] CPU_Util[%]", "9 0 7.5 0.1 3.2", "gbps", 7.5),
        (
            "#iterations BW peak[Gb/sec] BW average[Gb/sec] MsgRate[Mpps] BW Port1[Gb/sec] MsgRate Port1[Mpps]",
            "9 0.00 190.0 0.4 95.0 0.2",
            "gbps",
            190,
        ),
        ("#iterations t_avg[usec] tps average", "900000 1.61 310000.50", "latency_us", 1.61),
        ("#iterations t_min[usec] t_max[usec] t_typical[usec]", "1000 1.1 4.0 1.2", "latency_us", 1.2),
    ],
)
def test_other_perftest_layouts(heading, row, key, value):
    assert perftest(f" #bytes {heading}\n 2 {row}\n{RULE}")[key] == value


def test_the_unit_of_a_json_report_follows_from_its_message_rate():
    report = '{"results": {\n"MsgSize": 65536,\n"n_iterations": 5,\n"BW_average": %s,\n"MsgRate": 0.190735}}'
    assert [round(perftest(report % average)["gbps"]) for average in (11920.93, 100)] == [100, 100]


@pytest.mark.parametrize(
    "table",
    [
        "# size count type time algbw busbw error time algbw busbw error\n8 2 float 1 2 3.5 0e+00 1 2 4 0e+00",
        "# size count type root time algbw busbw error time algbw busbw error\n8 2 int8 0 1 2 3.5 2e-07 1 2 4 2e-07",
        "8 2 bfloat16 sum -1 1.2e+07 2 3.5 N/A 1 2 4 N/A  2026-01-05 10:00:00",
        "# size count type redop root time algbw busbw #wrong i_min i_max i_p99 i_cv% time algbw busbw #wrong\n"
        "8 2 float sum -1 1 2 3.5 0 1 1 1 0.2 1 2 4 0 1 1 1 0.2",
        "8 2 float sum -1gpu-1:77:90 [0] NCCL INFO Connected all rings\ngpu-2:7:9 [1] NCCL INFO x\n 1 2 3.5 0 1 2 4 0",
        "8 2 float sum -1 1 2 3.5 0gpu-1:77:90 [0] NCCL INFO Connected all trees\n 1 2 4 0",
    ],
)
def test_other_nccl_tests_layouts(table):
    (row,) = nccl_tests(table + END)["rows"]
    assert (row["busbw"], row["in_place_busbw"]) == (3.5, 4)


@pytest.mark.parametrize("prefix", ["", "[1,0]<stdout>:", " 0: ", "gpu-01: ", "2026-01-05T10:00:00.1Z ", "\x1b[0m"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_output_as_launchers_and_editors_save_it(prefix, newline):
    for read, text in ((perftest, BANDWIDTH), (nccl_tests, ALL_REDUCE)):
        saved = "\ufeff" + "".join(f"{prefix}{line}{newline}" for line in text.splitlines())
        assert read(saved) == read(text.splitlines()) == read(text)
        assert read(saved)["ok"]


def test_output_that_is_cut_anywhere_gives_no_number():
    for read, key, text in ((perftest, "gbps", BANDWIDTH[: -len(RULE)]), (nccl_tests, "busbw", ALL_REDUCE[:-1])):
        for length in range(len(text)):
            parsed = read(text[:length])
            assert (parsed["ok"], parsed[key], parsed["rows"]) == (False, None, []) and parsed["reason"]


def test_a_second_run_that_is_cut_off_invalidates_the_first():
    assert not perftest(BANDWIDTH + BANDWIDTH[:200])["ok"]
    assert not nccl_tests(ALL_REDUCE + ALL_REDUCE[:100])["ok"]


def test_a_table_of_zeros_is_no_measurement():
    assert "No message" in perftest(BANDWIDTH.replace("11920.93", "0.00"))["reason"]
    assert "no measurement" in nccl_tests(ALL_REDUCE.replace("4.25", "-nan"))["reason"]


@given(st.lists(st.sampled_from([*BANDWIDTH.split(" "), *ALL_REDUCE.split(), "\n", "nan", "N/A", "1e99"])))
def test_shuffled_words_raise_nothing(words):
    for read in (perftest, nccl_tests):
        parsed = read(" ".join(words))
        assert parsed["ok"] or parsed["reason"]


def test_a_whole_result_in_place_of_its_text_is_refused():
    with pytest.raises(AnsibleFilterError, match="stdout"):
        perftest({"stdout": BANDWIDTH})


@pytest.mark.parametrize("unit", ["MiB/sec", "MB/sec"])
def test_a_bandwidth_table_gives_gbps_at_its_largest_size(unit):
    parsed = perftest(BANDWIDTH.replace("MiB/sec", unit))
    assert (parsed["size_bytes"], parsed["gbps"], parsed["latency_us"]) == (65536, pytest.approx(100), None)
    assert parsed["rows"][0] == {
        "size_bytes": 4096,
        "iterations": 5000,
        "gbps": pytest.approx(67.108864),
        "peak_gbps": pytest.approx(75.497472),
        "latency_us": None,
        "p99_us": None,
    }


def test_a_latency_table_gives_the_typical_time_and_the_percentile():
    heading = "#bytes #iterations t_min[usec] t_typical[usec] t_avg[usec] 99% percentile[usec] 99.9% percentile[usec]"
    parsed = perftest(f"{heading}\n 2 500 1.1 1.3 1.4 2.5 6.0\n{RULE}")
    assert (parsed["gbps"], parsed["latency_us"], parsed["rows"][0]["p99_us"]) == (None, 1.3, 2.5)


def test_a_run_without_an_end_gives_the_median_of_its_rows():
    rows = "".join(f" 8192 900 {gbps}\n" for gbps in (90, 40, 80))
    assert perftest(f" #bytes #iterations BW average[Gb/sec]\n{rows}")["gbps"] == 80


def test_a_json_report_may_lack_quotes_or_hold_a_latency():
    assert perftest("results: {\nMsgSize: 1000,\nBW_average: 8.0,\nMsgRate: 1.0,\n}")["gbps"] == 8
    parsed = perftest('{"results": {"MsgSize": 2, "t_typical": 1.5, "percentile_99": 3.0}}')
    assert (parsed["latency_us"], parsed["rows"][0]["p99_us"]) == (1.5, 3)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (f"{BANDWIDTH} Completion with error at client\n Failed status 12: wr_id 3", "Failed status 12: wr_id 3"),
        (" Port number 2 state is Down\n Couldn't set the link layer", "Port number 2 state is Down"),
        ("IB device mlx5_9 not found", "mlx5_9 not found"),
        ("Couldn't connect to 192.0.2.7:15001", "Couldn't connect"),
        ("bash: ib_write_bw: command not found", "command not found"),
        ("387.25\n", "no unit"),
        ('{"results": {"MsgSize": 8, "BW_average": 5}}', "no message rate"),
        ("Usage: ib_write_bw", "no table of perftest. Its last line is: Usage"),
    ],
)
def test_a_perftest_failure_gives_its_most_specific_line_and_no_number(text, reason):
    parsed = perftest(text)
    assert (parsed["ok"], parsed["gbps"], parsed["rows"]) == (False, None, [])
    assert reason in parsed["reason"]


def test_an_all_reduce_table_gives_the_out_of_place_bandwidth_at_its_largest_size():
    parsed = nccl_tests(ALL_REDUCE)
    assert (parsed["size_bytes"], parsed["busbw"], parsed["ranks"]) == (4096, 4.25, 2)
    assert parsed["rows"][1] == {"size_bytes": 4096, "time_us": 1, "algbw": 4.1, "busbw": 4.25, "in_place_busbw": 4.5}
    assert (parsed["checked"], parsed["wrong"]) == (True, False)
    unchecked = nccl_tests(ALL_REDUCE.replace("      0", "    N/A"))
    assert (unchecked["busbw"], unchecked["checked"]) == (4.25, False)


@pytest.mark.parametrize(
    ("text", "reason", "wrong"),
    [
        (ALL_REDUCE.replace("0 OK", "3 FAILED"), "3 FAILED", True),
        (ALL_REDUCE.replace("#  Rank  1", "#"), "one rank", False),
        (f"8 2 float sum -1 1 2 0.00 0 1 2 0.00 0{END}", "one rank", False),
        (f"8 2 float sum -1 1 0.00 0.00 0 1 0.00 0.00 0{END}", "rounds to 0", False),
        (ALL_REDUCE[:-30] + "\nb: Test NCCL failure all_reduce.cu:9 'internal error'", "internal error", False),
        (ALL_REDUCE.rpartition("# Out")[0] + "rank 1 exited on signal 9\nbye", "exited on signal 9", False),
    ],
)
def test_an_all_reduce_failure_gives_its_reason_and_no_number(text, reason, wrong):
    parsed = nccl_tests(text)
    assert (parsed["ok"], parsed["busbw"], parsed["rows"], parsed["wrong"]) == (False, None, [], wrong)
    assert reason in parsed["reason"]
