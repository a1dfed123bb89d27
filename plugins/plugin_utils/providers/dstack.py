"""Provider for `source: dstack`: list and delete the instances of a fleet.

A fleet's spec can hold secrets, so only its SSH settings are read.
"""

import os
import shlex
from dataclasses import replace
from enum import StrEnum
from pathlib import Path

from ...module_utils.common.errors import MusterError
from ...module_utils.common.names import listed
from ..ansible_ext.front_end import command_name
from .base import CloudProvider, Listing, Machine, Resource, what_exists
from .credentials import from_environment, read_yaml, with_token
from .fleet_file import KUBERNETES
from .hosts import HOST_NAME, is_host
from .http import ApiError, segment
from .request import ProvisionPlan, ProvisionRequest, TeardownPlan
from .schema import Schema
from .waiting import Waiter, by_state

LOGINS = {
    **dict.fromkeys(("aws", "azure", "crusoe", "gcp", "jarvislabs", "lambda", "nebius", "oci"), "ubuntu"),
    **dict.fromkeys(("amddevcloud", "datacrunch", "digitalocean", "verda", "vultr"), "root"),
    "cloudrift": "riftuser",
    "hotaisle": "hotaisle",
}
SSH_FLEET = "remote"  # the backend of an SSH fleet's hosts
WITHOUT_SSH = {
    "kubernetes": KUBERNETES,
    "slurm": "dstack runs a container in a Slurm job here, with no SSH of its own. List the nodes with "
    "`source: slurm`.",
    **dict.fromkeys(
        ("cloudrift", "runpod", "vastai"),
        "dstack does not list this backend's SSH ports. Set ansible_host, ansible_port and ansible_user for the node.",
    ),
}
LOCKED = "being processed currently"  # in the 400 for a fleet that the server is working on

# The fields that Muster reads. See schema.py for the notation.
CONFIG = {"projects?": [{"name": str, "url": str, "token": (str, int)}]}
_LOGIN = {"user?": str, "port?": int, "identity_file?": str}
_SSH = {**_LOGIN, "proxy_jump?": {**_LOGIN, "hostname": str, "user": str}}
FLEET = {
    "id": str,
    "name": str,
    "status": str,
    "spec": {"configuration": {"ssh_config?": {**_SSH, "hosts?": [(str, {**_SSH, "hostname": str})]}}},
    "instances": [{"id": str, "name": str, "status": str, "hostname?": str, "backend?": str, "instance_type?": dict}],
}


class Status(StrEnum):
    """The fleet and instance states that Muster acts on. dstack may report others."""

    PENDING = "pending"
    PROVISIONING = "provisioning"
    BUSY = "busy"
    TERMINATING = "terminating"
    TERMINATED = "terminated"


STARTING = (Status.PENDING, Status.PROVISIONING)
ENDED = (Status.TERMINATING, Status.TERMINATED)

HOW_TO_CREATE = (
    "Create it with `dstack apply -f FILE`. For a Crusoe fleet whose VMs take your own key, give the file to "
    f"{command_name('provision')} instead: -i inventories/crusoe -e provision_fleet=FILE"
)


class Dstack(CloudProvider):
    SERVICE = "dstack"
    OPTIONS = ("fleet", "project", "api_url")
    LOGIN_REFUSED_ADVICE = (
        "dstack gives a cloud fleet's VMs the project's key alone, which stays on its server. Append your public key "
        "to ~/.ssh/authorized_keys on each VM (`ssh RUN-host` gets there while you are attached to a dstack run), or "
        f"make a Crusoe fleet with {command_name('provision')} and provision_fleet. For an SSH fleet, "
        "check its identity_file."
    )

    def list_cluster(self) -> Listing:
        fleet, not_found_message = self._fleet()
        if not fleet:
            return Listing([], warnings=[f"{not_found_message} {HOW_TO_CREATE}"])
        live = _live(fleet)
        ssh = fleet["spec"]["configuration"].get("ssh_config") or {}
        warnings = [] if live else [_empty(fleet)]
        if busy := [instance["name"] for instance in live if instance["status"] == Status.BUSY]:
            warnings.append(f"dstack runs jobs on {listed(busy)}, and does not know of Muster's. See `dstack ps`.")
        if unhealthy := [
            instance["name"]
            for instance in live
            if instance.get("unreachable") or instance.get("health_status") == "failure"
        ]:
            warnings.append(f"dstack finds {listed(unhealthy)} unreachable or unhealthy. See `dstack fleet`.")
        return Listing([self._machine(instance, ssh) for instance in live], f"dstack-{fleet['id']}", warnings)

    def plan_provision(self, request: ProvisionRequest, waiter: Waiter) -> ProvisionPlan:
        """Wait for the fleet's instances. dstack creates them itself."""
        fleet, not_found_message = self._fleet()
        if not fleet:
            raise MusterError(f"{not_found_message} {HOW_TO_CREATE}")
        if not (live := _live(fleet)):
            raise MusterError(_empty(fleet))
        if any(instance.get("backend") == "kubernetes" for instance in live):
            raise MusterError(KUBERNETES)
        names = [instance["name"] for instance in live]

        def starting() -> str:
            states = {instance["name"]: instance["status"] for instance in _live(self._fleet()[0])}
            if ended := [name for name in names if name not in states]:
                raise MusterError(f"dstack ended {listed(ended)} before the start. `dstack fleet` gives the reason.")
            return by_state({name: state for name, state in states.items() if state in STARTING})

        return ProvisionPlan(nodes=names, wait_until_done=lambda: waiter.until("the instances", starting))

    def plan_teardown(self, waiter: Waiter) -> TeardownPlan:
        fleet, not_found_message = self._fleet()
        if not fleet:
            return TeardownPlan(notes=[not_found_message])
        if busy := [instance["name"] for instance in _live(fleet) if instance["status"] == Status.BUSY]:
            raise MusterError(f"dstack runs jobs on {listed(busy)}. End them first with `dstack stop`.")

        def remaining() -> str:
            current = self._fleet()[0]
            states = {
                instance["name"]: instance["status"]
                for instance in current.get("instances", ())
                if instance["status"] != Status.TERMINATED
            }
            return by_state(states, len(states)) or (f"it is {current['status']}" if current else "")

        def try_to_delete() -> str | None:
            try:
                self._call("delete", {"names": [fleet["name"]]})
            except ApiError as error:
                if LOCKED not in str(error):
                    raise
                return "the server is busy with the fleet"
            return None

        def wait_until_gone() -> None:
            waiter.until("the fleet to go", remaining)

        def delete() -> None:
            waiter.until("dstack to take the deletion", try_to_delete)
            wait_until_gone()

        plan = TeardownPlan(
            leftovers=lambda: [f"The fleet {fleet['name']} is still there: {left}."] if (left := remaining()) else []
        )
        if fleet["status"] == Status.TERMINATING:
            plan.wait_until_done = wait_until_gone
        else:
            names = listed((instance["name"] for instance in _live(fleet)), len(fleet["instances"])) or "no instances"
            effect = "the hosts stay up" if fleet["spec"]["configuration"].get("ssh_config") else "their disks go too"
            plan.add(f"Delete the fleet {fleet['name']} of {self._project_label}, with {names}: {effect}", delete)
        return plan

    @property
    def _project_label(self) -> str:
        """Name the project and the server, since a variable in the environment can switch both."""
        url, __, project, __ = _credentials(self.options["project"], self.options["api_url"])
        return f"the dstack project {project} at {url}"

    def _fleet(self) -> tuple[Resource, str]:
        """Return the fleet, or {} if it does not exist, and the message to show in that case."""
        if not (wanted := self.options["fleet"]):
            raise MusterError("`source: dstack` needs `fleet`, the name of the fleet.")
        visible = [fleet for fleet in self._call("list", {}, [FLEET]) if fleet["status"] != Status.TERMINATED]
        found = next((fleet for fleet in visible if fleet["name"] == wanted), {})
        return found, f"There is no fleet {wanted} in {self._project_label}. {what_exists(visible)}"

    def _call(self, verb: str, body: Resource, schema: Schema = None) -> list[Resource]:
        url, token, project, token_origin = _credentials(self.options["project"], self.options["api_url"])
        advice = dict.fromkeys(
            (401, 403), f"Check the token in {token_origin}, and that its user belongs to {project}."
        )
        api = with_token(self.SERVICE, url, token, token_origin, advice)
        path = f"/api/project/{segment(project)}/fleets/{verb}"
        return api.request("POST", path, body=body, schema=schema, idempotent=True)

    def _machine(self, instance: Resource, ssh: Resource) -> Machine:
        host, backend, state = instance.get("hostname"), instance.get("backend"), instance["status"]
        details = {
            "id": instance["id"],
            "state": state,
            "backend": backend,
            "type": (instance.get("instance_type") or {}).get("name"),
            "price": instance.get("price"),
        }
        entries = [entry for entry in ssh.get("hosts") or () if isinstance(entry, dict) and entry["hostname"] == host]
        login = ssh | {key: value for entry in entries[:1] for key, value in entry.items() if value}
        user = self.options["user"] or login.get("user") or LOGINS.get(str(backend))
        machine = Machine(instance["name"], user=user, instance_id=instance["id"], details=details)
        if backend in WITHOUT_SSH:
            return replace(machine, unavailable=WITHOUT_SSH[backend])
        if state in STARTING or not host or not is_host(host):
            return replace(machine, unavailable=f"The instance is {state}, and has no address yet. Wait for dstack.")
        if not user and backend != SSH_FLEET:
            return replace(
                machine,
                unavailable=f"Muster knows no login for dstack's backend {backend}. If its machines take SSH "
                "on port 22, "
                "set `user` in the inventory.",
            )
        ssh_args = _identity(login)
        if jump := login.get("proxy_jump"):
            if not (is_host(jump["hostname"]) and HOST_NAME.fullmatch(jump["user"])):
                return replace(machine, unavailable="The fleet's proxy_jump is not a plain user and host.")
            command = ["ssh", *_identity(jump), "-p", str(jump.get("port") or 22), "-l", jump["user"]]
            ssh_args += ["-o", f"ProxyCommand={shlex.join(command).replace('%', '%%')} -W '[%h]:%p' {jump['hostname']}"]
        return replace(machine, host=host, port=login.get("port") or None, ssh_args=ssh_args)


def _credentials(project: str | None, api_url: str | None) -> tuple[str, str, str, str]:
    """Return the server's URL, the token, the project, and where the token came from."""
    url, token = api_url or from_environment("DSTACK_SERVER_URL"), from_environment("DSTACK_TOKEN")
    project = project or from_environment("DSTACK_PROJECT")
    if url and token and project:
        return url, token, project, "DSTACK_TOKEN"
    path = Path.home() / ".dstack" / "config.yml"
    projects = read_yaml(path, CONFIG).get("projects") or ()
    saved = next((entry for entry in projects if (entry["name"] == project if project else entry.get("default"))), None)
    if not saved:
        raise MusterError(
            f"{path} has no {f'project {project}' if project else 'default project'}. Add it with `dstack project "
            "add`, set `project` in the inventory, or export DSTACK_SERVER_URL, DSTACK_TOKEN and DSTACK_PROJECT."
        )
    if token:  # an exported token belongs to the exported server
        return url or saved["url"], token, saved["name"], "DSTACK_TOKEN"
    return api_url or saved["url"], saved["token"], saved["name"], str(path)


def _live(fleet: Resource) -> list[Resource]:
    return [instance for instance in fleet.get("instances", ()) if instance["status"] not in ENDED]


def _empty(fleet: Resource) -> str:
    if fleet["spec"]["configuration"].get("backends") == ["kubernetes"]:
        return KUBERNETES
    return (
        f"The fleet {fleet['name']} is {fleet['status']} and has no instances. With a range that starts at 0, dstack "
        "makes them only for its own runs: give the fleet a fixed number of `nodes`."
    )


def _identity(login: Resource) -> list[str]:
    """Return ssh's `-i` option if the key exists here. The fleet may have been applied on another machine."""
    path = Path(os.path.expanduser(login.get("identity_file") or ""))
    return ["-i", str(path.absolute())] if path.is_file() else []
