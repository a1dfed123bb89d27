"""The fields that Muster reads from SF Compute's responses. See providers/schema.py for the notation."""

from decimal import Decimal

_LABELS = {"name?": str, "alias?": str, "id?": str, "resource_path?": str}
_REFERENCE = (_LABELS, str)  # some routes embed a related resource, and others give only its name
_SCHEDULE = [{"start_at": int, "end_at?": int, "node_count": int}]

CREATED = {"id": str}
WORKSPACE = {**_LABELS, "id": str, "name": str}
PARTITION = {**_LABELS, "id": str, "name": str, "workspace": {**_LABELS, "id": str}, "fabric": str}
SKU = {**_LABELS, "id": str, "infiniband_fabric?": str}
POOL = {
    **_LABELS,
    "id": str,
    "name": str,
    "allocation_schedule": {"total": (_SCHEDULE, None), "by_sku": {"*": (_SCHEDULE, None)}},
    "_preview_procurements?": [_LABELS],
    "_preview_deployments?": [_LABELS],
}
INSTANCE = {
    "id": str,
    "name?": str,
    "state?": str,
    "status?": str,
    "pool?": _REFERENCE,
    "sku?": _REFERENCE,
    "instance_sku?": _REFERENCE,
    "managed_by?": _REFERENCE,
    "_preview_infiniband_partition?": _REFERENCE,
}
SSH = {"hostname?": str, "port?": (int, str), "host_keys?": [{"key_type": str, "key": str}]}
ORDER_STATE = {"id": str, "state": str}
ORDER = {
    **ORDER_STATE,
    "sku?": _REFERENCE,
    "created_at?": int,
    "filled_at?": int,
    "allocation_schedule_delta": _SCHEDULE,
}
CONSTANTS = {"allocation_schedule_grid": {"time_grid": [int]}}
IMAGE = {"upload_status?": str}
LIMITS = {"data": [{"name": str, "value?": Decimal, "usage?": Decimal}]}
PREVIEW = {"type": str}
QUOTE = {
    "post_order_body": {"limit_price_dollars_per_node_hour": Decimal},
    "fee": {"percentage_bps": Decimal, "flat_dollars_per_node_hour": Decimal},
    "notices?": [{"type": str, "start_at?": int, "end_at?": int}],
}
