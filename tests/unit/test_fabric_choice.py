"""Which RDMA ports a job gets: Muster's choice, and the order of the user's and the site's settings."""

import pytest
from ansible_collections.muster.cluster.plugins.module_utils.preflight.preflight import preflight
from ansible_collections.muster.cluster.plugins.module_utils.topology.nccl_settings import matches
from ansible_collections.muster.cluster.plugins.module_utils.topology.placement import place_nodes
from ansible_collections.muster.cluster.plugins.plugin_utils.launch.network import (
    describe_ports,
    on_one_network,
    spread_rdma_off,
)
from hypothesis import given
from hypothesis import strategies as st
from support.hardware import adapter, facts, interface, rails


def roce(name, rate=400, has_address=True, **options):
    return adapter(name, rate=rate, layer="Ethernet", has_address=has_address, **options)


def node(number, adapters, site=None):
    eth0 = interface("eth0", f"10.0.0.{number}/24", default_route=True, speed_mbps=25000)
    found = facts(eth0, interface("ib0", f"10.1.0.{number}/24", link_type=32), adapters=adapters, gpus=8)
    settings = {
        name: {"value": value, "source": "/etc/nccl.conf", "inherited": True} for name, value in (site or {}).items()
    }
    return found | {"site": found["site"] | {"settings": settings}}


def placed(*adapters, site=None, variables=None, env=None):
    """Place one node for each list of adapters, or two of the only one. Also returns the alarms of the last."""
    lists = adapters if len(adapters) > 1 else adapters * 2
    cluster = {f"n{number}": node(number, each, site) for number, each in enumerate(lists, 1)}
    nodes = place_nodes(cluster, dict.fromkeys(cluster, variables or {}), dict.fromkeys(cluster, env or {}))
    findings = preflight(cluster, nodes, {}, False)[nodes[-1].name]
    return nodes, {finding.check: finding for finding in findings if finding.verdict != "pass"}


def verdicts(alarms):
    return {check: finding.verdict for check, finding in alarms.items()}


def names(adapters):
    return [device["name"] for device in adapters]


BOND, FRONT = roce("mlx5_bond_0", 200), roce("front", interfaces=["eth0"])
ROCE = [roce(f"roce{index}") for index in range(8)]
BRIDGE = [adapter(f"bridge{index}", rate=100, node_local="nvswitch") for index in range(4)]
NEAR = [adapter(f"near{index}", gpu_switch=f"switch{index}") for index in range(8)]
STORAGE = [adapter(f"storage{index}") for index in range(2)]
INITIALIZING = [adapter(f"mlx5_{index}", "INIT") for index in range(8)]
UNCABLED = [adapter(f"spare{index}", "DOWN", 10) for index in range(4)]
LAYOUTS = [
    (rails(12), [BOND]),
    (rails(), [adapter("storage", rate=200), *UNCABLED]),
    (rails(), [FRONT, *BRIDGE]),
    (rails(), [adapter("unmanaged", "INIT")]),
    (rails(1), [roce("other")]),
    (ROCE[:4], rails(1)),
    (ROCE, STORAGE),
    (ROCE[:4], BRIDGE),
    (ROCE, BRIDGE + UNCABLED),
    (ROCE, [FRONT]),
    (ROCE[:4], [roce("uplink", upper_interfaces=["bond0", "eth0"])]),
    ([FRONT, ROCE[0]], []),
    ([FRONT, *ROCE[:7]], []),
    (ROCE[:7], [roce("bare", has_address=False)]),
    ([roce(f"mlx5_bond_{index}") for index in range(4)], []),
    (NEAR, STORAGE),
    ([NEAR[0], *STORAGE], []),
]
MANAGEMENT_ONLY = [([BOND], [roce("irdma0", 25)]), ([FRONT], [roce("onboard", 10, has_address=False)])]


@pytest.mark.parametrize(("compute", "others"), LAYOUTS + MANAGEMENT_ONLY)
def test_nccl_gets_the_compute_fabric_alone_and_each_other_port_has_a_reason(compute, others):
    (first, _), alarms = placed(others + compute)
    assert first.network_environment["NCCL_IB_HCA"] == "=" + ",".join(f"{name}:1" for name in names(compute))
    assert sorted(first.fabric.left_out) == sorted(f"{name}:1" for name in names(others))
    assert alarms == {}


@st.composite
def useless_ports(draw, fabric_gbps):
    """A port that is slower than the fabric, has no link, has no address, or leads to no other node."""
    rates = st.sampled_from([10, 25, 100, 200, 400, 800])
    options = {"gpu_switch": draw(st.sampled_from([None, "switch0", "other"]))}
    options["layer"] = draw(st.sampled_from(["InfiniBand", "Ethernet"]))
    slower = {"rate": draw(rates.filter(lambda rate: rate < fabric_gbps))}
    local = {"node_local": draw(st.sampled_from(["nvswitch", "accelerated_networking"]))}
    idle = [{"state": "DOWN"}, {"layer": "Ethernet", "has_address": False}]
    options |= {"rate": draw(rates)} | draw(st.sampled_from([slower, local, *idle]))
    return adapter(draw(st.sampled_from(["a_extra", "mlx5_50", "z_extra"])), **options)


@given(st.sampled_from(LAYOUTS), st.data())
def test_a_slower_idle_or_node_local_port_never_changes_the_chosen_fabric(layout, data):
    compute, others = layout
    extra = data.draw(useless_ports(compute[0]["ports"][0]["rate_gbps"]))
    before = others + compute
    (first, second), _ = placed(data.draw(st.sampled_from([before, [*before, extra]])), [*before, extra])
    assert first.ib_devices == second.ib_devices == names(compute)
    assert second.network_environment == placed(before)[0][1].network_environment


@given(st.lists(st.tuples(st.sampled_from([25, 100, 200, 400]), st.booleans(), st.booleans()), min_size=1, max_size=12))
def test_no_working_port_is_left_for_a_slower_one(ports):
    adapters = [
        adapter(f"p{n}", rate=rate, layer="Ethernet" if is_roce else "InfiniBand", gpu_switch=f"s{n}" if near else None)
        for n, (rate, is_roce, near) in enumerate(ports)
    ]
    (first, _), _ = placed(adapters)
    rates, is_pinned = {rail.port["rate_gbps"] for rail in first.fabric.rails}, bool(first.fabric.environment)
    assert (max(rates), len(rates)) == (max(rate for rate, _, _ in ports), 1 if is_pinned else 2)


def test_a_rail_that_is_down_is_left_out_and_one_that_is_slow_stays():
    nodes, _ = placed(rails(3), rails(3, mlx5_1={"state": "DOWN"}), rails(3, mlx5_2={"rate": 200}))
    assert [each.ib_devices for each in nodes[1:]] == [["mlx5_0", "mlx5_2"], ["mlx5_0", "mlx5_1", "mlx5_2"]]


@pytest.mark.parametrize("others", [[], BRIDGE, [FRONT], [*BRIDGE, *STORAGE]])
def test_a_fabric_without_a_subnet_manager_does_not_hide_behind_ports_that_work(others):
    (first, _), alarms = placed(INITIALIZING + others)
    assert (first.ib_devices, verdicts(alarms)) == ([], {"ib_port_state": "fail"})


@pytest.mark.parametrize(("others", "instead"), [([], "TCP"), (BRIDGE, "TCP"), ([FRONT], "front:1")])
def test_ports_without_a_link_on_any_node_warn_and_do_not_stop_the_job(others, instead):
    (first, _), alarms = placed(UNCABLED + others)
    assert (verdicts(alarms), first.expects_rdma) == ({"ib_port_state": "warn"}, False)
    assert alarms["ib_port_state"].detail.endswith(f"spare3:1, so jobs across nodes use {instead}")


def test_a_gpus_only_port_that_is_down_everywhere_is_a_warning():
    _, alarms = placed([*NEAR[:7], adapter("near7", "DOWN", gpu_switch="switch7")])
    assert verdicts(alarms) == {"ib_port_state": "warn"}
    assert alarms["ib_port_state"].detail == "near7:1 is the only port beside its GPU, but has no link on any node"


def test_nccl_is_kept_off_ports_that_lead_nowhere():
    (first, _), alarms = placed(BRIDGE)
    assert first.network_environment["NCCL_IB_HCA"] == "^=bridge0:1,bridge1:1,bridge2:1,bridge3:1"
    assert (first.ib_devices, first.expects_rdma, alarms) == ([], False, {})


@pytest.mark.parametrize(
    ("fastest", "rate", "count", "options", "evidence"),
    [
        ([FRONT], 200, 8, {}, "and 5 more carry 1600 Gb/s against 400"),
        (ROCE[:4], 200, 8, {}, "carry 1600 Gb/s against 1600"),
        ([BOND], 100, 1, {}, "would be a network apart from the management network"),
        (STORAGE, 100, 4, {"gpu_switch": "switch"}, "lie beside the GPUs"),
    ],
)
def test_where_slower_ports_may_be_the_fabric_nccl_chooses_and_both_sets_are_checked(
    fastest, rate, count, options, evidence
):
    slower, others = [adapter(f"ib{n}", rate=rate, **options) for n in range(count)], [BRIDGE[0], roce("onboard", 10)]
    nodes, alarms = placed(fastest + slower + others)
    assert (nodes[0].network_environment["NCCL_IB_HCA"], nodes[0].expects_rdma) == ("^=bridge0:1", True)
    assert (verdicts(alarms), evidence in alarms["ib_selection"].detail) == ({"ib_selection": "warn"}, True)
    assert [line.split()[0] for line in describe_ports(nodes)[0].splitlines()[2:]] == ["taken", "left", "allowed"]
    _, alarms = placed(fastest + slower, [*fastest, adapter("ib0", "DOWN", **options), *slower[1:]])
    assert verdicts(alarms) == {"ib_selection": "warn", "ib_port_state": "fail"}


def test_a_roce_fabric_without_links_does_not_hide_behind_the_management_port():
    _, alarms = placed([FRONT, *(roce(f"roce{index}", state="DOWN") for index in range(8))])
    assert verdicts(alarms) == {"ib_port_state": "warn"}


def test_a_setting_that_loses_one_nodes_ports_is_blamed_and_not_the_adapters():
    cluster = {"n1": node(1, rails()), "n2": node(2, rails(), {"NCCL_IB_HCA": "mlx5_ib"})}
    [failed] = [
        each for each in preflight(cluster, place_nodes(cluster, {}), {}, False)["n2"] if each.verdict == "fail"
    ]
    assert failed.detail == "only 0 ports matched by NCCL_IB_HCA=mlx5_ib of /etc/nccl.conf; peers have 8"


def test_the_management_networks_port_is_left_to_nccl_but_its_limits_are_checked():
    cluster = {f"n{number}": node(number, [FRONT]) for number in (1, 2)}
    cluster["n2"]["limits"]["memlock_bytes"] = 8 << 20
    nodes = place_nodes(cluster, {})
    assert ("NCCL_IB_HCA" in nodes[0].network_environment, nodes[0].expects_rdma) == (False, False)
    assert [each.check for each in preflight(cluster, nodes, {}, False)["n2"] if each.verdict == "fail"] == [
        "memlock_limit"
    ]


def test_rails_without_an_address_on_any_node_warn_and_are_left_to_nccl():
    (first, _), alarms = placed([FRONT, *(roce(f"roce{index}", has_address=False) for index in range(8))])
    assert ("NCCL_IB_HCA" in first.network_environment, verdicts(alarms)) == (False, {"roce_address": "warn"})


def test_containers_may_have_different_devices_but_not_different_numbers_of_them():
    def opened(*numbers):
        return rails(4, **{f"mlx5_{n}": {"device_file_usable": n in numbers} for n in range(4)})

    nodes, alarms = placed(opened(0, 1), opened(2, 3))
    assert ([each.ib_devices for each in nodes], alarms) == ([["mlx5_0", "mlx5_1"], ["mlx5_2", "mlx5_3"]], {})
    assert verdicts(placed(opened(0, 1), opened(2))[1]) == verdicts(placed(opened())[1]) == {"ib_device_files": "fail"}


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("mlx5_1", ["mlx5_1", "mlx5_10"]),
        ("=mlx5_1", ["mlx5_1"]),
        ("^mlx5_1", ["mlx5_2"]),
        ("^=mlx5_1:1,mlx5_2:2", ["mlx5_10", "mlx5_2"]),
        ("mlx5_2::3,", ["mlx5_2"]),
        ('"mlx5"', []),
        ("=", ["mlx5_1", "mlx5_10", "mlx5_2"]),
    ],
)
def test_lists_are_matched_as_nccl_matches_them(pattern, expected):
    assert [name for name in ("mlx5_1", "mlx5_10", "mlx5_2") if matches(pattern, name, 1)] == expected


def test_the_sites_ports_are_not_replaced_and_are_the_ones_that_are_checked():
    site = {"NCCL_IB_HCA": "mlx5_0,mlx5_1,spare"}
    nodes, alarms = placed(rails(4) + UNCABLED, rails(4, mlx5_3={"state": "DOWN"}) + UNCABLED, site=site)
    assert (nodes[1].ib_devices, "NCCL_IB_HCA" in nodes[1].network_environment) == (["mlx5_0", "mlx5_1"], False)
    assert (alarms, nodes[1].expects_rdma) == ({}, True)
    assert verdicts(placed(rails(4) + UNCABLED, rails(4, mlx5_1={"state": "DOWN"}) + UNCABLED, site=site)[1]) == {
        "ib_port_state": "fail"
    }
    assert describe_ports(nodes)[0].endswith("From /etc/nccl.conf: NCCL_IB_HCA")


@pytest.mark.parametrize(
    ("site", "words"),
    [
        ({"NCCL_IB_HCA": "ibp"}, "NCCL_IB_HCA=ibp of /etc/nccl.conf matches none of the fastest ports"),
        ({"NCCL_IB_HCA": "^none"}, "matches bridge0:1, bridge1:1, bridge2:1 and bridge3:1, which cannot reach"),
        ({"NCCL_IB_HCA": '"mlx5_0,mlx5_1,mlx5_2"'}, 'no device matches "mlx5_0 and mlx5_2"'),
        ({"NCCL_IB_DISABLE": "1"}, "RDMA is off by NCCL_IB_DISABLE=1 of /etc/nccl.conf"),
        ({"NCCL_NET": "socket"}, "so the job does not use mlx5_0:1"),
    ],
)
def test_a_doubtful_setting_of_the_site_is_followed_with_a_warning(site, words):
    (first, _), alarms = placed(rails() + BRIDGE, site=site)
    assert (first.fabric.environment, verdicts(alarms)) == ({}, {"ib_selection": "warn"})
    assert words in alarms["ib_selection"].detail


def test_the_jobs_environment_comes_first_and_then_ib_devices():
    options = {"site": {"NCCL_IB_HCA": "mlx5_0"}, "variables": {"ib_devices": ["mlx5_1"]}}
    assert placed(rails(), **options)[0][0].network_environment["NCCL_IB_HCA"] == "=mlx5_1:1"
    assert placed(rails(), env={"NCCL_IB_HCA": "mlx5_2"}, **options)[0][0].ib_devices == ["mlx5_2"]
    (first, _), alarms = placed(INITIALIZING, env={"NCCL_IB_DISABLE": "1"})
    assert (first.expects_rdma, alarms) == (False, {})


def test_rdma_that_is_off_or_absent_on_one_node_is_off_on_all():
    cluster = {f"n{number}": node(number, rails()) for number in (1, 2)}
    nodes = spread_rdma_off(place_nodes(cluster, {"n2": {"ib_devices": []}}))
    assert [(each.network_environment["NCCL_NET"], each.ib_devices) for each in nodes] == [("Socket", [])] * 2
    nodes, [warning] = on_one_network(placed(rails(), [])[0])
    assert [each.network_environment["NCCL_NET"] for each in nodes] == ["Socket"] * 2
    assert warning.startswith("No RDMA port works on n2")
    assert on_one_network(placed([FRONT], [])[0])[1] == []


def test_the_nodes_meet_on_the_sites_interface_unless_none_matches_it():
    (first, _), alarms = placed(rails(), site={"NCCL_SOCKET_IFNAME": "eth"})
    assert (first.fabric_interface, first.socket_environment, alarms) == ("eth0", {"GLOO_SOCKET_IFNAME": "eth0"}, {})
    (first, _), alarms = placed(rails(), site={"NCCL_SOCKET_IFNAME": "ens5", "GLOO_SOCKET_IFNAME": "eth0"})
    assert first.socket_environment == {"NCCL_SOCKET_IFNAME": "=ib0", "NCCL_SOCKET_FAMILY": "AF_INET"}
    assert "NCCL_SOCKET_IFNAME=ens5 of /etc/nccl.conf matches no interface" in alarms["ib_selection"].detail


def test_tcp_stays_off_roce_rails_where_there_is_another_network():
    def oci(number):
        adapters = [roce(f"mlx5_{index}", interfaces=[f"rdma{index}"]) for index in range(8)]
        eth0 = interface("eth0", f"10.0.0.{number}/24", default_route=True, speed_mbps=100000)
        return facts(eth0, interface("rdma0", f"10.224.0.{number}/12", speed_mbps=400000), adapters=adapters)

    assert place_nodes({"a": oci(1), "b": oci(2)}, {})[0].fabric_interface == "eth0"


@pytest.mark.parametrize("address", ["10.128.0.{}/32", "10.0.{}.5/24"])
def test_nodes_in_different_subnets_meet_at_their_default_routes(address):
    def routed(number):
        return facts(
            interface("a0", f"192.168.{number}.2/32"), interface("nic0", address.format(number), default_route=True)
        )

    assert [each.fabric_interface for each in place_nodes({"a": routed(1), "b": routed(2)}, {})] == ["nic0"] * 2
