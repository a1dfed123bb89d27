"""The fields that Muster reads from Elice's responses and config file. See providers/schema.py for the notation."""

from decimal import Decimal

_RESOURCE = {"id": str, "status?": str, "created?": str, "tags?": dict}

CONFIG = {"api_endpoint?": str, "zone_id?": (str, int)}
CREATED = {"id": str}
CLUSTER = {**_RESOURCE, "name": str, "instance_type_id?": str}
VM = {
    **_RESOURCE,
    "name": str,
    "status": str,
    "instance_type_id": str,
    "cluster_id?": str,
    "always_on?": bool,
    "pricing_id?": str,
    "username?": str,
}
# Without `cluster_id`, a filter that the API ignores would pass another cluster's resources for ours.
MEMBER = {**VM, "cluster_id": (str, None)}
ALLOCATION = {"id": str, "status?": str}
CLUSTER_ALLOCATION = {**ALLOCATION, "cluster_id": str}
VM_ALLOCATION = {"id": str, "machine_id": str, "status": str}
DISK = {**_RESOURCE, "name?": str, "attached_machine_id?": str, "size_gib?": int, "pricing_id?": str}
NETWORK_INTERFACE = {**_RESOURCE, "attached_machine_id?": str, "attached_subnet_id?": str, "ip?": str}
PUBLIC_IP = {**_RESOURCE, "attached_network_interface_id?": str, "ip?": str, "pricing_id?": str}
NETWORK = {**_RESOURCE, "name": str}
SUBNET = {**_RESOURCE, "name": str, "purpose?": str}
INSTANCE_TYPE = {"id": str, "name": str, "activated?": bool, "devices?": list}
IMAGE = {"id": str, "name": str, "status?": str, "size_gib?": int}
PRICING = {
    "id": str,
    "name?": str,
    "resource_kind?": str,
    "resource_id?": str,
    "pricing_type?": str,
    "activated?": bool,
    "price_per_hour?": Decimal,
}
