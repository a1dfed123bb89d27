"""The fields that Muster reads from Elice's responses and config file. See providers/schema.py for the notation."""

CONFIG = {"api_endpoint?": str, "zone_id?": (str, int)}
CLUSTER = {"id": str, "name": str, "status?": str}
VM = {"id": str, "name": str, "status": str, "instance_type_id": str, "username?": str}
CLUSTER_ALLOCATION = {"id": str, "status?": str}
VM_ALLOCATION = {"id": str, "machine_id": str, "status": str}
NETWORK_INTERFACE = {"id": str, "attached_machine_id?": str, "ip?": str}
PUBLIC_IP = {"id": str, "attached_network_interface_id?": str, "ip?": str}
INSTANCE_TYPE = {"id": str, "name": str}
