"""A stand-in for Crusoe's REST API, written from its Swagger document and never compared with the service."""

import base64
import hashlib
import hmac
import time
from datetime import datetime
from urllib.parse import quote_plus

from .api_server import ApiServer, Reply

KEY_ID, SECRET = "crusoe-test-key", "c2VjcmV0Pz8_Pj4-LXRlc3Q"
A100, H100 = "a100-80gb-sxm-ib.8x", "h100-80gb-sxm-ib.8x"
TYPES = {A100: 8, H100: 8, "a100-80gb.8x": 8, "a100.1x": 1, "c1a.2x": 0}
SLICES = 8  # of one .8x VM. Capacities and quotas count slices.


def error(status, message="It went wrong", **headers):
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return Reply(status, {"code": str(status), "message": message}, named)


def _now():
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time()))


class CrusoeApi(ApiServer):
    """A new VM is listed only once its operation has ended, and its name is no guard against a second one.

    The document does not say whether names are unique. `refuses_duplicates` makes them so.
    """

    error = staticmethod(error)

    def __init__(self, page_size=200):
        super().__init__()
        self.page_size = page_size
        resources = {kind: {"count": 0} for kind in ("instances", "disks", "snapshots", "images", "vpc_networks")}
        self.projects = [
            {"id": "p1", "name": "research", "organization_id": "o1", "relation": "owner", "resources": resources}
        ]
        self.networks = [
            {"id": f"net-{place}", "name": f"ib-{place}", "location": place, "capacities": capacities}
            for place, capacities in {
                "us-west1-a": [{"slice_type": H100, "quantity": SLICES}],
                "us-east1-a": [
                    {"slice_type": H100, "quantity": 9 * SLICES},
                    {"slice_type": A100, "quantity": 4 * SLICES},
                ],
            }.items()
        ]
        self.partitions, self.vms, self.operations, self.created = [], [], [], []
        self.stock = 100  # the VMs that can really be made, whatever the networks list
        self.quotas, self.refuses_duplicates = [], False
        self._of_other_users, self._being_created = set(), {}
        self.boot = lambda body: "192.0.2.1"
        self.env = {"MUSTER_API_URL": f"{self.url}/v1", "CRUSOE_ACCESS_KEY_ID": KEY_ID, "CRUSOE_SECRET_KEY": SECRET}
        vms, partitions = "/v1/projects/p1/compute/vms", "/v1/projects/p1/networking/ib-partitions"
        self.types = []
        for name, gpus in TYPES.items():
            self.add_type(name, gpus)
        self.routes += [
            ("GET", "/v1/organizations/projects", lambda _: Reply(body={"items": self.projects})),
            ("GET", "/v1/projects/p1/networking/ib-networks", lambda _: Reply(body={"items": self.networks})),
            ("GET", partitions, lambda _: Reply(body={"items": self.partitions})),
            ("POST", partitions, lambda request: Reply(body=self.add_partition(**request.body))),
            ("DELETE", f"{partitions}/([^/]+)", self._delete_partition),
            ("GET", f"{vms}/types", lambda _: Reply(body={"items": self.types})),
            ("GET", "/v1/projects/p1/quotas", lambda _: Reply(body={"quotas": self.quotas})),
            ("GET", f"{vms}/instances", self._list),
            ("POST", f"{vms}/instances", self._create),
            ("GET", f"{vms}/instances/operations", self._list_operations),
            ("GET", f"{vms}/instances/operations/([0-9]+)", self._get_operation),
            ("PATCH", f"{vms}/instances/([^/]+)", self._change),
            ("DELETE", f"{vms}/instances/([^/]+)", self._change),
        ]

    def add_type(self, name, gpus=8):
        texts = dict.fromkeys(("description", "cpu_type", "gpu_type", "memory_type", "disk_type"), "")
        self.types.append(
            {"product_name": name, "num_gpu": gpus, "cpu_cores": 96, "memory_gb": 960, "disk_gb": 0} | texts
        )

    def add_operation(self, vm_id, own=True):
        """An operation that stays in progress until the test ends it."""
        operation = {"operation_id": str(len(self.operations)), "state": "IN_PROGRESS", "metadata": {"id": vm_id}}
        self.operations.append(operation | {"started_at": _now(), "completed_at": ""})
        if not own:
            self._of_other_users.add(operation["operation_id"])
        return self.operations[-1]

    def add_partition(self, name="training", ib_network_id="net-us-east1-a"):
        self.partitions.append({"id": self.new_id("part-"), "name": name, "ib_network_id": ib_network_id})
        return self.partitions[-1]

    def add_vm(self, name, partition, address="192.0.2.1", state="STATE_RUNNING", **more):
        public = {"address": address, "id": "ip-1", "type": "dynamic"}
        nic = {"id": "nic-1", "name": "nic0", "network": "vpc-1", "subnet": "subnet-1", "interface_type": "ethernet"}
        nic |= {"mac_address": "02:00:00:00:00:01", "external_dns_name": ""}
        nic["ips"] = [{"private_ipv4": {"address": "172.27.0.10"}, "public_ipv4": public}]
        adapter = {"type": "infiniband", "guid": "0000:0000:0000:0001"}
        for prefix in ("ib", "transport"):
            adapter |= {f"{prefix}_network_id": "net-us-east1-a", f"{prefix}_partition_id": partition}
        vm = {"id": self.new_id("vm-"), "name": name, "type": H100, "location": "us-east1-a", "state": state}
        vm |= {"project_id": "p1", "created_at": _now(), "updated_at": _now(), "maintenance_policy": "manual"}
        vm |= {"network_interfaces": [nic] if address else [], "disks": []}
        self.vms.append(vm | {"host_channel_adapters": [adapter] if partition else []} | more)
        return self.vms[-1]

    def handle(self, request):
        stamp = request.headers["x-crusoe-timestamp"]
        query = "&".join(f"{key}={quote_plus(value)}" for key in sorted(request.query) for value in request.query[key])
        text = "".join(f"{line}\n" for line in (request.path, query, request.method, stamp))
        mac = hmac.new(base64.urlsafe_b64decode(SECRET + "=="), text.encode(), hashlib.sha256).digest()
        expected = f"Bearer 1.0:{KEY_ID}:{base64.urlsafe_b64encode(mac).decode().rstrip('=')}"
        if (
            request.headers["authorization"] != expected
            or abs(datetime.fromisoformat(stamp).timestamp() - time.time()) > 300
        ):
            return error(401, "bad_credential")
        return super().handle(request)

    def _list(self, request):
        start = int(request.query.get("next_token", ["at 0,"])[0].strip("at ,"))
        end = start + self.page_size
        return Reply(
            body={"items": self.vms[start:end], "next_page_token": f"at {end}," if end < len(self.vms) else ""}
        )

    def _list_operations(self, request):
        return Reply(
            body={"items": [operation for operation in self.operations if operation["state"] in request.query["state"]]}
        )

    def _get_operation(self, _, key):
        return error(403, "unauthorized") if key in self._of_other_users else Reply(body=self.operations[int(key)])

    def _operation(self, vm_id, work):
        """`work` returns the result of a failure, or nothing."""
        operation = self.add_operation(vm_id)

        def finish():
            failure = work()
            operation.update(state="FAILED" if failure else "SUCCEEDED", result=failure or {}, completed_at=_now())

        self.later(finish)
        return Reply(body={"operation": operation})

    def _create(self, request):
        body, vm_id = request.body, self.new_id("vm-")
        [adapter] = body["host_channel_adapters"]
        partition = next((item for item in self.partitions if item["id"] == adapter["transport_partition_id"]), {})
        if partition.get("ib_network_id") != f"net-{body['location']}" or not body["ssh_public_key"].startswith("ssh-"):
            return error(400, "Invalid VM")
        if self.refuses_duplicates and body["name"] in [
            *self._being_created.values(),
            *(vm["name"] for vm in self.vms),
        ]:
            return error(400, "The name is taken")
        self._being_created[vm_id] = body["name"]

        def make():
            del self._being_created[vm_id]
            if not self.stock:
                return {"code": "out_of_stock", "message": "There is no capacity for this type"}
            self.stock -= 1
            self.created.append(body)
            self.add_vm(body["name"], partition["id"], self.boot(body), id=vm_id, type=body["type"])
            return None

        return self._operation(vm_id, make)

    def _change(self, request, key):
        vm = next((item for item in self.vms if item["id"] == key), None)
        if not vm or vm["state"] == "STATE_DELETING":
            return error(400 if vm else 404, "The VM cannot be changed")
        if request.body == {"action": "START"}:
            return self._operation(key, lambda: vm.update(state="STATE_RUNNING"))
        vm["state"] = "STATE_DELETING"
        return self._operation(key, lambda: self.vms.remove(vm))

    def _delete_partition(self, _, key):
        if any(key in adapter.values() for vm in self.vms for adapter in vm["host_channel_adapters"]):
            return error(400, "The partition is in use")
        before, self.partitions = (
            self.partitions,
            [partition for partition in self.partitions if partition["id"] != key],
        )
        return error(404) if before == self.partitions else Reply()
