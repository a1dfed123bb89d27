"""A malformed API response gets a message that names the field, and Muster's own bugs are not blamed on the API."""

import copy
import re
from decimal import Decimal

import pytest
from ansible_collections.muster.cluster.plugins.module_utils.common.errors import MusterError
from ansible_collections.muster.cluster.plugins.plugin_utils.providers.http import Api
from ansible_collections.muster.cluster.plugins.plugin_utils.providers.schema import SchemaError, validate
from support.api_server import Reply
from support.cloud_accounts import ACCOUNTS

MISSING = object()


def lifecycle(account):
    account.provision()
    account.outcome()
    account.listing()
    account.plan()
    account.teardown()


def fields(value, path=()):
    """Yield each container in a JSON value with one of its keys, and that field's path without list indices."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else reversed(range(len(value))):
            field = (*path, key if isinstance(value, dict) else "[]")
            yield from fields(value[key], field)
            yield value, key, field


@pytest.mark.parametrize("source", ACCOUNTS)
def test_a_missing_or_mistyped_field_is_harmless_or_is_named(cloud_account, monkeypatch, fake_clock, source):
    """Record the responses of a cluster's whole life, then replay them with one field of one route damaged."""
    account, send, start, recorded = cloud_account(source), Api._send, fake_clock.now, {}

    def record(api, method, path, *arguments):
        responses = recorded.setdefault((method, path), [])
        try:
            responses.append(send(api, method, path, *arguments))
        except MusterError as error:
            responses.append(error)
            raise
        return copy.deepcopy(responses[-1])

    monkeypatch.setattr(Api, "_send", record)
    lifecycle(account)
    monkeypatch.setattr(account, "outcome", lambda: None)

    def route(request):
        return request[0], re.sub(r"\d+|\?.*", "", request[1])

    def replay(target, replacement):
        queues = {request: list(responses) for request, responses in recorded.items()}

        def respond(api, *request):
            queue = queues.get(request[:2]) or [MusterError("the damage led to a request that was not recorded")]
            response = queue.pop(0) if len(queue) > 1 else queue[0]
            if isinstance(response, MusterError):
                raise response
            if route(request) != target[0]:
                return copy.copy(response)
            response = copy.deepcopy(response)
            for container, key, field in fields(response):
                if field == target[1] and replacement is MISSING:
                    del container[key]
                elif field == target[1]:
                    container[key] = replacement
            return response

        monkeypatch.setattr(Api, "_send", respond)
        fake_clock.now = start
        lifecycle(account)

    replay((None, None), None)
    targets = {
        (route(request), field) for request in recorded for item in recorded[request] for *_, field in fields(item)
    }
    named = set()
    for target in sorted(targets):
        for replacement in (MISSING, None, [["hush"]], 7):
            try:
                replay(target, replacement)
            except MusterError as error:  # any other exception fails the test
                if "not of the form" in str(error):
                    field = re.search(r"knows: `(.*?)`", str(error))[1]
                    assert all(key in field for key in target[1] if key != "[]"), (target, error)
                    assert "hush" not in str(error)
                    named.add(target)
    assert len(named) >= 10


def test_the_message_names_the_service_the_route_and_the_field(cloud_account):
    account = cloud_account("crusoe")
    account.api.fail("ib-partitions", Reply(body={"items": [{"id": "part-1", "ib_network_id": "net-1"}]}))
    message = r"from Crusoe to GET /projects/p1/networking/ib-partitions is not of .*: `items\[0\]\.name` is missing"
    with pytest.raises(MusterError, match=message):
        account.listing()


@pytest.mark.parametrize("source", ACCOUNTS)
@pytest.mark.parametrize("bug", [KeyError, TypeError, AttributeError])
def test_a_bug_in_muster_is_not_reported_as_the_providers_fault(cloud_account, monkeypatch, source, bug):
    account = cloud_account(source)
    account.provision()

    def broken(*_):
        raise bug("a bug")

    monkeypatch.setattr(type(account.provider), "_machine", broken)
    with pytest.raises(bug, match="a bug"):
        account.listing()


@pytest.mark.parametrize(
    ("source", "file", "text", "message"),
    [
        ("dstack", ".dstack/config.yml", "projects: [{name: main, token: hush}]", r"`projects\[0\]\.url` is missing"),
        ("dstack", ".dstack/config.yml", "- hush", "the top level is a list, but must be an object"),
        ("elice", ".eci/config.yaml", "api_endpoint: [hush]", "`api_endpoint` is a list, but must be a string"),
        ("crusoe", ".crusoe/config", "[default]\nssh_public_key_file = 1", "`ssh_public_key_file` is a whole number"),
    ],
)
def test_a_malformed_config_file_is_not_blamed_on_the_api(
    cloud_account, empty_home, monkeypatch, source, file, text, message
):
    account = cloud_account(source)
    monkeypatch.delenv("DSTACK_PROJECT", raising=False)
    (empty_home / file).parent.mkdir()
    (empty_home / file).write_text(text)
    with pytest.raises(MusterError, match=f"{file}, {message}") as raised:
        account.listing()
    assert "hush" not in str(raised.value)


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (int, [3], [True, 3.5, "3"]),
        (float, [3, 3.5], [False, "3"]),
        (Decimal, [3, "18.000000"], ["NaN", "cheap", None, True, [1]]),
        ({"a?": str}, [{}, {"a": None}, {"a": "x", "new": 1}], [{"a": 1}, []]),
        ({"*": [int]}, [{}, {"x": [1]}], [{"x": ["1"]}]),
        ((str, {"id": str}), ["x", {"id": "x"}], [{}, None]),
    ],
)
def test_the_schema_notation(schema, valid, invalid):
    for value in valid:
        validate(value, schema)
    for value in invalid:
        with pytest.raises(SchemaError):
            validate(value, schema)
