"""The plan, for people."""

from ..naming import counted, listed
from ..tables import table
from . import commands
from .plan import Plan, Seat

MOST_SHOWN = 4


def in_short(plan: Plan, seats: list[Seat]) -> str:
    run, head = plan.run, plan.head
    spares = [seat.node.name for seat in seats if seat.spare]
    return (
        f"{run['name']}: {counted(run['world_size'], 'worker')} on {counted(plan.seat_count, 'node')}, "
        f"{'on GPUs' if run['on_gpus'] else 'on CPUs'}, "
        f"meeting at {head.name} ({head.fabric_address}, {head.fabric_kind})."
        + (f" Held back: {listed(spares)}." if spares else "")
    )


def in_full(plan: Plan, seats: list[Seat]) -> str:
    """What --check shows."""
    rows = [
        (
            "spare" if seat.spare else seat.node.node_rank,
            seat.node.name,
            seat.workers,
            seat.node.fabric_interface,
            seat.node.fabric_address,
            ",".join(seat.node.ib_devices),
            ", ".join(step.what for step in seat.candidate.setup),
        )
        for seat in seats
    ]
    parts = [
        in_short(plan, seats),
        table(("RANK", "NODE", "WORKERS", "INTERFACE", "ADDRESS", "RDMA", "TO SET UP"), rows),
    ]
    for seat in seats[:MOST_SHOWN]:
        path = seat.candidate.survey["paths"]["run"]
        parts.append(f"--- {seat.node.name}: {path}/command.sh\n{commands.render(plan, seat)['command.sh']}".rstrip())
    if len(seats) > MOST_SHOWN:
        parts.append("The other nodes' commands differ only as the table shows.")
    if prepare := seats[0].candidate.job.settings["launch_prepare"]:
        parts.append(f"Before that, each node runs: {prepare}")
    return "\n\n".join([*parts, "Nothing was started, because of --check."])
