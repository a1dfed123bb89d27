"""Read the Elice resources of one virtual cluster: the cluster, its VMs, and their disks and addresses."""

from ....module_utils.common.errors import MusterError
from ....module_utils.common.names import listed, natural_key
from ..base import Resource, is_node_name, what_exists
from .api import CLUSTERS, DISKS, INTERFACES, MEMBERS, PUBLIC_IPS, VMS, Kind, Zone, oldest_first

# Muster tags what it creates, so that a later run finds what an interrupted one did not attach.
CLUSTER_TAG = "muster-cluster"  # the cluster's id. On the cluster itself, its name.
NODE_TAG = "muster-node"  # the VM's name


class VirtualCluster:
    def __init__(self, zone: Zone, wanted: str) -> None:
        self.zone = zone
        visible = zone.items(CLUSTERS)
        matches = oldest_first([cluster for cluster in visible if wanted in (cluster["name"], cluster["id"])])
        # Two runs at once can each create one. Both then use the oldest.
        if len(matches) > 1 and not all(tag_of(cluster, CLUSTER_TAG) for cluster in matches):
            ids = listed(cluster["id"] for cluster in matches)
            raise MusterError(f"Elice has several clusters named {wanted}. Set `cluster` to one of their ids: {ids}.")
        self.resource: Resource = matches[0] if matches else {}
        self.name: str = self.resource.get("name", wanted)
        self.not_found_message = f"The Elice zone has no virtual cluster {wanted}. {what_exists(visible)}"

    def vms(self) -> list[Resource]:
        vms = self.zone.items(MEMBERS, cluster_id=self.resource["id"]) if self.resource else []
        return sorted(vms, key=lambda vm: natural_key(vm["name"]))

    def detached_vms(self) -> list[Resource]:
        """Return the VMs that Muster built for this cluster, or for a deleted one of its name, and that are in none."""
        return [
            vm
            for vm in self.zone.items(VMS)
            if not vm.get("cluster_id") and (self.node_of(vm) or is_node_name(tag_of(vm, NODE_TAG) or "", self.name))
        ]

    def uniquely_named_vms(self) -> list[Resource]:
        vms = self.vms()
        if len({vm["name"] for vm in vms}) < len(vms):
            raise MusterError(f"Two VMs of {self.name} have the same name. Rename one in the portal.")
        return vms

    def node_of(self, resource: Resource) -> str | None:
        """Return the name of the VM for which Muster created a resource, if it did so for this cluster."""
        is_ours = self.resource and tag_of(resource, CLUSTER_TAG) == self.resource["id"]
        return tag_of(resource, NODE_TAG) if is_ours else None

    def is_own(self, vm: Resource) -> bool:
        """Return whether Muster built the VM under this name, and so may give it what it lacks."""
        return bool(self.node_of(vm) == vm["name"])


class Attachments:
    """The zone's disks, interfaces and addresses. Each kind is listed when it is first needed."""

    def __init__(self, zone: Zone) -> None:
        self._zone = zone
        self._listed: dict[str, list[Resource]] = {}

    def all(self, kind: Kind) -> list[Resource]:
        if kind.path not in self._listed:
            self._listed[kind.path] = self._zone.items(kind)
        return self._listed[kind.path]

    def disks_of(self, vm: Resource) -> list[Resource]:
        return [disk for disk in self.all(DISKS) if disk.get("attached_machine_id") == vm["id"]]

    def interfaces_of(self, vm: Resource) -> list[Resource]:
        return [item for item in self.all(INTERFACES) if item.get("attached_machine_id") == vm["id"]]

    def public_ips_of(self, vm: Resource) -> list[Resource]:
        ids = {interface["id"] for interface in self.interfaces_of(vm)}
        return [address for address in self.all(PUBLIC_IPS) if address.get("attached_network_interface_id") in ids]


def tag_of(resource: Resource, key: str) -> str | None:
    value = (resource.get("tags") or {}).get(key)
    return value if isinstance(value, str) else None
