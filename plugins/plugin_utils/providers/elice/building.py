"""Plan the steps that build a virtual cluster: the cluster, its VMs, and a disk and a public address for each.

The VMs are attached first. That call is inferred, and until it has worked nothing is billed.
"""

import contextlib
import secrets
import shlex
import string
from collections.abc import Callable
from functools import partial

from ....module_utils.common.errors import MusterError
from ....module_utils.common.names import listed
from ..base import Resource
from ..keys import public_keys, startup_script
from ..request import ProvisionPlan, ProvisionRequest
from ..waiting import Waiter, by_state
from .api import (
    CLUSTERS,
    DISKS,
    IMAGES,
    INTERFACES,
    NETWORKS,
    PUBLIC_IPS,
    SUBNETS,
    VMS,
    Kind,
    Zone,
    names_of,
    oldest_first,
)
from .cluster import CLUSTER_TAG, NODE_TAG, Attachments, VirtualCluster, tag_of
from .prices import PriceList

IMAGE = "Ubuntu 24.04 LTS (AI/GPU)"
MAX_NAME = 54  # Elice allows 64, and a disk's name adds the VM's number and -disk
# The network that `eci` creates for a VM that is given none.
DEFAULT_NETWORK = {"name": "eci-default-vnet", "network_cidr": "192.168.0.0/16"}
DEFAULT_SUBNET = {"name": "eci-default-subnet", "purpose": "virtual_machine", "network_gw": "192.168.0.1/24"}
# Nobody knows the password, so sudo must not ask for it.
SUDO = """mkdir -p /etc/sudoers.d
printf '%s ALL=(ALL) NOPASSWD:ALL\\n' {user} >/etc/sudoers.d/90-muster
chmod 440 /etc/sudoers.d/90-muster
"""


class ClusterBuilder:
    """Each step looks for what an earlier or a simultaneous run has made, and creates only the rest."""

    def __init__(self, cluster: VirtualCluster, request: ProvisionRequest, prices: PriceList, waiter: Waiter) -> None:
        self._cluster, self._zone = cluster, cluster.zone
        self._request, self._prices, self._waiter = request, prices, waiter
        self._vms: dict[str, Resource] = {}

    def add_vm_steps(self, plan: ProvisionPlan, names: list[str], instance_type: Resource) -> Resource:
        """Plan the cluster and the new VMs. Return the fields that those have in common."""
        name, login = self._cluster.name, str(self._request.login)
        if len(name) > MAX_NAME:
            raise MusterError(
                f"The name {name} is too long for Elice's VMs and disks. Give `cluster` at most {MAX_NAME} characters."
            )
        if taken := [vm for vm in self._zone.items(VMS) if vm["name"] in names and not self._is_ours(vm)]:
            raise MusterError(
                f"The zone has {names_of(taken)} outside this cluster. Attach them in the portal, or choose "
                "another `cluster`."
            )
        script = startup_script(login, public_keys(self._request.key_files))
        body = {
            "instance_type_id": instance_type["id"],
            "pricing_id": self._prices.on_demand(
                instance_type["name"], resource_kind="vm_allocation", resource_id=instance_type["id"]
            ),
            "always_on": False,
            "dr": False,
            "username": login,
            "on_init_script": script if login == "root" else script + SUDO.format(user=shlex.quote(login)),
        }
        if not self._cluster.resource:
            plan.add(
                f"Create the virtual cluster {name} of {instance_type['name']}, with InfiniBand",
                partial(self._create_cluster, instance_type),
            )
        plan.add(
            f"Create {listed(names)} with your public keys for {login}, and attach them to the cluster",
            partial(self._create_vms, names, body),
        )
        return body

    def add_attachment_steps(
        self, plan: ProvisionPlan, vms: list[Resource], new: list[str], attached: Attachments, subnet_name: str | None
    ) -> None:
        """Plan what the new VMs need, and what Muster's earlier ones lack. VMs from the portal are left as they are."""
        own = [vm for vm in vms if self._cluster.is_own(vm)]
        self._vms = {vm["name"]: vm for vm in own}
        billed = []
        if without_disk := [vm["name"] for vm in own if not attached.disks_of(vm)] + new:
            image, size = self._image(), self._request.disk_size
            pricing = self._prices.on_demand("disks", resource_kind="block_storage", name="Block Storage")
            disk = {"size_gib": size, "pricing_id": pricing, "dr": False, "image_id": image["id"], "snapshot_id": None}
            plan.add(
                f"Give {listed(without_disk)} a disk of {size} GiB with {image['name']}",
                partial(self._create_disks, without_disk, disk),
            )
            billed += [disk] * len(without_disk)
        if without_address := [vm["name"] for vm in own if not attached.public_ips_of(vm)] + new:
            subnet = self._subnet(subnet_name, [item for vm in vms for item in attached.interfaces_of(vm)])
            if not subnet:
                plan.add(
                    f"Create the subnet {DEFAULT_SUBNET['name']}, as `eci` does",
                    lambda: subnet.update(_create_default_subnet(self._zone)),
                )
            pricing = self._prices.on_demand("public addresses", resource_kind="public_ip", name="Public IP")
            address = {"pricing_id": pricing, "dr": False, "ddos": True}
            plan.add(
                f"Give {listed(without_address)} an interface in {subnet.get('name', DEFAULT_SUBNET['name'])} "
                "and a public address",
                partial(self._create_addresses, without_address, subnet, address),
            )
            billed += [address] * len(without_address)
        if billed:
            plan.notes.append(
                f"The new disks and addresses are billed {self._prices.per_hour(billed)}, also while the VMs "
                "are stopped."
            )

    def _is_ours(self, vm: Resource) -> bool:
        return bool(self._cluster.node_of(vm)) and vm.get("cluster_id") in (None, self._cluster.resource["id"])

    def _image(self) -> Resource:
        wanted, images = self._request.image or IMAGE, self._zone.items(IMAGES)
        image = next((image for image in images if wanted in (image["name"], image["id"])), None)
        if not image:
            raise MusterError(
                f"Elice has no image {wanted}. Set provision_image to one with OFED: "
                f"{names_of(images) or 'it lists none'}."
            )
        if self._request.disk_size < (image.get("size_gib") or 0):
            raise MusterError(f"The image {wanted} needs {image['size_gib']} GiB. Raise provision_disk_size.")
        return image

    def _subnet(self, wanted: str | None, interfaces: list[Resource]) -> Resource:
        """Return the subnet for new interfaces, or {} if the zone has none."""
        subnets = oldest_first(
            [item for item in self._zone.items(SUBNETS) if item.get("purpose") in (None, DEFAULT_SUBNET["purpose"])]
        )
        if wanted:
            matches = [subnet for subnet in subnets if wanted in (subnet["name"], subnet["id"])]
        else:
            in_use = {interface.get("attached_subnet_id") for interface in interfaces}
            matches = (
                [subnet for subnet in subnets if subnet["id"] in in_use]
                or [subnet for subnet in subnets if subnet["name"] == DEFAULT_SUBNET["name"]][:1]
                or subnets
            )
        if len(matches) == 1 or not (wanted or subnets):
            return matches[0] if matches else {}
        choices = listed((f"{subnet['name']} ({subnet['id']})" for subnet in subnets), 20) or "the zone has none"
        raise MusterError(f"Set `subnet` in the inventory to the name or id of the one for the new VMs: {choices}.")

    def _create_cluster(self, instance_type: Resource) -> None:
        name = self._cluster.name
        body = {
            "name": name,
            "instance_type_id": instance_type["id"],
            "fabric_type": "infiniband",
            "tags": {CLUSTER_TAG: name},
        }
        found = self._create_missing(CLUSTERS, {name: body}, lambda item: tag_of(item, CLUSTER_TAG))[name]
        if found.get("instance_type_id") not in (None, instance_type["id"]):
            raise MusterError(
                f"Someone else has just created {name} with another instance type. Run this again to see it."
            )
        self._cluster.resource = found

    def _create_vms(self, names: list[str], body: Resource) -> None:
        cluster_id = self._cluster.resource["id"]
        for name, vm in self._create_for(
            VMS, {name: {**body, "name": name, "password": _password()} for name in names}
        ).items():
            if vm.get("cluster_id") != cluster_id:
                self._attach(VMS, vm, "cluster_id", cluster_id, f"{name} to the cluster")
            self._vms[name] = vm

    def _create_disks(self, names: list[str], body: Resource) -> None:
        disks = self._create_for(DISKS, {name: {**body, "name": f"{name}-disk"} for name in names})
        pending = dict(disks)

        def preparing() -> str:
            states = {name: (self._zone.read(DISKS, disk) or {}).get("status") for name, disk in pending.items()}
            for name in [name for name, state in states.items() if state not in ("queued", "assigned")]:
                del pending[name]
            return by_state({name: str(states[name]) for name in pending})

        self._waiter.until("the disks", preparing)
        for name, disk in disks.items():
            self._attach(DISKS, disk, "attached_machine_id", self._vms[name]["id"], f"a disk to {name}")

    def _create_addresses(self, names: list[str], subnet: Resource, body: Resource) -> None:
        fields = {"attached_subnet_id": subnet["id"], "ip": None, "mac": None, "dr": False}
        interfaces = self._create_for(INTERFACES, {name: {**fields, "name": f"{name}-nic"} for name in names})
        for name, interface in interfaces.items():
            self._attach(INTERFACES, interface, "attached_machine_id", self._vms[name]["id"], f"an interface to {name}")
        for name, address in self._create_for(PUBLIC_IPS, dict.fromkeys(names, body)).items():
            self._attach(
                PUBLIC_IPS, address, "attached_network_interface_id", interfaces[name]["id"], f"an address to {name}"
            )

    def _attach(self, kind: Kind, resource: Resource, field: str, target: str, what: str) -> None:
        """Attach a resource and read it back, since an API may accept a field that it does not know."""
        if not resource.get(field):
            self._zone.change(kind, resource, **{field: target})
            resource = self._zone.read(kind, resource) or {}
        if resource.get(field) != target:
            raise MusterError(
                f"Elice did not attach {what}: its `{field}` is {resource.get(field) or 'empty'}. Nothing was started. "
                "Attach it in the portal, and run this again."
            )

    def _create_for(self, kind: Kind, bodies: dict[str, Resource]) -> dict[str, Resource]:
        cluster_id = self._cluster.resource["id"]
        tagged = {name: {**body, "tags": {CLUSTER_TAG: cluster_id, NODE_TAG: name}} for name, body in bodies.items()}
        return self._create_missing(kind, tagged, self._cluster.node_of)

    def _create_missing(
        self, kind: Kind, bodies: dict[str, Resource], key_of: Callable[[Resource], str | None]
    ) -> dict[str, Resource]:
        self._waiter.end_if_orphaned()
        return _create_missing(self._zone, kind, bodies, key_of)


def _create_missing(
    zone: Zone, kind: Kind, bodies: dict[str, Resource], key_of: Callable[[Resource], str | None]
) -> dict[str, Resource]:
    """Return one resource for each key, and create those that do not exist.

    Elice allows equal names and ignores idempotency keys. Where two runs have each created one, both use the oldest,
    and the other is deleted by the run that created it.
    """
    existing = zone.items(kind)
    present = set(map(key_of, existing))
    created = {key: zone.create(kind, body) for key, body in bodies.items() if key not in present}
    oldest = {key_of(item): item for item in reversed(oldest_first(zone.items(kind) if created else existing))}
    for key, resource in created.items():
        if oldest.setdefault(key, resource)["id"] != resource["id"]:
            with contextlib.suppress(MusterError):  # a teardown names it, if it is billed
                zone.delete(kind, resource)
    if gone := [key for key in bodies if key not in oldest]:
        raise MusterError(f"Someone else has just deleted a part of {listed(gone)}. Run this again.")
    return {key: oldest[key] for key in bodies}


def _create_default_subnet(zone: Zone) -> Resource:
    def create(kind: Kind, body: Resource) -> Resource:
        return _create_missing(zone, kind, {body["name"]: body}, lambda item: item["name"])[body["name"]]

    return create(SUBNETS, {**DEFAULT_SUBNET, "attached_network_id": create(NETWORKS, DEFAULT_NETWORK)["id"]})


def _password() -> str:
    """Return a password that nobody gets to see. Elice wants three classes of characters, and no run such as abc."""
    classes = (string.ascii_uppercase, string.digits, string.ascii_lowercase, "!#%+")
    return "".join(secrets.choice(characters) for characters in classes * 7)
