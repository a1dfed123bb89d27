"""The plan, for people."""

from ..text.names import counted, listed
from ..text.tables import table
from . import commands
from .model import Plan, Seat

MOST_SHOWN = 4


def in_short(plan: Plan, seats: list[Seat]) -> str:
    run, meeting = plan.run, plan.meeting
    text = f"{run['name']}: {counted(run['world_size'], 'worker')} on {counted(plan.seat_count, 'node')}, "
    text += "on GPUs" if run["on_gpus"] else "on CPUs"
    text += f", meeting at {plan.head} ({meeting.address}, {meeting.kind})." if meeting else ""
    text += f", in Slurm's partition {plan.batch.partition}." if plan.batch else ""
    spares = [seat.host for seat in seats if seat.spare]
    return text + (f" Held back: {listed(spares)}." if spares else "")


def in_full(plan: Plan, seats: list[Seat]) -> str:
    """What --check shows."""
    parts = [in_short(plan, seats)]
    if rows := [
        (
            "spare" if seat.spare else node.node_rank,
            node.name,
            seat.workers,
            node.fabric_interface,
            node.fabric_address,
            ",".join(node.ib_devices),
            ", ".join(step.what for step in seat.candidate.setup),
        )
        for seat in seats
        if (node := seat.node)
    ]:
        parts.append(table(("RANK", "NODE", "WORKERS", "INTERFACE", "ADDRESS", "RDMA", "TO SET UP"), rows))
    for seat in seats[:MOST_SHOWN]:
        for name, text in reversed(commands.render(plan, seat).items()):
            if name != "prepare.sh":
                parts.append(f"--- {seat.host}: {seat.candidate.survey['paths']['run']}/{name}\n{text}".rstrip())
    if len(seats) > MOST_SHOWN:
        parts.append("The other nodes' commands differ only as the table shows.")
    for name, who in (("launch_prepare", "each node"), ("launch_prepare_once", "node 0")):
        if line := seats[0].candidate.job.settings[name]:
            parts.append(f"Before that, {who} runs: {line}")
    return "\n\n".join([*parts, "Nothing was started, because of --check."])
