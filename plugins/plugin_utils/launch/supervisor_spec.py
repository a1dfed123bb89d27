"""What a node's supervisor is told."""

from ...module_utils.common.run_model import BATCH, Orders
from .model import Plan, Seat


def make_orders(plan: Plan, seat: Seat, token: str, secrets: dict[str, str]) -> Orders:
    """Under Slurm, each node fills in its own name and addresses."""
    paths, node, meeting = seat.candidate.survey["paths"], seat.node, plan.meeting
    return {
        "run": plan.run,
        "node": node.name if node else BATCH,
        "limits": plan.limits,
        "address": node.fabric_address if node else "",
        "interface": node.fabric_interface if node else "",
        "head_address": meeting.address if meeting else "",
        "head_port": meeting.supervisor_port if meeting else 0,
        "worker_port": meeting.worker_port if meeting else None,
        "workers": seat.workers,
        "workdir": paths["workdir"],
        "environment": paths["environment"],
        "store": paths["store"],
        "token": token,
        "secrets": secrets,
        "slurm_job": None,
        "deadline": plan.batch.deadline if plan.batch else None,
    }
