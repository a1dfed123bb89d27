"""A stand-in for a dstack server's fleet routes, written from its source and never compared with a running one."""

from .api_server import ApiServer, Reply

TOKEN = "dstack-test-9vLm7Q"


def error(status, message="It went wrong", **headers):
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return Reply(status, {"detail": [{"msg": message, "code": "error"}]}, named)


class DstackApi(ApiServer):
    error = staticmethod(error)

    def __init__(self):
        super().__init__()
        self.fleets = []
        self.env = {"DSTACK_SERVER_URL": self.url, "DSTACK_TOKEN": TOKEN, "DSTACK_PROJECT": "main"}
        self.routes += [
            ("POST", "/api/project/main/fleets/list", lambda _: Reply(body=self.fleets)),
            ("POST", "/api/project/main/fleets/delete", self._delete),
        ]

    def add_fleet(self, name, hostnames, backend="crusoe", status="idle", **configuration):
        instances = [
            {"id": self.new_id("i-"), "name": f"{name}-{number}", "instance_num": number, "hostname": hostname}
            | {"backend": backend, "status": status, "unreachable": False, "health_status": "healthy", "price": 20.0}
            | {"instance_type": {"name": "h100-80gb-sxm-ib.8x"} if hostname else None}
            for number, hostname in enumerate(hostnames)
        ]
        spec = {"configuration": {"type": "fleet", "ssh_config": None, **configuration}}
        fleet = {"id": self.new_id("f-"), "name": name, "status": "active", "spec": spec, "instances": instances}
        self.fleets.append(fleet)
        return fleet

    def handle(self, request):
        if request.headers.get("authorization") != f"Bearer {TOKEN}":
            return error(403, "Invalid token")
        return super().handle(request)

    def _delete(self, request):
        for fleet in self.fleets:
            if fleet["name"] in request.body["names"] and fleet["status"] == "active":
                for instance in (fleet, *fleet["instances"]):
                    instance["status"] = "terminating"
                self.later(lambda fleet=fleet: self.fleets.remove(fleet))
        return Reply()
