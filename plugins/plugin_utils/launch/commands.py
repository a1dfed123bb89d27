"""The two files that a node runs, from the templates of the launch role."""

import functools
import shlex
from pathlib import PurePosixPath

import jinja2

from ..settings import ROLES
from ..setup import chosen_workload
from .plan import Plan, Seat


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
    return templates


def render(plan: Plan, seat: Seat) -> dict[str, str]:
    job, paths = seat.candidate.job, seat.candidate.survey["paths"]
    script, args, resume_args = job.script, job.args, job.resume_args
    if workload := chosen_workload(job.settings):
        script = [workload.script]
        args = [*workload.args(plan.run["world_size"], plan.run["on_gpus"]), *args]
        resume_args = resume_args or workload.resume_args
    if len(script) == 1:
        start = paths["login_home"] if script[0].startswith("~/") else paths["workdir"]
        script = [str(PurePosixPath(start, script[0].removeprefix("~/")))]
    values = {
        "plan": plan,
        "run": plan.run,
        "seat": seat,
        "node": seat.node,
        "paths": paths,
        "python": f"{paths['environment']}/bin/python",
        "script": script,
        "args": args,
        "resume_args": resume_args,
        "command": job.command,
        "prepare": job.settings["launch_prepare"],
        "env": job.env,
        "sf_tensor": job.settings["launch_sf_tensor"],
    }
    files = {"prepare.sh": "prepare", "command.sh": plan.run["launcher"]}
    return {name: _templates().get_template(f"{template}.sh.j2").render(values) for name, template in files.items()}
