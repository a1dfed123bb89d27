"""Crusoe's signatures, credentials, types and images, and dstack's fleet files."""

import contextlib
import re

import pytest
from ansible_collections.muster.cluster.plugins.module_utils.common.errors import MusterError
from ansible_collections.muster.cluster.plugins.plugin_utils.providers.crusoe.api import (
    API_URL,
    current_api_url,
    signature,
)
from ansible_collections.muster.cluster.plugins.plugin_utils.providers.fleet_file import read_fleet
from support import shared
from support.api_server import HANG_UP
from support.cloud_accounts import NAMES, PUBLIC_KEY
from support.crusoe import A100, H100, KEY_ID, SECRET, SLICES, error


@pytest.fixture
def account(cloud_account):
    return cloud_account("crusoe")


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("", "I3f8Hi2RK0cOvKjFvpHW7QjO8DE59j37XG24wnzAUY8"),
        ("?names=a,b&limit=2", "Xp68ADVjBD1kWIgwO49pO3BUMvfvVV0ZNqky_qznDRw"),
    ],
)
def test_signatures(query, expected):
    target = f"/v1/projects/p1/compute/vms/instances{query}"
    assert signature(b"0123456789abcdef", "GET", target, "2026-01-02T03:04:05Z") == expected


def test_the_vendors_file_gives_the_key_the_project_and_the_public_key(account, empty_home, monkeypatch):
    for name in ("CRUSOE_ACCESS_KEY_ID", "CRUSOE_SECRET_KEY"):
        monkeypatch.delenv(name)
    account.api.projects.insert(0, {"id": "p0", "name": "other"})
    (empty_home / "work.pub").write_text(work_key := PUBLIC_KEY.replace("kkkk", "wwww"))
    (config := empty_home / ".crusoe/config").parent.mkdir()
    lines = ['\ufeffprofile = "work"', "[default]", "[work]", f'access_key_id="{KEY_ID}"', f'secret_key="{SECRET}"']
    lines += ['default_project="research"', 'ssh_public_key_file="~/work.pub"', f'api_endpoint="{account.api.url}/v1/"']
    config.write_text("\r\n".join(lines))
    account.options["api_url"] = None
    account.provision()
    assert account.api.created[0]["ssh_public_key"] == work_key
    assert PUBLIC_KEY in account.api.created[0]["startup_script"]

    account.options["profile"] = "play"
    with pytest.raises(MusterError, match=r"no profile play\. It has default and work"):
        account.listing()
    config.write_text(f"[default]\nsecret_key={SECRET}\n")
    with pytest.raises(MusterError, match="not TOML in UTF-8: see line 2") as raised:
        account.listing()
    assert SECRET not in str(raised.value)


def test_a_creation_is_never_sent_twice(account):
    account.api.fail("POST .*/instances", HANG_UP)
    with pytest.raises(MusterError, match="did not answer"):
        account.provision()
    assert [request.body["name"] for request in account.writes()] == ["training", "training-0"]


def test_capacity_for_one_of_two(account):
    account.api.stock = 1
    with pytest.raises(
        MusterError, match=r"training-1 could not be created: .*\(out_of_stock\).*Billed .*: training-0"
    ):
        account.provision()
    account.api.stock = 1
    account.provision()
    assert account.outcome() == account.UP


@pytest.mark.parametrize("slices", [0, 4 * SLICES - 1])
def test_a_cluster_that_does_not_fit_is_refused_before_anything_is_made(account, slices):
    account.api.networks[1]["capacities"][0]["quantity"] = slices
    with pytest.raises(MusterError, match=r"no capacity for 4 VMs .* has room for [13]\. Nothing was created"):
        account.provision(provision_nodes=4)
    assert account.writes() == []
    account.provision(provision_nodes=4, provision_check_capacity=False)
    assert len(account.api.created) == 4


def test_only_the_missing_vms_need_capacity(account):
    account.provision()
    account.api.networks[1]["capacities"][0]["quantity"] = 0
    assert account.provision().steps == []
    account.api.networks[0]["capacities"][0]["quantity"] = 3 * SLICES
    with pytest.raises(
        MusterError, match=r"1 VM of .* Tear the cluster down and set provision_location .*: us-west1-a"
    ):
        account.provision(provision_nodes=3)
    account.api.networks[1]["capacities"][0]["quantity"] = SLICES
    assert len(account.provision(provision_nodes=3).nodes) == 3


def test_the_quota_is_compared_in_slices(account):
    quota = {"programmatic_name": "h100-80gb-sxm-ib", "category": "GPU Instance", "available": 2 * SLICES - 1}
    account.api.quotas = [{"programmatic_name": "h100", "available": 0}, quota]
    with pytest.raises(MusterError, match=r"would take 16 of the quota h100-80gb-sxm-ib, .* has 15 left"):
        account.provision()
    assert account.writes() == []
    quota["available"] += 1
    account.provision()
    assert account.outcome() == account.UP


@pytest.mark.parametrize(
    ("vm_type", "expected"),
    [
        ("h200-141gb-sxm-ib.8x", "ubuntu22.04-nvidia-sxm-docker:latest"),
        ("b200-180gb-sxm-ib.8x", "ubuntu24.04-nvidia-sxm-docker-b200"),
        ("b300-288gb-sxm-ib.8x", "ubuntu24.04-nvidia-sxm-docker-b300"),
        ("gb200-186gb-nvl-ib.4x", "ubuntu24.04-nvidia-nvl-arm64-gb200"),
        ("r100-288gb-sxm-ib.8x", None),
    ],
)
def test_each_gpu_gets_its_own_image_and_an_unknown_one_gets_none(account, vm_type, expected):
    account.api.add_type(vm_type)
    account.api.networks[0]["capacities"].append({"slice_type": vm_type, "quantity": 2 * SLICES})
    with contextlib.nullcontext() if expected else pytest.raises(MusterError, match="provision_image"):
        account.provision(provision_type=vm_type)
    assert [body["image"] for body in account.api.created] == ([expected] * 2 if expected else [])


@pytest.mark.parametrize(("target", "own"), [("cpu-vm", True), ("cpu-vm", False), ("not-listed", False)])
def test_an_operation_on_another_vm_does_not_hold_up_a_teardown(account, fake_clock, target, own):
    account.provision()
    account.api.add_vm("database", None, id="cpu-vm")
    operation, start = account.api.add_operation(target, own), fake_clock.now
    warnings = " ".join(account.teardown().warnings)
    assert (account.outcome(), fake_clock.now - start < 60) == ((account.DOWN[0], ["database"]), True)
    assert (f"does not list yet: {operation['operation_id']}." in warnings) == (target == "not-listed")


def test_ones_own_stuck_creation_is_waited_for_after_the_members_are_deleted(account):
    account.provision()
    operation = account.api.add_operation("not-listed")
    with pytest.raises(MusterError, match=f"may still add billed VMs to it: {operation['operation_id']}"):
        account.teardown()
    assert account.outcome()[1] == []


def test_a_vm_that_is_busy_is_deleted_once_its_operation_has_ended(account):
    account.provision()
    operation = account.api.add_operation(account.api.vms[2]["id"], own=False)
    account.api.fail(f"DELETE .*/{account.api.vms[2]['id']}", error(400, "An operation is in progress"))
    account.api.later(lambda: operation.update(state="SUCCEEDED"))
    account.teardown()
    assert account.outcome() == account.DOWN


def test_an_operation_that_is_older_than_the_partition_does_not_hold_up_provisioning(account):
    account.api.add_operation("not-listed", own=False)
    account.provision()
    assert account.outcome() == account.UP


def test_teardown_leaves_what_a_group_manages_and_says_so(account):
    account.provision()
    account.api.vms[2]["instance_group_id"] = "group-1"
    with pytest.raises(MusterError, match="training-0 stays and is billed, because the instance group group-1"):
        account.teardown()
    assert account.outcome() == (account.UP[0], ["training-0"])


def test_two_vms_with_one_name_are_both_listed_and_both_deleted(account):
    account.provision()
    twin = account.api.add_vm("training-0", account.api.partitions[-1]["id"])
    assert len({machine.name for machine in account.listing().machines}) == 3
    with pytest.raises(MusterError, match=rf"share a name, and each is billed: .*training-0 \[{twin['id']}\]"):
        account.provision()
    account.teardown()
    assert account.outcome() == account.DOWN


def test_teardown_names_what_it_leaves_billing(account):
    account.provision()
    account.api.vms[2]["disks"] = [
        {"name": "boot", "attachment_type": "os"},
        {"name": "sets", "attachment_type": "data"},
    ]
    for plan in (first := account.teardown(), account.teardown()):
        assert "in no partition, so they stay and are billed: training-8 (running)" in plan.warnings[0]
    assert first.final_notes == ["Crusoe goes on billing for the data disks that the VMs had: sets."]


def test_the_former_api_addresses_lead_to_the_present_one():
    for former in (None, "https://api.crusoecloud.com/v1alpha5", "https://api.crusoecloud.com/v1/"):
        assert current_api_url(former) == API_URL
    assert current_api_url("https://proxy.invalid/v1") == "https://proxy.invalid/v1"


def test_states_and_addresses(account):
    account.provision()
    partition = account.api.partitions[-1]["id"]
    account.api.vms[2]["state"] = "STATE_SHUTOFF"
    account.api.vms[3].update(state="RUNNING", host_channel_adapters=[{"transport_partition_id": partition}])
    account.api.add_vm("new", partition, address=None)
    account.api.add_vm("old", partition, state="STATE_DELETED")
    reasons = {machine.name: machine.unavailable for machine in account.listing().machines}
    assert reasons == {
        "new": "The VM is running, but has no public address yet.",
        "training-0": "The VM is stopped. provision.yml starts it.",
        "training-1": None,
    }
    assert [step.text for step in account.provision().steps] == ["Start training-0"]
    assert account.api.vms[2]["state"] == "STATE_RUNNING"


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"provision_type": None}, f"Several types fit.*{A100} and {H100}"),
        ({"provision_type": "a100.1x"}, "No type with InfiniBand"),
        ({"provision_location": "moon"}, "one that has room: us-east1-a"),
        ({"provision_duration": 3600}, "cannot be enforced"),
        ({"provision_nodes": 9}, "training-7 and training-8 outside this cluster"),
    ],
)
def test_impossible_requests_are_refused(account, variables, message):
    with pytest.raises(MusterError, match=message):
        account.provision(**variables)
    assert account.writes() == []


def from_fleet(account, folder, text, **variables):
    (folder / "fleet.yml").write_text(f"type: fleet\n{text}\n")
    return account.plan(provision_fleet=str(folder / "fleet.yml"), **{"provision_type": None} | variables)


@pytest.mark.parametrize(
    ("text", "variables", "outcome"),
    [
        ("nodes: 2\nresources: {gpu: 'A100:80GB:8'}", {}, f"2 x {A100} in us-east1-a"),
        ("nodes: 3..5\nresources: {gpu: '8:nvidia:h100'}", {}, f"3 x {H100} in us-east1-a"),
        ("nodes: {min: 0, target: 4}\ninstance_types: [h100-80gb-sxm-ib.8x]", {}, f"4 x {H100}"),
        ("nodes: 1\nregions: [us-west1-a]\nresources: {gpu: {name: [H100, B200], memory: 40GB..}}", {}, "us-west1-a"),
        ("nodes: 0..2\nresources: {gpu: A100, memory: 0.5TB.., cpu: 8..}", {"provision_nodes": 2}, f"2 x {A100}"),
        ("nodes: 2\nresources: {gpu: A100}", {"provision_type": H100}, f"2 x {H100}"),
        ("nodes: {min: 2, target: null}\nresources: {gpu: H100, cpu: 'x86:16..', disk: 1TB}", {}, f"2 x {H100}"),
        ("nodes: 2\nname: was-efa\nbackends: [aws, crusoe]\nresources: {gpu: H100}", {}, f"2 x {H100}"),
    ],
)
def test_fleet_files(account, tmp_path, text, variables, outcome):
    assert outcome in from_fleet(account, tmp_path, text, **variables).notes[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("nodes: 0..\nbackends: [kubernetes]", "A Kubernetes fleet rents nothing"),
        ("nodes: 2\nbackends: [aws]", "not on aws"),
        ("nodes: 0..2", "Say how many"),
        ("nodes: two", "not an amount"),
        ("nodes: 2.5", "whole number"),
        ("nodes: 2\nmax_price: 20", "cannot be enforced"),
        ("nodes: 2\nspot_policy: spot", "on-demand VMs only"),
        ("node: 2\nregion: x", "cannot honour `node` and `region`"),
        ("nodes: 2\nresources: {disks: 1TB}", "cannot honour `resources.disks`"),
        ("nodes: 2\nresources: {gpu: {total_memory: 640GB}}", "Name the GPU instead"),
        ("nodes: {min: 2, target: 1}", "from its min to its max"),
        ("nodes: 2\nresources: {gpu: H100, cpu: arm}", "No type"),
        ("nodes: 2\nname: my-efa-fleet\nresources: {gpu: 'H100:8'}", "another cloud, since it has the name my-efa"),
        ("nodes: 2\ninstance_types: [p5.48xlarge]", "another cloud, since it has `instance_types"),
        ("nodes: 2\nregions: [us-east-1]\nresources: {gpu: H100}", "another cloud, since it has `regions"),
        ("nodes: 2\nreservation: cr-0123", "another cloud, since it has `reservation`"),
        ("nodes: 2\nresources: {gpu: 'A100:40GB:8'}", "No type"),
        ("nodes: 2\nresources: {gpu: 8}", "Several types"),
        ("nodes: 2\nresources: {gpu: 'A100::8'}", "as in A100:80GB:8"),
        ("ssh_config: {hosts: [a]}", "already there"),
        ("type: task", "launch_task"),
        ("nodes: [", "not valid YAML"),
    ],
)
def test_fleet_files_that_cannot_be_honoured(account, tmp_path, text, message):
    with pytest.raises(MusterError, match=message):
        from_fleet(account, tmp_path, text)


def test_the_guides_own_fleet_files(account, tmp_path):
    guide = shared("guides/crusoe-dstack-clusters.txt").read_text()
    on_crusoe, on_kubernetes = re.findall(r"type: fleet\n(.*?)Apply the", guide, re.DOTALL)
    assert account.apply_plan(from_fleet(account, tmp_path, on_crusoe)).nodes == NAMES
    assert ([vm["type"] for vm in account.api.created], read_fleet(tmp_path / "fleet.yml").ignored) == (
        [A100] * 2,
        ["name"],
    )
    with pytest.raises(MusterError, match="Kubernetes"):
        from_fleet(account, tmp_path, on_kubernetes)
