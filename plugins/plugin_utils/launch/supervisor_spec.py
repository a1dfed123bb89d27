"""What a node's supervisor is told."""

from ...module_utils.common.run_model import BATCH, SupervisorSpec
from .model import NodeAssignment, Plan


def make_orders(plan: Plan, assignment: NodeAssignment, token: str, secrets: dict[str, str]) -> SupervisorSpec:
    """Under Slurm, each node fills in its own name and addresses."""
    paths, node, meeting = assignment.candidate.survey["paths"], assignment.node, plan.rendezvous
    return {
        "run": plan.run,
        "node": node.name if node else BATCH,
        "limits": plan.limits,
        "address": node.fabric_address if node else "",
        "interface": node.fabric_interface if node else "",
        "head_address": meeting.address if meeting else "",
        "head_port": meeting.supervisor_port if meeting else 0,
        "worker_port": meeting.worker_port if meeting else None,
        "workers": assignment.workers,
        "workdir": paths["workdir"],
        "environment": paths["environment"],
        "store": paths["store"],
        "token": token,
        "secrets": secrets,
        "slurm_job": None,
        "deadline": plan.batch.deadline if plan.batch else None,
    }
