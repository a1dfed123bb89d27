"""Two rounds of pairs find a bad node."""

from collections import Counter

from ansible_collections.muster.cluster.plugins.plugin_utils.benchmark import pairing
from ansible_collections.muster.cluster.plugins.plugin_utils.benchmark.pairing import PairingStatus
from hypothesis import given
from hypothesis import strategies as st


def two_rounds(count, bad):
    nodes = [f"node-{index}" for index in range(count)]
    bad = {nodes[index] for index in bad}
    results = [(pair, not bad & set(pair)) for pair in pairing.first_round(nodes)]
    again = pairing.second_round(results, nodes)
    results += [(pair, not bad & set(pair)) for pair in again]
    return bad, pairing.classify(results), again


def assert_found(count, index):
    bad, status, again = two_rounds(count, [index])
    assert status == {
        f"node-{n}": PairingStatus.FAULTY if f"node-{n}" in bad else PairingStatus.CLEARED for n in range(count)
    }
    assert len(again) <= 3


def test_every_position_of_one_bad_node_in_a_small_cluster():
    for count in range(3, 34):
        for index in range(count):
            assert_found(count, index)


@given(st.integers(3, 1024).flatmap(lambda count: st.tuples(st.just(count), st.integers(0, count - 1))))
def test_one_bad_node_in_a_cluster_of_any_size(case):
    assert_found(*case)


@given(st.integers(2, 200).flatmap(lambda count: st.tuples(st.just(count), st.sets(st.integers(0, count - 1)))))
def test_however_many_are_bad_no_good_node_is_blamed_and_no_bad_one_cleared(case):
    bad, status, again = two_rounds(*case)
    assert len(status) == case[0]
    assert all(
        found != (PairingStatus.CLEARED if node in bad else PairingStatus.FAULTY) for node, found in status.items()
    )
    assert max(Counter(node for pair in again for node in pair).values(), default=0) <= pairing.MAX_RETESTS


def test_of_two_nodes_neither_is_blamed():
    assert set(two_rounds(2, [1])[1].values()) == {PairingStatus.UNDECIDED}
