"""What a node's supervisor is told."""

from ...module_utils.common.run_model import BATCH, SupervisorSpec
from .model import NodeAssignment, Plan


def make_spec(plan: Plan, assignment: NodeAssignment, token: str, secrets: dict[str, str]) -> SupervisorSpec:
    """Under Slurm, each node fills in its own name and addresses."""
    paths, node, rendezvous = assignment.probed.facts["paths"], assignment.node, plan.rendezvous
    return {
        "run": plan.run,
        "node": node.name if node else BATCH,
        "limits": plan.policy,
        "address": node.fabric_address if node else "",
        "interface": node.fabric_interface if node else "",
        "head_address": rendezvous.address if rendezvous else "",
        "head_port": rendezvous.supervisor_port if rendezvous else 0,
        "worker_port": rendezvous.worker_port if rendezvous else None,
        "workers": assignment.workers,
        "launcher": assignment.probed.job.launcher.spec(assignment.workers, bool(plan.run["checkpoint_dir"])),
        "workdir": paths["workdir"],
        "environment": paths["environment"],
        "store": paths["store"],
        "token": token,
        "secrets": secrets,
        "slurm_job": None,
        "deadline": plan.batch.deadline if plan.batch else None,
    }
