"""Client for Elice's API: credentials, paging, and the requests that every kind of resource takes.

Each list route has a rate limit, and requests for one resource have none. So waits poll single resources.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ....module_utils.common.errors import MusterError
from ....module_utils.common.names import listed
from ..base import Resource
from ..credentials import from_environment, read_yaml, with_token
from ..http import segment
from ..schema import Schema
from . import schemas

SERVICE = "Elice"
API_URL = "https://portal.elice.cloud/api"
PAGE_SIZE = 100
DELETED = ("deleting", "deleted")


@dataclass(frozen=True)
class Kind:
    path: str
    schema: Schema


CLUSTERS = Kind("/user/resource/compute/virtual_cluster", schemas.CLUSTER)
CLUSTER_ALLOCATIONS = Kind(f"{CLUSTERS.path}_allocation", schemas.CLUSTER_ALLOCATION)
VMS = Kind("/user/resource/compute/virtual_machine", schemas.VM)
MEMBERS = Kind(VMS.path, schemas.MEMBER)
VM_ALLOCATIONS = Kind(f"{VMS.path}_allocation", schemas.VM_ALLOCATION)
DISKS = Kind("/user/resource/storage/block_storage", schemas.DISK)
INTERFACES = Kind("/user/resource/network/network_interface", schemas.NETWORK_INTERFACE)
PUBLIC_IPS = Kind("/user/resource/network/public_ip", schemas.PUBLIC_IP)
NETWORKS = Kind("/user/resource/network/virtual_network", schemas.NETWORK)
SUBNETS = Kind("/user/resource/network/subnet", schemas.SUBNET)
INSTANCE_TYPES = Kind("/user/infra/instance_type", schemas.INSTANCE_TYPE)
IMAGES = Kind("/user/infra/block_storage_image", schemas.IMAGE)
PRICES = Kind("/user/pricing", schemas.PRICING)


class Zone:
    def __init__(self, api_url: str | None) -> None:
        path = Path(from_environment("ECI_CONFIG") or "~/.eci/config.yaml").expanduser()
        config = read_yaml(path, schemas.CONFIG)
        token, self.id, url = (
            from_environment(f"ECI_{key.upper()}") or config.get(key)
            for key in ("api_token", "zone_id", "api_endpoint")
        )
        if not token or not self.id:
            raise MusterError(
                f"Elice needs a token and a zone. Put api_token and zone_id in {path}, as `eci` does, or export "
                "ECI_API_TOKEN and ECI_ZONE_ID."
            )
        token_origin = "ECI_API_TOKEN" if from_environment("ECI_API_TOKEN") else str(path)
        advice = {
            401: f"The token in {token_origin} is wrong or has expired. Make another in the portal.",
            402: "Check the organization's balance in the portal.",
            403: f"Check the rights of the token in {token_origin}, and the organization's quota.",
        }
        self._api = with_token(SERVICE, api_url or url or API_URL, token, token_origin, advice)

    def items(self, kind: Kind, **filters: str) -> list[Resource]:
        """List the resources that are not deleted. The schema must require each field that is filtered on."""
        query = {f"filter_{name}": value for name, value in {"zone_id": self.id, **filters}.items()}
        items: dict[str, Resource] = {}
        skip = 0
        while True:
            page = self._api.request(
                "GET", kind.path, {**query, "skip": skip, "count": PAGE_SIZE}, schema=[kind.schema]
            )
            before = len(items)
            items |= {item["id"]: item for item in page}
            if len(page) < PAGE_SIZE:
                # Filter again, so that a filter that the API ignores can never lead to stopping another cluster's VMs.
                return [
                    item
                    for item in items.values()
                    if item.get("status") not in DELETED and all(item[key] == value for key, value in filters.items())
                ]
            if len(items) == before:
                raise MusterError(f"Elice gives the same page of {kind.path} again and again. Try later.")
            skip += PAGE_SIZE

    def read(self, kind: Kind, resource: Resource) -> Resource | None:
        return self._api.request("GET", _path(kind, resource), schema=kind.schema, missing_ok=True)

    def create(self, kind: Kind, body: Resource) -> Resource:
        """Return the new resource's id, as {"id": ...}."""
        secrets = (*self._api.secrets, body["password"]) if "password" in body else self._api.secrets
        api = replace(self._api, secrets=secrets)  # an error may quote the request
        return api.request("POST", kind.path, body={"zone_id": self.id, "tags": {}, **body}, schema=schemas.CREATED)

    def change(self, kind: Kind, resource: Resource, **fields: Any) -> None:
        self._api.request("PATCH", _path(kind, resource), body=fields, idempotent=True)

    def delete(self, kind: Kind, resource: Resource) -> None:
        self._api.request("DELETE", _path(kind, resource), idempotent=True, missing_ok=True)


def names_of(resources: list[Resource]) -> str:
    return listed((resource["name"] for resource in resources), len(resources))


def oldest_first(resources: list[Resource]) -> list[Resource]:
    return sorted(resources, key=lambda resource: (resource.get("created") or "", resource["id"]))


def _path(kind: Kind, resource: Resource) -> str:
    return f"{kind.path}/{segment(resource['id'])}"
