"""Reading SF Compute's resources."""

from collections.abc import Iterator
from typing import Any

from ....module_utils.common.errors import MusterError
from ...text.names import listed
from ..base import Resource
from ..credentials import from_environment, with_token
from ..http import Api, segment

SERVICE = "SF Compute"
API_URL = "https://api.sfcompute.com"
TOKEN_VARIABLES = ("SF_BEARER_TOKEN", "SF_API_KEY")
PARTITIONS = "/preview/v2/infiniband_partitions"
PAGE_SIZE = 200
LOGIN = "root"


def connect(url: str | None) -> Api:
    variable = next(filter(from_environment, TOKEN_VARIABLES), None)
    if variable is None:
        raise MusterError(
            "SF Compute needs a token. Make one with `sf tokens create`, give it a role with `sf grants create`, "
            "and export it as SF_API_KEY or SF_BEARER_TOKEN."
        )
    advice = {
        401: f"The token in {variable} is wrong or has expired. Make another with `sf tokens create`.",
        402: "The account's balance is too low, and nothing was bought. Add credit, or ask for less.",
        403: f"Give the token in {variable} a role with `sf grants create`, and enrol the account with "
        "`sf preview set infiniband-preview=true`.",
        409: "Someone else may be changing this cluster.",
    }
    return with_token(SERVICE, url or API_URL, from_environment(variable), variable, advice)


def paged(api: Api, path: str, **filters: Any) -> Iterator[Resource]:
    cursors: list[str | None] = [None]
    while True:
        page = api.request("GET", path, {**filters, "limit": PAGE_SIZE, "starting_after": cursors[-1]})
        yield from page["data"]
        if not page.get("has_more"):
            return
        if page.get("cursor") in cursors:
            raise MusterError(f"SF Compute says that {path} has more entries, but gives no way to get them. Try again.")
        cursors.append(page["cursor"])


def partitions(api: Api, workspace: str | None) -> list[Resource]:
    """A list spans all the workspaces that the token may read, so names can repeat."""
    return [own for own in paged(api, PARTITIONS) if not workspace or workspace in labels(own.get("workspace"))]


def find_partition(visible: list[Resource], wanted: str) -> Resource | None:
    """By name, id or path."""
    found = [own for own in visible if wanted in labels(own)]
    if len(found) > 1:
        workspaces = listed(label(own.get("workspace")) for own in found)
        raise MusterError(f"The workspaces {workspaces} each have a partition {wanted}. Choose one with `workspace`.")
    return found[0] if found else None


def no_partition(visible: list[Resource], wanted: str, workspace: str | None) -> str:
    where = f" in the workspace {workspace}" if workspace else ""
    others = f" It has {listed(own['name'] for own in visible)}." if visible else ""
    return f"SF Compute has no InfiniBand partition {wanted}{where}.{others}"


def members(api: Api, partition: Resource) -> list[Resource]:
    found = paged(api, f"{PARTITIONS}/{segment(partition['id'])}/instances")
    return list({own["id"]: own for own in found}.values())


def name_of(instance: Resource) -> str:
    return instance.get("name") or instance["id"]


def state_of(instance: Resource) -> str:
    """The preview routes say `status` where /v2 says `state`."""
    return instance.get("status") or instance.get("state") or "in no known state"


def labels(reference: Resource | str | None) -> list[str]:
    """What a user may call a resource. Some routes give a related one as an object, and others as a name."""
    if isinstance(reference, dict):
        return [reference[key] for key in ("name", "alias", "id", "resource_path") if reference.get(key)]
    return [reference] if reference else []


def label(reference: Resource | str | None) -> str | None:
    return next(iter(labels(reference)), None)


def refers_to(reference: Resource | str | None, resource: Resource | None) -> bool:
    if isinstance(reference, dict):
        reference = reference.get("id")
    return reference in labels(resource)
