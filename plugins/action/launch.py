"""The steps of the launch role: probe, plan, set up, start, follow and record a job."""

import os
from collections.abc import Mapping
from typing import Any

from ..module_utils.common.errors import MusterError
from ..module_utils.common.files import read_json, write_atomic, write_json
from ..module_utils.common.names import listed
from ..module_utils.common.run_model import Cause, NodeStatus, Run, RunState, cause
from ..module_utils.topology.placement import HOST_VARIABLES
from ..plugin_utils.ansible_ext import node_bundle
from ..plugin_utils.ansible_ext.action import AlreadyReported, Result, Unreachable
from ..plugin_utils.ansible_ext.front_end import report_outcome
from ..plugin_utils.ansible_ext.next_command import next_command
from ..plugin_utils.ansible_ext.play_state import PerHost, Shared
from ..plugin_utils.ansible_ext.variable_sources import replaced_environment
from ..plugin_utils.config.per_host import volatile_names
from ..plugin_utils.config.settings import options
from ..plugin_utils.config.typos import check_spelling
from ..plugin_utils.launch import commands, images, preview, uploads
from ..plugin_utils.launch.backends.registry import backend_for
from ..plugin_utils.launch.job import Job, read_job
from ..plugin_utils.launch.model import NodeAssignment, Plan, ProbedHost
from ..plugin_utils.launch.notification import notification_secret, without_url
from ..plugin_utils.launch.other_runs import replaced_run
from ..plugin_utils.launch.plan import make_plan
from ..plugin_utils.launch.python_environment import has_layer
from ..plugin_utils.launch.request import collect_sources, job_name, sources_key
from ..plugin_utils.launch.secrets import read_secrets
from ..plugin_utils.launch.supervisor_spec import make_spec
from ..plugin_utils.runs import summary
from ..plugin_utils.runs.action import RunsAction
from ..plugin_utils.runs.record import LIVE, make_record
from ..plugin_utils.setup import same_versions
from ..plugin_utils.workloads.setup_plan import (
    ROLES,
    check_job_is_named,
    chosen_workload,
    environment_folder,
    setup_steps,
)

RESULT = "result"

# In the run's folder, the id of the last run that was replaced. A controller that follows that run looks here.
REPLACED = ".replaced.json"

for _role in ROLES:  # read now, before Ansible forks a process for each task and host
    options(_role)


class LaunchState(uploads.UploadState):
    name = Shared[str]()
    source_errors = PerHost[str]()  # by `sources_key`

    probed = PerHost[ProbedHost]()
    plan = Shared[Plan]()
    assignments = PerHost[NodeAssignment]()  # none for a host that launch_nodes leaves out
    scripts = PerHost[dict[str, str]]()
    replaced = Shared[Run | None]()  # the live run that launch_replace stops
    replaced_status = PerHost[NodeStatus]()
    start_errors = PerHost[str]()
    aborted = Shared[Cause | None]()
    detached = Shared[bool]()


class ActionModule(RunsAction):
    state = LaunchState()
    FIRST_STEP = "probe"

    def _set_result(self, result: Mapping[str, Any]) -> None:
        write_json(self.state.path(RESULT), result)
        report_outcome(state=result["state"])

    def step_probe(self) -> Result:
        """Returns `result_file`, from which the role's last task sets `launch_result`, even after a failure."""
        with self.state.lock():
            if not self.state.has(RESULT):
                self._set_result({"name": "", "state": "not_started"})
        with self.refusing_once():
            self._probe()
        return {"result_file": str(self.state.path(RESULT))}

    def _probe(self) -> None:
        check_spelling("launch", self.variables)
        settings = self.settings(*ROLES)
        job = read_job(without_url(settings), self.variables)
        if settings["launch_notify_url"] is not None and not job.settings["launch_notify_url"]:
            self.warn("launch_notify_url is empty, so nothing will be posted.")
        secrets = read_secrets(job, self.variable)
        for warning in replaced_environment(self, self.variables, {*job.env, *secrets}):
            self.warn(warning)
        check_job_is_named(job.settings, self.variables)
        steps = setup_steps(job.settings)
        for warning in (warning for step in steps for warning in step.warnings):
            self.warn(warning)
        request = {
            "blobs": self._hash_sources(job),
            "data": uploads.data_request(self.state, job),
            "name": self.state.name,
            "library": node_bundle.VERSION,
            "folders": [step.folder for step in steps],
            "environment": environment_folder(job.settings, steps),
            "mpi": job.uses_mpi,
            "backend": backend_for(job).name,
            **{key: job.settings[f"launch_{key}"] for key in ("venv", "workdir", "port")},
        }
        try:
            facts = self.call("launch_facts", {**self._home(job), "request": request})["facts"]
            runtime = images.probe_runtime(self, job, self._home(job))
        except Unreachable as error:
            self.state.unreachable[self.host] = str(error)
            return
        needed = [step for step in steps if step.folder in facts["unbuilt"]]
        self.state.probed[self.host] = ProbedHost(
            job=job,
            host_variables=self.given(HOST_VARIABLES),
            facts=facts,
            setup=needed,
            volatile=volatile_names(job.settings, self.variables),
            runtime=runtime,
        )

    def _hash_sources(self, job: Job) -> str:
        """Name the run and hash the job's files, unless another host has. Returns the digests of the blobs."""
        key = sources_key(job)
        with self.state.lock():
            if not self.state.has("name"):
                self.state.name = job_name(job)
                self._set_result({"name": self.state.name, "state": "not_started"})
            if key not in self.state.digests and key not in self.state.source_errors:
                try:
                    tree, sources = collect_sources(job, self.check_mode)
                    for warning in sources.warnings:
                        self.warn(warning)
                    uploads.hash_data(self, self.state, job)
                    self.state.sources[key] = sources
                    self.state.digests[key] = (tree, " ".join(sources.blobs))
                except MusterError as error:
                    self.state.source_errors[key] = str(error)
        if message := self.state.source_errors.get(key):
            raise MusterError(message)
        return self.state.digests[key][1]

    def step_plan(self) -> Result:
        if absent := self.failed_hosts + self.other_batches:
            raise MusterError(
                f"The job would start without {listed(sorted(absent))}, which failed earlier in this play or which "
                "are in another `serial` batch. To train without them, leave them out with --limit."
            )
        probed = self.state.probed.all()
        plan, assignments, warnings = make_plan(self.state.name, probed, self.state.unreachable.all())
        replaced = replaced_run(self.state.name, probed)
        self.state.replaced = replaced["run"] if replaced else None
        self.state.plan, self.state.run = plan, plan.run
        self.state.token = os.urandom(32).hex()
        self.state.deliveries = uploads.plan_deliveries(self.state, assignments)
        for assignment in assignments:
            self.state.assignments[assignment.host] = assignment
            self.state.scripts[assignment.host] = commands.render(plan, assignment)  # here, to compile templates once
        ready = {host: each.facts["versions"] for host, each in probed.items()}
        if any(each.setup for each in probed.values()):
            same_versions.note_versions(ready)
        for warning in warnings + same_versions.differences(ready):
            self.warn(warning)
        for line in uploads.describe_data(self.state, assignments) if self.check_mode else ():
            self.say(line)
        self.say(preview.details(plan, assignments) if self.check_mode else preview.overview(plan, assignments))
        if replaced:
            self.say(f"The live run {self.state.name} {'would be' if self.check_mode else 'is'} stopped first.")
        return {}

    def step_setup(self) -> Result:
        plan, assignment = self.state.plan, self.state.assignments.get(self.host)
        if not assignment:
            return {}
        probed = assignment.probed
        home = self._home(probed.job)
        changed = bool(probed.setup) or uploads.receives(self.state, self.host)
        if self.check_mode:
            return {"changed": changed}
        if probed.runtime:
            self.state.assignments[self.host] = assignment = images.set_up_image(self, plan, assignment, home)
            self.state.scripts[self.host] = commands.render(plan, assignment)
        for step in probed.setup:
            if self.host == plan.head:
                self.say(f"Setting up {step.what}. Later runs reuse it.")
            same_versions.build(self, step, home)
        uploads.deliver(self, self.state, assignment, home)
        return {"changed": changed}

    def step_start(self) -> Result:
        """Also returns `node_0`, to which the next task is delegated."""
        plan, assignment = self.state.plan, self.state.assignments.get(self.host)
        if not self.check_mode:
            try:
                if replaced := self.state.replaced:
                    self._stop_replaced(replaced)
                if assignment:
                    self._start(plan, assignment)
            except MusterError as error:  # if this task failed, Ansible would leave the other nodes waiting
                self.state.start_errors[self.host] = str(error)
        return {"changed": bool(assignment) and self.host not in self.state.start_errors, "node_0": plan.head}

    def _stop_replaced(self, run: Run) -> None:
        """Stop it on this host, and keep its log. Set-up has succeeded on all hosts, so it is not stopped in vain."""
        probed = self.state.probed.get(self.host)
        if probed and (live := probed.facts["live_runs"].get(run["name"])):
            write_json(self.archive(run).folder / REPLACED, run["id"])
            self.read_logs(run, live["folder"], self.state.replaced_status, stop=True)

    def _start(self, plan: Plan, assignment: NodeAssignment) -> None:
        if self.host == plan.head:  # in case the task times out before there is a record
            self._set_result({"name": plan.run["name"], "state": "unknown"})
        job, scripts = assignment.probed.job, self.state.scripts[self.host]
        workload, secrets = chosen_workload(job.settings), read_secrets(job, self.variable)
        secrets |= notification_secret(job, self.variable("launch_notify_url"))
        args: dict[str, Any] = {
            **self._home(job),
            "spec": make_spec(plan, assignment, self.state.token, secrets),
            "backend": plan.backend.name,
            "files": {
                "library": node_bundle.VERSION,
                "bundle": self.state.inline_bundles[self.host],
                "source": self.state.digests[sources_key(job)][0],
                "built": workload.tree if workload else None,
                "data": uploads.data_links(self.state, assignment),
                "scripts": scripts,
                "layer": has_layer(job),
            },
        }
        for name in plan.backend.scripts:
            write_atomic(self.archive().folder / name, scripts[name])
        for note in self.call("run_start", args, secret=bool(secrets))["notes"]:
            self.warn(f"{self.host}: {note}")

    def step_follow(self) -> Result:
        if self.check_mode:
            return {}
        plan = self.state.plan
        self.state.aborted, self.state.detached = None, False
        if (replaced := self.state.replaced) and (statuses := self.state.replaced_status.all()):
            self.archive(replaced).save_record(make_record(replaced, statuses, set()), from_head=True)
        if errors := self.state.start_errors.all():
            host, message = next(iter(errors.items()))
            advice = "No node was started. Fix that, and run the job again."
            self.state.aborted = cause("start_failed", host, message, advice)
            return {}
        probed = self.state.assignments[self.host].probed
        detach = probed.job.settings["launch_detach"]
        if not detach:
            stop = next_command("stop", "-e", f"launch_name={plan.run['name']}")
            self.say(f"Ctrl-C leaves the job running. To stop it: {stop}")
        status = plan.backend.follow(self, plan, probed.facts["paths"]["run"], detach)
        if detach and status and status["supervised"] and not status["state"]["ending"]:
            self.state.detached = True
            self.state.status[self.host] = status
        return {}

    def step_collect(self) -> Result:
        assignment = self.state.assignments.get(self.host)
        if assignment and not self.check_mode and not self.state.detached and not self._was_replaced():
            folder, settle = assignment.probed.facts["paths"]["run"], self.state.plan.policy["grace"] + 10
            self.collect(folder, stop=bool(self.state.aborted), settle=settle)
        return {}

    def step_record(self) -> Result:
        if self.check_mode:
            return {}
        if self._was_replaced():
            self._set_result({"name": self.state.name, "state": RunState.STOPPED})
            message = f"{self.state.name} was replaced by a new run of that name."
            self.say(message)
            raise AlreadyReported(message)
        record, folder = self.save_record(self.state.aborted)
        self._set_result(record)
        self.say(summary.of_run(record, folder), summary.color(record))
        if record["state"] == RunState.SUCCEEDED or (self.state.detached and record["state"] in LIVE):
            return {}
        raise (AlreadyReported if record["cause"] else MusterError)(summary.one_line(record))

    def _was_replaced(self) -> bool:
        """If so, the controller that replaced it writes its record, and the name's folder belongs to the new run."""
        return bool(read_json(self.archive().folder / REPLACED) == self.state.run["id"])

    def _home(self, job: Job) -> dict[str, Any]:
        return self.home_args(job.settings) | {"node": backend_for(job).node_name(self.host)}
