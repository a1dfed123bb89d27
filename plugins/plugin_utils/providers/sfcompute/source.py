"""Provider for `source: sfcompute`: list the instances of an InfiniBand partition."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from ....module_utils.common.errors import MusterError
from ....module_utils.common.names import listed
from ...ansible_ext.front_end import command_name
from ...ansible_ext.next_command import next_command
from ..base import CloudProvider, Listing, Machine, Resource
from ..hosts import is_host
from ..http import Api, segment
from ..request import ProvisionPlan, ProvisionRequest, TeardownPlan
from ..waiting import Waiter
from . import api as sf
from . import schemas
from .cluster import ClusterResources
from .provisioning import plan_provision
from .removal import plan_teardown

REQUESTS_AT_ONCE = 8

BOOTING = "A new instance can take 10 minutes to boot."
WITHOUT_SSH: dict[str, str] = {
    sf.InstanceState.AWAITING_ALLOCATION: (
        f"The instance awaits an allocation: buy time with {command_name('provision')} or `sf buy`."
    ),
    sf.InstanceState.FAILED: (
        f"The instance's hardware has failed: terminate it, and {command_name('provision')} creates another."
    ),
}


class SfCompute(CloudProvider):
    SERVICE = sf.SERVICE
    OPTIONS = ("partition", "workspace", "pool", "api_url")
    VARIABLES = tuple(f"provision_{name}" for name in ("nodes", "type", "duration", "max_price", "image", "ssh_keys"))
    UNREACHABLE_ADVICE = BOOTING

    def list_cluster(self) -> Listing:
        api, wanted, workspace = self._connect(), self.options["partition"], self.options["workspace"]
        visible = sf.partitions(api, workspace)
        partition = sf.find_partition(visible, wanted)
        if not partition:
            absent = sf.no_partition(visible, wanted, workspace)
            return Listing([], warnings=[f"{absent} Check `partition`, or create it: {next_command('provision')}"])
        members = sf.members(api, partition)
        live = [instance for instance in members if sf.state_of(instance) != sf.InstanceState.TERMINATED]
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            machines = list(pool.map(lambda instance: self._machine(api, instance), live))
        names = Counter(machine.name for machine in machines)
        machines = [
            machine if names[machine.name] == 1 else replace(machine, name=f"{machine.name}-{machine.instance_id}")
            for machine in machines
        ]
        warnings = []
        if ended := sorted(set(map(sf.name_of, members)) - set(names)):
            warnings.append(
                f"Terminated, and so left out of the cluster: {listed(ended)}. If you did not end them, their pool's "
                "allocation may have run out: see `sf pools list`."
            )
        if not machines:
            warnings.append(
                f"The partition {partition['name']} has no instances. Create them: {next_command('provision')}"
            )
        return Listing(machines, f"sfcompute-{partition['id']}", warnings)

    def plan_provision(self, request: ProvisionRequest, waiter: Waiter) -> ProvisionPlan:
        request = replace(request, login=request.login or self._login)
        return plan_provision(ClusterResources(self._connect(), self.options, waiter), request)

    def plan_teardown(self, waiter: Waiter) -> TeardownPlan:
        return plan_teardown(ClusterResources(self._connect(), self.options, waiter))

    @property
    def _login(self) -> str:
        return self.options["user"] or sf.LOGIN

    def _connect(self) -> Api:
        if not self.options["partition"]:
            raise MusterError("`source: sfcompute` needs `partition`, the name of the InfiniBand partition.")
        return sf.connect(self.options["api_url"])

    def _machine(self, api: Api, instance: Resource) -> Machine:
        state = sf.state_of(instance)
        details = {
            "id": instance["id"],
            "state": state,
            "pool": sf.label(instance.get("pool")),
            "sku": sf.label(instance.get("sku") or instance.get("instance_sku")),
            "tags": instance.get("tags") or {},
        }
        machine = Machine(sf.name_of(instance), user=self._login, instance_id=instance["id"], details=details)
        if state in WITHOUT_SSH:
            return replace(machine, unavailable=WITHOUT_SSH[state])
        path = f"/v2/instances/{segment(instance['id'])}/ssh"
        ssh = api.request("GET", path, schema=(schemas.SSH, None), missing_ok=True) or {}
        if not ssh.get("hostname"):
            return replace(machine, unavailable=f"The instance is {state}, but has no SSH address yet. {BOOTING}")
        keys = [f"{key['key_type']} {key['key'].strip()}" for key in ssh.get("host_keys") or ()]
        host, port = ssh["hostname"], str(ssh.get("port") or 22)
        if not is_host(host) or not port.isdecimal():
            return replace(machine, unavailable=f"SF Compute gives {host!r} and {port!r} as its host and port.")
        return replace(machine, host=host, port=int(port), host_keys=keys)
