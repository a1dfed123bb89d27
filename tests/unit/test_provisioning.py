"""dstack's server, the provision_* variables, and the provider settings that are saved in the inventory."""

import json

import pytest
from ansible.inventory.data import InventoryData
from ansible_collections.muster.cluster.plugins.module_utils.common.errors import MusterError
from ansible_collections.muster.cluster.plugins.plugin_utils.config.typos import check_spelling
from ansible_collections.muster.cluster.plugins.plugin_utils.inventory.options import COMMON_OPTIONS, SOURCE_OPTIONS
from ansible_collections.muster.cluster.plugins.plugin_utils.inventory.saved_provider import (
    load_provider,
    save_provider,
)
from ansible_collections.muster.cluster.plugins.plugin_utils.providers.keys import public_keys
from support import dstack, elice
from support.cloud_accounts import ACCOUNTS, PUBLIC_KEY


def test_a_fleet_that_the_server_has_locked_is_deleted_when_it_is_free(cloud_account, fake_clock):
    account = cloud_account("dstack")
    account.api.locked_until = fake_clock.now + 200
    account.teardown()
    assert account.outcome() == account.DOWN


def test_a_deletion_that_dstack_refuses_names_the_instances_that_stay(cloud_account):
    account = cloud_account("dstack")
    account.provision()
    account.api.fail("delete", dstack.error(403, "Access denied"))
    with pytest.raises(MusterError, match=r"(?s)still there: training-0 and training-1 \(idle\).*Access denied"):
        account.teardown()


def test_the_teardown_of_a_fleet_names_the_project_and_the_server(cloud_account):
    account = cloud_account("dstack")
    assert f"of the dstack project main at {account.api.url}," in account.teardown().steps[0].text
    assert f"no fleet training in the dstack project main at {account.api.url}." in account.teardown().notes[0]


@pytest.mark.parametrize(
    ("backend", "user", "login", "problem"),
    [
        ("hotaisle", None, "hotaisle", ""),
        ("digitalocean", None, "root", ""),
        ("cloudrift", None, "riftuser", "does not list this backend's SSH ports"),
        ("slurm", "me", "me", "`source: slurm`"),
        ("newcloud", None, None, "no login for dstack's backend newcloud"),
        ("newcloud", "me", "me", ""),
    ],
)
def test_the_login_of_each_dstack_backend(cloud_account, backend, user, login, problem):
    account = cloud_account("dstack")
    account.api.add_fleet("one", ["192.0.2.1"], backend)
    account.options |= {"fleet": "one", "user": user}
    [machine] = account.listing().machines
    assert (machine.user, machine.host) == (login, None if problem else "192.0.2.1")
    assert problem in (machine.unavailable or "")


def test_dstack_s_exported_token_goes_to_the_exported_server(cloud_account, empty_home, monkeypatch):
    account, other = cloud_account("dstack"), dstack.DstackApi()
    account.options["api_url"] = None
    monkeypatch.delenv("DSTACK_PROJECT")
    (empty_home / ".dstack").mkdir()
    (empty_home / ".dstack/config.yml").write_text(
        f"projects: [{{name: main, url: '{other.url}', token: x, default: true}}]"
    )
    with other:
        assert len(account.listing().machines) == 2


def test_the_vendors_files(cloud_account, empty_home, monkeypatch):
    files = {
        "elice": (".eci/config.yaml", f"api_token: {elice.TOKEN}\nzone_id: {elice.ZONE}\napi_endpoint: URL/api"),
        "dstack": (
            ".dstack/config.yml",
            f"projects:\n- {{name: old, url: URL, token: x}}\n"
            f"- {{name: main, url: URL, token: {dstack.TOKEN}, default: true}}",
        ),
    }
    for source, (name, text) in files.items():
        account = cloud_account(source)
        account.provision()
        account.options["api_url"] = None
        for variable in account.api.env:
            monkeypatch.delenv(variable)
        (path := empty_home / name).parent.mkdir()
        path.write_text(text.replace("URL", f"'{account.api.url}'" if source == "dstack" else account.api.url))
        assert len(account.listing().machines) == 2
        path.write_text('token: "s3cret\nnext: [')
        with pytest.raises(MusterError, match="not YAML") as raised:
            account.listing()
        assert "s3cret" not in str(raised.value)


def test_an_ssh_fleet_gives_each_hosts_login_and_nothing_else(cloud_account):
    account = cloud_account("dstack")
    hosts = ["a.test", {"hostname": "b.test", "user": "bob", "port": 2200, "ssh_key": {"private": "hush"}}]
    ssh = {"user": "amy", "port": None, "identity_file": "~/on-another-machine", "hosts": hosts}
    account.api.add_fleet("rack", ["a.test", "b.test"], "remote", "busy", ssh_config=ssh)
    account.options["fleet"] = "rack"
    listing = account.listing()
    assert [(machine.user, machine.port, machine.ssh_args) for machine in listing.machines] == [
        ("amy", None, []),
        ("bob", 2200, []),
    ]
    assert ("hush" in str(listing), "runs jobs on rack-0 and rack-1" in listing.warnings[0]) == (False, True)
    with pytest.raises(MusterError, match="dstack stop"):
        account.teardown()


@pytest.mark.parametrize(
    ("hostnames", "backend", "message"),
    [(["192.0.2.1"], "kubernetes", "Kubernetes"), ([], "kubernetes", "Kubernetes"), ([], "crusoe", "fixed number")],
)
def test_fleets_that_have_no_machine_to_log_in_to(cloud_account, hostnames, backend, message):
    account = cloud_account("dstack")
    account.api.add_fleet("pods", hostnames, backend, backends=[backend])
    account.options["fleet"] = "pods"
    listing = account.listing()
    assert message in (listing.machines[0].unavailable if hostnames else listing.warnings[0])
    with pytest.raises(MusterError, match=message):
        account.provision()


def test_public_keys_with_comments_and_windows_line_endings(empty_home):
    other = PUBLIC_KEY.replace("kkkk", "oooo")
    (empty_home / "team").write_bytes(f"\ufeff# us\r\n{PUBLIC_KEY}\tJosé's $laptop\r\n\r\n {other}\r\n{other}".encode())
    assert public_keys(["~/team"]) == [PUBLIC_KEY, other]
    (empty_home / "private").write_text("-----BEGIN OPENSSH PRIVATE KEY-----\nhush\n")
    with pytest.raises(MusterError, match="never the private key") as raised:
        public_keys(["~/private"])
    assert "hush" not in str(raised.value)
    (empty_home / ".ssh/id_ed25519.pub").unlink()
    with pytest.raises(MusterError, match="ssh-keygen"):
        public_keys([])


def test_a_misspelt_variable_is_refused():
    check_spelling("provision", ["provision_nodes", "provision_owner_email", "launch_name"])
    with pytest.raises(MusterError, match="Did you mean provision_max_price"):
        check_spelling("provision", ["provision_maxprice"])


@pytest.mark.parametrize(
    ("source", "route", "default"), [("sfcompute", "/v2/instances", "cuda"), ("crusoe", "/vms/instances", "nvidia")]
)
@pytest.mark.parametrize("image", [None, "sfc:image:acme:default:mine"])
def test_provision_image_is_the_image_of_every_new_node(cloud_account, source, route, default, image):
    account = cloud_account(source)
    if source == "sfcompute":
        account.api.add_image("mine", "acme:default")
    account.provision(provision_image=image)
    first, second = (request.body["image"] for request in account.writes() if request.path.endswith(route))
    assert first == second
    assert first == image if image else default in first
    assert f" from {first}, " in account.output


def saved(*files):
    """Return the group variable that these inventory files leave. Each is a path, a source and options."""
    inventory = InventoryData()
    for path, source, options in files:
        save_provider(inventory, path, source, dict.fromkeys([*COMMON_OPTIONS, *SOURCE_OPTIONS]) | options)
    return inventory.groups["cluster"].vars["muster_providers"] if "cluster" in inventory.groups else None


@pytest.mark.parametrize("source", ACCOUNTS)
def test_saved_settings_hold_no_credential_and_give_the_same_provider(cloud_account, source):
    account = cloud_account(source)
    account.provision()
    account.outcome()
    exported = json.dumps(saved(("cloud.muster.yml", source, account.options), ("rack.muster.yml", "hosts", {})))
    assert account.api.env[account.SECRET_VARIABLE] not in exported
    assert load_provider(json.loads(exported)).provider.list_cluster() == account.listing()


def test_without_a_saved_api_url_the_plays_environment_gives_it(cloud_account):
    account = cloud_account("sfcompute")
    provider = load_provider(saved(("muster.yml", "sfcompute", {"partition": "training"}))).provider
    assert provider.options["api_url"] == account.api.url


@pytest.mark.parametrize("url", ["https://me:hush@api.invalid", "me:hush@api.invalid", "https://api.invalid/?key=hush"])
def test_an_api_url_with_a_credential_is_neither_saved_nor_shown(url):
    inventory = InventoryData()
    with pytest.raises(MusterError, match="api_url must not hold") as raised:
        save_provider(inventory, "muster.yml", "crusoe", {"api_url": url})
    assert "hush" not in str(raised.value)
    assert "cluster" not in inventory.groups


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (saved(("a.muster.yml", "crusoe", {}), ("b.muster.yml", "elice", {})), "in a.muster.yml and b.muster.yml"),
        (saved(("muster.yml", "hosts", {})), "names no provider.*--export"),
        ("crusoe", "`muster_providers` is a string"),
        ({"muster.yml": {"source": "hosts"}}, "has the source hosts"),
    ],
)
def test_anything_but_one_saved_provider_is_refused(value, message):
    with pytest.raises(MusterError, match=message):
        load_provider(value)
