"""Run the teardown role: warn about running jobs and unfetched checkpoints, then remove the cluster."""

import contextlib

from ansible.errors import AnsibleError

from ..module_utils.common.errors import MusterError
from ..module_utils.common.run_model import is_live
from ..plugin_utils.ansible_ext.action import CALL_TIMEOUT, Result
from ..plugin_utils.ansible_ext.next_command import next_command
from ..plugin_utils.ansible_ext.play_state import PerHost, PlayState, Shared
from ..plugin_utils.inventory.populate import GROUP
from ..plugin_utils.providers.ssh_login import write_known_hosts
from ..plugin_utils.provisioning import flow
from ..plugin_utils.provisioning.action import ProvisioningAction
from ..plugin_utils.provisioning.losses import NodeRuns, loss_warnings


class TeardownState(PlayState):
    runs = PerHost[NodeRuns]()
    host_keys_fetched = Shared[bool]()


class ActionModule(ProvisioningAction):
    state = TeardownState()
    FIRST_STEP = "list_runs"

    def step_list_runs(self) -> Result:
        """This step never fails, because a broken node is a common reason for a teardown."""
        if GROUP in self.variables["group_names"]:
            self._fetch_host_keys_once()
            try:
                self.state.runs[self.host] = self._list_runs()
            except (MusterError, AnsibleError) as error:
                self.state.runs[self.host] = NodeRuns(error=str(error))
        return {}

    def step_teardown(self) -> Result:
        settings = self.cluster_settings("teardown")
        provider = self.load_provider().provider
        waiter = self.waiter(settings, "teardown_timeout")
        plan = provider.plan_teardown(waiter)
        if plan.steps:
            for warning in loss_warnings(self.state.runs.all()):
                self.warn(warning)
        if self.confirm_plan(plan, settings, "teardown_confirm"):
            with self.on_failure_say("What is left may still cost money. Run this again to finish."):
                flow.apply_plan(plan, waiter)
            if plan.steps:
                self.say(f"The cluster is down. To bring it up again: {next_command('provision')}")
        for line in plan.final_notes:
            self.say(line)
        return {"changed": bool(plan.steps)}

    def _fetch_host_keys_once(self) -> None:
        """Write the known_hosts file that an exported inventory names. The export may come from another machine."""
        with self.state.lock():
            if self.state.has("host_keys_fetched"):
                return
            self.state.host_keys_fetched = True
            # The next step reports errors of the provider, and the login reports a missing key.
            with contextlib.suppress(MusterError, AnsibleError, OSError):
                saved = self.load_provider()
                if saved.is_exported:
                    write_known_hosts(saved.provider.list_cluster())

    def _list_runs(self) -> NodeRuns:
        home = self.home_args(self.settings("common"))
        runs = self.call("run_list", home, timeout=CALL_TIMEOUT)["runs"]
        if not runs:
            return NodeRuns()
        items = self.call("run_clean", {**home, "ended": [], "unused": False}, timeout=CALL_TIMEOUT)["items"]
        return NodeRuns(
            live=[name for name, status in runs.items() if is_live(status)],
            unfetched=[item["name"] for item in items if item["unfetched"]],
        )
