"""Run the teardown role: warn about running jobs and unfetched checkpoints, then remove the cluster."""

from typing import NamedTuple

from ansible.errors import AnsibleError

from ..module_utils.common.errors import MusterError
from ..module_utils.common.run_model import is_live
from ..plugin_utils.ansible_ext import desk
from ..plugin_utils.ansible_ext.action import CALL_TIMEOUT, Result
from ..plugin_utils.ansible_ext.next_command import next_command
from ..plugin_utils.inventory.populate import GROUP
from ..plugin_utils.provisioning import flow
from ..plugin_utils.provisioning.action import ProvisioningAction
from ..plugin_utils.provisioning.sources import the_rental
from ..plugin_utils.text.names import listed, natural_key


class AtStake(NamedTuple):
    live: list[str]
    unfetched: list[str]
    unknown: str | None = None  # why the node could not say


class ActionModule(ProvisioningAction):
    def step_look(self) -> Result:
        """Never fails: a broken node is a common reason for a teardown."""
        if GROUP in self.variables["group_names"]:
            try:
                found = self._at_stake()
            except (MusterError, AnsibleError) as error:
                found = AtStake([], [], str(error))
            desk.put("at stake", tuple(found), self.host)
        return {}

    def step_teardown(self) -> Result:
        hosts = sorted(self.hosts, key=natural_key)
        settings, provider = self.cluster_settings("teardown"), the_rental()
        waiter = self.waiter(settings, "teardown_timeout")
        plan = provider.plan_teardown(waiter)
        if plan.steps:
            self._warn_of_losses(hosts)
        if self.confirm_plan(plan, settings, "teardown_confirm"):
            try:
                flow.apply_plan(plan, waiter)
            except MusterError as error:
                raise MusterError(f"{error}\nWhat is left may still cost money. Run this again to finish.") from None
            if plan.steps:
                self.say(f"The cluster is down. To bring it up again: {next_command('provision')}")
        for line in plan.final_notes:
            self.say(line)
        return {"changed": bool(plan.steps)}

    def _at_stake(self) -> AtStake:
        home = self.home_args(self.settings("common"))
        runs = self.call("run_list", home, timeout=CALL_TIMEOUT)["runs"]
        if not runs:
            return AtStake([], [])
        items = self.call("run_clean", {**home, "ended": [], "unused": False}, timeout=CALL_TIMEOUT)["items"]
        live = [name for name, view in runs.items() if is_live(view)]
        return AtStake(live, [item["name"] for item in items if item["unfetched"]])

    def _warn_of_losses(self, hosts: list[str]) -> None:
        found = {host: AtStake(*desk.get("at stake", host)) for host in hosts if desk.path("at stake", host).exists()}
        for name in sorted({name for each in found.values() for name in each.live}):
            stop = next_command("stop", "-e", f"launch_name={name}")
            self.warn(f"{name} is still running, and will end without saving. To stop it first: {stop}")
        for name in sorted({name for each in found.values() for name in each.unfetched}):
            fetch = next_command("fetch", "-e", f"launch_name={name}")
            self.warn(f"The newest checkpoint of {name} was never fetched. To keep it: {fetch}")
        if silent := [host for host, each in found.items() if each.unknown]:
            why = found[silent[0]].unknown
            self.warn(f"{listed(silent)} could not be asked for checkpoints that were never fetched: {why}")
