"""Building, starting and stopping a virtual cluster at Elice."""

import subprocess

import pytest
from ansible_collections.muster.cluster.plugins.module_utils.common.errors import MusterError
from support import elice
from support.cloud_accounts import NAMES, PUBLIC_KEY
from support.elice import CLUSTER, DISK, H100, IP, NIC, VM


@pytest.fixture
def account(cloud_account):
    return cloud_account("elice")


@pytest.fixture
def portal(account):
    return account.build_in_the_portal()


def test_a_cluster_is_built_attached_and_started_in_order(account):
    plan = account.provision(provision_disk_size=100)
    assert account.outcome() == account.UP
    writes = [f"{request.method} {request.path.split('/')[5]}" for request in account.writes()]
    assert list(dict.fromkeys(writes)) == [
        f"POST {CLUSTER}",
        *(f"{method} {kind}" for kind in (VM, DISK, NIC, IP) for method in ("POST", "PATCH")),
        f"POST {CLUSTER}_allocation",
        f"POST {VM}_allocation",
    ]
    assert f"2 x {H100} at 86,400 won per hour" in plan.notes[0]
    assert "disks and addresses are billed at 40 won per hour" in plan.notes[1]
    assert [(machine.name, machine.host, machine.user) for machine in account.listing().machines] == [
        (name, "192.0.2.1", "ubuntu") for name in NAMES
    ]
    first, second = account.vms
    assert (first["pricing_id"], first["always_on"], first["password"] == second["password"]) == (
        "price-vm",
        False,
        False,
    )
    assert first["password"] not in account.output
    assert PUBLIC_KEY in first["on_init_script"]
    assert "NOPASSWD" in first["on_init_script"]
    subprocess.run(["bash", "-n"], input=first["on_init_script"], text=True, check=True)


def test_an_attachment_that_does_not_read_back_stops_the_build_before_anything_is_billed(account):
    account.api.ignored_fields = {"cluster_id"}
    with pytest.raises(MusterError, match=r"did not attach training-0 to the cluster.*in the portal"):
        account.provision()
    counts, running = account.outcome()
    assert (counts["starts"], counts[DISK], counts[IP], running) == (0, 0, 0, [])
    for vm in account.api.tables[VM][1:]:
        vm["cluster_id"] = account.cluster["id"]
    account.provision()
    assert account.outcome() == account.UP


def test_a_portal_cluster_starts_once_its_allocation_is_assigned(portal):
    assert [step.text for step in portal.provision().steps] == [
        "Start the virtual cluster training",
        "Start training-0 and training-1",
    ]
    assert "waiting for the cluster: training (queued)" in portal.output
    assert portal.outcome() == portal.UP


def test_allocations_are_found_behind_more_than_a_page_of_history(portal):
    for _ in range(100):
        portal.api.add(f"{VM}_allocation", machine_id=portal.vms[0]["id"], status="terminated", terminated="once")
    portal.provision()
    assert (portal.provision().steps, [machine.unavailable for machine in portal.listing().machines]) == (
        [],
        [None] * 2,
    )
    portal.teardown()
    assert portal.outcome() == portal.DOWN


def test_the_price_is_that_of_each_vm_and_is_not_needed_for_a_start(portal):
    portal.vms[0]["pricing_id"] = "price-reserved"
    assert f"2 x {H100} at 73,200 won per hour" in portal.plan().notes[0]
    portal.api.fail("pricing", elice.error(403))
    assert "at a price that Elice does not list" in portal.provision().notes[0]


def test_a_running_cluster_grows_in_the_subnet_of_its_vms(portal):
    portal.provision()
    portal.provision(provision_nodes=3)
    assert portal.outcome()[1] == [*NAMES, "training-2"]
    assert len({nic["attached_subnet_id"] for nic in portal.api.tables[NIC][1:]}) == 1


def test_a_zone_without_a_subnet_gets_the_default_one_and_among_several_the_user_chooses(account):
    account.api.tables["subnet"][0]["status"] = "deleted"
    account.provision()
    [subnet], [network] = account.api.existing("subnet"), account.api.existing("virtual_network")
    assert (subnet["name"], subnet["attached_network_id"]) == ("eci-default-subnet", network["id"])
    subnet["name"], account.options["cluster"] = "a", "second"
    chosen = account.api.add("subnet", name="b", status="activated", purpose=VM)
    with pytest.raises(MusterError, match=r"Set `subnet` .*: a \(.*\) and b "):
        account.plan()
    account.options["subnet"] = "b"
    account.provision()
    assert account.api.tables[NIC][-1]["attached_subnet_id"] == chosen["id"]


@pytest.mark.parametrize(
    ("cluster", "variables", "message"),
    [
        ("train", {"provision_type": None}, f"It has training2. To create the cluster, set provision_type .*: {H100}"),
        ("training", {"provision_type": "C-2"}, "no GPU type C-2"),
        ("training2", {"provision_type": "C-2"}, f"is of the type {H100}"),
        ("training", {"provision_nodes": 1}, "needs two VMs"),
        ("training", {"provision_nodes": 8}, "training-7 outside this cluster"),
        ("training", {"provision_image": "CentOS"}, r"no image CentOS.*\(AI/GPU\)"),
        ("training", {"provision_disk_size": 20}, "needs 30 GiB"),
        ("training", {"provision_disk_size": 0}, "at least 1"),
        ("t" * 55, {}, "too long"),
    ],
)
def test_what_would_fail_later_is_refused_before_anything_is_made(account, cluster, variables, message):
    account.options["cluster"] = cluster
    with pytest.raises(MusterError, match=message):
        account.provision(**variables)
    assert account.writes() == []


def test_an_errors_code_and_detail_are_shown_without_the_password(account):
    quota = {"resource": "public_ip", "used": 5, "limit": 5}
    account.api.fail("POST .*/public_ip", elice.error(409, "Conflict", "resource_quota_exceed", quota))
    with pytest.raises(MusterError, match=r'Conflict; resource_quota_exceed; \{"resource": "public_ip", "used": 5'):
        account.provision()
    handle = account.api.handle

    def handling(request):
        if password := (request.body or {}).get("password"):
            return elice.error(422, "Invalid", detail={"input": password})
        return handle(request)

    account.api.handle = handling
    with pytest.raises(MusterError, match=r'"input": "\*+"'):
        account.provision(provision_nodes=3)


@pytest.mark.parametrize("always_on", [False, True])
def test_vms_that_started_before_their_cluster_are_restarted(portal, always_on):
    portal.vms[0]["always_on"] = always_on
    portal.api.allocate(VM, portal.vms[0])
    assert "InfiniBand ports are down" in portal.listing().warnings[0]
    steps = [step.text.partition(" and all")[0] for step in portal.provision().steps]
    assert steps == ["Stop training-0", "Start the virtual cluster training", "Start training-0 and training-1"]
    assert (portal.outcome(), "always_on" in portal.output) == (portal.UP, always_on)


def test_an_allocated_vm_is_not_yet_a_running_one(portal):
    portal.api.allocate(VM, portal.vms[0], "taken")
    portal.api.allocate(VM, portal.vms[1])
    portal.api.tables[IP].pop()
    first, second = portal.listing().machines
    assert ("is taken" in first.unavailable, "no public IP" in second.unavailable) == (True, True)


def test_always_on_vms_stay_off_after_a_teardown(portal):
    portal.provision()
    for vm in portal.vms:
        vm["always_on"] = True
    portal.api.end(portal.api.live(VM, portal.vms[1])[0])  # it is off now, and about to be started again
    assert "switching off always_on of training-0 and training-1" in portal.teardown().steps[0].text
    assert portal.outcome() == portal.DOWN


def test_an_always_on_flag_that_stays_fails_the_teardown(portal):
    portal.provision()
    portal.vms[0]["always_on"] = True
    portal.api.ignored_fields = {"always_on"}
    with pytest.raises(MusterError, match="Elice will start training-0 again"):
        portal.teardown()


def test_waits_poll_single_allocations_and_a_lists_rate_limit_is_waited_out(portal):
    portal.api.delay, portal.api.lists_per_bucket = 200, 1
    portal.provision()
    portal.teardown()
    assert portal.outcome() == portal.DOWN
    reads = [request for request in portal.api.requests if request.method == "GET" and "_allocation" in request.path]
    assert sum(request.path.endswith("_allocation") for request in reads) < len(reads) / 4


def test_a_vm_that_is_already_stopping_does_not_end_the_teardown(portal):
    portal.provision()
    allocation = portal.api.live(VM, portal.vms[0])[0]
    allocation["status"] = "terminating"
    portal.api.later(lambda: portal.api.end(allocation))
    portal.teardown()
    assert (portal.outcome(), "error" in portal.output) == (portal.DOWN, False)


def test_an_ignored_filter_never_stops_another_clusters_vm(portal):
    portal.provision()
    portal.api.ignored_fields = {"cluster_id"}
    del portal.api.tables[VM][0]["cluster_id"]
    with pytest.raises(MusterError, match=r"`\[0\]\.cluster_id` is missing"):
        portal.teardown()
    portal.api.tables[VM][0]["cluster_id"] = portal.api.tables[CLUSTER][0]["id"]
    portal.teardown()
    assert portal.outcome() == portal.DOWN


def test_teardown_names_the_disks_and_addresses_that_stay_even_if_vms_share_a_name(portal):
    portal.provision()
    portal.vms[1]["name"] = "training-0"
    assert portal.teardown().final_notes == [
        "These stay, and are billed at 40 won per hour until you delete them in the portal: the disk training-0-disk, "
        "the disk training-1-disk, the address 192.0.2.1 and the address 192.0.2.1."
    ]
    assert portal.outcome() == portal.DOWN


@pytest.mark.parametrize("cluster_is_deleted", [False, True])
def test_a_detached_vm_that_muster_built_fails_the_teardown_until_it_is_stopped(account, cluster_is_deleted):
    account.provision()
    first, second = account.vms
    second["cluster_id"] = None
    if cluster_is_deleted:
        account.api.end(account.api.live(VM, first)[0])
        account.cluster["status"] = "deleted"
    with pytest.raises(MusterError, match=r"not complete\.\nStill billed: training-1, at 43,200 won per hour\."):
        account.teardown()
    assert "Still billed: training-1" in account.output  # in the plan too
    assert account.api.live(VM, first) == []
    account.api.end(account.api.live(VM, second)[0])
    second["always_on"] = True
    with pytest.raises(MusterError, match="because of always_on: training-1"):
        account.teardown()
    second["always_on"] = False
    assert account.teardown().steps == []


@pytest.mark.parametrize(
    ("kind", "own_addresses", "message"),
    [
        (IP, ["training-0"], "no public IP and no ansible_host for training-1"),
        (DISK, [], "No disk is attached to training-1"),
        (NIC, NAMES, "No network interface is attached to training-1"),
    ],
)
def test_a_portal_vm_that_cannot_become_ready_is_refused_before_anything_starts(portal, kind, own_addresses, message):
    portal.api.tables[kind].pop()
    with pytest.raises(MusterError, match=message):
        portal.provision(own_addresses=own_addresses)
    assert portal.writes() == []


def test_a_vm_with_the_users_own_address_needs_no_public_ip(portal):
    portal.api.tables[IP].pop()
    portal.provision(own_addresses=["training-1"])
    assert portal.outcome()[1] == NAMES


def test_a_zone_without_clusters_says_so(account):
    account.api.tables[CLUSTER].clear()
    assert account.teardown().notes == ["The Elice zone has no virtual cluster training. It has none at all."]
