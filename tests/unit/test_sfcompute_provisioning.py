"""SF Compute's quotes, orders, price cap and instance names."""

import re
from decimal import Decimal

import pytest
from ansible_collections.muster.cluster.plugins.module_utils.common.errors import MusterError
from ansible_collections.muster.cluster.plugins.plugin_utils.providers.sfcompute.schedules import missing_spans
from hypothesis import given
from hypothesis import strategies as st
from support.api_server import Reply
from support.cloud_accounts import NAMES, TWENTY_PAST
from support.sfcompute import HOUR, IMAGE, PRICE, error, invalid

LAST_HOUR = TWENTY_PAST - 1200
WAITING = ["awaiting_allocation"] * 2  # instances that have no paid time, and cost nothing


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


def test_the_total_is_shown_first_and_the_quote_is_what_is_paid(account):
    account.provision()
    # 2 nodes from 03:20 to 08:00, at 18.00 plus 1% plus 0.20
    total = "Total: at most $180.04, for 9.33 node-hours, fees included. The quote is $171.55, or $18.38 for each."
    assert (account.messages[0].startswith(total), account.api.orders[0][PRICE]) == (True, "18.900000")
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
    with pytest.raises(MusterError, match=r"risen to \$19\.39 per node-hour, and the plan allowed \$19\.29"):
        account.apply_plan(plan)
    assert account.writes() == []
    account.provision()
    assert account.outcome()[1] == NAMES


def test_a_quote_that_blends_several_sellers_fills_within_the_headroom_or_on_the_next_run(account):
    account.api.dearest_seller = Decimal("0.5")
    account.provision()
    account.api.dearest_seller = 3
    with pytest.raises(MusterError, match=r"accepted, then cancelled.*up to provision_max_price"):
        account.provision(provision_nodes=3, provision_max_price=25)
    plan = account.provision(provision_nodes=3, provision_max_price=25)
    assert [order["state"] for order in account.api.orders] == ["filled", "cancelled", "filled"]
    assert 24.99 < float(account.api.orders[-1][PRICE]) * 1.01 + 0.2 <= 25
    assert plan.notes[0].startswith("Total: at most $116.2")  # 4.65 node-hours at the cap


def test_a_quotes_notices_are_shown_and_an_exceeded_limit_is_refused(account):
    window = {"type": "maintenance_window", "maintenance_type": "degraded_performance", "title": "Fabric upgrade"}
    window |= {"description": "Links may flap.", "start_at": LAST_HOUR + 2 * HOUR, "end_at": LAST_HOUR + 3 * HOUR}
    account.api.notices = [window]
    assert account.plan().warnings == [
        "SF Compute announces a maintenance window from 2026-01-02 05:00 UTC until 2026-01-02 06:00 UTC. "
        "Fabric upgrade. Links may flap."
    ]
    limit = {"name": "compute_max_total_node_hours", "scope": {}, "value": "8", "projected_usage": "9.33"}
    account.api.notices = [{"type": "limit_exceeded", **limit}]
    with pytest.raises(MusterError, match=r"compute_max_total_node_hours to 9\.33, and its limit is 8"):
        account.provision()
    assert account.writes() == []


def test_a_duration_is_not_rounded_up_by_days(account):
    account.api.grid_hours = [*range(1, 25), 168]
    with pytest.raises(MusterError, match="143 hours later") as raised:
        account.provision(provision_duration=25 * HOUR)
    assert account.writes() == []
    for duration in re.search(r"to (\d+) or (\d+)", str(raised.value)).groups():
        assert account.plan(provision_duration=int(duration)).steps


def test_a_late_confirmation_buys_from_that_time_or_fails_on_an_old_plan(account, fake_clock):
    plan = account.plan()
    fake_clock.sleep(3600)
    with pytest.raises(MusterError, match="plan is more than 10 minutes old"):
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


@pytest.mark.parametrize("list_is_late", [False, True])
@pytest.mark.parametrize(("hours", "pause"), [((8, 10), 0), ((8, 8), 100)], ids=["two lengths", "across the hour"])
def test_two_overlapping_extensions_do_not_both_buy(account, fake_clock, monkeypatch, hours, pause, list_is_late):
    account.provision()
    fake_clock.now = LAST_HOUR + HOUR - 50
    first = account.plan(provision_duration=hours[0] * HOUR)
    fake_clock.sleep(pause + 20 * bool(pause))
    second = account.plan(provision_duration=hours[1] * HOUR)
    assert first.steps[0].text != second.steps[0].text
    pool, orders = account.api.pools[-1], list(account.api.orders)
    stale = account.api._with_schedule(pool)
    account.apply_plan(first)
    if list_is_late:  # only the idempotency key is left to stop it
        account.api.fail("GET /v2/orders$", Reply(body={"data": orders}))
        account.api.fail("GET /v2/pools/", Reply(body=stale))
    with pytest.raises(MusterError, match="Someone else has ordered for this pool"):
        account.apply_plan(second)
    account.outcome()
    assert (len(account.api.orders), account.api.nodes_held(pool["id"], LAST_HOUR + 6 * HOUR)) == (2, 2)


def test_a_node_that_is_paid_but_not_yet_in_the_pool_is_not_bought_again(account, fake_clock):
    account.provision()
    account.api.delay = 30
    for step in account.plan(provision_nodes=3).steps:
        step.run()
    account.provision(provision_nodes=3)
    assert bought(account) == [[(0.3, 5, 2)], [(0.3, 5, 1)]]


def test_a_cluster_that_grows_later_takes_one_order_for_each_span(account, fake_clock):
    account.provision()
    fake_clock.sleep(2 * HOUR)
    plan = account.provision(provision_nodes=3)
    assert bought(account)[1:] == [[(2.3, 5, 1)], [(5, 7, 3)]]
    assert "2 orders. One may fill without the next" in plan.notes[1]
    assert account.outcome()[1] == [*NAMES, "training-2"]


def test_a_public_images_short_name_is_enough(account):
    account.provision(provision_image=IMAGE)
    assert account.outcome() == account.UP


def test_instances_that_cannot_be_created_cost_nothing_and_the_details_say_why(account):
    account.api.fail("POST /v2/instances", invalid("cloud_init_user_data", "Not valid"))
    with pytest.raises(MusterError, match=r"422 \(Validation failed; cloud_init_user_data: Not valid\)"):
        account.provision()
    assert account.api.orders == []


def test_a_token_that_may_not_read_images_or_limits_still_provisions(account):
    account.api.fail("/images/|/limits", error(403), times=2)
    account.provision()
    assert account.outcome() == account.UP


@pytest.mark.parametrize("kind", ["procurement", "deployment"])
def test_nothing_is_bought_beside_an_automatic_buyer_and_teardown_warns_of_it(account, kind):
    account.provision()
    account.api.pools[-1][f"_preview_{kind}s"] = [{"id": f"{kind[:4]}_1", "name": "auto"}]
    assert account.provision().steps == []
    with pytest.raises(MusterError, match=f"the {kind} auto buys for it"):
        account.provision(provision_nodes=3)
    assert f"Buying goes on for the pool training, by the {kind} auto" in account.teardown().warnings[0]
    assert account.outcome() == account.DOWN


def test_teardown_counts_an_order_that_the_pool_does_not_show_yet(account):
    account.api.delay = 30
    for step in account.plan().steps:
        step.run()
    assert "still has 9.33 paid node-hours" in account.teardown().final_notes[0]


def test_teardown_warns_of_an_order_that_may_still_fill(account):
    account.provision()
    account.api.orders[0]["state"] = "standing"
    assert f"may still fill: {account.api.orders[0]['id']} (standing)" in account.teardown().warnings[0]


def test_teardown_leaves_what_a_deployment_manages_and_says_so(account):
    account.provision()
    account.api.instances[1]["managed_by"] = {"object": "deployment", "id": "depl_1", "name": "serving"}
    with pytest.raises(MusterError, match="training-0 keeps running, because the deployment serving manages it"):
        account.teardown()
    assert account.outcome() == (account.UP[0], ["training-0"])


@pytest.mark.parametrize(
    ("outcome", "message"),
    [("rejected", "balance"), ("standing", "may still fill"), ("partially_filled", "cancel it"), ("odd", "is odd")],
)
def test_an_order_that_is_not_filled_is_an_error(account, outcome, message):
    account.api.order_outcome = outcome
    for _ in range(1 if outcome == "rejected" else 2):
        with pytest.raises(MusterError, match=message):
            account.provision()
    assert (len(account.api.orders), account.outcome()[1]) == (1, WAITING)


def test_too_little_balance(account):
    account.api.balance = 100
    with pytest.raises(MusterError, match="balance is too low"):
        account.provision()
    assert account.api.orders == []


@pytest.mark.parametrize(
    ("nodes", "hours", "orders"),
    [(2, 6, []), (1, 6, [[(0.3, 5, 1)]]), (3, 1, [[(2, 5, 2)]]), (1, 1, [[(0.3, 2, 1)], [(2, 5, 2)]])],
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
        (lambda value: value.api.images[0].update(upload_status="revoked"), {}, r"cannot be used \(revoked\)"),
        (lambda value: setattr(value.api, "max_instances", 2), {}, r"2 instances \(max_instances\) and has 1"),
        (None, {"provision_image": "ubuntu-typo"}, r"ubuntu-typo cannot be used \(not found\)"),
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


def test_a_node_that_is_added_for_less_time_is_not_said_to_end_the_others(account):
    account.provision(provision_duration=10 * HOUR)
    [note] = account.provision(provision_nodes=3, provision_duration=5 * HOUR).final_notes
    assert "pays for 3 nodes until 2026-01-02 09:00 UTC, then for 2 nodes until 2026-01-02 14:00 UTC." in note
