"""A stand-in for a dstack server's fleet routes, written from its source and never compared with a running one."""

import time
import uuid

from .api_server import ApiServer, Reply

TOKEN = "dstack-test-9vLm7Q"
CREATED = "2026-01-02T03:04:05Z"
RESOURCES = {"cpus": 176, "memory_mib": 983040, "spot": False, "gpus": []}


def error(status, message="It went wrong", **headers):
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return Reply(status, {"detail": [{"msg": message, "code": "error"}]}, named)


class DstackApi(ApiServer):
    error = staticmethod(error)

    def __init__(self):
        super().__init__()
        self.fleets = []
        self.locked_until = 0  # the server is processing the fleets until this time
        self.env = {"DSTACK_SERVER_URL": self.url, "DSTACK_TOKEN": TOKEN, "DSTACK_PROJECT": "main"}
        self.routes += [
            ("POST", "/api/project/main/fleets/list", lambda _: Reply(body=self.fleets)),
            ("POST", "/api/project/main/fleets/delete", self._delete),
        ]

    def add_fleet(self, name, hostnames, backend="crusoe", status="idle", **configuration):
        instances = [
            {"id": self._new_uuid(), "name": f"{name}-{number}", "instance_num": number, "hostname": hostname}
            | {"backend": backend, "status": status, "unreachable": False, "health_status": "healthy", "price": 20.0}
            | {"instance_type": {"name": "h100-80gb-sxm-ib.8x", "resources": RESOURCES} if hostname else None}
            | {"project_name": "main", "created": CREATED}
            for number, hostname in enumerate(hostnames)
        ]
        spec = {"configuration": {"type": "fleet", "ssh_config": None, **configuration}, "profile": {"name": "default"}}
        fleet = {"id": self._new_uuid(), "name": name, "status": "active", "spec": spec, "instances": instances}
        fleet |= {"project_name": "main", "created_at": CREATED}
        self.fleets.append(fleet)
        return fleet

    def handle(self, request):
        if request.headers.get("authorization") != f"Bearer {TOKEN}":
            return error(403, "Invalid token")
        return super().handle(request)

    def _new_uuid(self):
        return str(uuid.UUID(int=int(self.new_id("")), version=4))

    def _delete(self, request):
        if time.time() < self.locked_until:
            return error(
                400, "Failed to delete fleets: fleet instances are being processed currently. Try again later."
            )
        for fleet in self.fleets:
            if fleet["name"] in request.body["names"] and fleet["status"] == "active":
                for instance in (fleet, *fleet["instances"]):
                    instance["status"] = "terminating"
                self.later(lambda fleet=fleet: self.fleets.remove(fleet))
        return Reply()
