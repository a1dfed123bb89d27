"""SF Compute's quotes, orders, price cap and instance names."""

import re
from decimal import Decimal

import pytest
from ansible_collections.muster.cluster.plugins.module_utils.common.errors import MusterError
from ansible_collections.muster.cluster.plugins.plugin_utils.providers.sfcompute.schedules import missing_spans
from hypothesis import given
from hypothesis import strategies as st
from support.cloud_accounts import NAMES, TWENTY_PAST
from support.sfcompute import HOUR, PRICE

LAST_HOUR = TWENTY_PAST - 1200


@pytest.fixture
def account(cloud_account):
    return cloud_account("sfcompute")


def bought(account):
    """Each order's spans, as hours from the last full one and a count."""
    return [
        [
            (
                round((allocation["start_at"] - LAST_HOUR) / HOUR, 1),
                (allocation["end_at"] - LAST_HOUR) / HOUR,
                allocation["node_count"],
            )
            for allocation in order["allocation_schedule_delta"][:-1]
        ]
        for order in account.api.orders
    ]


def test_the_total_is_shown_first_and_is_what_is_paid(account):
    account.provision()
    # 2 nodes from 03:20 to 08:00, at 18.00 plus 1% plus 0.20
    assert account.messages[0].startswith("Total: at most $171.55, for 9.33 node-hours at $18.38 each, fees included.")
    assert 0 <= Decimal("171.55") - (10_000 - account.api.balance) < Decimal("0.01")
    assert bought(account) == [[(0.3, 5, 2)]]
    assert "paid until 2026-01-02 08:00 UTC" in account.messages[-1]


def test_the_cap_includes_the_fees(account):
    with pytest.raises(MusterError, match=r"costs \$18\.38 per node-hour with fees"):
        account.provision(provision_max_price=18.37)
    with pytest.raises(MusterError, match=r"at most \$171\.55.*set provision_max_price"):
        account.provision(provision_max_price=None)
    assert account.writes() == []
    account.provision(provision_max_price=18.38)
    assert account.api.orders[0][PRICE] == "18.000000"


def test_a_price_that_rises_after_the_quote_is_not_paid(account):
    plan = account.plan(provision_max_price=100)
    account.api.price += 1
    with pytest.raises(MusterError, match="accepted, then cancelled"):
        account.apply_plan(plan)
    assert (account.api.balance, account.outcome()[1]) == (10_000, [])
    account.provision()
    assert account.outcome()[1] == NAMES


def test_a_late_confirmation_buys_from_that_time_or_fails_on_an_old_quote(account, fake_clock):
    plan = account.plan()
    fake_clock.sleep(3600)
    with pytest.raises(MusterError, match="quote is more than 10 minutes old"):
        account.apply_plan(plan)
    plan = account.plan()
    fake_clock.sleep(540)
    account.apply_plan(plan)
    assert bought(account) == [[(1.5, 6, 2)]]


def test_two_runs_at_once_place_one_order(account, fake_clock):
    account.api.add_partition(), account.api.add_pool()
    first, second = account.plan(), account.plan()
    account.apply_plan(first)
    fake_clock.sleep(60)
    with pytest.raises(MusterError, match=r"409.*Someone else"):
        account.apply_plan(second)
    assert account.outcome() == account.UP


@pytest.mark.parametrize(
    ("outcome", "message"),
    [("rejected", "balance"), ("standing", "may still fill"), ("partially_filled", "cancel it"), ("odd", "is odd")],
)
def test_an_order_that_is_not_filled_is_an_error(account, outcome, message):
    account.api.order_outcome = outcome
    for _ in range(1 if outcome == "rejected" else 2):
        with pytest.raises(MusterError, match=message):
            account.provision()
    assert (len(account.api.orders), account.outcome()[1]) == (1, [])


def test_too_little_balance(account):
    account.api.balance = 100
    with pytest.raises(MusterError, match="balance is too low"):
        account.provision()
    assert account.api.orders == []


@pytest.mark.parametrize(
    ("nodes", "hours", "orders"),
    [(2, 6, []), (1, 6, [[(0.3, 5, 1)]]), (3, 1, [[(2, 5, 2)]]), (1, 1, [[(0.3, 2, 1), (2, 5, 2)]])],
)
def test_only_what_the_pool_lacks_is_bought(account, nodes, hours, orders):
    account.api.add_pool(nodes=nodes, hours=hours)
    account.provision(provision_max_price=20 if orders else None)
    assert (bought(account), account.outcome()[1]) == (orders, NAMES)


def test_time_that_others_in_the_pool_use_is_not_ours(account):
    account.options["pool"] = "x"
    account.provision()
    assert bought(account) == [[(0.3, 5, 2)]]
    account.teardown()
    assert "in use by training-7" in account.messages[-1]
    assert account.outcome()[1] == []


def test_growing_extending_and_never_shrinking(account, fake_clock):
    account.provision()
    account.provision(provision_nodes=3)
    assert account.provision(provision_nodes=1).steps == []
    account.provision(provision_duration=5 * HOUR)
    fake_clock.sleep(2 * HOUR)
    account.provision()
    assert bought(account) == [[(0.3, 5, 2)], [(0.3, 5, 1)], [(5, 6, 3)], [(6, 7, 3)]]
    assert account.outcome()[1] == [*NAMES, "training-2"]


def test_teardown_says_what_is_left_and_the_next_cluster_uses_it(account):
    account.provision()
    account.teardown()
    assert re.search(r"9\.33 paid node-hours, until 2026-01-02 08:00 UTC.*sell order", account.messages[-1])
    account.provision()
    assert account.outcome() == account.UP


def test_a_failed_instance_is_replaced_only_once_the_user_has_ended_it(account):
    account.provision()
    account.api.instances[1]["state"] = "failed"
    with pytest.raises(MusterError, match="sf instances terminate training-0"):
        account.provision()
    account.api.instances[1].update(state="terminated", _preview_infiniband_partition=None)
    account.provision()
    assert account.outcome() == (account.UP[0], NAMES[::-1])


@pytest.mark.parametrize(
    ("arrange", "variables", "message"),
    [
        (lambda value: value.api.add_instance("training-1"), {}, "outside this cluster.*training-1"),
        (lambda value: value.api.add_partition(fabric="elsewhere"), {"provision_type": "h100"}, "is on elsewhere"),
        (lambda value: value.api.skus.append({"id": "sku_b", "infiniband_fabric": "b"}), {}, "sku_a1 .* and sku_b"),
        (lambda value: value.options.update(partition="my cluster"), {}, "a name of letters"),
        (lambda value: value.options.update(workspace="nowhere"), {}, "Set `workspace`"),
        (None, {"provision_type": "cpu"}, "not one SKU with InfiniBand"),
        (None, {"provision_duration": 4}, "in seconds"),
        (None, {"provision_duration": 99 * HOUR}, "sells time up to"),
        (None, {"provision_nodes": 0}, "from 1 to 1024"),
        (None, {"provision_max_price": "nan"}, "above 0"),
        (None, {"provision_location": "moon"}, "no meaning for SF Compute"),
        (None, {"provision_ssh_keys": ["~/none.pub"]}, "cannot be read"),
    ],
)
def test_what_would_fail_later_is_refused_before_any_money_is_spent(account, arrange, variables, message):
    if arrange:
        arrange(account)
    with pytest.raises(MusterError, match=message):
        account.provision(**variables)
    assert account.writes() == []


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(1, 6), st.integers(1, 3)), max_size=4), st.integers(1, 5))
def test_missing_spans_fill_each_hour_exactly(held, nodes):
    held = [{"start_at": start, "end_at": start + length, "node_count": count} for start, length, count in held]

    def count(spans, at):
        return sum(span["node_count"] for span in spans if span["start_at"] <= at < span["end_at"])

    added = missing_spans(held, nodes, 2, 10)
    assert [count(added, at) for at in range(20)] == [
        max(0, nodes - count(held, at)) if 2 <= at < 10 else 0 for at in range(20)
    ]
