"""The steps of setup.yml and of the roles venv, nanogpt and smoke: build what each host's own variables ask for."""

from ..module_utils.common.errors import MusterError
from ..plugin_utils.ansible_ext import node_bundle
from ..plugin_utils.ansible_ext.action import NodeAction, Result
from ..plugin_utils.ansible_ext.next_command import same_command
from ..plugin_utils.ansible_ext.play_state import PerHost, PlayState
from ..plugin_utils.config.setup_steps import SetupStep
from ..plugin_utils.config.typos import check_spelling
from ..plugin_utils.launch.dstack_task import read_task
from ..plugin_utils.text.names import counted, listed
from ..plugin_utils.workloads.setup_plan import ROLES, check_job_is_named, environment_steps, setup_steps


class SetupState(PlayState):
    built = PerHost[list[str]]()  # each step's `what`


class ActionModule(NodeAction):
    """`target` is `job` for setup.yml, and otherwise the name of the role."""

    _VALID_ARGS = frozenset({"step", "target"})

    state = SetupState()
    FIRST_STEP = "build"

    def step_build(self) -> Result:
        target = self._task.args["target"]
        if target == "venv":
            return self._build(environment_steps(self.settings(*ROLES)))
        if target != "job":
            workload = {"train_workload": target, "launch_script": None, "launch_command": None}
            return self._build(setup_steps(self.settings(*ROLES) | workload))
        steps = []
        with self.refusing_once():
            check_spelling("launch", self.variables)
            settings = read_task(self.settings(*ROLES)).settings
            check_job_is_named(settings, self.variables)
            steps = setup_steps(settings)
        return {} if self.host in self.state.refusals else self._build(steps)

    def step_report(self) -> Result:
        if self.check_mode:
            return {}
        if failed := self.failed_hosts:
            raise MusterError(
                f"{listed(failed)} could not be set up, as is shown above. The others keep what they built."
            )
        built = dict.fromkeys(what for names in self.state.built.all().values() for what in names)
        text = listed(built) or "nothing to build, since launch_venv is set"
        self.say(f"Ready on {counted(len(self.hosts), 'node')}: {text}.\nNext: {same_command('train')}")
        return {}

    def _build(self, steps: list[SetupStep]) -> Result:
        """Ask the node what it lacks, and build only that."""
        self.state.built[self.host] = [step.what for step in steps]
        if not steps:
            return {"changed": False, "folders": [], "msg": "launch_venv is set, so there is nothing to build."}
        home = self.home_args(self.settings("common"))
        library = None if self.check_mode else node_bundle.VERSION
        try:
            found = self.call("node_setup", home | {"folders": [step.folder for step in steps], "library": library})
            missing = [step for step in steps if step.folder in found["missing"]]
            if missing:
                verb = "would build" if self.check_mode else "building"
                self.say(f"{self.host}: {verb} {listed(step.what for step in missing)}")
            if self.check_mode:
                return {"changed": bool(missing), "folders": found["paths"]}
            changes = [self.build(step, home) for step in missing]
        except MusterError as error:
            raise MusterError(f"{self.host}: {error}") from None
        return {"changed": any(changes), "folders": found["paths"]}
