"""Elice's credentials, resources and allocations."""

from pathlib import Path
from typing import Any

from ....module_utils.common.errors import MusterError
from ...text.names import listed, natural_key
from ..base import Resource
from ..credentials import from_environment, read_yaml, with_token
from ..http import segment
from ..waiting import Waiter, by_state

SERVICE = "Elice"
API_URL = "https://portal.elice.cloud/api"
CLUSTERS = "/user/resource/compute/virtual_cluster"
VMS = "/user/resource/compute/virtual_machine"
PAGE_SIZE = 100
STARTING = ("queued", "assigned", "taken")


class Zone:
    """The API, as far as it concerns one cluster."""

    def __init__(self, options: dict[str, Any]) -> None:
        if not (wanted := options["cluster"]):
            raise MusterError("`source: elice` needs `cluster`, the name of the virtual cluster.")
        path = Path(from_environment("ECI_CONFIG") or "~/.eci/config.yaml").expanduser()
        config = read_yaml(path)
        token, self._zone, url = (
            from_environment(f"ECI_{key.upper()}") or config.get(key)
            for key in ("api_token", "zone_id", "api_endpoint")
        )
        if not token or not self._zone:
            raise MusterError(
                f"Elice needs a token and a zone. Put api_token and zone_id in {path}, as `eci` does, or export "
                "ECI_API_TOKEN and ECI_ZONE_ID."
            )
        place = "ECI_API_TOKEN" if from_environment("ECI_API_TOKEN") else str(path)
        advice = {
            401: f"The token in {place} is wrong or has expired. Make another in the portal.",
            402: "Check the organization's balance in the portal.",
            403: f"Check the rights of the token in {place}, and the organization's quota.",
        }
        self._api = with_token(SERVICE, options["api_url"] or url or API_URL, token, place, advice)
        visible = [own for own in self.items(CLUSTERS) if own.get("status") != "deleted"]
        found = [own for own in visible if wanted in (own["name"], own["id"])]
        if len(found) > 1:
            ids = listed(own["id"] for own in found)
            raise MusterError(f"Elice has several clusters named {wanted}. Set `cluster` to one of their ids: {ids}.")
        self.cluster: Resource = found[0] if found else {}
        others = f" It has {listed(own['name'] for own in visible)}." if visible else ""
        self.absence = f"The Elice zone has no virtual cluster {wanted}.{others}"

    def vms(self) -> list[Resource]:
        vms = [own for own in self.items(VMS, cluster_id=self.cluster["id"]) if own["status"] != "deleted"]
        if len({own["name"] for own in vms}) < len(vms):
            raise MusterError(f"Two VMs of {self.cluster['name']} have the same name. Rename one in the portal.")
        return sorted(vms, key=lambda own: natural_key(own["name"]))

    def vm_allocations(self) -> dict[str, Resource]:
        """Those that have not ended, by VM."""
        return {own["machine_id"]: own for own in self.items(f"{VMS}_allocation") if own["status"] != "terminated"}

    def cluster_allocation(self) -> Resource | None:
        found = self.items(f"{CLUSTERS}_allocation", cluster_id=self.cluster["id"])
        return next((own for own in found if not own.get("terminated")), None)

    def stopping(self, vms: list[Resource]) -> str:
        running = self.vm_allocations()
        allocations = {vm["name"]: running.get(vm["id"]) for vm in vms} | {"the cluster": self.cluster_allocation()}
        return listed(name for name, own in allocations.items() if own and own.get("status") == "terminating")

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
        waiter.until("the VMs to stop", lambda: by_state({name: own["status"] for name, own in still_up().items()}))

    def stop_cluster(self, waiter: Waiter) -> None:
        if allocation := self.cluster_allocation():
            self._release(CLUSTERS, allocation)
        waiter.until("the cluster to stop", lambda: self.cluster["name"] if self.cluster_allocation() else None)

    def _allocate(self, kind: str, **target: str) -> None:
        self._api.request("POST", f"{kind}_allocation", body={"zone_id": self._zone, "tags": {}, **target})

    def _release(self, kind: str, allocation: Resource) -> None:
        if allocation.get("status") != "terminating":
            path = f"{kind}_allocation/{segment(allocation['id'])}"
            self._api.request("DELETE", path, idempotent=True, missing_ok=True)

    def items(self, path: str, **filters: str) -> list[Resource]:
        query = {f"filter_{name}": value for name, value in {"zone_id": self._zone, **filters}.items()}
        found: dict[str, Resource] = {}
        skip = 0
        while True:
            page = self._api.request("GET", path, {**query, "skip": skip, "count": PAGE_SIZE})
            before = len(found)
            found |= {own["id"]: own for own in page[:]}
            if len(page) < PAGE_SIZE:
                # Stopping another cluster's VMs must not be the result of a filter that the service ignores.
                return [own for own in found.values() if all(own.get(k, v) == v for k, v in filters.items())]
            if len(found) == before:
                raise MusterError(f"Elice gives the same page of {path} again and again. Try later.")
            skip += PAGE_SIZE


def names_of(vms: list[Resource]) -> str:
    return listed((vm["name"] for vm in vms), len(vms))
