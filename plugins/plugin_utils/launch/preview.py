"""Format a launch plan, in two lines or in full for --check."""

from ...module_utils.common.names import counted, listed
from ..text.tables import table
from . import commands
from .description import command_line
from .model import NodeAssignment, Plan, ProbedHost
from .network import describe_ports

MAX_SHOWN = 4


def overview(plan: Plan, assignments: list[NodeAssignment]) -> str:
    run = plan.run
    size = f"{counted(run['world_size'], 'worker')} on {counted(plan.node_count, 'node')}"
    text = f"{run['name']}: {size}, on {'GPUs' if run['on_gpus'] else 'CPUs'}, {plan.backend.describe(plan)}."
    spares = [assignment.host for assignment in assignments if assignment.spare]
    held_back = f" Held back: {listed(spares)}." if spares else ""
    jobs = [assignment.probed.job for assignment in assignments]
    differs = any(
        (job.script, job.command, job.args) != (jobs[0].script, jobs[0].command, jobs[0].args) for job in jobs
    )
    runtimes = dict.fromkeys(each.probed.runtime["runtime"] for each in assignments if each.probed.runtime)
    image = f"\nImage: {run['job']['image']}, with {listed(runtimes or ['pyxis'])}" if jobs[0].container else ""
    return f"{text}{held_back}{image}\nCommand{f' on {plan.head}' if differs else ''}: {command_line(run['job'])}"


def _to_set_up(probed: ProbedHost) -> list[str]:
    return [
        *(["the image"] if probed.runtime and not probed.runtime["image"] else []),
        *(step.what for step in probed.setup),
    ]


def details(plan: Plan, assignments: list[NodeAssignment]) -> str:
    """The ranks and each node's scripts, for --check."""
    parts = [overview(plan, assignments)]
    if rows := [
        (
            "spare" if assignment.spare else node.node_rank,
            node.name,
            assignment.workers,
            node.fabric_interface,
            node.fabric_address,
            ",".join(node.ib_devices),
            ", ".join(_to_set_up(assignment.probed)),
        )
        for assignment in assignments
        if (node := assignment.node)
    ]:
        parts.append(table(("RANK", "NODE", "WORKERS", "INTERFACE", "ADDRESS", "RDMA", "TO SET UP"), rows))
        parts += describe_ports([assignment.node for assignment in assignments if assignment.node])
    for assignment in assignments[:MAX_SHOWN]:
        for name, text in reversed(commands.render(plan, assignment).items()):
            if name != "prepare.sh":
                parts.append(
                    f"--- {assignment.host}: {assignment.probed.facts['paths']['run']}/{name}\n{text}".rstrip()
                )
    if len(assignments) > MAX_SHOWN:
        parts.append("The other nodes' commands differ as the table shows, and by their own variables.")
    for name, who in (("launch_prepare", "each node"), ("launch_prepare_once", "node 0")):
        if line := assignments[0].probed.job.settings[name]:
            parts.append(f"Before that, {who} runs: {line}")
    return "\n\n".join([*parts, "Nothing was started, because of --check."])
