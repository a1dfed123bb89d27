"""Client for Elice's API: list resources, and start and stop them through allocations."""

from enum import StrEnum
from pathlib import Path
from typing import Any

from ....module_utils.common.errors import MusterError
from ...text.names import listed, natural_key
from ..base import Resource
from ..credentials import from_environment, read_yaml, with_token
from ..http import segment
from ..schema import Schema
from ..waiting import Waiter, by_state
from . import schemas

SERVICE = "Elice"
API_URL = "https://portal.elice.cloud/api"
CLUSTERS = "/user/resource/compute/virtual_cluster"
VMS = "/user/resource/compute/virtual_machine"
PAGE_SIZE = 100
DELETED = "deleted"  # the status of a deleted cluster or VM


class AllocationState(StrEnum):
    """The allocation states that Muster acts on. Elice reports others too."""

    QUEUED = "queued"
    ASSIGNED = "assigned"
    TAKEN = "taken"
    TERMINATING = "terminating"
    TERMINATED = "terminated"


STARTING = (AllocationState.QUEUED, AllocationState.ASSIGNED, AllocationState.TAKEN)


class Zone:
    """The API of one zone, for one virtual cluster."""

    def __init__(self, options: dict[str, Any]) -> None:
        if not (wanted := options["cluster"]):
            raise MusterError("`source: elice` needs `cluster`, the name of the virtual cluster.")
        path = Path(from_environment("ECI_CONFIG") or "~/.eci/config.yaml").expanduser()
        config = read_yaml(path, schemas.CONFIG)
        token, self._zone, url = (
            from_environment(f"ECI_{key.upper()}") or config.get(key)
            for key in ("api_token", "zone_id", "api_endpoint")
        )
        if not token or not self._zone:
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
        self._api = with_token(SERVICE, options["api_url"] or url or API_URL, token, token_origin, advice)
        visible = [cluster for cluster in self.items(CLUSTERS, schemas.CLUSTER) if cluster.get("status") != DELETED]
        matches = [cluster for cluster in visible if wanted in (cluster["name"], cluster["id"])]
        if len(matches) > 1:
            ids = listed(cluster["id"] for cluster in matches)
            raise MusterError(f"Elice has several clusters named {wanted}. Set `cluster` to one of their ids: {ids}.")
        self.cluster: Resource = matches[0] if matches else {}
        others = f" It has {listed(cluster['name'] for cluster in visible)}." if visible else ""
        self.not_found_message = f"The Elice zone has no virtual cluster {wanted}.{others}"

    def vms(self) -> list[Resource]:
        vms = [vm for vm in self.items(VMS, schemas.VM, cluster_id=self.cluster["id"]) if vm["status"] != DELETED]
        if len({vm["name"] for vm in vms}) < len(vms):
            raise MusterError(f"Two VMs of {self.cluster['name']} have the same name. Rename one in the portal.")
        return sorted(vms, key=lambda vm: natural_key(vm["name"]))

    def vm_allocations(self) -> dict[str, Resource]:
        """Return the allocations that are not terminated, by VM id."""
        return {
            allocation["machine_id"]: allocation
            for allocation in self.items(f"{VMS}_allocation", schemas.VM_ALLOCATION)
            if allocation["status"] != AllocationState.TERMINATED
        }

    def cluster_allocation(self) -> Resource | None:
        allocations = self.items(f"{CLUSTERS}_allocation", schemas.CLUSTER_ALLOCATION, cluster_id=self.cluster["id"])
        return next((allocation for allocation in allocations if not allocation.get("terminated")), None)

    def stopping(self, vms: list[Resource]) -> str:
        running = self.vm_allocations()
        allocations = {vm["name"]: running.get(vm["id"]) for vm in vms} | {"the cluster": self.cluster_allocation()}
        return listed(
            name
            for name, allocation in allocations.items()
            if allocation and allocation.get("status") == AllocationState.TERMINATING
        )

    def starting(self, vms: list[Resource]) -> str:
        running = self.vm_allocations()
        if ended := [vm for vm in vms if vm["id"] not in running]:
            raise MusterError(
                f"Elice ended {names_of(ended)} before the start. The zone may have no capacity: try later."
            )
        states = {vm["name"]: running[vm["id"]]["status"] for vm in vms}
        return by_state({name: state for name, state in states.items() if state in STARTING})

    def start_cluster(self) -> None:
        self._allocate(CLUSTERS, cluster_id=self.cluster["id"])

    def start_vms(self, vms: list[Resource], waiter: Waiter) -> None:
        def cluster_starting() -> str | None:
            if not (allocation := self.cluster_allocation()):
                raise MusterError("Elice ended the cluster before the start. The zone may have no capacity: try later.")
            return allocation["status"] if allocation.get("status") in STARTING else None

        waiter.until("the cluster", cluster_starting)
        for vm in vms:
            waiter.end_if_orphaned()
            self._allocate(VMS, machine_id=vm["id"])

    def stop_vms(self, vms: list[Resource], waiter: Waiter) -> None:
        def still_up() -> dict[str, Resource]:
            running = self.vm_allocations()
            return {vm["name"]: running[vm["id"]] for vm in vms if vm["id"] in running}

        for allocation in still_up().values():
            self._release(VMS, allocation)
        waiter.until(
            "the VMs to stop", lambda: by_state({name: allocation["status"] for name, allocation in still_up().items()})
        )

    def stop_cluster(self, waiter: Waiter) -> None:
        if allocation := self.cluster_allocation():
            self._release(CLUSTERS, allocation)
        waiter.until("the cluster to stop", lambda: self.cluster["name"] if self.cluster_allocation() else None)

    def _allocate(self, kind: str, **target: str) -> None:
        self._api.request("POST", f"{kind}_allocation", body={"zone_id": self._zone, "tags": {}, **target})

    def _release(self, kind: str, allocation: Resource) -> None:
        if allocation.get("status") != AllocationState.TERMINATING:
            path = f"{kind}_allocation/{segment(allocation['id'])}"
            self._api.request("DELETE", path, idempotent=True, missing_ok=True)

    def items(self, path: str, schema: Schema, **filters: str) -> list[Resource]:
        query = {f"filter_{name}": value for name, value in {"zone_id": self._zone, **filters}.items()}
        items: dict[str, Resource] = {}
        skip = 0
        while True:
            page = self._api.request("GET", path, {**query, "skip": skip, "count": PAGE_SIZE}, schema=[schema])
            before = len(items)
            items |= {item["id"]: item for item in page}
            if len(page) < PAGE_SIZE:
                # Filter again, so that a filter that the API ignores can never lead to stopping another cluster's VMs.
                return [item for item in items.values() if all(item.get(k, v) == v for k, v in filters.items())]
            if len(items) == before:
                raise MusterError(f"Elice gives the same page of {path} again and again. Try later.")
            skip += PAGE_SIZE


def names_of(vms: list[Resource]) -> str:
    return listed((vm["name"] for vm in vms), len(vms))
