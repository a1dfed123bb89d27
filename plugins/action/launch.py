"""The steps of the launch role."""

import base64
import io
import os
from typing import Any

from ..module_utils.common.errors import MusterError
from ..module_utils.common.files import write_atomic
from ..module_utils.common.run_model import BATCH, cause
from ..module_utils.operations.slurm_submit import SCRIPT
from ..plugin_utils.ansible_ext import desk, node_bundle
from ..plugin_utils.ansible_ext.action import Result, Unreachable
from ..plugin_utils.ansible_ext.next_command import next_command
from ..plugin_utils.config.settings import options
from ..plugin_utils.config.typos import check_spelling
from ..plugin_utils.launch import commands, preview
from ..plugin_utils.launch.job import Job, read_job
from ..plugin_utils.launch.model import MAX_NODES, NodeAssignment, Plan, ProbedHost
from ..plugin_utils.launch.plan import make_plan
from ..plugin_utils.launch.request import LaunchRequest, make_request
from ..plugin_utils.launch.secrets import read_secrets
from ..plugin_utils.launch.sources import Sources
from ..plugin_utils.launch.supervisor_spec import make_spec
from ..plugin_utils.runs import summary
from ..plugin_utils.runs.action import RunsAction
from ..plugin_utils.runs.follow import follow, follow_batch
from ..plugin_utils.runs.record import LIVE
from ..plugin_utils.text.names import listed
from ..plugin_utils.topology.placement import HOST_VARIABLES
from ..plugin_utils.workloads.setup_plan import (
    ROLES,
    check_job_is_named,
    chosen_workload,
    environment_folder,
    setup_steps,
)

# Changes of up to this many bytes ride along with the call that starts the job.
MAX_INLINE_BYTES = 2 << 20

for _role in ROLES:  # read now, before Ansible forks a process for each task and host
    options(_role)


class ActionModule(RunsAction):
    def step_request(self) -> Result:
        check_spelling("launch", self.variables)
        if absent := set(self.variables["ansible_play_hosts_all"]) - set(self.hosts):
            raise MusterError(
                f"The job would start without {listed(sorted(absent))}, which failed earlier in this play or which "
                "`serial` holds back. To train without them, leave them out with --limit."
            )
        if len(self.hosts) > MAX_NODES:
            raise MusterError(f"The play has {len(self.hosts)} nodes, and a job may have {MAX_NODES}. Use --limit.")
        job = self._job()
        check_job_is_named(job.settings, self.variables)
        if job.under_slurm and len(self.hosts) > 1:
            raise MusterError(
                f"With launch_backend slurm, the play's one host must be a login node. It has {listed(self.hosts)}. "
                "Use an inventory with `source: slurm`, or one whose group cluster holds the login node alone."
            )
        if job.task.ignored:
            self.warn(f"These keys of launch_task have no effect on hosts that exist: {listed(job.task.ignored, 20)}.")
        setup_steps(job.settings)
        request, sources = make_request(job)
        desk.put("request", request)
        desk.put("sources", sources)
        desk.put("digests", " ".join(sources.blobs))
        return {}

    def step_survey(self) -> Result:
        request: LaunchRequest = desk.get("request")
        job = self._job()
        steps = setup_steps(job.settings)
        needs = {
            "name": request.name,
            "library": node_bundle.VERSION,
            "blobs": desk.get("digests"),
            "folders": [step.folder for step in steps],
            "environment": environment_folder(job.settings),
            "mpi": job.uses_mpi,
            **{key: job.settings[f"launch_{key}"] for key in ("venv", "workdir", "port")},
        }
        try:
            facts = self.call("launch_facts", {**self._home(job), "request": needs})["facts"]
        except Unreachable as error:
            desk.put("probed", str(error), self.host)
            return {}
        needed = [step for step in steps if step.folder in facts["unbuilt"]]
        desk.put("probed", ProbedHost(job, self.given(HOST_VARIABLES), facts, needed), self.host)
        return {}

    def step_plan(self) -> Result:
        answers = {host: desk.get("probed", host) for host in self.hosts}
        plan, assignments, warnings = make_plan(desk.get("request").name, answers)
        desk.put("plan", plan)
        desk.put("token", os.urandom(32).hex())
        for host, assignment in (
            dict.fromkeys(self.hosts) | {assignment.host: assignment for assignment in assignments}
        ).items():
            desk.put("assignment", assignment, host)  # None where launch_nodes leaves the host out
            desk.put("refused", None, host)
        for assignment in assignments:  # here, so that the templates are compiled once
            desk.put("scripts", commands.render(plan, assignment), assignment.host)
        for warning in warnings:
            self.warn(warning)
        self.say(
            preview.details(plan, assignments) if self._task.check_mode else preview.summary_line(plan, assignments)
        )
        return {"node_0": plan.head, "name": plan.run["name"]}

    def step_setup(self) -> Result:
        if not (assignment := self._assignment()):
            return {}
        probed = assignment.probed
        home = self._home(probed.job)
        missing = probed.facts["missing_blobs"]
        sources: Sources = desk.get("sources") if missing else Sources()
        large = sources.size(missing) > MAX_INLINE_BYTES
        if self._task.check_mode:
            return {"changed": bool(probed.setup) or large}
        for step in probed.setup:
            if self.host == desk.get("plan").head:
                self.say(f"Setting up {step.what}. Later runs reuse it.")
            self.build(step, home)
        bundle = io.BytesIO()
        if large:
            with open(desk.path("bundle", self.host), "wb") as out:
                sources.pack(out, missing)
            self.call("source_cache", {**home, "bundle": self.send(desk.path("bundle", self.host))})
            desk.path("bundle", self.host).unlink()
        elif missing:
            sources.pack(bundle, missing)
        desk.put("inline", base64.b64encode(bundle.getvalue()).decode(), self.host)
        return {"changed": bool(probed.setup) or large}

    def step_start(self) -> Result:
        assignment = self._assignment()
        if self._task.check_mode or not assignment:
            return {"changed": bool(assignment)}
        plan: Plan = desk.get("plan")
        request: LaunchRequest = desk.get("request")
        job, scripts = assignment.probed.job, desk.get("scripts", self.host)
        workload, secrets = chosen_workload(job.settings), read_secrets(job, self.variable)
        args: dict[str, Any] = {
            **self._home(job),
            "spec": make_spec(plan, assignment, desk.get("token"), secrets),
            "layout": {
                "library": node_bundle.VERSION,
                "bundle": desk.get("inline", self.host),
                "source": request.source,
                "built": workload.tree if workload else None,
                "scripts": scripts,
            },
        }
        if plan.batch:
            write_atomic(self.archive(plan.run).folder / SCRIPT, scripts[SCRIPT])
        try:
            for note in self.call("run_start", args, secret=bool(secrets))["notes"]:
                self.warn(f"{self.host}: {note}")
        except MusterError as error:  # not this task's failure, or Ansible would leave the other nodes waiting
            desk.put("refused", str(error), self.host)
            return {}
        return {"changed": True}

    def step_follow(self) -> Result:
        if self._task.check_mode:
            return {}
        plan: Plan = desk.get("plan")
        refused = {host: why for host in self.hosts if (why := desk.get("refused", host))}
        advice = "No node was started. Mend that, and run the job again."
        desk.put("aborted", next((cause("start_failed", host, why, advice) for host, why in refused.items()), None))
        desk.put("detached", None)
        if refused:
            return {}
        probed: ProbedHost = desk.get("assignment", self.host).probed
        detach = probed.job.settings["launch_detach"]
        if not detach:
            stop = next_command("stop", "-e", f"launch_name={plan.run['name']}")
            self.say(f"Ctrl-C leaves the job running. To stop it: {stop}")
        watch = follow_batch if plan.batch else follow
        status = watch(self, probed.facts["paths"]["run"], plan.run["id"], plan.policy, detach)
        if status and status["supervised"] and not status["state"]["ending"] and detach:
            desk.put("detached", status)
        return {}

    def step_collect(self) -> Result:
        if self._task.check_mode:
            return {}
        plan: Plan = desk.get("plan")
        if (assignment := self._assignment()) and not desk.get("detached"):
            folder = assignment.probed.facts["paths"]["run"]
            self.collect(plan.run, folder, stop=bool(desk.get("aborted")), settle=plan.policy["grace"] + 10)
        else:  # node 0 has just said all that there is to say
            self.keep_view(desk.get("detached") if self.host == plan.head else None)
        return {}

    def step_record(self) -> Result:
        if self._task.check_mode:
            return {}
        record, folder = self.save_record(desk.get("plan").run, desk.get("aborted"))
        self.say(summary.of_run(record, folder), summary.color(record))
        if record["state"] == "succeeded" or (desk.get("detached") and record["state"] in LIVE):
            return {"record": str(folder / "run.json")}
        raise MusterError(summary.one_line(record))

    def _assignment(self) -> NodeAssignment | None:
        return desk.get("assignment", self.host)

    def _home(self, job: Job) -> dict[str, Any]:
        return self.home_args(job.settings) | ({"node": BATCH} if job.under_slurm else {})

    def _job(self) -> Job:
        job = read_job(self.settings(*ROLES))
        read_secrets(job, self.variable)
        return job
