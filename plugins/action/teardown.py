"""Run the teardown role: warn about running jobs and unfetched checkpoints, then remove the cluster.

train_and_teardown.yml uses the steps that ask before a job and remove the cluster after it.
"""

import contextlib

from ansible.errors import AnsibleError

from ..module_utils.common.errors import MusterError
from ..module_utils.common.names import listed
from ..module_utils.common.run_model import RunState, is_live
from ..plugin_utils.ansible_ext.action import CALL_TIMEOUT, AlreadyReported, Result
from ..plugin_utils.ansible_ext.front_end import report_outcome
from ..plugin_utils.ansible_ext.next_command import next_command
from ..plugin_utils.ansible_ext.play_state import PerHost, PlayState, Shared
from ..plugin_utils.config.settings import Settings
from ..plugin_utils.config.typos import check_spelling
from ..plugin_utils.inventory.populate import GROUP
from ..plugin_utils.providers.request import TeardownPlan
from ..plugin_utils.providers.ssh_login import write_known_hosts
from ..plugin_utils.providers.waiting import Waiter
from ..plugin_utils.provisioning import flow
from ..plugin_utils.provisioning.action import ProvisioningAction
from ..plugin_utils.provisioning.after_job import reason_to_keep
from ..plugin_utils.provisioning.losses import NodeRuns, loss_warnings
from ..plugin_utils.runs.fetching import fetch_paths


class TeardownState(PlayState):
    runs = PerHost[NodeRuns]()
    host_keys_fetched = Shared[bool]()
    accepted = Shared[set[str]]()  # the other runs that the user was warned of before the job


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
        self.say_if_interrupted(_not_finished())  # before the plan, which may have to wait for the API
        plan, waiter = self._plan(settings)
        if plan.steps:
            for warning in loss_warnings(self.state.runs.all()):
                self.warn(warning)
        if self.confirm_plan(plan, settings, "teardown_confirm"):
            with self.on_failure_say("What is left may still cost money. Run this again to finish."):
                self._apply(plan, waiter)
        else:
            for line in plan.final_notes:
                self.say(line)
        return {"changed": bool(plan.steps)}

    def step_ask_before_job(self) -> Result:
        """Refuse now all that can be foreseen, since nobody may be there when the job ends."""
        if self.settings("launch")["launch_detach"]:
            raise MusterError(
                "launch_detach is set, but the cluster can be removed only by a controller that waits for the job. "
                "The provider's credentials stay off the nodes. To leave this unattended, run it in tmux."
            )
        check_spelling("fetch", self.variables)
        paths = fetch_paths(self.settings("fetch"))
        settings, nodes = self.cluster_settings("teardown"), self.state.runs.all()
        plan = self._plan(settings)[0]
        self.state.accepted = {name for runs in nodes.values() for name in (*runs.live, *runs.unfetched)}
        for warning in loss_warnings(nodes, later=True):
            self.warn(warning)
        more = f", and {listed(paths)}" if paths else ""
        self.say(
            "When the job has ended, in any way, Muster fetches its newest save, or without launch_checkpoint_dir its "
            f"working folder{more}. Then it removes the cluster, with all other files."
        )
        self.confirm_plan(plan, settings, "teardown_confirm")
        report_outcome(still_up=_still_up())
        return {}

    def step_list_runs_again(self) -> Result:
        return self.step_list_runs()

    def step_teardown_after_job(self) -> Result:
        record = self.variable("launch_result")
        if self.check_mode:
            if not self.variables.get("ansible_failed_result"):
                return {}
            raise AlreadyReported("The job would not start.")
        if reason := reason_to_keep(record, self.state.runs.all(), self.state.accepted):
            raise MusterError(f"The cluster was not removed, since {reason}.\n{_still_up()}")
        self.say_if_interrupted(_not_finished())
        with self.on_failure_say(f"What is left may still cost money. To finish: {next_command('teardown')}"):
            plan, waiter = self._plan(self.cluster_settings("teardown"))
            self._apply(plan, waiter)
        report_outcome(still_up=None)
        if record["state"] != RunState.SUCCEEDED:
            raise AlreadyReported(f"The cluster is down, but {record['name']} did not succeed.")
        return {"changed": bool(plan.steps)}

    def _plan(self, settings: Settings) -> tuple[TeardownPlan, Waiter]:
        provider = self.load_provider().provider
        waiter = self.waiter(settings, "teardown_timeout")
        return waiter.retry(lambda: provider.plan_teardown(waiter)), waiter

    def _apply(self, plan: TeardownPlan, waiter: Waiter) -> None:
        try:
            flow.apply_teardown(plan, waiter)
            if plan.steps:
                self.say(f"The cluster is down. To bring it up again: {next_command('provision')}")
        finally:
            for line in plan.final_notes:
                self.say(line)
            for warning in plan.warnings:
                self.warn(f"After the teardown: {warning}")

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


def _not_finished() -> str:
    return f"Nodes may keep running and cost money, until you finish with: {next_command('teardown')}"


def _still_up() -> str:
    return f"The nodes are still up, and cost money. To remove them: {next_command('teardown')}"
