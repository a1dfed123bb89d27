"""The steps of setup.yml and of the roles venv, nanogpt and smoke: build what each host's own variables ask for."""

import contextlib
from collections.abc import Iterator

from ..module_utils.common.errors import MusterError
from ..module_utils.common.names import counted, listed
from ..module_utils.environments.versions import Versions
from ..plugin_utils.ansible_ext import node_bundle
from ..plugin_utils.ansible_ext.action import NodeAction, Result
from ..plugin_utils.ansible_ext.next_command import same_command
from ..plugin_utils.ansible_ext.play_state import PerHost, PlayState
from ..plugin_utils.config.setup_steps import SetupStep
from ..plugin_utils.config.typos import check_spelling
from ..plugin_utils.launch.dstack_task import read_task
from ..plugin_utils.setup import same_versions
from ..plugin_utils.workloads.setup_plan import ROLES, check_job_is_named, environment_steps, setup_steps


class SetupState(PlayState):
    names = PerHost[list[str]]()  # each step's `what`
    missing = PerHost[list[SetupStep]]()
    paths = PerHost[list[str]]()
    versions = PerHost[dict[str, Versions]]()


class ActionModule(NodeAction):
    """`target` is `job` for setup.yml, and otherwise the name of the role."""

    _VALID_ARGS = frozenset({"step", "target"})

    state = SetupState()
    FIRST_STEP = "probe"

    def step_probe(self) -> Result:
        """Ask each node what it has before any builds, so that a new node can take the others' versions."""
        target, steps = self._task.args["target"], []
        if target == "venv":
            steps = environment_steps(self.settings(*ROLES))
        elif target != "job":
            workload = {"train_workload": target, "launch_script": None, "launch_command": None}
            steps = setup_steps(self.settings(*ROLES) | workload)
        else:
            with self.refusing_once():
                check_spelling("launch", self.variables)
                settings = read_task(self.settings(*ROLES)).settings
                check_job_is_named(settings, self.variables)
                steps = setup_steps(settings)
        self.state.names[self.host] = [step.what for step in steps]
        if not steps:
            return {}
        for warning in (warning for step in steps for warning in step.warnings):
            self.warn(warning)
        args = {"folders": [step.folder for step in steps], "library": None if self.check_mode else node_bundle.VERSION}
        with self._naming_host():
            found = self.call("node_setup", self.home_args(self.settings("common")) | args)
        self.state.missing[self.host] = [step for step in steps if step.folder in found["missing"]]
        self.state.paths[self.host] = found["paths"]
        self.state.versions[self.host] = found["versions"]
        same_versions.note_versions({self.host: found["versions"]})
        return {}

    def step_build(self) -> Result:
        if self.host in self.state.refusals:
            return {}
        if self.host not in self.state.missing:
            return {"changed": False, "folders": [], "msg": "launch_venv is set, so there is nothing to build."}
        missing, home = self.state.missing[self.host], self.home_args(self.settings("common"))
        if missing:
            verb = "would build" if self.check_mode else "building"
            self.say(f"{self.host}: {verb} {listed(step.what for step in missing)}")
        with self._naming_host():
            changes = [self.check_mode or same_versions.build(self, step, home) for step in missing]
        return {"changed": any(changes), "folders": self.state.paths[self.host]}

    def step_report(self) -> Result:
        if self.check_mode:
            return {}
        if failed := self.failed_hosts:
            raise MusterError(
                f"{listed(failed)} could not be set up, as is shown above. The others keep what they built."
            )
        for warning in same_versions.differences(self.state.versions.all()):
            self.warn(warning)
        built = dict.fromkeys(what for names in self.state.names.all().values() for what in names)
        text = listed(built) or "nothing to build, since launch_venv is set"
        self.say(f"Ready on {counted(len(self.hosts), 'node')}: {text}.\nNext: {same_command('train')}")
        return {}

    @contextlib.contextmanager
    def _naming_host(self) -> Iterator[None]:
        try:
            yield
        except MusterError as error:
            raise MusterError(f"{self.host}: {error}") from None
