"""Read the SF Compute resources of one cluster: its partition, pool and instances."""

from typing import Any

from ....module_utils.common.errors import MusterError
from ....module_utils.common.names import listed
from ..base import Resource, is_node_name
from ..http import Api, segment
from ..waiting import Waiter
from . import api as sf
from . import schemas

PARTITION_FIELD = "_preview_infiniband_partition"


class ClusterResources:
    def __init__(self, api: Api, options: dict[str, Any], waiter: Waiter) -> None:
        self.api, self.waiter = api, waiter
        self.partitions = sf.partitions(api, options["workspace"])
        self.partition = sf.find_partition(self.partitions, options["partition"])
        self.name: str = self.partition["name"] if self.partition else options["partition"]
        self.not_found_message = sf.no_partition(self.partitions, self.name, options["workspace"])
        self.workspace = self.partition["workspace"] if self.partition else _workspace(api, options["workspace"])
        member_ids = {instance["id"] for instance in sf.members(api, self.partition)} if self.partition else set()
        all_instances = self.instances()
        self.members = [
            instance
            for instance in all_instances
            if instance["id"] in member_ids or sf.refers_to(instance.get(PARTITION_FIELD), self.partition)
        ]
        self.pools = list(sf.paged(api, "/v2/pools", schemas.POOL, workspace=self.workspace["id"]))
        self.pool_name = (
            options["pool"] or next((sf.label(instance.get("pool")) for instance in self.live), None) or self.name
        )
        self.pool = next((pool for pool in self.pools if self.pool_name in sf.labels(pool)), None)
        self.members += [
            instance for instance in all_instances if instance not in self.members and self._is_former_member(instance)
        ]
        cluster_ids = {instance["id"] for instance in self.members}
        self.other_instances = [instance for instance in all_instances if instance["id"] not in cluster_ids]

    @property
    def live(self) -> list[Resource]:
        return [instance for instance in self.members if sf.state_of(instance) != sf.InstanceState.TERMINATED]

    def instances(self) -> list[Resource]:
        instances = sf.paged(self.api, "/v2/instances", schemas.INSTANCE, workspace=self.workspace["id"])
        return list({instance["id"]: instance for instance in instances}.values())

    def free_name(self, instance: Resource) -> None:
        """Delete a terminated instance, which keeps its name until then."""
        self.api.request("DELETE", f"/v2/instances/{segment(instance['id'])}", idempotent=True, missing_ok=True)

    def _is_former_member(self, instance: Resource) -> bool:
        """Return whether a terminated instance was ours. It has left the partition, so only its name and pool tell."""
        return (
            sf.state_of(instance) == sf.InstanceState.TERMINATED
            and is_node_name(sf.name_of(instance), self.name)
            and (not instance.get("pool") or sf.refers_to(instance["pool"], self.pool))
            and not any(sf.refers_to(instance.get(PARTITION_FIELD), other) for other in self.partitions)
        )


def _workspace(api: Api, wanted: str | None) -> Resource:
    visible = list(sf.paged(api, "/v2/workspaces", schemas.WORKSPACE))
    if len(visible) == 1 and not wanted:
        return visible[0]
    found = [workspace for workspace in visible if (wanted or "default") in sf.labels(workspace)]
    if not found:
        names = listed(workspace["name"] for workspace in visible) or "none"
        raise MusterError(f"Set `workspace` in the inventory to one that the token may use: {names}.")
    return found[0]
