"""The fields that Muster reads from Crusoe's responses and config file. See providers/schema.py for the notation."""

from decimal import Decimal

_IP = {"address?": str}

PROFILE = {"api_endpoint?": str, "ssh_public_key_file?": str}
PROJECT = {"id": str, "name": str}
CREATED = {"id": str}
PARTITION = {"id": str, "name": str, "ib_network_id": str}
NETWORK = {"id": str, "name": str, "location": str, "capacities?": [{"slice_type": str, "quantity": Decimal}]}
QUOTAS = {"quotas?": [{"programmatic_name?": str, "available?": int}]}
VM_TYPE = {"product_name": str, "num_gpu?": float, "cpu_cores?": float, "memory_gb?": float}
VM = {
    "id": str,
    "name": str,
    "type": str,
    "location": str,
    "state?": str,
    "created_at?": str,
    "instance_group_id?": str,
    "network_interfaces?": [{"ips?": [{"public_ipv4?": _IP, "private_ipv4?": _IP}]}],
    "host_channel_adapters?": [{"transport_partition_id?": str, "ib_partition_id?": str}],
    "disks?": [{"attachment_type?": str, "name?": str, "id?": str}],
}
OPERATION = {"operation_id": str, "state": str, "metadata?": {"id?": str}, "result?": dict}
