"""The steps of the health role: probe the nodes, test their neighbours, and judge the facts."""

import time
from dataclasses import replace
from typing import Any, NamedTuple

from ansible.errors import AnsibleError

from ..module_utils.common.errors import MusterError
from ..module_utils.preflight.node_data import NodeHealthData
from ..module_utils.topology.overrides import read_overrides
from ..module_utils.topology.placement import HOST_VARIABLES
from ..plugin_utils.ansible_ext.action import NodeAction, Result
from ..plugin_utils.ansible_ext.play_state import PerHost, PlayState, Shared
from ..plugin_utils.checks import health
from ..plugin_utils.checks.options import read_health_options
from ..plugin_utils.checks.reach import neighbours_of
from ..plugin_utils.config.settings import Settings, read_settings
from ..plugin_utils.config.typos import check_spelling
from ..plugin_utils.reports import history
from ..plugin_utils.reports.publish import publish, report_folder, writing

SWEEP_CHECKS = {"ib_hosts_seen", "ib_switch_links"}
MAX_REASON_LENGTH = 500


class ReachTest(NamedTuple):
    address: str
    neighbours: dict[str, str]  # their addresses, by name


class HealthState(PlayState):
    data = PerHost[NodeHealthData]()
    errors = PerHost[str]()  # why a node has no data
    reach_tests = PerHost[ReachTest]()
    paired = Shared[bool]()


class ActionModule(NodeAction):
    state = HealthState()
    FIRST_STEP = "join"  # a step of its own, since `read` chooses neighbours among all members

    def step_choose(self) -> Result:
        check_spelling("health", self.variables)
        read_health_options(self._health_settings())
        self.state.paired = False
        return {}

    def step_read(self) -> Result:
        """A node that cannot be read is a finding, so this step fails only for a bad variable."""
        settings, hosts = self._health_settings(), self.hosts
        options = read_health_options(settings)
        given = self.given(HOST_VARIABLES)
        read_overrides(self.host, given)
        address = self._address(self.host) if "fabric_reach" in options.checks else None
        nearby = neighbours_of(hosts.index(self.host), hosts) if address else []
        neighbours = {peer: other for peer in nearby if (other := self._address(peer))}
        args = {
            **self.home_args(settings),
            "deep": True,
            # One sweep covers the whole fabric. The second is in case the first node is the bad one.
            "sweep": bool(SWEEP_CHECKS & options.checks) and self.host in (hosts[0], hosts[-1]),
            "address": address,
            "neighbours": list(neighbours.values()),
        }
        sent = time.time()
        try:
            answer = self._probe(settings, args)
            asked, errors = (sent, time.time()), dict(zip(neighbours, answer.get("neighbours", ()), strict=True))
            self.state.data[self.host] = NodeHealthData(
                answer["facts"], answer["deep"], given, options, asked, address, errors
            )
        except MusterError as error:
            self.state.errors[self.host] = _reason(error)
            self.state.data.discard(self.host)
        return {}

    def step_pair(self) -> Result:
        """Give each node its neighbours, unless the first call has already tried them all."""
        wanted = {name: data for name, data in self.state.data.all().items() if "fabric_reach" in data.options.checks}
        nodes, unplaced = health.place(wanted)
        if len(nodes) > 1 and not unplaced and not all(data.address for data in wanted.values()):
            for index, node in enumerate(nodes):
                neighbours = {peer.name: peer.fabric_address for peer in neighbours_of(index, nodes)}
                self.state.reach_tests[node.name] = ReachTest(node.fabric_address, neighbours)
        self.state.paired = True
        return {}

    def step_reach(self) -> Result:
        if not (test := self.state.reach_tests.get(self.host)):
            return {}
        address, neighbours = test
        data = self.state.data[self.host]
        try:
            args = {"address": address, "neighbours": list(neighbours.values())}
            errors = self._probe(self.settings("health"), args)["neighbours"]
            self.state.data[self.host] = replace(
                data, address=address, neighbours=dict(zip(neighbours, errors, strict=True))
            )
        except MusterError as error:
            self.state.errors[self.host] = _reason(error)
            self.state.data.discard(self.host)
        return {}

    def step_report(self) -> Result:
        if self.settings("health")["health_second_call"] and not self.state.paired:
            self.warn("health_second_call has no effect in the inventory. Give it with -e, or in the play's vars.")
        errors = self.state.errors.all()
        errors |= dict.fromkeys(self.failed_hosts, "it left the play at an earlier error, which is shown above")
        folder = report_folder(self, "health")
        with writing():
            earlier = history.load(folder)
            cluster = health.build_cluster(self.state.data.all(), earlier)
            findings = health.run_health_checks(cluster, errors)
            if (records := health.history_of(cluster)) and not self.check_mode:
                history.save(folder, earlier | records)
        if not self.check_mode and any(node.rails and not node.health_data.earlier for node in cluster.nodes):
            self.say("The ports' error counters are recorded, and the next report will judge their growth.")
        return publish(self, "health", findings)

    def _health_settings(self) -> Settings:
        site = read_settings(("launch",), self.given(["muster_env"]), lambda value: value)
        return self.settings("common", "health") | {"muster_env": site["muster_env"]}

    def _address(self, host: str) -> str | None:
        """The host's fabric_address from the inventory. An invalid one is refused by that host's own step."""
        try:
            overrides = read_overrides(host, {"fabric_address": self.variables["hostvars"][host].get("fabric_address")})
        except (MusterError, AnsibleError):
            return None
        return str(overrides.fabric_address) if overrides.fabric_address else None

    def _probe(self, settings: Settings, args: dict[str, Any]) -> Result:
        timeout = settings["health_timeout"]
        return self.call("probe", {"timeout": timeout, **args}, timeout=5 * timeout + 30)


def _reason(error: MusterError) -> str:
    """The error on one line. A long one keeps its end, where a traceback says what happened."""
    return " ".join(str(error).split())[-MAX_REASON_LENGTH:]
