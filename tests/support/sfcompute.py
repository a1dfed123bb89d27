"""A stand-in for SF Compute's REST API, written from its published shapes and never compared with the service."""

import base64
import contextlib
import itertools
import re
import shutil
import time
from decimal import Decimal
from urllib.parse import unquote

from .api_server import ApiServer, Reply

TOKEN = "sf-test-4UpxzQw7A8N"
HOUR = 3600
PARTITION = "_preview_infiniband_partition"
FABRIC = "europe-north1-a.fab2"
IMAGE = "ubuntu-24.04-cuda-13.2"
ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "payment_required",
    403: "forbidden",
    404: "not_found",
    409: "conflict",
    422: "unprocessable_entity",
    429: "rate_limited",
    503: "service_unavailable",
}
CURSORS = {
    "/v2/instances": "instc",
    "/v2/orders": "ordrc",
    "/v2/pools": "poolc",
    "/preview/v2/infiniband_partitions": "ibpc",
}
ORDER_FIELDS = {"pool", "side", "sku", "allow_standing", "allow_partial", "allocation_schedule_delta"}
PRICE = "limit_price_dollars_per_node_hour"


def error(status, message="It went wrong", **headers):
    body = {"error": {"type": ERROR_TYPES.get(status, "api_error"), "message": message}}
    return Reply(status, body, {name.replace("_", "-"): value for name, value in headers.items()})


def invalid(field, message):
    reply = error(422, "Validation failed")
    reply.body["error"]["details"] = [{"code": "invalid", "field": field, "message": message}]
    return reply


class SfComputeApi(ApiServer):
    """Tests may change the lists, `ssh` and the market's terms at will. Instances are kept in the shape of /v2."""

    error = staticmethod(error)

    def __init__(self, page_size=200):
        super().__init__()
        self.page_size = page_size
        self.workspaces = [{"object": "workspace", "id": "wksp_default", "name": "default"}]
        self.skus = [
            {"object": "sku", "id": "sku_cpu", "alias": "cpu", "infiniband_fabric": None},
            {"object": "sku", "id": "sku_a1", "alias": "h100", "infiniband_fabric": FABRIC},
        ]
        self.images, self.notices, self.max_instances = [], [], 100
        self.add_image(IMAGE)
        self.grid_hours = range(1, 49)  # the full hours from now at which an order may start or end
        self.dearest_seller = 0  # how far above the quoted, blended price an order's limit must be to fill
        self.partitions, self.pools, self.orders, self.instances, self.ssh = [], [], [], [], {}
        self.price, self.fee = Decimal("18.00"), {"flat_dollars_per_node_hour": "0.200000", "percentage_bps": 100}
        self.balance, self.sold_out, self.order_outcome = Decimal(10_000), False, "filled"
        self.boot = lambda instance, script: {"hostname": "192.0.2.1", "port": 22, "host_keys": []}
        self._held, self._keys, self._scripts, self._deleted = {}, {}, {}, []
        self.env = {"MUSTER_API_URL": self.url, "SF_API_KEY": TOKEN, "SF_BEARER_TOKEN": ""}
        partitions = "/preview/v2/infiniband_partitions"
        self.routes += [
            ("GET", "/v2/(workspaces|skus|instances|orders)", lambda r, kind: self._page(r, getattr(self, kind))),
            ("GET", partitions, lambda request: self._page(request, self.partitions)),
            ("POST", partitions, self._create_partition),
            ("GET", f"{partitions}/([^/]+)/instances", self._members),
            ("DELETE", f"{partitions}/([^/]+)", self._delete_partition),
            ("GET", "/v2/pools", lambda request: self._page(request, list(map(self._with_schedule, self.pools)))),
            ("GET", "/v2/pools/([^/]+)", lambda _, key: Reply(body=self._with_schedule(_find(self.pools, key)))),
            ("POST", "/v2/pools", self._create_pool),
            ("GET", "/preview/v2/platform_constants", self._constants),
            ("GET", "/preview/v2/limits", self._limits),
            ("GET", "/v2/images/([^/]+)", lambda _, key: Reply(body=_find(self.images, unquote(key)))),
            ("POST", "/preview/v2/order_preview", self._preview),
            ("POST", "/v2/orders", self._order),
            ("GET", "/v2/orders/([^/]+)", lambda _, key: Reply(body=_find(self.orders, key))),
            ("POST", "/v2/instances", self._create_instance),
            ("GET", "/v2/instances/([^/]+)/ssh", self._ssh),
            ("POST", "/v2/instances/([^/]+)/terminate", self._terminate),
            ("DELETE", "/v2/instances/([^/]+)", self._delete_instance),
        ]

    def add_image(self, name, owner="sfcompute:public", upload_status="completed"):
        image = _resource("image", self.new_id("image_"), name, {"id": "wksp_images", "name": owner.split(":")[1]})
        image |= {"resource_path": f"sfc:image:{owner}:{name}", "is_public": owner == "sfcompute:public"}
        self.images.append(image | {"upload_status": upload_status})
        return self.images[-1]

    def add_partition(self, name="training", workspace="default", fabric=FABRIC):
        workspace = {"id": f"wksp_{workspace}", "name": workspace}
        partition = _resource("infiniband_partition", self.new_id("ibpart_Ab"), name, workspace)
        self.partitions.append(partition | {"fabric": fabric, "region": "europe-north1", "availability_zone": "a"})
        return self.partitions[-1]

    def add_pool(self, name="training", nodes=0, hours=0):
        """It holds so many nodes from now until the first full hour that is `hours` away."""
        self.pools.append(_resource("pool", self.new_id("pool_"), name, self.workspaces[0]))
        span = {"start_at": 0, "end_at": (int(time.time()) // HOUR + hours + 1) * HOUR, "node_count": nodes}
        self._held[self.pools[-1]["id"]] = [span] if nodes else []
        return self.pools[-1]

    def add_instance(self, name, hostname=None, port=22, host_key=None, state="running", partition=None, pool=None):
        """A member of `partition`, or of the first. Without a `hostname` it has no SSH details yet."""
        partition = partition or self.partitions[0]
        pool = pool or {"id": "pool_a1", "name": "training"}
        instance = _resource("instance", self.new_id("inst_Cd"), name, partition["workspace"]) | {
            "state": state,
            "pool": _summary("pool", pool),
            "sku": {"object": "sku", "id": "sku_a1", "alias": "h100"},
            "image": _summary("image", self.images[0]),
            "cloud_init_user_data_used": True,
            "_preview_updated_at": int(time.time()),
            PARTITION: partition["id"],
            "tags": None,
        }
        self.instances.append(instance)
        if hostname:
            self.ssh[instance["id"]] = ssh_details(hostname, port, host_key)
        return instance

    def nodes_held(self, pool, at):
        return sum(span["node_count"] for span in self._held.get(pool, ()) if span["start_at"] <= at < span["end_at"])

    def handle(self, request):
        if request.headers.get("authorization") != f"Bearer {TOKEN}":
            return error(401, f"Invalid credentials: {request.headers.get('authorization')}")
        try:
            return super().handle(request)
        except StopIteration:
            return error(404, "No such resource")

    def _page(self, request, items):
        for key in {"workspace", "pool"} & request.query.keys():
            items = [item for item in items if item[key]["id"] in request.query[key]]
        start = int(request.query.get("starting_after", ["_0"])[0].rpartition("_")[2])
        end = start + min(int(request.query.get("limit", [50])[0]), self.page_size)
        cursor = f"{CURSORS.get(request.path, 'nodec')}_{end}"
        return Reply(body={"object": "list", "data": items[start:end], "has_more": end < len(items), "cursor": cursor})

    def _create_partition(self, request):
        name, workspace = request.body["name"], _find(self.workspaces, request.body["workspace"])
        if any((item["name"], item["workspace"]["id"]) == (name, workspace["id"]) for item in self.partitions):
            return error(409, "The name is taken")
        return Reply(201, self.add_partition(name, workspace["name"], request.body["fabric"]))

    def _members(self, request, partition):
        _find(self.partitions, partition)
        return self._page(request, list(map(_preview_shape, self._attached(partition))))

    def _attached(self, partition):
        return [instance for instance in self.instances + self._deleted if instance[PARTITION] == partition]

    def _delete_partition(self, _, key):
        partition = _find(self.partitions, key)
        if partition["name"] == "default" or self._attached(key):
            return error(422, "Instances are attached")
        self.partitions.remove(partition)
        return Reply(204)

    def _create_pool(self, request):
        _find(self.workspaces, request.body["workspace"])
        if any(pool["name"] == request.body["name"] for pool in self.pools):
            return error(400, "The name is taken")
        return Reply(201, self._with_schedule(self.add_pool(request.body["name"])))

    def _with_schedule(self, pool):
        now = int(time.time()) // 60 * 60
        edges = sorted({max(now, span[key]) for span in self._held[pool["id"]] for key in ("start_at", "end_at")})
        total = [
            {"start_at": start, "end_at": end, "node_count": self.nodes_held(pool["id"], start)}
            for start, end in itertools.zip_longest(edges, edges[1:])
        ]
        return pool | {"allocation_schedule": {"total": total, "by_sku": {"sku_a1": total} if total else {}}}

    def _grid(self):
        return [(int(time.time()) // HOUR + hours) * HOUR for hours in self.grid_hours]

    def _constants(self, _):
        constants = {"object": "platform_constants", "compute_limit_offset_price_ceiling_dollars_per_node_hour": None}
        return Reply(body=constants | {"allocation_schedule_grid": {"time_grid": self._grid()}})

    def _limits(self, _):
        limit = {"object": "limit", "name": "max_instances", "scope": {}}
        limit |= {"value": str(self.max_instances), "usage": str(len(self.instances))}
        return Reply(body={"object": "list", "has_more": False, "data": [limit]})

    def _on_the_grid(self, start, end):
        return end in self._grid() and (start in self._grid() or (start % 60 == 0 and abs(time.time() - start) < 120))

    def _preview(self, request):
        start = request.body["start_at"]
        span = {"start_at": start, "end_at": start + request.body["duration_seconds"]}
        if not self._on_the_grid(*span.values()):
            return error(422, "Not on the grid")
        if self.sold_out or request.body["requirements"] != {"instance_sku": ["sku_a1"]}:
            return Reply(body={"type": "unavailable", "reason": "no_availability"})
        body = {"pool": "pool_placeholder", "side": "buy", "instance_sku": "isku_a1", PRICE: f"{self.price:.6f}"}
        body["allocation_schedule_delta"] = [span | {"node_count": request.body["node_count"]}]
        return Reply(body={"type": "quoted", "post_order_body": body, "fee": self.fee, "notices": self.notices})

    def _order(self, request):
        body, key = request.body, request.headers.get("idempotency-key")
        if key in self._keys:
            return Reply(201, self._keys[key][1]) if self._keys[key][0] == body else error(409, "The key was used")
        spans = body["allocation_schedule_delta"]
        if body.keys() != ORDER_FIELDS | {PRICE} or not re.fullmatch(r"\d+\.\d+", body[PRICE]):
            return error(422, "Invalid order")
        if len(spans) != 1:
            return invalid("allocation_schedule_delta", "Must be a single time range")
        if not all(self._on_the_grid(span["start_at"], span["end_at"]) for span in spans):
            return error(422, "Not on the grid")
        hours = Decimal(sum((span["end_at"] - span["start_at"]) * span["node_count"] for span in spans)) / HOUR
        rate = self.price * (10_000 + self.fee["percentage_bps"]) / 10_000
        cost = hours * (rate + Decimal(self.fee["flat_dollars_per_node_hour"]))
        if cost > self.balance:
            return error(402, "Insufficient balance")
        order = body | {"id": self.new_id("ordr_"), "state": "pending", "created_at": int(time.time())}
        pool = _find(self.pools, body["pool"])
        order |= {"object": "order", "pool": _summary("pool", pool), "workspace": pool["workspace"]}
        order |= {"sku": _find(self.skus, body["sku"]), "filled_allocation_schedule_delta": []}
        order["allocation_schedule_delta"] = [
            *spans,
            {"start_at": spans[-1]["end_at"], "end_at": None, "node_count": 0},
        ]
        self.orders.append(order)
        if key:
            self._keys[key] = body, order

        def match():
            fills = Decimal(body[PRICE]) >= self.price + self.dearest_seller
            order["state"] = self.order_outcome if fills else "cancelled"
            if order["state"] == "filled":
                order.update(
                    filled_at=int(time.time()), filled_allocation_schedule_delta=order["allocation_schedule_delta"]
                )
                self.balance -= cost
                self.later(deliver)

        def deliver():
            self._held[body["pool"]].extend(spans)
            self.later(self._allocate)

        self.later(match)
        return Reply(201, order)

    def _create_instance(self, request):
        body = request.body
        pool, partition = _find(self.pools, body["pool"]), _find(self.partitions, body[PARTITION])
        if any(item["name"] == body["name"] for item in self.instances):
            return error(409, "The name is taken")
        if _find(self.skus, body["sku"])["infiniband_fabric"] != partition["fabric"]:
            return invalid("sku", "The SKU is on another fabric")
        usable = [image for image in self.images if image["upload_status"] == "completed"]
        if not any(body["image"] in (image["id"], image["resource_path"]) for image in usable):
            return invalid("image", "Not the id or path of a usable image")
        if len(self.instances) >= self.max_instances:
            return error(422, "The account holds as many instances as its limit allows")
        instance = self.add_instance(body["name"], state="awaiting_allocation", partition=partition, pool=pool)
        self._scripts[instance["id"]] = base64.b64decode(body["cloud_init_user_data"], validate=True).decode()
        self.later(self._allocate)
        return Reply(201, instance)

    def _allocate(self):
        """Start waiting instances, as far as their pools have nodes."""
        for instance in self.instances:
            if instance["state"] != "awaiting_allocation" or instance["id"] not in self._scripts:
                continue
            running = [
                item for item in self.instances if (item["state"], item["pool"]) == ("running", instance["pool"])
            ]
            if len(running) < self.nodes_held(instance["pool"]["id"], time.time()):
                instance["state"] = "running"
                self.later(lambda own=instance: self.ssh.update({own["id"]: self.boot(own, self._scripts[own["id"]])}))

    def _ssh(self, request, instance):
        return Reply(body=self.ssh[instance]) if instance in self.ssh else error(404, "SSH details are not available")

    def _terminate(self, _, key):
        instance = _find([item for item in self.instances if item["state"] != "terminated"], key)
        instance["state"] = "terminated"
        self.ssh.pop(key, None)
        self.later(lambda: instance.update({PARTITION: None}))
        return Reply(body=instance)

    def _delete_instance(self, _, key):
        instance = _find(self.instances, key)
        if instance["state"] != "terminated":
            return error(409, "Terminate it first")
        self.instances.remove(instance)
        self._deleted.append(instance)
        return Reply(204)


def ssh_details(hostname, port=22, host_key=None):
    keys = [dict(zip(("key_type", "key"), host_key.split(), strict=False))] if host_key else []
    return {"hostname": hostname, "port": port, "host_keys": keys}


@contextlib.contextmanager
def serving_lab(lab):
    """The lab's hosts as the partition `training`. Pass the result's `env` to commands that use inventories/cloud."""
    (lab.home / ".ssh").mkdir(exist_ok=True)
    shutil.copy(lab.identity, lab.home / ".ssh" / "id_ed25519")
    with lab.controller_network():
        api = SfComputeApi()
    api.add_partition()
    for host in lab.hosts:
        api.add_instance(host.name, host.address, host_key=host.host_key)
    with api:
        yield api


def _find(items, key):
    return next(item for item in items if key in (item["id"], item.get("resource_path")))


def _summary(kind, resource):
    return {"object": f"{kind}_summary", "id": resource["id"], "name": resource["name"]}


def _resource(kind, key, name, workspace):
    path = f"sfc:{kind}:acme:{workspace['name']}:{name}"
    resource = {"object": kind, "id": key, "name": name, "resource_path": path, "created_at": int(time.time())}
    return resource | {"workspace": _summary("workspace", workspace)}


def _preview_shape(instance):
    renamed = {
        "state": "status",
        "sku": "instance_sku",
        PARTITION: "infiniband_partition",
        "_preview_updated_at": "updated_at",
    }
    shape = {renamed.get(key, key): value for key, value in instance.items()}
    shape["instance_sku"] = instance["sku"] | {"object": "instance_sku", "id": f"i{instance['sku']['id']}"}
    workspace = {
        "owner": "acme",
        "workspace": instance["workspace"]["name"],
        "workspace_id": instance["workspace"]["id"],
    }
    return shape | workspace | {"capacity": instance["pool"]}
