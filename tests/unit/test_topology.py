"""Node placement: ranks, the fabric subnet and the RDMA ports in NCCL_IB_HCA."""

import pytest
from ansible_collections.muster.cluster.plugins.module_utils.common.errors import MusterError
from ansible_collections.muster.cluster.plugins.module_utils.topology.placement import place_nodes
from hypothesis import given
from hypothesis import strategies as st
from support.hardware import facts, interface, rails


def cloud_node(number, *more, **options):
    """As in SF Compute's guide: IPv6 alone on IPoIB, under a name that differs by node."""
    return facts(
        interface("eth0", f"10.0.0.{number}/24", default_route=True),
        interface("docker0", "172.17.0.1/16", driver_kind="bridge"),
        interface(f"ibs{number}", f"fe80::{number}/64", f"fd00::{number}/64", link_type=32),
        *more,
        **options,
    )


def pair(make):
    return {"a": make(1), "b": make(2)}


def links(nodes, variables=None):
    return [(node.fabric_interface, node.fabric_address) for node in place_nodes(nodes, variables or {})]


def test_the_guides_cluster():
    first, second = place_nodes(pair(lambda number: cloud_node(number, adapters=rails(), gpus=8)), {})
    assert (first.fabric_interface, first.fabric_address, first.fabric_kind) == ("ibs1", "fd00::1", "ipoib")
    assert (second.node_rank, second.fabric_interface, second.gpu_count) == (1, "ibs2", 8)
    assert second.ib_ports == [f"mlx5_{index}:1" for index in range(8)]


def test_ipoib_is_recognised_by_link_type_and_not_by_name():
    def node(n):
        return facts(interface("ib0", f"10.1.0.{n}/24"), interface("net7", f"10.2.0.{n}/24", link_type=32))

    assert links(pair(node))[0] == ("net7", "10.2.0.1")


def test_a_partitions_child_is_used_while_its_parent_is_down():
    def node(n):
        parent = interface("ib0", f"10.0.0.{n}/24", link_type=32, up=False)
        return facts(parent, interface("ib0.beef", f"fd00::{n}/64", f"10.0.3.{n}/24", link_type=32))

    assert links(pair(node))[1] == ("ib0.beef", "10.0.3.2")


@pytest.mark.parametrize(
    ("name", "address", "options"),
    [
        ("docker0", "172.17.0.{}/16", {}),
        ("br-0123456789ab", "172.18.0.{}/16", {}),
        ("flannel.1", "10.244.0.{}/16", {}),
        ("ztabcdef", "10.147.0.{}/16", {}),
        ("corp", "10.8.0.{}/24", {"link_type": 65534}),
        ("corp", "10.8.0.{}/24", {"driver_kind": "tun"}),
        ("ib0", "fe80::{}/64", {"link_type": 32}),
        ("eth1", "169.254.0.{}/16", {}),
        ("nat0", "10.0.2.15/24", {}),
        ("eth1", "10.{}.0.1/24", {}),
        ("eth1", "10.1.0.{}/24", {"up": False}),
        ("eth1", "10.1.0.{}/24", {"speed_mbps": 1000}),
    ],
)
def test_what_never_beats_the_main_ethernet(name, address, options):
    def node(n):
        main = interface("eth0", f"192.168.0.{n}/24", default_route=True, speed_mbps=25000)
        return facts(interface(name, address.format(n), **{"speed_mbps": 100000, **options}), main)

    assert links(pair(node)) == [("eth0", "192.168.0.1"), ("eth0", "192.168.0.2")]


def test_the_link_that_we_logged_in_over_comes_last():
    def node(n):
        both = facts(interface("eth0", f"10.0.0.{n}/24"), interface(f"fab{n}", f"fd00::{n}/64"))
        return both | {"login_address": f"10.0.0.{n}"}

    assert links(pair(node)) == [("fab1", "fd00::1"), ("fab2", "fd00::2")]


def test_without_a_shared_subnet_the_refusal_names_the_odd_node():
    nodes = pair(cloud_node) | {"odd": facts(interface("eth0", "10.9.0.1/24"))}
    with pytest.raises(MusterError, match=r"share no subnet.*odd has 10.9.0.1/24 on eth0.*fabric_interface"):
        place_nodes(nodes, {})
    assert links(nodes, {name: {"fabric_interface": "eth0"} for name in nodes})[2] == ("eth0", "10.9.0.1")


def test_one_machine_needs_no_network():
    alone = facts()
    assert links({"a": alone}) == [("lo", "127.0.0.1")]
    assert links({"a": alone, "b": alone}) == [("lo", "127.0.0.1")] * 2
    pinned = {"fabric_interface": "lo", "fabric_address": "127.0.0.1"}
    assert links({"a": alone, "b": alone}, {"a": pinned, "b": pinned}) == [("lo", "127.0.0.1")] * 2
    with pytest.raises(MusterError, match="other machines cannot reach"):
        place_nodes(pair(cloud_node), {"a": pinned, "b": pinned})


@pytest.mark.parametrize("address", ["fd00::1", "[fd00::1]", "fd00::1/64", " FD00:0::1 ", "fd00::1%ibs1"])
def test_an_address_with_brackets_a_prefix_or_a_zone(address):
    assert links(pair(cloud_node), {"a": {"fabric_address": address}})[0] == ("ibs1", "fd00::1")


@pytest.mark.parametrize(
    "variables", [{"fabric_interface": "eth0"}, {"fabric_address": "10.0.0.1"}, {"fabric_kind": "ethernet"}]
)
def test_a_choice_for_one_node_moves_its_peers_to_that_subnet(variables):
    assert links(pair(cloud_node), {"a": variables}) == [("eth0", "10.0.0.1"), ("eth0", "10.0.0.2")]


@pytest.mark.parametrize(
    "value",
    ["mlx5_0,mlx5_1", "mlx5_0, mlx5_1", "['mlx5_0', 'mlx5_1']", "=mlx5_0:1,mlx5_1:1", ["mlx5_0", "mlx5_1", "mlx5_0"]],
)
def test_devices_and_numbers_given_as_strings(value):
    [node] = place_nodes({"a": cloud_node(1, adapters=rails(), gpus=8)}, {"a": {"ib_devices": value, "gpu_count": "4"}})
    assert (node.ib_devices, node.ib_ports, node.gpu_count) == (["mlx5_0", "mlx5_1"], ["mlx5_0:1", "mlx5_1:1"], 4)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"gpu_count": "eight"}, "gpu_count is 'eight'"),
        ({"gpu_count": True}, "gpu_count is True"),
        ({"node_rank": -1}, "node_rank is -1"),
        ({"ib_devices": "^mlx5_0"}, "ib_devices is"),
        ({"ib_devices": 8}, "ib_devices is"),
        ({"fabric_kind": "roce"}, "ipoib or ethernet"),
        ({"fabric_address": "node-a"}, "not a name"),
        ({"fabric_address": "fe80::1"}, "link-local"),
        ({"fabric_address": "fd00::2"}, "not on this node"),
        ({"fabric_interface": "ibs2"}, "ibs2, which it lacks.*fd00::1/64 on ibs1"),
        ({"fabric_interface": "eth0", "fabric_address": "fd00::1"}, "not on eth0"),
    ],
)
def test_a_bad_value_is_refused_by_node_and_variable(variables, message):
    with pytest.raises(MusterError, match=f"^a: .*{message}"):
        place_nodes(pair(cloud_node), {"a": variables})


def from_the_plugin(**values):
    return {**values, "muster_probed": values}


def test_the_plugins_values_give_way_to_fresh_facts_and_to_the_user():
    stale = from_the_plugin(
        fabric_interface="ibs1", fabric_address="fd00::1", gpu_count=8, ib_devices=["mlx5_0", "mlx5_1"]
    )
    nodes = pair(lambda n: cloud_node(n, adapters=rails(2, mlx5_1={"state": "DOWN"}), gpus=7))
    node = place_nodes(nodes, {"a": stale | {"fabric_interface": "eth0"}})[0]
    assert (node.fabric_address, node.gpu_count, node.ib_devices) == ("10.0.0.1", 7, ["mlx5_0"])


def test_the_whole_clusters_subnet_holds_for_a_part_of_it():
    nodes = pair(lambda n: facts(interface("rack", f"10.1.0.{n}/24"), interface("spine", f"10.2.0.{n}/24")))
    earlier = {name: from_the_plugin(fabric_address=f"10.2.0.{n}") for n, name in enumerate(nodes, 1)}
    assert (links(nodes)[0][0], links(nodes, earlier)[0][0]) == ("rack", "spine")


@given(st.lists(st.integers(1, 250), min_size=1, max_size=20, unique=True))
def test_ranks_are_dense_and_in_natural_order(numbers):
    nodes = place_nodes({f"node-{number}": cloud_node(number) for number in numbers}, {})
    assert [(node.node_rank, node.name) for node in nodes] == list(enumerate(f"node-{n}" for n in sorted(numbers)))


@pytest.mark.parametrize(
    ("ranks", "order"), [({"c": 0}, "cab"), ({"a": "10", "b": "9", "c": 30}, "bac"), ({"a": 1}, "bac")]
)
def test_node_rank_is_a_sort_key(ranks, order):
    nodes = place_nodes(
        pair(cloud_node) | {"c": cloud_node(3)}, {name: {"node_rank": rank} for name, rank in ranks.items()}
    )
    assert [(node.node_rank, node.name) for node in nodes] == list(enumerate(order))
