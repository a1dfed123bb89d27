"""The files that a node runs, from the templates of the launch role."""

import functools
import shlex
from pathlib import PurePosixPath

import jinja2

from ...module_utils.operations.launch_facts import Paths
from ...module_utils.operations.slurm_submit import SCRIPT
from ..config.settings import ROLES
from ..workloads.setup_plan import chosen_workload
from . import pipelines
from .model import Batch, NodeAssignment, Plan


@functools.cache
def _templates() -> jinja2.Environment:
    # Jinja itself, not Ansible's templar, which would evaluate the braces in a user's text once more.
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(ROLES / "launch" / "templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["quote"] = lambda value: shlex.quote(str(value))
    templates.filters["add_pipeline_checks"] = pipelines.add_checks
    return templates


def render(plan: Plan, assignment: NodeAssignment) -> dict[str, str]:
    job, paths = assignment.probed.job, assignment.probed.facts["paths"]
    script, args, resume_args = job.script, job.args, job.resume_args
    if workload := chosen_workload(job.settings):
        script = [workload.script]
        args = [*workload.args(plan.run["world_size"], plan.run["on_gpus"]), *args]
        resume_args = resume_args or workload.resume_args
    if len(script) == 1:
        start = paths["login_home"] if script[0].startswith("~/") else paths["workdir"]
        script = [str(PurePosixPath(start, script[0].removeprefix("~/")))]
    image = plan.batch and plan.batch.image
    # A container brings its own Python.
    environment = None if image and not job.settings["launch_venv"] else paths["environment"]
    values = {
        "plan": plan,
        "run": plan.run,
        "assignment": assignment,
        "node": assignment.node,
        "paths": paths,
        "environment": environment,
        "python": f"{environment}/bin/python" if environment else "python3",
        "script": script,
        "args": args,
        "resume_args": resume_args,
        "command": job.command,
        "launcher_args": job.launcher_args,
        "preload": job.preload,
        "mpi": None if image else assignment.probed.facts["mpi"],
        "image_env": assignment.probed.facts["image"]["env"],
        "srun_words": _srun_words(plan.batch, paths) if plan.batch else [],
        "env": job.env,
        "settings": job.settings,
    }
    files = {"prepare.sh": "prepare.sh", "command.sh": f"{job.launcher.name}.sh"}
    if job.launcher.has_worker_script:
        files["worker.sh"] = f"{job.launcher.name}_worker.sh"
    if job.preload:
        files["preload.sh"] = "preload.sh"
    lines = (job.command, job.settings["launch_prepare"], job.settings["launch_prepare_once"])
    if any(line and pipelines.add_checks(line) != line for line in lines):
        files["pipelines.sh"] = "pipelines.sh"
    if plan.batch:
        files[SCRIPT] = SCRIPT
    return {name: _templates().get_template(f"{template}.j2").render(values) for name, template in files.items()}


def _srun_words(batch: Batch, paths: Paths) -> list[str]:
    if not batch.image:
        return [batch.python]
    image = batch.image.replace("~/", f"{paths['login_home']}/", batch.image.startswith("~/"))
    ours = [PurePosixPath(paths["library"]).parents[1], PurePosixPath(paths["caches"]).parent, paths["workdir"]]
    mounts = ",".join(f"{folder}:{folder}" for folder in ours)
    return [
        f"--container-image={image}",
        f"--container-mounts={mounts}",
        f"--container-workdir={paths['library']}",
        "python3",
    ]
