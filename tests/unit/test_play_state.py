"""The state that a role's steps share, and the time limit of a node call."""

import signal

import pytest
from ansible_collections.muster.cluster.plugins.module_utils.common.errors import MusterError
from ansible_collections.muster.cluster.plugins.plugin_utils.ansible_ext.action import _deadline
from ansible_collections.muster.cluster.plugins.plugin_utils.ansible_ext.play_state import PerHost, PlayState, Shared

HOSTS = ["a", "b/c", "d"]


class ExampleState(PlayState):
    total = Shared[int]()
    sizes = PerHost[int]()


def test_members_are_the_hosts_that_joined_and_have_not_left_in_the_play_s_order():
    state = ExampleState()
    for size, host in enumerate(reversed(HOSTS)):
        assert state.join(host, "members", HOSTS, other_batches=[]) == (size == 0)
        state.sizes[host] = size
    state.leave("a")
    assert list(state.sizes.all().items()) == [("b/c", 1), ("d", 0)]
    with pytest.raises(MusterError, match="the state of a is missing"):
        state.resume("a", HOSTS)


@pytest.mark.parametrize(("task", "other_batches"), [("another", []), ("first", ["a"])])
def test_another_use_of_the_role_or_the_next_batch_starts_empty(task, other_batches):
    state = ExampleState()
    state.join("a", "first", HOSTS, other_batches=["d"])
    state.total = state.sizes["a"] = 1
    assert state.join("d", task, HOSTS, other_batches)
    assert (state.members, state.sizes.get("a")) == (["d"], None)
    with pytest.raises(MusterError, match="the value 'total' is missing"):
        assert state.total


def test_a_call_s_time_limit_leaves_the_task_s_longer_timeout_running():
    handler, before = signal.getsignal(signal.SIGALRM), signal.setitimer(signal.ITIMER_REAL, 1000)
    try:
        with _deadline(500):
            assert signal.getitimer(signal.ITIMER_REAL)[0] <= 500
        assert 500 < signal.getitimer(signal.ITIMER_REAL)[0] <= 1000
        assert signal.getsignal(signal.SIGALRM) == handler
    finally:
        signal.setitimer(signal.ITIMER_REAL, *before)
