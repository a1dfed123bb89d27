"""Render the scripts that a node runs, from the templates of the launch role."""

import functools
import json
import shlex
from pathlib import PurePosixPath

import jinja2

from ...module_utils.benchmark.builds import SEARCH_PATHS
from ...module_utils.containers.model import CONTAINER_SCRIPT, CONTAINER_SPEC
from ...module_utils.environments.layer import LAYER
from ..config.settings import ROLES
from ..workloads.setup_plan import chosen_workload
from . import pipelines
from .model import NodeAssignment, Plan
from .python_environment import has_layer, names_program, uses_image_python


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
    environment = f"{paths['run']}/{LAYER}" if has_layer(job) else paths["environment"]
    if names_program(job):
        script = [f"{environment}/bin/{script[0]}"]
    elif len(script) == 1:
        start = paths["login_home"] if script[0].startswith("~/") else paths["workdir"]
        script = [str(PurePosixPath(start, script[0].removeprefix("~/")))]
    may_restart = plan.policy["max_restarts"] or plan.run["spares"]
    launcher_module = job.launcher.slow_import if may_restart else None
    values = {
        "plan": plan,
        "run": plan.run,
        "assignment": assignment,
        "backend": plan.backend,
        "paths": paths,
        "environment": environment,
        "python": f"{environment}/bin/python",
        "script": script,
        "args": args,
        "resume_args": resume_args,
        "command": job.command,
        "task": job.task,
        "nccl_tests_folders": SEARCH_PATHS,
        "launcher_args": job.launcher_args,
        "preload": job.preload,
        "launcher_module": launcher_module,
        "mpi": assignment.probed.facts["mpi"],
        "env": job.env,
        "settings": job.settings,
        "image": assignment.image,
        "library_folders": [],
        **plan.backend.template_values(assignment),
    }
    if job.container:  # the host's MPI is not in it
        values["mpi"] = None
    if uses_image_python(job.settings):
        values |= {"environment": None, "python": "python3"}
    files = {"environment.sh": "_environment.sh", "prepare.sh": "prepare.sh", "command.sh": f"{job.launcher.name}.sh"}
    if job.launcher.has_worker_script:
        files["worker.sh"] = f"{job.launcher.name}_worker.sh"
    if job.preload:
        files["preload.sh"] = "preload.sh"
    if launcher_module:
        files["preload_launcher.sh"] = "preload_launcher.sh"
    if job.settings["launch_on_end"]:
        files["on_end.sh"] = "on_end.sh"
    lines = (job.command, *(job.settings[f"launch_{name}"] for name in ("prepare", "prepare_once", "on_end")))
    if any(line and pipelines.add_checks(line) != line for line in lines):
        files["pipelines.sh"] = "pipelines.sh"
    files |= {name: f"{plan.backend.name}/{name}" for name in plan.backend.scripts}
    texts = {}
    if assignment.image:
        files[CONTAINER_SCRIPT] = CONTAINER_SCRIPT
        texts[CONTAINER_SPEC] = json.dumps(assignment.image["spec"], indent=1) + "\n"
    return texts | {
        name: _templates().get_template(f"{template}.j2").render(values) for name, template in files.items()
    }
