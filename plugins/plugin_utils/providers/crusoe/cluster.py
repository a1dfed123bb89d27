"""Read the Crusoe resources of one cluster: its partition, its VMs and the operations that may change them."""

from collections import Counter

from ....module_utils.common.errors import MusterError
from ....module_utils.common.names import listed, natural_key
from ..base import Resource, is_node_name, what_exists
from ..http import segment
from ..waiting import by_state
from . import schemas
from .api import PARTITIONS, CrusoeProject, partitions_of, state_of, target_of


class CrusoeCluster:
    def __init__(self, project: CrusoeProject, wanted: str) -> None:
        self.project, self._wanted = project, wanted
        self.partitions: list[Resource] = []  # those of the wanted name. Two runs at once can each create one.
        self.vms: list[Resource] = []  # all of the project's
        self.not_found_message = ""
        self._older_operations: set[str] = set()  # those that began before the partition existed
        self.read()

    def read(self) -> None:
        self.read_partitions()
        self.vms = self.project.vms()
        if sum(self._has_vms(partition) for partition in self.partitions) > 1:
            raise MusterError(
                f"Crusoe has several partitions named {self._wanted}, each with VMs. Set `partition` to one of their "
                f"ids: {listed(partition['id'] for partition in self.partitions)}."
            )

    def read_partitions(self) -> None:
        visible = self.project.items(PARTITIONS, schemas.PARTITION)
        self.partitions = [partition for partition in visible if self._wanted in (partition["name"], partition["id"])]
        self.not_found_message = (
            f"The Crusoe project {self.project.name} has no partition {self._wanted}. {what_exists(visible)}"
        )

    def read_with_operations(self) -> list[Resource]:
        """Read the VMs again, and return the operations in progress that concern a member or may add one.

        A VM that is being created may be missing from the list or lack its adapters. Operations are read first, so
        one that ends in between is seen in the VMs.
        """
        operations = self.project.operations_in_progress()
        self.vms = self.project.vms()
        unrelated = {vm["id"] for vm in self.vms} - {vm["id"] for vm in self.members + self.strays}
        return [
            operation
            for operation in operations
            if target_of(operation) not in unrelated and operation["operation_id"] not in self._older_operations
        ]

    def create_partition(self, network: Resource) -> Resource | None:
        """Create the partition and return it, or return None if another run has created one."""
        self._older_operations = {operation["operation_id"] for operation in self.project.operations_in_progress()}
        self.read_partitions()
        if self.partitions:
            return None
        body = {"name": self.name, "ib_network_id": network["id"]}
        created = body | {"id": self.project.request("POST", PARTITIONS, body=body, schema=schemas.CREATED)["id"]}
        self.read_partitions()
        if any(partition["id"] != created["id"] for partition in self.partitions):
            self.delete_partition(created)
            return None
        self.partitions = [created]
        return created

    def delete_partition(self, partition: Resource) -> None:
        self.project.request("DELETE", f"{PARTITIONS}/{segment(partition['id'])}", idempotent=True, missing_ok=True)

    @property
    def partition(self) -> Resource | None:
        return min(self.partitions, key=lambda partition: (not self._has_vms(partition), partition["id"]), default=None)

    @property
    def name(self) -> str:
        return self.partitions[0]["name"] if self.partitions else self._wanted

    @property
    def members(self) -> list[Resource]:
        ids = {partition["id"] for partition in self.partitions}
        return sorted((vm for vm in self.vms if ids & partitions_of(vm)), key=lambda vm: natural_key(vm["name"]))

    @property
    def strays(self) -> list[Resource]:
        """The VMs that are named like members, and are in no partition."""
        name = self.name
        return [vm for vm in self.vms if is_node_name(vm["name"], name) and not partitions_of(vm)]

    def _has_vms(self, partition: Resource) -> bool:
        return any(partition["id"] in partitions_of(vm) for vm in self.vms)


def labels(vms: list[Resource]) -> dict[str, str]:
    """Map each VM's id to its name, followed by the id where two share the name."""
    counts = Counter(vm["name"] for vm in vms)
    return {vm["id"]: vm["name"] if counts[vm["name"]] == 1 else f"{vm['name']} [{vm['id']}]" for vm in vms}


def names_and_states(vms: list[Resource]) -> str:
    names = labels(vms)
    return by_state({names[vm["id"]]: state_of(vm) for vm in vms}, len(vms))
