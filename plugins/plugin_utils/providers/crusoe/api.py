"""Client for Crusoe's API: credentials, request signing, paging and asynchronous operations."""

import base64
import binascii
import hmac
import time
from collections.abc import Callable, Mapping
from enum import StrEnum
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from ....module_utils.common.errors import MusterError
from ....module_utils.common.names import listed
from ..base import Resource
from ..credentials import check_config, clean_token, from_environment, read_toml
from ..http import FORBIDDEN, Api, ApiError, segment
from ..schema import Schema
from ..waiting import Waiter, by_state
from . import schemas

SERVICE = "Crusoe"
API_URL = "https://api.cloud.crusoe.ai/v1"
# Addresses in older config files, which Crusoe's own tools replace too.
FORMER_API_URLS = ("https://api.crusoecloud.com/v1alpha5", "https://api.crusoecloud.com/v1")
VMS = "/compute/vms/instances"
PARTITIONS = "/networking/ib-partitions"

ADVICE = {
    401: "Check the access key and its expiry, and this machine's clock, since each request is signed with the time.",
    402: "Check the organization's billing in Crusoe's console.",
    403: "Check that the key's user may change this project, and the project's quota.",
}


class VmState(StrEnum):
    """The VM states that Muster acts on, as `state_of` spells them. Crusoe reports others too."""

    STOPPED = "stopped"
    SHUTOFF = "shutoff"
    DELETING = "deleting"
    DELETED = "deleted"


STOPPED = (VmState.STOPPED, VmState.SHUTOFF)


class OperationState(StrEnum):
    IN_PROGRESS = "IN_PROGRESS"
    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"


def signature(key: bytes, method: str, target: str, timestamp: str) -> str:
    """Sign a request. `target` is the URL's full path with its query string."""
    path, __, query = target.partition("?")
    canonical = urlencode(sorted(parse_qsl(query, keep_blank_values=True), key=lambda pair: pair[0]))
    digest = hmac.digest(key, f"{path}\n{canonical}\n{method}\n{timestamp}\n".encode(), "sha256")
    return base64.urlsafe_b64encode(digest).decode().rstrip("=")


def current_api_url(configured: str | None) -> str:
    return API_URL if not configured or configured.rstrip("/") in FORMER_API_URLS else configured


class CrusoeProject:
    def __init__(self, options: dict[str, Any]) -> None:
        path = Path.home() / ".crusoe" / "config"
        profile = _profile(path, options["profile"] or from_environment("CRUSOE_PROFILE"))

        def setting(key: str) -> Any:
            return from_environment(f"CRUSOE_{key.upper()}") or profile.get(key)

        if not (setting("access_key_id") and setting("secret_key")):
            raise MusterError(
                f"Crusoe needs an access key. Make one in its console, and put access_key_id and secret_key in {path}, "
                "or export CRUSOE_ACCESS_KEY_ID and CRUSOE_SECRET_KEY."
            )
        url = options["api_url"] or current_api_url(setting("api_endpoint"))
        key_id = clean_token(setting("access_key_id"), "Crusoe's access key id")
        secret = clean_token(setting("secret_key"), "Crusoe's secret key")
        self._api = Api(SERVICE, url, _signer(url, key_id, secret), (secret,), ADVICE)
        self.public_key_file: str | None = profile.get("ssh_public_key_file")
        project = self._find(options["project"] or setting("default_project"))
        self.id: str = project["id"]
        self.name: str = project["name"]
        self._path = f"/projects/{segment(project['id'])}"

    def request(self, method: str, path: str, query: Resource | None = None, body: Any = None, **options: Any) -> Any:
        return self._api.request(method, self._path + path, query, body, **options)

    def items(self, path: str, schema: Schema) -> list[Resource]:
        items: list[Resource] = []
        tokens: list[str | None] = [None]
        page_schema = {"items": ([schema], None), "next_page_token?": str}
        while True:
            page = self.request("GET", path, {"next_token": tokens[-1]}, schema=page_schema)
            items += page["items"] or ()
            if not page.get("next_page_token"):
                return items
            if page["next_page_token"] in tokens:
                raise MusterError(f"Crusoe says that {path} has more entries, but gives no way to get them. Try again.")
            tokens.append(page["next_page_token"])

    def vms(self) -> list[Resource]:
        return list({vm["id"]: vm for vm in self.items(VMS, schemas.VM) if state_of(vm) != VmState.DELETED}.values())

    def change_vm(self, method: str, vm_id: str | None, body: Resource | None = None) -> Resource | None:
        """Create, start or delete a VM, and return the operation. There is none if the VM to delete is gone."""
        path = f"{VMS}/{segment(vm_id)}" if vm_id else VMS
        schema = ({"operation": schemas.OPERATION}, None)
        answer = self.request(method, path, body=body, schema=schema, missing_ok=method == "DELETE")
        return answer["operation"] if answer else None

    def operations_in_progress(self) -> list[Resource]:
        query, schema = {"state": OperationState.IN_PROGRESS}, {"items?": [schemas.OPERATION]}
        answer = self.request("GET", f"{VMS}/operations", query, schema=schema, missing_ok=True) or {}
        return [operation for operation in answer.get("items") or () if not _has_ended(operation)]

    def read_operation(self, operation: Resource) -> Resource | None:
        """Return an operation's present state, or None if it is another user's or has expired."""
        try:
            return self.request(
                "GET", f"{VMS}/operations/{segment(operation['operation_id'])}", schema=schemas.OPERATION
            )
        except ApiError as error:
            if error.status != FORBIDDEN:
                raise
            return None

    def wait_for_operations(self, operations: Mapping[str, Resource], what: str, waiter: Waiter) -> dict[str, Resource]:
        """Wait for operations, keyed by a VM's label, and return the results of those that are known to have failed."""
        pending, failed = dict(operations), {}

        def unfinished() -> str:
            for label, operation in list(pending.items()):
                current = operation if _has_ended(operation) else self.read_operation(operation)
                if current and current["state"] == OperationState.FAILED:
                    failed[label] = current.get("result") or {}
                if not current or _has_ended(current):
                    del pending[label]
            return by_state({label: operation["state"] for label, operation in pending.items()})

        waiter.until(what, unfinished)
        return failed

    def _find(self, wanted: str | None) -> Resource:
        visible = self._api.request("GET", "/organizations/projects", schema={"items": [schemas.PROJECT]})["items"]
        matches = [project for project in visible if not wanted or wanted in (project["name"], project["id"])]
        if len(matches) != 1:
            choices = listed(f"{project['name']} ({project['id']})" for project in visible) or "none"
            problem = f"{wanted} is not the name of exactly one Crusoe project. " if wanted else ""
            raise MusterError(f"{problem}Set `project` in the inventory to one that the key may use: {choices}.")
        return matches[0]


def state_of(vm: Resource) -> str:
    """Normalise a VM's state: both `STATE_RUNNING` and `RUNNING` become `running`."""
    return str(vm.get("state") or "in no known state").lower().removeprefix("state_")


def partitions_of(vm: Resource) -> set[str]:
    keys = ("transport_partition_id", "ib_partition_id")
    return {adapter[key] for adapter in vm.get("host_channel_adapters") or () for key in keys if adapter.get(key)}


def target_of(operation: Resource) -> str | None:
    """Return the id of the VM that an operation changes."""
    return (operation.get("metadata") or {}).get("id")


def describe_failures(failed: Mapping[str, Resource], outcome: str) -> str:
    result = next(iter(failed.values()))
    advice = " Crusoe has no capacity: try later, or tear down and choose another provision_location."
    return (
        f"{listed(failed)} could not be {outcome}: {result.get('message')} ({result.get('code')})."
        f"{advice if result.get('code') == 'out_of_stock' else ''}"
    )


def _has_ended(operation: Resource) -> bool:
    return operation["state"] in (OperationState.SUCCEEDED, OperationState.FAILED)


def _profile(path: Path, chosen: str | None) -> dict[str, Any]:
    config = read_toml(path, {"profile?": str})
    name = chosen or config.get("profile")
    profiles = {key: value for key, value in config.items() if isinstance(value, dict)}
    if name and name not in profiles:
        raise MusterError(f"{path} has no profile {name}. It has {listed(profiles) or 'none'}.")
    profile = profiles.get(name or "default", {})
    check_config(path, profile, schemas.PROFILE)
    return profile


def _signer(url: str, key_id: str, secret: str) -> Callable[[str, str], dict[str, str]]:
    try:
        key = base64.b64decode(secret.rstrip("=") + "=" * (-len(secret.rstrip("=")) % 4), b"-_", validate=True)
    except binascii.Error:
        raise MusterError("Crusoe's secret key is not base64, so part of it may be missing. Copy it again.") from None

    def headers(method: str, path: str) -> dict[str, str]:
        timestamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time()))
        signed = signature(key, method, urlsplit(url).path.rstrip("/") + path, timestamp)
        return {"X-Crusoe-Timestamp": timestamp, "Authorization": f"Bearer 1.0:{key_id}:{signed}"}

    return headers
