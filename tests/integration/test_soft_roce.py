"""Test the real ib_write_bw and ib_write_lat through benchmark.yml, between two emulated machines."""

import pytest
from softroce.machines import boot
from support.benchmarks import benchmark

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

# Soft-RoCE on an emulated CPU reaches a small and unsteady share of the rate that it claims.
LIGHT_LOAD = {
    "benchmark_tests": ["perftest"],
    "benchmark_bw_args": "-s 4096 -t 8 -q 1 -u 20",
    "benchmark_lat_args": ["-n", 20, "-u", 20],
    "benchmark_thresholds": {"link": 0, "peers": 0, "latency_us": 1e9},
}


def ssh(lab, node, command):
    return lab.run(["ssh", "-F", lab.ssh_config, node, command]).stdout


def assert_nothing_is_left(lab):
    for host in lab.hosts:
        assert [line for line in ssh(lab, host.name, "ss -Hltn").splitlines() if ":22 " not in line] == []
        assert ssh(lab, host.name, "pgrep -a 'ib_write|python'; ls -A .muster/benchmarks/*") == ""


@pytest.mark.parametrize("ipv6", [False, True], ids=["ipv4", "ipv6-alone"])
def test_perftest_measures_the_link_in_both_directions(make_lab, ipv6):
    lab = make_lab(hosts=2)
    boot(lab, ipv6)
    assert ("inet " not in ssh(lab, "node-0", "ip address show eth1")) == ipv6

    run = benchmark(lab, "--forks=1", timeout=1200, **LIGHT_LOAD)

    assert run.code == 0, run.output + run.log("node-0")
    assert run.findings("fail", "warn", "unknown") == []
    cells = run.report["measurements"]["rails"]
    assert [(cell["port"], cell["peer"]) for cell in cells] == [("rxe0:1", "node-1"), ("rxe0:1", "node-0")]
    assert all(cell["gbps"] > 0 and cell["latency_us"] > 0 for cell in cells)
    for host in lab.hosts:
        log = run.log(host.name)
        assert log.count("RDMA_Write BW Test") == 2
        assert (" 127.0.0.1\n" in log) == ipv6  # Debian 12's perftest has no --ipv6-addr
        assert ("GID: 253:119:" in log) == ipv6
    assert_nothing_is_left(lab)


def test_a_link_that_drops_rdma_fails_and_either_end_may_be_at_fault(make_lab):
    lab = make_lab(hosts=2)
    boot(lab, ipv6=False)
    assert ssh(lab, "node-1", "tc qdisc add dev eth1 ingress") == ""
    drop = "tc filter add dev eth1 ingress protocol ip u32 match ip dport 4791 0xffff action drop"
    assert ssh(lab, "node-1", drop) == ""

    run = benchmark(lab, timeout=1200, **LIGHT_LOAD)

    assert run.code != 0
    failures = run.findings("fail")
    assert [failure[:2] for failure in failures] == [("node-0", "ib_write_bw"), ("node-1", "ib_write_bw")], run.output
    assert all(detail.startswith("rxe0:1") and "either end" in detail for _, _, detail in failures)
    assert_nothing_is_left(lab)
