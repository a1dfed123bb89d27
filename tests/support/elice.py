"""A stand-in for Elice's REST API, written from what its CLI sends and never compared with the service."""

from .api_server import ApiServer, Reply
from .crusoe import error

TOKEN, ZONE = "eci-test-7Qp2Yw5", "zone-1"
CLUSTER, VM = "virtual_cluster", "virtual_machine"


class EliceApi(ApiServer):
    """A VM has `infiniband` only if its cluster was up when it started. Nothing guards against a second allocation."""

    error = staticmethod(error)

    def __init__(self):
        super().__init__()
        kinds = (CLUSTER, VM, f"{CLUSTER}_allocation", f"{VM}_allocation", "network_interface", "public_ip")
        self.tables = {kind: [] for kind in (*kinds, "instance_type")}
        self.add("instance_type", id="type-1", name="G-NHHS-640")
        self.sold_out = False
        self.env = {"MUSTER_API_URL": f"{self.url}/api", "ECI_API_TOKEN": TOKEN, "ECI_ZONE_ID": ZONE}
        self.routes += [
            ("GET", r"/api/user/(?:resource/compute|resource/network|infra)/(\w+)", self._list),
            ("POST", r"/api/user/resource/compute/(\w+)_allocation", self._start),
            ("DELETE", r"/api/user/resource/compute/(\w+)_allocation/([^/]+)", self._stop),
        ]

    def add(self, kind, **fields):
        self.tables[kind].append({"id": self.new_id("id-"), "zone_id": ZONE, **fields})
        return self.tables[kind][-1]

    def add_cluster(self, name, addresses, username="ubuntu"):
        """With a stopped VM for each name in `addresses`."""
        cluster = self.add(CLUSTER, name=name)
        for vm_name, address in addresses.items():
            fields = {"name": vm_name, "username": username, "status": "idle", "instance_type_id": "type-1"}
            vm = self.add(VM, cluster_id=cluster["id"], **fields)
            nic = self.add("network_interface", ip="192.168.0.9", attached_machine_id=vm["id"])
            self.add("public_ip", ip=address, attached_network_interface_id=nic["id"] if address else None)
        return cluster

    def allocate(self, kind, resource, status="started"):
        key = "cluster_id" if kind == CLUSTER else "machine_id"
        if kind == VM:
            cluster = self.live(CLUSTER, {"id": resource["cluster_id"]})
            resource.update(status="allocated", infiniband=[item["status"] for item in cluster] == ["started"])
        return self.add(f"{kind}_allocation", status=status, terminated=None, **{key: resource["id"]})

    def live(self, kind, resource):
        allocations = self.tables[f"{kind}_allocation"]
        return [
            allocation
            for allocation in allocations
            if resource["id"] in allocation.values() and not allocation["terminated"]
        ]

    def handle(self, request):
        if request.headers.get("authorization") != f"Bearer {TOKEN}":
            return error(401, f"Invalid token: {request.headers.get('authorization')}")
        return super().handle(request)

    def _list(self, request, kind):
        query = {key: values[0] for key, values in request.query.items()}
        skip, count = int(query.pop("skip")), int(query.pop("count"))
        found = [row for row in self.tables[kind] if all(row[k.removeprefix("filter_")] == v for k, v in query.items())]
        hidden = {"cluster_id", "infiniband"} if kind == VM else ()
        return Reply(body=[{k: v for k, v in row.items() if k not in hidden} for row in found[skip : skip + count]])

    def _start(self, request, kind):
        if request.body["zone_id"] != ZONE:
            return error(422, "No such zone")
        key = request.body["cluster_id" if kind == CLUSTER else "machine_id"]
        allocation = self.allocate(kind, next(row for row in self.tables[kind] if row["id"] == key), "queued")
        self.later(lambda: self._end(allocation) if self.sold_out else allocation.update(status="started"))
        return Reply(body={"id": allocation["id"]})

    def _stop(self, _, kind, key):
        allocation = next(item for item in self.tables[f"{kind}_allocation"] if item["id"] == key)
        members = [vm for vm in self.tables[VM] if vm["cluster_id"] == allocation.get("cluster_id")]
        if any(self.live(VM, vm) for vm in members):
            return error(409, "The cluster has running VMs")
        allocation["status"] = "terminating"
        self.later(lambda: self._end(allocation))
        return Reply(body={"id": key, "status": "terminating"})

    def _end(self, allocation):
        allocation.update(status="terminated", terminated="2026-01-02T03:04:05Z")
        for vm in self.tables[VM]:
            if vm["id"] == allocation.get("machine_id"):
                vm["status"] = "idle"
