"""Make launch_image ready on the hosts of a launch over SSH: the same image on all, checked from the inside."""

import dataclasses
from pathlib import PurePosixPath
from typing import Any

from ...module_utils.common.errors import MusterError, not_none
from ...module_utils.common.files import locked, read_json, write_json
from ...module_utils.containers.host_settings import PATH_VARIABLES
from ...module_utils.containers.model import ImageNeeds, PreparedImage, RuntimeFacts
from ...module_utils.containers.reference import is_path, parse_reference
from ..ansible_ext.action import NodeAction
from ..ansible_ext.play_state import temp_path
from ..setup import same_versions
from ..setup.environment import environment_step, fingerprint
from ..workloads.setup_plan import adds_packages
from .image_checks import check_contents, needed_programs
from .job import Job
from .model import NodeAssignment, Plan
from .secrets import read_registry_login


def probe_runtime(action: NodeAction, job: Job, home: dict[str, Any]) -> RuntimeFacts | None:
    """None if there is no image, or if Slurm starts the container."""
    if not job.container or job.settings["launch_backend"] == "slurm":
        return None
    read_registry_login(job, action.variable)  # to refuse half a login now
    for warning in environment_step(job.settings, ()).warnings if adds_packages(job.settings) else ():
        action.warn(warning)
    return action.call("image_facts", {**home, "request": job.container})["facts"]


def needs_refresh(assignments: list[NodeAssignment]) -> bool:
    """Whether hosts that have the image pull it again: for the tag `latest`, or if not all have the same."""
    found = [assignment.probed.runtime for assignment in assignments]
    image = assignments[0].probed.job.settings["launch_image"]
    if not found[0] or is_path(image) or (reference := parse_reference(image)).digest:
        return False
    images = [not_none(facts)["image"] for facts in found]
    if reference.is_latest or not all(images):
        return True
    known = [set(each["digests"]) for each in images if each and each["digests"]]
    return bool(known) and not set.intersection(*known)


def set_up_image(action: NodeAction, plan: Plan, assignment: NodeAssignment, home: dict[str, Any]) -> NodeAssignment:
    """Pull and check the image on this host. Returns the assignment with its container."""
    job = assignment.probed.job
    request = not_none(job.container) | {"runtime": not_none(assignment.probed.runtime)["runtime"]}
    login = read_registry_login(job, action.variable)
    args = {"request": request, "needs": _needs(plan, assignment), "login": login, "refresh": plan.refresh_image}
    may_pull = plan.refresh_image or not not_none(assignment.probed.runtime)["image"]
    verb = "Getting" if may_pull else "Checking"
    with action.progress(f"{verb} {request['image']}", measure=action.received_bytes() if may_pull else None):
        prepared: PreparedImage = action.call("image_prepare", home | args, secret=bool(login))["prepared"]
    warnings = _check_same_image(plan, action.host, prepared["image"]["digests"])
    for warning in [*prepared["warnings"], *warnings, *check_contents(plan, assignment, prepared["contents"])]:
        action.warn(warning)
    assignment = dataclasses.replace(assignment, image=prepared)
    return _add_packages(action, assignment, home) if adds_packages(job.settings) else assignment


def _add_packages(action: NodeAction, assignment: NodeAssignment, home: dict[str, Any]) -> NodeAssignment:
    """Build the environment of venv_* over the image. Its folder depends on the digest, which the probe lacked."""
    prepared, probed = not_none(assignment.image), assignment.probed
    step, image = environment_step(probed.job.settings, ()), prepared["image"]
    folder = "envs/" + fingerprint(step.folder, image["digests"][-1:] or image["handle"])
    request = step.args["request"] | {"python": ""}  # the image's
    args = step.args | {"folder": folder, "request": request, "spec": prepared["spec"]}
    same_versions.build(action, dataclasses.replace(step, folder=folder, module="image_environment", args=args), home)
    facts = probed.facts.copy()
    facts["paths"] = {
        **facts["paths"],
        "environment": str(PurePosixPath(facts["paths"]["library"]).parents[1] / folder),
    }
    return dataclasses.replace(assignment, probed=dataclasses.replace(probed, facts=facts))


def _needs(plan: Plan, assignment: NodeAssignment) -> ImageNeeds:
    job, facts = assignment.probed.job, assignment.probed.facts
    paths, variables = facts["paths"], not_none(assignment.node).network_environment | job.env
    folders, gpus = [paths["workdir"]], facts["hardware"]["gpus"]
    if job.script and job.script[0].startswith("~/"):
        folders.append(str(PurePosixPath(paths["login_home"], job.script[0][2:]).parent))
    return {
        "library": paths["library"],
        "run_folder": paths["run"],
        "folders": folders,
        "variables": {name: variables[name] for name in PATH_VARIABLES if name in variables},
        "nvidia": assignment.gpu_count > 0 and gpus["vendor"] == "nvidia" and bool(gpus["devices"]),
        "grace": plan.policy["grace"],
        "inspect": {
            "python": f"{paths['environment']}/bin/python" if job.settings["launch_venv"] else None,
            "programs": needed_programs(assignment),
            "count_gpus": assignment.gpu_count > 0 and job.settings["venv_check_cuda"],
            "list_verbs": bool(assignment.node and assignment.node.ib_devices),
        },
    }


def _check_same_image(plan: Plan, host: str, digests: list[str]) -> list[str]:
    """Compare with the host that was ready first. Returns warnings."""
    image = plan.run["job"]["image"]
    if not digests:
        unknown = f"The digest of {image} is not known, so Muster cannot tell that all nodes run the same image."
        return [unknown] if len(plan.run["nodes"]) > 1 else []
    path = temp_path(f"image-{plan.run['id']}.json")
    with locked(path.with_suffix(".lock")):
        if not path.exists():
            write_json(path, [host, digests])
    first, expected = read_json(path)
    if set(digests).isdisjoint(expected):
        raise MusterError(
            f"{image} differs between {first} ({_short(expected)}) and {host} ({_short(digests)}). "
            "Give all nodes the same image, or name it by its digest, as NAME@sha256:DIGEST."
        )
    return []


def _short(digests: list[str]) -> str:
    return digests[0].partition(":")[2][:12]
