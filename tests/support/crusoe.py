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


def error(status, message="It went wrong", **headers):
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return Reply(status, {"code": str(status), "message": message}, named)


class CrusoeApi(ApiServer):
    """A new VM is listed only once its operation has ended, and its name is no guard against a second one."""

    error = staticmethod(error)

    def __init__(self, page_size=200):
        super().__init__()
        self.page_size = page_size
        self.projects = [{"id": "p1", "name": "research"}]
        self.networks = [
            {"id": f"net-{place}", "name": f"ib-{place}", "location": place, "capacities": capacities}
            for place, capacities in {
                "us-west1-a": [{"slice_type": H100, "quantity": 1}],
                "us-east1-a": [{"slice_type": H100, "quantity": 9}, {"slice_type": A100, "quantity": 4}],
            }.items()
        ]
        self.partitions, self.vms, self.operations, self.created = [], [], [], []
        self.stock = 100
        self.boot = lambda body: "192.0.2.1"
        self.env = {"MUSTER_API_URL": f"{self.url}/v1", "CRUSOE_ACCESS_KEY_ID": KEY_ID, "CRUSOE_SECRET_KEY": SECRET}
        vms, partitions = "/v1/projects/p1/compute/vms", "/v1/projects/p1/networking/ib-partitions"
        types = [{"product_name": name, "num_gpu": n, "cpu_cores": 96, "memory_gb": 960} for name, n in TYPES.items()]
        self.routes += [
            ("GET", "/v1/organizations/projects", lambda _: Reply(body={"items": self.projects})),
            ("GET", "/v1/projects/p1/networking/ib-networks", lambda _: Reply(body={"items": self.networks})),
            ("GET", partitions, lambda _: Reply(body={"items": self.partitions})),
            ("POST", partitions, lambda request: Reply(body=self.add_partition(**request.body))),
            ("DELETE", f"{partitions}/([^/]+)", self._delete_partition),
            ("GET", f"{vms}/types", lambda _: Reply(body={"items": types})),
            ("GET", f"{vms}/instances", self._list),
            ("POST", f"{vms}/instances", self._create),
            ("GET", f"{vms}/instances/operations", self._list_operations),
            ("GET", f"{vms}/instances/operations/([0-9]+)", lambda _, key: Reply(body=self.operations[int(key)])),
            ("PATCH", f"{vms}/instances/([^/]+)", self._change),
            ("DELETE", f"{vms}/instances/([^/]+)", self._change),
        ]

    def add_partition(self, name="training", ib_network_id="net-us-east1-a"):
        self.partitions.append({"id": self.new_id("part-"), "name": name, "ib_network_id": ib_network_id})
        return self.partitions[-1]

    def add_vm(self, name, partition, address="192.0.2.1", state="STATE_RUNNING", **more):
        ips = [{"private_ipv4": {"address": "172.27.0.10"}, "public_ipv4": {"address": address}}]
        vm = {"id": self.new_id("vm-"), "name": name, "type": H100, "location": "us-east1-a", "state": state}
        vm |= {"network_interfaces": [{"ips": ips}] if address else [], "disks": []}
        self.vms.append(vm | {"host_channel_adapters": [{"ib_partition_id": partition}] if partition else []} | more)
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

    def _operation(self, vm_id, work):
        """`work` returns the result of a failure, or nothing."""
        operation = {"operation_id": str(len(self.operations)), "state": "IN_PROGRESS", "metadata": {"id": vm_id}}
        self.operations.append(operation)

        def finish():
            failure = work()
            operation.update(state="FAILED" if failure else "SUCCEEDED", result=failure)

        self.later(finish)
        return Reply(body={"operation": operation})

    def _create(self, request):
        body, vm_id = request.body, self.new_id("vm-")
        [adapter] = body["host_channel_adapters"]
        partition = next(item for item in self.partitions if item["id"] == adapter["transport_partition_id"])
        if partition["ib_network_id"] != f"net-{body['location']}" or not body["ssh_public_key"].startswith("ssh-"):
            return error(400, "Invalid VM")

        def make():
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
        if any({"ib_partition_id": key} in vm["host_channel_adapters"] for vm in self.vms):
            return error(400, "The partition is in use")
        before, self.partitions = (
            self.partitions,
            [partition for partition in self.partitions if partition["id"] != key],
        )
        return error(404) if before == self.partitions else Reply()
