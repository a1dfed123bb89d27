"""The sources of nodes, and the HTTP helper that they share."""

import pytest
from ansible_collections.muster.cluster.plugins.module_utils.common.errors import MusterError
from ansible_collections.muster.cluster.plugins.plugin_utils.providers import http
from ansible_collections.muster.cluster.plugins.plugin_utils.providers.hosts import Hosts
from ansible_collections.muster.cluster.plugins.plugin_utils.providers.sfcompute.api import connect
from ansible_collections.muster.cluster.plugins.plugin_utils.providers.sfcompute.source import SfCompute
from ansible_collections.muster.cluster.plugins.plugin_utils.providers.ssh_login import split_ssh_args
from support.api_server import HANG_UP, ApiServer, Reply
from support.sfcompute import TOKEN, SfComputeApi, error


def hosts(value):
    return Hosts({"hosts": value}).listing(None).machines


@pytest.mark.parametrize(
    ("value", "names"),
    [
        (["a", "gpu-[08-10]"], "a gpu-08 gpu-09 gpu-10"),
        ("gpu-[1:2], a  b", "gpu-1 gpu-2 a b"),
        ("r[1-2]n[1, 9-10]", "r1n1 r1n9 r1n10 r2n1 r2n9 r2n10"),
        (["a", "a", None, "n[1-2]", "n2", 7], "a n1 n2 7"),
        (["10.0.0.[1-2]", "fd00::1", "[fd00::2]"], "10.0.0.1 10.0.0.2 fd00::1 fd00::2"),
    ],
)
def test_hosts_in_every_accepted_syntax(value, names):
    assert [machine.name for machine in hosts(value)] == names.split()


def test_users_and_ports():
    found = hosts(["ubuntu@a:2222", "[fd00::1]:22", "gate:2201", "gate:2202"])
    assert [(item.name, item.host, item.port, item.user) for item in found] == [
        ("a", None, 2222, "ubuntu"),
        ("fd00::1", None, 22, None),
        ("gate-2201", "gate", 2201, None),
        ("gate-2202", "gate", 2202, None),
    ]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (None, "needs `hosts`"),
        ("n[9-1]", "from low to high"),
        ("n[1-", "not of the form"),
        ("-v", "not of the form"),
        ("a:99999", "not of the form"),
        ("n[0-999999999]", "more than 4096"),
        ("r[1-999]n[1-999]", "more than 4096"),
        ({"a": None}, "must list names"),
        (["me@a", "you@a"], "different users"),
    ],
)
def test_bad_hosts(value, message):
    with pytest.raises(MusterError, match=message):
        hosts(value)


def test_ssh_args_as_a_string_or_a_list(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    words = ["-F", "/home/me/config", "-o", "ProxyCommand=ssh -W %h:%p gate"]
    assert split_ssh_args("-F ~/config -o 'ProxyCommand=ssh -W %h:%p gate'") == words
    assert split_ssh_args(["-F ~/config", "-o", "ProxyCommand=ssh -W %h:%p gate"]) == words
    with pytest.raises(MusterError, match="closing quotation"):
        split_ssh_args("-o 'A")


@pytest.fixture
def waits(monkeypatch):
    seconds = []
    monkeypatch.setattr(http.time, "sleep", seconds.append)
    return seconds


@pytest.fixture
def api(monkeypatch, waits):
    with SfComputeApi(page_size=2) as running:
        for name, value in running.env.items():
            monkeypatch.setenv(name, value)
        running.add_partition()
        yield running


def listing(api, partition="training", workspace=None):
    return SfCompute({"partition": partition, "workspace": workspace, "api_url": api.url, "user": None}).listing(None)


def test_every_page_of_the_one_partition_is_read(api):
    for name in ("a", "b", "wanted"):
        partition = api.add_partition(name)
    api.add_instance("stranger", "192.0.2.1")
    for index in range(5):
        api.add_instance(f"n{index}", "192.0.2.1", 2200 + index, f"ssh-ed25519 AAA{index}", partition=partition)
    assert [(machine.name, machine.port, machine.host_keys) for machine in listing(api, "wanted").machines] == [
        (f"n{index}", 2200 + index, [f"ssh-ed25519 AAA{index}"]) for index in range(5)
    ]


def test_each_state(api):
    api.add_instance("new-state", "192.0.2.1", state="migrating")
    api.add_instance("booting")
    api.add_instance("unpaid", state="awaiting_allocation")
    api.add_instance("broken", "192.0.2.1", state="failed")
    api.add_instance("odd", "-x")
    api.add_instance("gone", state="terminated")
    found = listing(api)
    reasons = {machine.name: machine.unavailable for machine in found.machines}
    assert reasons.pop("new-state") is None
    expected = {"booting": "10 minutes", "unpaid": "sf buy", "broken": "hardware", "odd": "'-x'"}
    assert {name: expected[name] in reason for name, reason in reasons.items()} == dict.fromkeys(expected, True)
    assert "left out of the cluster: gone" in found.warnings[0]


def test_instances_with_one_name_or_none_stay_apart(api):
    ids = [api.add_instance(name, "192.0.2.1")["id"] for name in ("twin", "twin", None)]
    assert [machine.name for machine in listing(api).machines] == [f"twin-{ids[0]}", f"twin-{ids[1]}", ids[2]]


def test_a_partitions_name_may_be_missing_or_repeat(api):
    assert "no InfiniBand partition trainig. It has training." in listing(api, "trainig").warnings[0]
    other = api.add_partition("training", "research")
    with pytest.raises(MusterError, match=r"default and research.*`workspace`"):
        listing(api)
    chosen = listing(api, workspace="research"), listing(api, other["id"]), listing(api, other["resource_path"])
    assert {item.cluster_id for item in chosen} == {f"sfcompute-{other['id']}"}
    assert "muster.cluster.provision" in chosen[0].warnings[0]


@pytest.mark.parametrize(
    ("token", "message"), [("", "sf tokens create"), ("s3cret", "SF_API_KEY is wrong"), ("s3cret\nmore", "token alone")]
)
def test_a_bad_token_is_explained_and_never_shown(api, monkeypatch, token, message):
    monkeypatch.setenv("SF_API_KEY", token)
    with pytest.raises(MusterError, match=message) as raised:
        listing(api)
    assert "s3cret" not in str(raised.value)
    assert len(api.requests) <= 1


def test_a_token_read_from_a_file_may_end_in_a_newline(api, monkeypatch):
    monkeypatch.setenv("SF_BEARER_TOKEN", f"{TOKEN}\r\n")
    assert listing(api).machines == []


def test_transient_errors_are_retried(api, waits):
    api.add_instance("a", "192.0.2.1")
    for reply in (error(503), HANG_UP, error(429, Retry_After="7")):
        api.fail("/ssh", reply)
    assert listing(api).machines[0].host == "192.0.2.1"
    assert (len(waits), waits[-1]) == (3, 7)


def test_a_long_wait_for_a_rate_limit_is_announced_on_stderr(api, waits, capsys):
    for seconds in ("1", "100"):
        api.fail("partitions", error(429, Retry_After=seconds))
    listing(api)
    assert capsys.readouterr() == ("", "  Waiting 100 s for the rate limit of SF Compute.\n")


def test_a_rate_limit_without_retry_after_is_waited_out_for_minutes(api, waits):
    api.fail("partitions", error(429), times=11)
    assert listing(api).machines == []
    assert sum(waits) > 200
    api.fail("partitions", error(429), times=99)
    with pytest.raises(MusterError, match="429"):
        listing(api)


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (error(500, "Broken"), r"500 \(Broken\)\. Try again later"),
        (error(429, Retry_After="3600"), "Try again in 3600 s"),
        (error(403), "sf grants create"),
        (Reply(502, b"<html>"), r"502 \(Bad Gateway\)"),
        (Reply(200, b"<html>"), "not JSON"),
        (Reply(200, {"items": []}), "not of the form"),
        (Reply(200, {"data": [], "has_more": True, "cursor": "same"}), "no way to get them"),
        (HANG_UP, "did not answer"),
    ],
)
def test_persistent_errors_never_give_a_shorter_list(api, reply, message):
    api.fail("/instances$", reply, times=http.ATTEMPTS)
    with pytest.raises(MusterError, match=message):
        listing(api)


def test_a_redirect_does_not_take_the_token_elsewhere(api):
    with ApiServer() as elsewhere:
        api.fail("partitions", Reply(307, headers={"Location": elsewhere.url}))
        with pytest.raises(MusterError, match="Redirects are not followed"):
            listing(api)
        assert elsewhere.requests == []


@pytest.mark.parametrize("url", ["http://api.invalid", "api.invalid", "file:///tmp", "https://me:pw@api.invalid"])
def test_an_address_that_would_expose_the_token_is_refused(api, url):
    with pytest.raises(MusterError, match="api_url"):
        connect(url)


@pytest.mark.parametrize(
    ("fault", "idempotent", "sent"),
    [(HANG_UP, False, 1), (error(503), False, 1), (error(429), False, 2), (HANG_UP, True, 2)],
)
def test_a_write_that_may_have_arrived_is_repeated_only_if_that_is_safe(api, fault, idempotent, sent):
    api.fail("POST", fault)
    with pytest.raises(http.ApiError):  # the stand-in has no such route
        connect(api.url).request("POST", "/nowhere", body={"count": 2}, idempotent=idempotent)
    assert [request.body for request in api.requests] == [{"count": 2}] * sent
