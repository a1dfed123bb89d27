"""Client for SF Compute's API: authentication, paging, and helpers that read its resources."""

from collections.abc import Iterator
from enum import StrEnum
from typing import Any

from ....module_utils.common.errors import MusterError
from ....module_utils.common.names import listed
from ..base import Resource, what_exists
from ..credentials import from_environment, with_token
from ..http import Api, segment
from ..schema import Schema
from . import schemas

SERVICE = "SF Compute"
API_URL = "https://api.sfcompute.com"
TOKEN_VARIABLES = ("SF_BEARER_TOKEN", "SF_API_KEY")
PARTITIONS = "/preview/v2/infiniband_partitions"
PAGE_SIZE = 200
LOGIN = "root"


class InstanceState(StrEnum):
    """The instance states that Muster acts on. SF Compute reports others too."""

    AWAITING_ALLOCATION = "awaiting_allocation"
    FAILED = "failed"
    TERMINATED = "terminated"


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


def paged(api: Api, path: str, schema: Schema, **filters: Any) -> Iterator[Resource]:
    cursors: list[str | None] = [None]
    page_schema = {"data": [schema], "has_more?": bool, "cursor?": str}
    while True:
        query = {**filters, "limit": PAGE_SIZE, "starting_after": cursors[-1]}
        page = api.request("GET", path, query, schema=page_schema)
        yield from page["data"]
        if not page.get("has_more"):
            return
        if page.get("cursor") in cursors:
            raise MusterError(f"SF Compute says that {path} has more entries, but gives no way to get them. Try again.")
        cursors.append(page["cursor"])


def partitions(api: Api, workspace: str | None) -> list[Resource]:
    """List the partitions. The API returns those of all readable workspaces, so names can repeat."""
    return [
        partition
        for partition in paged(api, PARTITIONS, schemas.PARTITION)
        if not workspace or workspace in labels(partition.get("workspace"))
    ]


def find_partition(visible: list[Resource], wanted: str) -> Resource | None:
    """Find a partition by name, id or path."""
    matches = [partition for partition in visible if wanted in labels(partition)]
    if len(matches) > 1:
        workspaces = listed(label(partition.get("workspace")) for partition in matches)
        raise MusterError(f"The workspaces {workspaces} each have a partition {wanted}. Choose one with `workspace`.")
    return matches[0] if matches else None


def no_partition(visible: list[Resource], wanted: str, workspace: str | None) -> str:
    where = f" in the workspace {workspace}" if workspace else ""
    return f"SF Compute has no InfiniBand partition {wanted}{where}. {what_exists(visible)}"


def members(api: Api, partition: Resource) -> list[Resource]:
    instances = paged(api, f"{PARTITIONS}/{segment(partition['id'])}/instances", schemas.INSTANCE)
    return list({instance["id"]: instance for instance in instances}.values())


def automatic_buyers(pool: Resource) -> str:
    """Name the procurements and deployments that buy for a pool. The list of orders leaves theirs out."""
    return listed(
        f"the {kind} {label(buyer)}"
        for kind in ("procurement", "deployment")
        for buyer in pool.get(f"_preview_{kind}s") or ()
    )


def name_of(instance: Resource) -> str:
    return instance.get("name") or instance["id"]


def state_of(instance: Resource) -> str:
    """Return an instance's state. The preview routes call the field `status`, and /v2 calls it `state`."""
    return instance.get("status") or instance.get("state") or "in no known state"


def labels(reference: Resource | str | None) -> list[str]:
    """Return the names and ids of a resource. Some routes embed a related resource, and others give only its name."""
    if isinstance(reference, dict):
        return [reference[key] for key in ("name", "alias", "id", "resource_path") if reference.get(key)]
    return [reference] if reference else []


def label(reference: Resource | str | None) -> str | None:
    return next(iter(labels(reference)), None)


def refers_to(reference: Resource | str | None, resource: Resource | None) -> bool:
    if isinstance(reference, dict):
        reference = reference.get("id")
    return reference in labels(resource)
