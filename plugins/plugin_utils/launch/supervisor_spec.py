"""Build the spec that a node's supervisor starts with."""

from ...module_utils.common.run_model import SupervisorSpec
from .model import NodeAssignment, Plan


def make_spec(plan: Plan, assignment: NodeAssignment, token: str, secrets: dict[str, str]) -> SupervisorSpec:
    paths = assignment.probed.facts["paths"]
    run = plan.run
    if assignment.image and (digests := assignment.image["image"]["digests"]):
        run = {**run, "job": {**run["job"], "image_digest": digests[0]}}
    return {
        **plan.backend.spec(assignment),
        "run": run,
        "limits": plan.policy,
        "workers": assignment.workers,
        "gpus": assignment.gpus,
        "launcher": assignment.probed.job.launcher.spec(assignment.workers, bool(plan.run["checkpoint_dir"])),
        "workdir": paths["workdir"],
        "environment": paths["environment"],
        "store": paths["store"],
        "token": token,
        "secrets": secrets,
        "notifier": None,
        "slurm_job": None,
        "allocation": None,
    }
