"""A stand-in for SF Compute's REST API, written from its published shapes and never compared with the service."""

import contextlib
import itertools
import shutil

from .api_server import ApiServer, Reply

TOKEN = "sf-test-4UpxzQw7A8N"
ERROR_TYPES = {401: "authentication_error", 404: "not_found", 429: "rate_limited", 503: "service_unavailable"}


def error(status, message="It went wrong", **headers):
    body = {"error": {"type": ERROR_TYPES.get(status, "api_error"), "message": message}}
    return Reply(status, body, {name.replace("_", "-"): value for name, value in headers.items()})


class SfComputeApi(ApiServer):
    """Tests may change `partitions`, `instances` and `ssh` at will. Instances are kept in the shape of /v2."""

    def __init__(self, page_size=200):
        super().__init__()
        self.page_size = page_size
        self.partitions, self.instances, self.ssh = [], [], {}
        self._ids = itertools.count()
        self.env = {"MUSTER_API_URL": self.url, "SF_API_KEY": TOKEN, "SF_BEARER_TOKEN": ""}
        self.routes += [
            ("GET", "/preview/v2/infiniband_partitions", lambda request: self._page(request, self.partitions)),
            ("GET", "/preview/v2/infiniband_partitions/([^/]+)/instances", self._members),
            ("GET", "/v2/instances/([^/]+)/ssh", self._ssh),
        ]

    def add_partition(self, name="training", workspace="default"):
        self.partitions.append(
            {
                "object": "infiniband_partition",
                "id": f"ibpart_Ab{next(self._ids)}",
                "name": name,
                "resource_path": f"sfc:infiniband_partition:acme:{workspace}:{name}",
                "workspace": {"id": f"wksp_{workspace}", "name": workspace},
                "fabric": "europe-north1-a.fab2",
            }
        )
        return self.partitions[-1]

    def add_instance(self, name, hostname=None, port=22, host_key=None, state="running", partition=None):
        """A member of `partition`, or of the first. Without a `hostname` it has no SSH details yet."""
        partition = partition or self.partitions[0]
        instance = {
            "object": "instance",
            "id": f"inst_Cd{next(self._ids)}",
            "name": name,
            "state": state,
            "workspace": partition["workspace"],
            "pool": {"object": "pool_summary", "id": "pool_a1", "name": "training"},
            "sku": {"object": "sku", "id": "sku_a1", "alias": "h100"},
            "_preview_infiniband_partition": partition["id"],
            "tags": None,
        }
        self.instances.append(instance)
        if hostname:
            keys = [dict(zip(("key_type", "key"), host_key.split(), strict=False))] if host_key else []
            self.ssh[instance["id"]] = {"hostname": hostname, "port": port, "host_keys": keys}
        return instance

    def handle(self, request):
        if request.headers.get("authorization") != f"Bearer {TOKEN}":
            return error(401, f"Invalid credentials: {request.headers.get('authorization')}")
        return super().handle(request)

    def _page(self, request, items):
        start = int(request.query.get("starting_after", ["cursor-0"])[0].removeprefix("cursor-"))
        end = start + min(int(request.query.get("limit", [50])[0]), self.page_size)
        page = {"object": "list", "data": items[start:end], "has_more": end < len(items), "cursor": f"cursor-{end}"}
        return Reply(body=page)

    def _members(self, request, partition):
        if not any(own["id"] == partition for own in self.partitions):
            return error(404, "No such partition")
        members = [own for own in self.instances if own["_preview_infiniband_partition"] == partition]
        return self._page(request, [_preview_shape(instance) for instance in members])

    def _ssh(self, request, instance):
        return Reply(body=self.ssh[instance]) if instance in self.ssh else error(404, "SSH details are not available")


@contextlib.contextmanager
def renting(lab):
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


def _preview_shape(instance):
    renamed = {"state": "status", "sku": "instance_sku", "_preview_infiniband_partition": "infiniband_partition"}
    return {renamed.get(key, key): value for key, value in instance.items()} | {
        "workspace": instance["workspace"]["name"]
    }
