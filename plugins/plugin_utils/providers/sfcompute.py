"""`source: sfcompute`: the instances of an InfiniBand partition.

The API changes quickly, so unknown fields and states are let through.
"""

import os
import re
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from ansible.inventory.manager import InventoryManager

from ...module_utils.errors import Refusal
from ..naming import listed
from .base import Listing, Machine, Provider
from .hosts import is_host
from .http import Api, ApiError

API_URL = "https://api.sfcompute.com"
TOKEN_VARIABLES = ("SF_BEARER_TOKEN", "SF_API_KEY")
PARTITIONS = "/preview/v2/infiniband_partitions"
PAGE_SIZE = 200
REQUESTS_AT_ONCE = 8

BOOTING = "A new instance can take 10 minutes to boot: wait, then run this again."
WITHOUT_SSH = {
    "awaiting_allocation": "The instance awaits an allocation: buy time for its pool with `sf buy`, or terminate it.",
    "failed": "The instance's hardware has failed: terminate it and create another.",
}

Resource = dict[str, Any]


class SfCompute(Provider):
    OPTIONS = ("partition", "workspace", "api_url")
    CACHE_LISTING = True
    NO_ANSWER = BOOTING

    def listing(self, earlier: InventoryManager) -> Listing:
        if not self.options["partition"]:
            raise Refusal("`source: sfcompute` needs `partition`, the name of the InfiniBand partition.")
        api = connect(self.options["api_url"])
        try:
            return self._listing(api)
        except (KeyError, TypeError, AttributeError) as error:
            raise Refusal(
                f"An answer from {api.url} is not of the form that Muster knows ({error!r}). Check api_url, upgrade "
                "Muster, or list the nodes with `source: hosts`."
            ) from None

    def _listing(self, api: Api) -> Listing:
        partition = find_partition(api, self.options["partition"], self.options["workspace"])
        members = {own["id"]: own for own in paged(api, f"{PARTITIONS}/{quote(partition['id'], safe='')}/instances")}
        live = [instance for instance in members.values() if _state(instance) != "terminated"]
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            machines = list(pool.map(lambda instance: _machine(api, instance), live))
        names = Counter(machine.name for machine in machines)
        machines = [
            own if names[own.name] == 1 else replace(own, name=f"{own.name}-{own.instance_id}") for own in machines
        ]
        warnings = []
        if ended := sorted({_name(instance) for instance in members.values()} - set(names)):
            warnings.append(
                f"Terminated, and so left out of the cluster: {listed(ended)}. If you did not end them, their pool's "
                "allocation may have run out: see `sf pools list`."
            )
        if not machines:
            warnings.append(
                f"The partition {partition['name']} has no instances. Create some with "
                f"`sf instances create --infiniband-partition {partition['name']}`."
            )
        return Listing(machines, f"sfcompute-{partition['id']}", warnings)


def connect(url: str | None) -> Api:
    variable = next((name for name in TOKEN_VARIABLES if os.environ.get(name, "").strip()), None)
    if variable is None:
        raise Refusal(
            "SF Compute needs a token. Make one with `sf tokens create`, give it a role with `sf grants create`, "
            "and export it as SF_API_KEY or SF_BEARER_TOKEN."
        )
    token = os.environ[variable].strip().removeprefix("Bearer ")
    if not re.fullmatch(r"[!-~]+", token):
        raise Refusal(f"{variable} holds spaces or other characters that no token has. Export the token alone.")
    advice = {
        401: f"The token in {variable} is wrong or has expired. Make another with `sf tokens create`.",
        403: f"Give the token in {variable} a role with `sf grants create`, and enrol the account with "
        "`sf preview set infiniband-preview=true`.",
    }
    return Api("SF Compute", url or API_URL, lambda *_: {"Authorization": f"Bearer {token}"}, (token,), advice)


def paged(api: Api, path: str, **filters: Any) -> Iterator[Resource]:
    cursors: list[str | None] = [None]
    while True:
        page = api.request("GET", path, {**filters, "limit": PAGE_SIZE, "starting_after": cursors[-1]})
        yield from page["data"]
        if not page.get("has_more"):
            return
        if page.get("cursor") in cursors:
            raise Refusal(f"SF Compute says that {path} has more entries, but gives no way to get them. Try again.")
        cursors.append(page["cursor"])


def find_partition(api: Api, wanted: str, workspace: str | None) -> Resource:
    """By name, id or path. A list spans all the workspaces that the token may read, so names can repeat."""
    visible = [own for own in paged(api, PARTITIONS) if not workspace or workspace in _labels(own.get("workspace"))]
    found = [own for own in visible if wanted in _labels(own)]
    if len(found) > 1:
        workspaces = listed(_label(own.get("workspace")) for own in found)
        raise Refusal(f"The workspaces {workspaces} each have a partition {wanted}. Choose one with `workspace`.")
    if not found:
        others = (
            f"It has {listed(own['name'] for own in visible)}. Set `partition` to one, or create"
            if visible
            else "Create"
        )
        raise Refusal(
            f"SF Compute has no InfiniBand partition {wanted}{f' in the workspace {workspace}' if workspace else ''}. "
            f"{others} it with `sf infiniband-partitions create --name {wanted}`."
        )
    return found[0]


def _machine(api: Api, instance: Resource) -> Machine:
    state = _state(instance)
    details = {
        "id": instance["id"],
        "state": state,
        "pool": _label(instance.get("pool")),
        "sku": _label(instance.get("sku") or instance.get("instance_sku")),
        "tags": instance.get("tags") or {},
    }
    machine = Machine(_name(instance), instance_id=instance["id"], details=details)
    if state in WITHOUT_SSH:
        return replace(machine, unavailable=WITHOUT_SSH[state])
    try:
        ssh = api.request("GET", f"/v2/instances/{quote(instance['id'], safe='')}/ssh")
    except ApiError as error:
        if error.status != 404:
            raise
        ssh = {}
    if not ssh.get("hostname"):
        return replace(machine, unavailable=f"The instance is {state}, but has no SSH address yet. {BOOTING}")
    keys = [f"{key['key_type']} {key['key'].strip()}" for key in ssh.get("host_keys") or ()]
    port = str(ssh.get("port") or 22)
    if not is_host(ssh["hostname"]) or not port.isdecimal():
        return replace(machine, unavailable=f"SF Compute gives {ssh['hostname']!r} and {port!r} as its host and port.")
    return replace(machine, host=ssh["hostname"], port=int(port), host_keys=keys)


def _name(instance: Resource) -> str:
    return instance.get("name") or instance["id"]


def _state(instance: Resource) -> str:
    """The preview routes say `status` where /v2 says `state`."""
    return instance.get("status") or instance.get("state") or "in no known state"


def _labels(reference: Resource | str | None) -> list[str]:
    """What a user may call a resource. Some routes give a related one as an object, and others as a name."""
    if isinstance(reference, dict):
        return [reference[key] for key in ("name", "alias", "id", "resource_path") if reference.get(key)]
    return [reference] if reference else []


def _label(reference: Resource | str | None) -> str | None:
    return next(iter(_labels(reference)), None)
