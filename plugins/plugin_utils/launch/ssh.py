"""From the nodes' surveys to each node's assignment, for a job that is started over SSH."""

from ...module_utils.common.errors import MusterError
from ..checks.preflight import preflight
from ..text.names import counted, listed
from ..topology.placement import NodePlacement, place_nodes
from .launchers import Launcher
from .model import NodeAssignment, Plan, ProbedHost, Rendezvous, new_run, policy_of


def make_plan(name: str, hosts: dict[str, ProbedHost]) -> tuple[Plan, list[NodeAssignment], list[str]]:
    """Also returns the preflight's warnings."""
    facts = {host: each.facts["hardware"] for host, each in hosts.items()}
    nodes = place_nodes(facts, {host: each.host_variables for host, each in hosts.items()})
    head, job = nodes[0], hosts[nodes[0].name].job
    settings = job.settings
    assignments = _assignment(nodes, hosts, settings["launch_spares"])
    working = [assignment for assignment in assignments if not assignment.spare]
    even = len({assignment.workers for assignment in assignments}) == 1
    if not even and len(working) < len(assignments):
        raise MusterError("launch_spares needs the same number of workers on every node. Set launch_nproc_per_node.")
    if not even and job.launcher.needs_equal_workers:
        raise MusterError(
            f"{job.launcher.name} needs the same number of workers on every node. Set launch_nproc_per_node."
        )
    if (without := [assignment.host for assignment in assignments if not assignment.gpu_count]) and len(without) < len(
        assignments
    ):
        raise MusterError(
            f"{listed(without)} would train without GPUs, unlike the rest. Mend the driver there, or use --limit."
        )
    if job.uses_mpi:
        _check_mpi(assignments, head, job.launcher)
    warnings = _check_duplicate_machines(assignments)
    if settings["launch_preflight"]:
        warnings += _preflight(nodes, assignments, settings["launch_allow_busy_gpus"])
    if "NCCL_TOPO_FILE" not in job.env:
        warnings += sorted(filter(None, {assignment.probed.facts["image"]["warning"] for assignment in assignments}))

    ports = hosts[head.name].facts["free_ports"]
    if settings["launch_port"] not in (None, ports[0]):
        raise MusterError(
            f"launch_port {settings['launch_port']} is not free on {head.name}. Leave it out to get a free one."
        )
    limits = policy_of(job)
    if limits["require_rdma"] is None:
        limits["require_rdma"] = len(working) > 1 and all(node.ib_devices for node in nodes[: len(working)])
    run = new_run(
        name, job, [node.name for node in nodes], sum(assignment.workers for assignment in working), not without
    )
    rendezvous = Rendezvous(head.fabric_address, head.fabric_kind, ports[0], ports[1])
    return Plan(run, limits, head.name, len(working), even, rendezvous, batch=None), assignments, warnings


def _assignment(nodes: list[NodePlacement], hosts: dict[str, ProbedHost], spares: int) -> list[NodeAssignment]:
    if spares >= len(nodes):
        raise MusterError(f"launch_spares is {spares}, which leaves none of the {counted(len(nodes), 'node')} to work.")
    assignments, first_rank = [], 0
    for node in nodes:
        probed = hosts[node.name]
        gpus = probed.job.gpus
        if gpus and max(gpus) >= node.gpu_count:
            raise MusterError(
                f"launch_gpus names GPU {max(gpus)}, but {node.name} has {counted(node.gpu_count, 'GPU')}."
            )
        if gpus is None and "gpu_count" in node.overridden:
            gpus = list(range(node.gpu_count))
        gpu_count = node.gpu_count if gpus is None else len(gpus)
        workers = probed.job.settings["launch_nproc_per_node"] or gpu_count or 1
        spare = node.node_rank >= len(nodes) - spares
        assignments.append(NodeAssignment(node.name, node, probed, gpus, gpu_count, workers, first_rank, spare))
        first_rank += workers
    return assignments


def _check_duplicate_machines(assignments: list[NodeAssignment]) -> list[str]:
    """One machine under two names. With a muster_home or GPUs of its own for each name, that is meant."""
    machines: dict[str, list[NodeAssignment]] = {}
    for assignment in assignments:
        machines.setdefault(assignment.probed.facts["hardware"]["network_stack"] or assignment.host, []).append(
            assignment
        )
    warnings = []
    for aliases in (each for each in machines.values() if len(each) > 1):
        same = f"{listed(assignment.host for assignment in aliases)} are one machine"
        gpus = [index for assignment in aliases for index in assignment.gpus or range(assignment.gpu_count)]
        if len(set(gpus)) < len(gpus):
            raise MusterError(f"{same}, and would use the same GPUs. List it once, or give each its own launch_gpus.")
        if not gpus and len({assignment.probed.facts["paths"]["workdir"] for assignment in aliases}) < len(aliases):
            warnings.append(f"{same}. If that is a slip, list it once; if not, give each its own muster_home.")
    return warnings


def _check_mpi(assignments: list[NodeAssignment], head: NodePlacement, launcher: Launcher) -> None:
    found = {assignment.host: assignment.probed.facts["mpi"] for assignment in assignments}
    if launcher.needs_mpi and (without := [host for host, mpi in found.items() if not mpi]):
        raise MusterError(
            f"The launcher {launcher.name} needs Open MPI, which {listed(without)} lacks. Install openmpi-bin."
        )
    if len(assignments) > 1 and ":" in head.fabric_address and (mpi := found[head.name]) and not mpi["speaks_ipv6"]:
        raise MusterError(
            f"The nodes meet over IPv6, and {mpi['mpirun']} was built without it. "
            "Use torchrun, or set fabric_interface to one with IPv4."
        )


def _preflight(nodes: list[NodePlacement], assignments: list[NodeAssignment], allow_busy_gpus: bool) -> list[str]:
    findings = preflight(
        {assignment.host: assignment.probed.facts["hardware"] for assignment in assignments},
        nodes,
        {assignment.host: assignment.gpus for assignment in assignments},
        allow_busy_gpus,
    )

    def lines(verdict: str) -> list[str]:
        alike: dict[str, list[str]] = {}
        for host, found in findings.items():
            for finding in found:
                if finding.verdict == verdict:
                    alike.setdefault(f"{finding.detail} ({finding.check}). {finding.advice or ''}", []).append(host)
        return [f"{listed(hosts)}: {text}".strip() for text, hosts in alike.items()]

    if failed := lines("fail"):
        raise MusterError(
            "\n".join(["Nothing was started.", *failed[:20], "To start anyway, set launch_preflight=false."])
        )
    return lines("warn")[:20]
