"""What SF Compute holds of one cluster, and the changes that both plays make to it."""

import re
from typing import Any

from ....module_utils.common.errors import MusterError
from ...text.names import listed
from ..base import Resource
from ..http import Api, segment
from ..waiting import Waiter
from . import api as sf

PARTITION_FIELD = "_preview_infiniband_partition"


class ClusterResources:
    def __init__(self, api: Api, options: dict[str, Any], waiter: Waiter) -> None:
        self.api, self.waiter = api, waiter
        self.partitions = sf.partitions(api, options["workspace"])
        self.partition = sf.find_partition(self.partitions, options["partition"])
        self.name: str = self.partition["name"] if self.partition else options["partition"]
        self.absence = sf.no_partition(self.partitions, self.name, options["workspace"])
        self.workspace = self.partition["workspace"] if self.partition else _workspace(api, options["workspace"])
        member_ids = {own["id"] for own in sf.members(api, self.partition)} if self.partition else set()
        everyone = self.instances()
        self.own = [
            own for own in everyone if own["id"] in member_ids or sf.refers_to(own.get(PARTITION_FIELD), self.partition)
        ]
        self.pools = list(sf.paged(api, "/v2/pools", workspace=self.workspace["id"]))
        self.pool_name = options["pool"] or next((sf.label(own.get("pool")) for own in self.live), None) or self.name
        self.pool = next((own for own in self.pools if self.pool_name in sf.labels(own)), None)
        self.own += [own for own in everyone if own not in self.own and self._left_behind(own)]
        own_ids = {own["id"] for own in self.own}
        self.strangers = [own for own in everyone if own["id"] not in own_ids]

    @property
    def live(self) -> list[Resource]:
        return [own for own in self.own if sf.state_of(own) != "terminated"]

    def instances(self) -> list[Resource]:
        found = sf.paged(self.api, "/v2/instances", workspace=self.workspace["id"])
        return list({own["id"]: own for own in found}.values())

    def free_names(self, instances: list[Resource]) -> None:
        """A terminated instance keeps its name until it is deleted."""
        for instance in instances:
            self.api.request("DELETE", f"/v2/instances/{segment(instance['id'])}", idempotent=True, missing_ok=True)

    def _left_behind(self, instance: Resource) -> bool:
        """A terminated instance leaves its partition, and is then known by its name and its pool alone."""
        return (
            sf.state_of(instance) == "terminated"
            and bool(re.fullmatch(rf"{re.escape(self.name)}-[0-9]+", sf.name_of(instance)))
            and (not instance.get("pool") or sf.refers_to(instance["pool"], self.pool))
            and not any(sf.refers_to(instance.get(PARTITION_FIELD), other) for other in self.partitions)
        )


def _workspace(api: Api, wanted: str | None) -> Resource:
    visible = list(sf.paged(api, "/v2/workspaces"))
    found = (
        visible if len(visible) == 1 and not wanted else [w for w in visible if (wanted or "default") in sf.labels(w)]
    )
    if not found:
        names = listed(own["name"] for own in visible) or "none"
        raise MusterError(f"Set `workspace` in the inventory to one that the token may use: {names}.")
    return found[0]
