"""A stand-in for Elice's REST API, never compared with the service.

It is written from Elice's CLI and Terraform provider, and from the OpenAPI document of a reseller that passes its
requests on to Elice.
"""

import re
import time
from datetime import UTC, datetime

from .api_server import ApiServer, Reply

TOKEN, ZONE = "eci-test-7Qp2Yw5", "zone-1"
CLUSTER, VM, DISK, NIC, IP = "virtual_cluster", "virtual_machine", "block_storage", "network_interface", "public_ip"
H100, IMAGE = "G-NHHS-640", "Ubuntu 24.04 LTS (AI/GPU)"
BUCKET_WIDTH = 60
# Beside zone_id and tags: the fields that the CLI sends to create each kind, and the status in which it starts.
CREATION = {
    CLUSTER: ("name instance_type_id fabric_type", "idle"),
    VM: ("name instance_type_id pricing_id always_on dr username password on_init_script", "idle"),
    DISK: ("name size_gib pricing_id dr image_id snapshot_id", "queued"),
    NIC: ("name attached_subnet_id ip mac dr", "active"),
    IP: ("pricing_id dr ddos", "active"),
    "virtual_network": ("name network_cidr", "active"),
    "subnet": ("name attached_network_id purpose network_gw", "activated"),
}
ATTACHMENT = {
    VM: "cluster_id",
    DISK: "attached_machine_id",
    NIC: "attached_machine_id",
    IP: "attached_network_interface_id",
}
RESOURCE = r"/api/user/resource/(?:compute|network|storage)"


def error(status, message="It went wrong", code="error", detail=None, **headers):
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return Reply(status, {"code": code, "message": message, "detail": detail}, named)


def unexpected_status(key, row):
    return error(409, "unexpected status", "unexpected_status", {key: {"id": row["id"], "status": row["status"]}})


class EliceApi(ApiServer):
    """A VM has `infiniband` only if its cluster was up when it started. Names may repeat.

    The sources do not say whether a second allocation is refused. `refuses_duplicates` makes it so.
    """

    error = staticmethod(error)

    def __init__(self):
        super().__init__()
        catalogue = ("instance_type", "block_storage_image", "pricing")
        self.tables = {kind: [] for kind in (*CREATION, f"{CLUSTER}_allocation", f"{VM}_allocation", *catalogue)}
        self.add("instance_type", id="type-1", name=H100, devices=["nvidia_h100_80gb_sxm"] * 8, activated=True)
        self.add("instance_type", id="type-2", name="C-2", devices=[], activated=True)
        self.add("block_storage_image", name=IMAGE, size_gib=30, status="prepared")
        for key, name, kind, resource, price, terms in (
            ("price-reserved", H100, "vm_allocation", "type-1", "30000", "reserved"),
            ("price-vm", H100, "vm_allocation", "type-1", "43200", "ondemand"),
            ("price-disk", "Block Storage", DISK, None, "0.15", "ondemand"),
            ("price-ip", "Public IP", IP, None, "5", "ondemand"),
        ):
            fields = {"resource_kind": kind, "resource_id": resource, "price_per_hour": price, "pricing_type": terms}
            self.add("pricing", id=key, name=name, activated=True, **fields)
        self.sold_out = self.refuses_duplicates = False
        self.ignored_fields = set()  # those that a filter or a PATCH passes over in silence
        self.lists_per_bucket = None  # how often each list route answers within BUCKET_WIDTH
        self.boot = lambda vm: None
        self.address_of = lambda vm: "192.0.2.1"
        self._listed_at = {}
        self.env = {"MUSTER_API_URL": f"{self.url}/api", "ECI_API_TOKEN": TOKEN, "ECI_ZONE_ID": ZONE}
        self.routes += [
            ("GET", rf"(?:{RESOURCE}|/api/user/infra|/api/user)/(\w+)", self._list),
            ("GET", rf"{RESOURCE}/(\w+)/([^/]+)", lambda _, kind, key: Reply(body=_public(self.row(kind, key)))),
            ("POST", rf"{RESOURCE}/(\w+)_allocation", self._start),
            ("DELETE", rf"{RESOURCE}/(\w+)_allocation/([^/]+)", self._stop),
            ("POST", rf"{RESOURCE}/(\w+)", self._create),
            ("PATCH", rf"{RESOURCE}/(\w+)/([^/]+)", self._change),
            ("DELETE", rf"{RESOURCE}/(\w+)/([^/]+)", self._delete),
        ]

    def add(self, kind, **fields):
        number = int(self.new_id(""))
        created = datetime.fromtimestamp(int(time.time()) + number / 1e6, UTC).isoformat(timespec="microseconds")
        attachment = {ATTACHMENT[kind]: None} if kind in ATTACHMENT else {}
        self.tables[kind].append(
            {"id": f"id-{number}", "zone_id": ZONE, "created": created, "tags": {}} | attachment | fields
        )
        return self.tables[kind][-1]

    def row(self, kind, key):
        return next(row for row in self.tables[kind] if row["id"] == key)

    def existing(self, kind, **fields):
        rows = [row for row in self.tables[kind] if row["status"] != "deleted"]
        return [row for row in rows if fields.items() <= row.items()]

    def add_cluster(self, name, addresses, username="ubuntu"):
        """As made in the portal, with a stopped VM for each name in `addresses`."""
        cluster = self.add(CLUSTER, name=name, status="idle", instance_type_id="type-1", fabric_type="infiniband")
        subnet = self.add("subnet", name=f"{name}-subnet", status="activated", purpose=VM)
        for vm_name, address in addresses.items():
            fields = {"name": vm_name, "username": username, "status": "idle", "instance_type_id": "type-1"}
            vm = self.add(VM, cluster_id=cluster["id"], always_on=False, pricing_id="price-vm", **fields)
            attached = {"attached_machine_id": vm["id"]}
            self.add(DISK, name=f"{vm_name}-disk", size_gib=100, pricing_id="price-disk", status="prepared", **attached)
            nic = self.add(NIC, ip="192.168.0.9", status="active", attached_subnet_id=subnet["id"], **attached)
            nic_id = nic["id"] if address else None
            self.add(IP, ip=address, status="active", pricing_id="price-ip", attached_network_interface_id=nic_id)
        return cluster

    def allocate(self, kind, resource, status=None):
        """A cluster's allocation is only ever queued, assigned or terminated."""
        resource["status"] = "allocated"
        if kind == CLUSTER:
            return self.add(
                f"{kind}_allocation", status=status or "assigned", terminated=None, cluster_id=resource["id"]
            )
        cluster = self.live(CLUSTER, {"id": resource["cluster_id"]})
        resource["infiniband"] = [item["status"] for item in cluster] == ["assigned"]
        return self.add(f"{kind}_allocation", status=status or "started", terminated=None, machine_id=resource["id"])

    def live(self, kind, resource):
        key = "cluster_id" if kind == CLUSTER else "machine_id"
        return [
            row for row in self.tables[f"{kind}_allocation"] if row[key] == resource["id"] and not row["terminated"]
        ]

    def end(self, allocation):
        kind = VM if "machine_id" in allocation else CLUSTER
        resource = self.row(kind, allocation.get("machine_id") or allocation["cluster_id"])
        allocation.update(status="terminated", terminated="2026-01-02T03:04:05Z")
        resource["status"] = "idle"
        if resource.get("always_on"):
            self._due.append((time.monotonic() + 600, lambda: resource["always_on"] and self.allocate(VM, resource)))

    def handle(self, request):
        if request.headers.get("authorization") != f"Bearer {TOKEN}":
            return error(401, f"Invalid token: {request.headers.get('authorization')}")
        try:
            return super().handle(request)
        except StopIteration:
            return error(404, "not found", "not_found")

    def _list(self, request, kind):
        recent = [moment for moment in self._listed_at.get(kind, ()) if moment > time.time() - BUCKET_WIDTH]
        if self.lists_per_bucket and len(recent) >= self.lists_per_bucket:
            return error(429, "too many requests", "rate_limit", {"bucket_width": BUCKET_WIDTH})
        self._listed_at[kind] = [*recent, time.time()]
        query = {key.removeprefix("filter_"): values[0] for key, values in request.query.items()}
        skip, count = int(query.pop("skip")), int(query.pop("count"))
        wanted = {key: value for key, value in query.items() if key not in self.ignored_fields}
        found = [row for row in self.tables[kind] if wanted.items() <= row.items()]
        return Reply(body=[_public(row) for row in found[skip : skip + count]])

    def _create(self, request, kind):
        body, (fields, status) = request.body, CREATION[kind]
        if (
            body.keys() != {"zone_id", "tags", *fields.split()}
            or body["zone_id"] != ZONE
            or len(body.get("name", "")) > 64
        ):
            return error(422, "invalid request", "validation_error", {"input": body})
        if kind == VM and not _is_accepted_password(body["password"]):
            return error(422, "weak password", "validation_error")
        if "pricing_id" in body and self.row("pricing", body["pricing_id"])["resource_kind"] not in (
            kind,
            "vm_allocation",
        ):
            return error(422, "wrong pricing", "validation_error")
        addresses = {NIC: {"ip": "192.168.0.9"}, IP: {"ip": "192.0.2.1"}}
        row = self.add(kind, **body | {"status": status} | addresses.get(kind, {}))
        if kind == DISK:
            self.later(lambda: row["status"] == "queued" and row.update(status="prepared"))
        return Reply(body={"id": row["id"]})

    def _change(self, request, kind, key):
        row = self.row(kind, key)
        changes = {name: value for name, value in request.body.items() if name not in self.ignored_fields}
        if target := changes.get(ATTACHMENT[kind]):
            if row["status"] not in ("idle", "prepared", "active"):
                return unexpected_status(f"resource_{kind}", row)
            if kind == VM and self.row(CLUSTER, target)["instance_type_id"] != row["instance_type_id"]:
                return error(409, "The cluster has another instance type")
            if kind == IP:
                row["ip"] = self.address_of(self.row(VM, self.row(NIC, target)["attached_machine_id"]))
        row.update(changes)
        return Reply(body={"id": key})

    def _delete(self, _, kind, key):
        row = self.row(kind, key)
        if row["status"] in ("deleted", "allocated") or (kind != VM and row.get(ATTACHMENT.get(kind))):
            return unexpected_status(f"resource_{kind}", row)
        row["status"] = "deleted"
        return Reply(body={"id": key, "status": "deleted"})

    def _start(self, request, kind):
        if request.body["zone_id"] != ZONE:
            return error(422, "No such zone")
        resource = self.row(kind, request.body["cluster_id" if kind == CLUSTER else "machine_id"])
        if self.refuses_duplicates and resource["status"] != "idle":
            return unexpected_status(f"resource_{kind}", resource)
        if kind == CLUSTER and len(self.existing(VM, cluster_id=resource["id"])) < 2:
            return error(409, "A cluster needs two VMs")
        if kind == VM and not self.existing(DISK, attached_machine_id=resource["id"]):
            return error(409, "The VM has no disk")
        allocation = self.allocate(kind, resource, "queued")

        def place():
            if self.sold_out:
                self.end(allocation)
            elif allocation["status"] == "queued":
                allocation["status"] = "assigned" if kind == CLUSTER else "started"
                if kind == VM:
                    self.boot(resource)

        self.later(place)
        return Reply(body={"id": allocation["id"]})

    def _stop(self, _, kind, key):
        allocation = self.row(f"{kind}_allocation", key)
        if allocation["status"] in ("terminating", "terminated"):
            return unexpected_status("resource_allocation", allocation)
        if kind == VM:
            allocation["status"] = "terminating"
            self.later(lambda: self.end(allocation))
        elif any(self.live(VM, vm) for vm in self.existing(VM, cluster_id=allocation["cluster_id"])):
            return error(409, "The cluster has running VMs")
        else:
            self.end(allocation)
        return Reply(body={"id": key, "status": allocation["status"]})


def _public(row):
    return {key: value for key, value in row.items() if key not in ("infiniband", "password")}


def _is_accepted_password(password):
    """Three classes of characters, and no run such as abc or 987."""
    classes = sum(bool(re.search(pattern, password)) for pattern in ("[a-z]", "[A-Z]", "[0-9]", "[^a-zA-Z0-9]"))
    codes = [ord(character) for character in password.lower()]
    return classes >= 3 and not any(
        b - a == c - b in (1, -1) for a, b, c in zip(codes, codes[1:], codes[2:], strict=False)
    )
