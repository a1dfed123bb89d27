"""Contract tests that every cloud provider must pass against its stand-in API."""

import contextlib
import itertools
import re
from collections import Counter

import pytest
from ansible_collections.muster.cluster.plugins.module_utils.common.errors import MusterError
from ansible_collections.muster.cluster.plugins.plugin_utils.providers.base import CloudProvider
from ansible_collections.muster.cluster.plugins.plugin_utils.providers.http import Api
from ansible_collections.muster.cluster.plugins.plugin_utils.providers.registry import PROVIDERS
from ansible_collections.muster.cluster.plugins.plugin_utils.provisioning import flow
from support.api_server import HANG_UP, Reply
from support.cloud_accounts import NAMES, TWENTY_PAST
from support.interleaving import Killed


@pytest.fixture(params=[name for name, kind in PROVIDERS.items() if issubclass(kind, CloudProvider)])
def source(request):
    return request.param


@pytest.fixture
def account(cloud_account, source):
    return cloud_account(source)


def usable(account):
    return [machine.name for machine in account.listing().machines if not machine.unavailable]


def test_provision_and_teardown_are_idempotent(account):
    assert usable(account) == []
    assert account.provision().nodes == NAMES
    assert account.outcome() == account.UP
    listing = account.listing()
    assert (usable(account), listing.warnings) == (NAMES, [])
    assert all(machine.host and machine.user and machine.instance_id for machine in listing.machines)
    assert account.api.env[account.SECRET_VARIABLE] not in f"{listing}{account.output}"
    assert "waiting for" in account.output
    assert account.provision().steps == []

    removal = " ".join(step.text for step in account.teardown().steps)
    assert (account.outcome(), usable(account)) == (account.DOWN, [])
    assert "training-0 and training-1" in removal
    assert account.teardown().steps == []


def test_the_teardown_of_a_misspelt_name_lists_those_that_exist(account):
    [option] = [name for name, value in account.options.items() if value == "training"]
    account.options[option] = "trainng"
    assert (account.teardown().steps, account.writes()) == ([], [])
    assert re.search(r" trainng.*\. It has training2( and training)?\.", account.output)


def test_planning_changes_nothing(account):
    account.plan()
    assert account.writes() == []
    account.provision()
    before = account.writes()
    assert account.provider.plan_teardown(account.waiter).steps
    assert account.writes() == before


def test_a_cap_is_enforced_or_refused(account):
    with pytest.raises(MusterError, match="provision_max_price"):
        account.provision(provision_max_price=1)
    assert account.writes() == []


def test_no_capacity(account):
    account.sell_out()
    with pytest.raises(MusterError, match=r"no capacity|`dstack fleet` gives the reason"):
        account.provision()
    assert account.outcome()[1] == []


@pytest.mark.parametrize(("secret", "message"), [("d3Jvbmc", r"with 40[13] .*(token|key)"), ("", "export")])
def test_bad_or_missing_credentials(account, monkeypatch, secret, message):
    monkeypatch.setenv(account.SECRET_VARIABLE, secret)
    for act in (account.listing, account.provision, account.teardown):
        with pytest.raises(MusterError, match=message) as raised:
            act()
        assert "d3Jvbmc" not in str(raised.value)
    assert len(account.api.requests) == (3 if secret else 0)


def test_a_rate_limit_on_every_request_is_waited_out(account, fake_clock):
    handle, turns, start = account.api.handle, itertools.count(), fake_clock.now
    account.api.handle = lambda value: handle(value) if next(turns) % 2 else account.api.error(429, Retry_After="3")
    account.provision()
    assert account.outcome() == account.UP
    account.teardown()
    assert account.outcome() == account.DOWN
    assert fake_clock.now - start >= 3 * len(account.api.requests) / 2


def test_a_teardown_outlasts_short_outages(account, fake_clock):
    account.provision()
    account.outcome()
    handle, seen, outages = account.api.handle, Counter(), []

    def handling(request):
        """The first request for each route starts an outage."""
        seen[route := (request.method, request.path)] += 1
        if seen[route] == 1:
            outages.append(fake_clock.now + 15)
        return account.api.error(503) if fake_clock.now < outages[-1] else handle(request)

    account.api.handle = handling
    account.teardown()
    assert account.outcome() == account.DOWN


@pytest.mark.parametrize("status", [400, 500])
@pytest.mark.parametrize("source", ["sfcompute", "crusoe", "elice"])
def test_teardown_goes_on_past_one_machines_error_and_names_what_still_runs(account, status):
    account.provision()
    account.outcome()
    handle, before = account.api.handle, len(account.writes())

    def handling(request):
        first = account.writes()[before:][:1]
        stuck = first and (request.method, request.path) == (first[0].method, first[0].path)
        return account.api.error(status, "Stuck") if stuck else handle(request)

    account.api.handle = handling
    with pytest.raises(
        MusterError, match=r"(?s)not complete\.\nStill [a-z ]+: training-0 \(\w+\)\..*training-0: .*Stuck"
    ):
        account.teardown()
    assert account.outcome()[1] == ["training-0"]
    account.api.handle = handle
    account.teardown()
    assert account.outcome() == account.DOWN


@pytest.mark.parametrize("source", ["sfcompute", "crusoe", "elice"])
def test_teardown_reads_back_and_names_a_node_that_was_added_after_its_plan(account):
    account.provision()
    plan = account.provider.plan_teardown(account.waiter)
    account.provision(provision_nodes=3)
    with pytest.raises(MusterError, match=r"Still [a-z ]+: training-2 "):
        account.apply_plan(plan, flow.apply_teardown)
    assert account.outcome()[1] == ["training-2"]


def test_a_teardown_that_cannot_read_back_is_no_success(account):
    account.provision()
    plan = account.provider.plan_teardown(account.waiter)
    plan.wait_until_done = lambda: account.api.fail(".", account.api.error(401))
    with pytest.raises(MusterError, match="could not be read, so the nodes may still be running"):
        account.apply_plan(plan, flow.apply_teardown)


def test_an_unknown_state_stays_in_the_cluster_and_goes_with_it(account):
    account.provision()
    account.outcome()
    account.set_unknown_state()
    assert usable(account) == NAMES
    assert account.provision().steps == []
    account.teardown()
    assert account.outcome() == account.DOWN


def test_a_malformed_response_is_not_read_as_an_empty_cluster(account):
    account.api.fail(".", Reply(body={"hello": 1}))
    with pytest.raises(MusterError, match="not of the form"):
        account.listing()


def test_a_wait_times_out_and_the_next_run_continues(account):
    account.api.hold_back(900)
    with pytest.raises(MusterError, match=r"Gave up waiting .* 600 s \(provision_timeout\)"):
        account.provision()
    account.api.delay = 1
    account.provision()
    assert account.outcome() == account.UP


def kill_after(count, account, monkeypatch, sent):
    """The controller dies as soon as `sent` has so many requests."""
    send = Api._send

    def sending(*arguments):
        try:
            return send(*arguments)
        finally:
            if len(sent()) >= count:
                raise Killed

    monkeypatch.setattr(Api, "_send", sending)


def lose_answer(count, account, monkeypatch, sent):
    """The request that brings `sent` to this count takes effect, and its answer never comes."""
    handle = account.api.handle

    def handling(request):
        reply = handle(request)
        return HANG_UP if len(sent()) == count and sent()[-1] is request else reply

    monkeypatch.setattr(account.api, "handle", handling)


def cut_off_runs(cloud_account, source, play, cut, at):
    """Yields a new account for each point at which `play` can be cut off."""
    for count in itertools.count(1):
        account = cloud_account(source)
        if play == "teardown":
            account.provision()
            account.outcome()
        sent = account.writes if at == "writes" else account.api.requests.copy
        before = len(sent())
        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed, MusterError):
            cut(before + count, account, patch, sent)
            getattr(account, play)()
        if len(sent()) - before < count:
            assert count > 1 or (source, play, at) == ("dstack", "provision", "writes")
            return
        yield account


@pytest.mark.parametrize(("cut", "at"), [(kill_after, "requests"), (lose_answer, "writes")])
def test_provisioning_cut_off_at_any_request_and_run_again(cloud_account, without_sockets, source, cut, at):
    for account in cut_off_runs(cloud_account, source, "provision", cut, at):
        account.provision()
        assert account.outcome() == account.UP


@pytest.mark.parametrize(("cut", "at"), [(kill_after, "requests"), (lose_answer, "writes")])
def test_teardown_cut_off_at_any_request_and_run_again(cloud_account, without_sockets, source, cut, at):
    for account in cut_off_runs(cloud_account, source, "teardown", cut, at):
        account.teardown()
        assert account.outcome() == account.DOWN


def test_provisioning_cut_off_at_any_write_and_torn_down(cloud_account, without_sockets, source):
    for account in cut_off_runs(cloud_account, source, "provision", kill_after, "writes"):
        account.teardown()
        counts, nodes = account.outcome()
        assert (nodes, [counts.get(kind, 0) for kind in ("partitions", "clusters", "fleets")]) == ([], [0, 0, 0])


def test_a_second_run_after_the_next_full_hour_places_no_second_order(cloud_account, fake_clock):
    for account in cut_off_runs(cloud_account, "sfcompute", "provision", kill_after, "writes"):
        fake_clock.sleep(45 * 60)
        account.provision()
        assert account.outcome() == account.UP
        fake_clock.now = TWENTY_PAST
