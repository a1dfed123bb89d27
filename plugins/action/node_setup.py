"""The steps of setup.yml and of the roles venv, nanogpt and smoke."""

from ..module_utils.common.errors import MusterError
from ..plugin_utils.ansible_ext import desk, node_bundle
from ..plugin_utils.ansible_ext.action import NodeAction, Result
from ..plugin_utils.ansible_ext.next_command import same_command
from ..plugin_utils.config.setup_steps import SetupStep
from ..plugin_utils.config.typos import check_spelling
from ..plugin_utils.launch.dstack_task import read_task
from ..plugin_utils.text.names import counted, listed
from ..plugin_utils.workloads.setup_plan import ROLES, check_job_is_named, environment_steps, setup_steps


class ActionModule(NodeAction):
    def step_plan_job(self) -> Result:
        check_spelling("launch", self.variables)
        settings = read_task(self.settings(*ROLES)).settings
        check_job_is_named(settings, self.variables)
        return self._plan(setup_steps(settings))

    def step_plan_venv(self) -> Result:
        return self._plan(environment_steps(self.settings(*ROLES)))

    def step_plan_nanogpt(self) -> Result:
        return self._plan_workload("nanogpt")

    def step_plan_smoke(self) -> Result:
        return self._plan_workload("smoke")

    def step_build(self) -> Result:
        """Ask the node what it lacks, and build only that."""
        steps: list[SetupStep] = desk.get("setup")
        if not steps:
            return {"changed": False, "folders": [], "msg": "launch_venv is set, so there is nothing to build."}
        home = self.home_args(self.settings("common"))
        try:
            request = {
                "folders": [step.folder for step in steps],
                "library": not self._task.check_mode and node_bundle.VERSION,
            }
            found = self.call("node_setup", home | request)
            missing = [step for step in steps if step.folder in found["missing"]]
            if missing:
                verb = "would build" if self._task.check_mode else "building"
                self.say(f"{self.host}: {verb} {listed(step.what for step in missing)}")
            changed = bool(missing and self._task.check_mode)
            for step in [] if self._task.check_mode else missing:
                changed |= self.build(step, home)
        except MusterError as error:
            raise MusterError(f"{self.host}: {error}") from None
        return {"changed": changed, "folders": found["paths"]}

    def step_report(self) -> Result:
        if self._task.check_mode:
            return {}
        if failed := self.failed_hosts:
            raise MusterError(
                f"{listed(failed)} could not be set up, as is shown above. The others keep what they built."
            )
        built = listed(step.what for step in desk.get("setup")) or "nothing to build, since launch_venv is set"
        self.say(f"Ready on {counted(len(self.hosts), 'node')}: {built}.\nNext: {same_command('train')}")
        return {}

    def _plan_workload(self, name: str) -> Result:
        chosen = {"train_workload": name, "launch_script": None, "launch_command": None}
        return self._plan(setup_steps(self.settings(*ROLES) | chosen))

    def _plan(self, steps: list[SetupStep]) -> Result:
        desk.put("setup", steps)
        return {"changed": False}
