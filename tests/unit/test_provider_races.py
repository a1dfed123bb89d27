"""Two provisions at once, interrupted at every request, never pay for more than one plan showed."""

import itertools
import re
from decimal import Decimal
from random import Random

import pytest
from support import elice
from support.cloud_accounts import ACCOUNTS, TWENTY_PAST
from support.interleaving import Runner, interleave

HOUR = 3600
# What each run asks for. The second request includes the first.
REQUESTS = {
    "sfcompute": [
        ({}, {}),
        ({"provision_duration": 8 * HOUR}, {"provision_duration": 10 * HOUR}),
        ({"provision_nodes": 3}, {"provision_nodes": 3, "provision_duration": 6 * HOUR}),
    ],
    "crusoe": [
        ({}, {"provision_nodes": 3}),
        ({"provision_nodes": 3}, {"provision_nodes": 3}),
        ({"provision_nodes": 3}, {"provision_nodes": 4}),
    ],
    "elice": [({}, {}), ({}, {"provision_nodes": 3}), ({"provision_nodes": 3}, {"provision_nodes": 3})],
    "dstack": [({}, {})],
}


def billed(account):
    """What the stand-in bills by the hour: the cluster's machines, and lists of other things, by their names."""
    api = account.api
    api.catch_up(fully=True)
    if account.SOURCE == "elice":
        machines = [vm["name"] for vm in api.tables[elice.VM][1:] for _ in api.live(elice.VM, vm)]
        return (
            machines,
            [row["name"] for row in api.existing(elice.DISK)[1:]],
            [row["ip"] for row in api.existing(elice.IP)[1:]],
        )
    return ([] if account.SOURCE == "sfcompute" else account.outcome()[1],)


def race(cloud_account, clock, homes, source, seed, kill_after):
    """Return whether the first run lived long enough to be killed."""
    random, account, clock.now = Random(f"{seed} {kill_after}"), cloud_account(source), TWENTY_PAST
    account.api.address_of = lambda vm: f"192.0.2.{10 + int(vm['name'][-1])}"
    # Between machines, only the service can refuse a duplicate. SF Compute's does, and the others may.
    account.api.refuses_duplicates = len(set(homes)) > 1 and random.random() < 0.5
    requests = random.choice(REQUESTS[source])
    if requests[0] and random.random() < 0.7:  # grow or extend a cluster
        account.provision()
        account.outcome()
        clock.sleep(120)
    largest = account.plan(**requests[1])
    balance = getattr(account.api, "balance", 0)
    runners = [
        Runner(lambda variables=variables: account.provision(**variables), home)
        for variables, home in zip(random.sample(requests, 2), homes, strict=True)
    ]
    runners[0].kill_after = kill_after
    runners[1].kill_after = kill_after and random.choice([None, random.randint(1, 60)])
    runners[1].wake_at = clock.now + random.choice([0, 0, 0, 3, 15])
    interleave(runners, clock, random)

    case = f"seed {seed}, killed after {kill_after}: {[runner.outcome for runner in runners]}"
    was_killed = any(runner.requests == runner.kill_after for runner in runners)

    def check_the_bill():
        machines, *others = billed(account)
        if source == "sfcompute":
            assert balance - account.api.balance <= Decimal(re.search(r"quote is \$([0-9.]+),", largest.notes[0])[1]), (
                case
            )
            for pool, hour in itertools.product(account.api.pools, range(12)):
                assert account.api.nodes_held(pool["id"], clock.now + hour * HOUR) <= len(largest.nodes), case
        if len(set(homes)) == 1 or (not was_killed and (source != "elice" or account.api.refuses_duplicates)):
            assert max(map(len, [machines, *others])) <= len(largest.nodes), case
        elif account.api.refuses_duplicates:
            assert len(machines) <= len(largest.nodes), case
        if source == "crusoe" and (len(set(homes)) == 1 or account.api.refuses_duplicates):
            assert len(account.api.created) <= len(largest.nodes), case  # not even for a minute
        assert set(machines) <= set(largest.nodes), case

    if random.random() < 0.5 and (len(set(homes)) == 1 or account.api.refuses_duplicates):
        assert account.provision(**requests[1]).nodes == largest.nodes, case  # the user runs it again
    del account.messages[:]
    if random.random() < 0.5:  # otherwise the teardown meets whatever is still in progress
        check_the_bill()
        account.teardown()
    else:
        account.teardown()
        check_the_bill()
    machines, *others = billed(account)
    assert (machines, account.outcome()[1]) == ([], []), case
    for name in set(itertools.chain(*others)):
        assert account.output.count(f" {name}") >= list(itertools.chain(*others)).count(name), case
    if source == "sfcompute" and account.api.orders:
        assert re.search("paid node-hours|may still fill", account.output), case
    return runners[0].requests == kill_after


@pytest.mark.usefixtures("without_sockets")
@pytest.mark.parametrize("machines", [1, 2], ids=["on one machine", "on two machines"])
@pytest.mark.parametrize("source", ACCOUNTS)
@pytest.mark.parametrize("seeds", [range(1), pytest.param(range(1, 9), marks=pytest.mark.slow)], ids=["quick", "sweep"])
def test_two_provisions_interrupted_at_every_request(cloud_account, fake_clock, tmp_path, source, machines, seeds):
    homes = [str(tmp_path / "first"), str(tmp_path / ("first" if machines == 1 else "second"))]
    for seed in seeds:
        # A run that loses the race is short, so go on until many in a row have ended before their kill.
        killed = []
        while len(killed) < 8 or any(killed[-8:]):
            killed.append(race(cloud_account, fake_clock, homes, source, seed, len(killed) + 1))
        assert any(killed)
        for number in range(10):
            race(cloud_account, fake_clock, homes, source, f"{seed}.{number}", None)
