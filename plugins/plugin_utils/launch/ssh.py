"""From the nodes' surveys to each node's seat, for a job that is started over SSH."""

from ...module_utils.common.errors import Refusal
from ..checks.preflight import preflight
from ..text.names import counted, listed
from ..topology.placement import Node, place_nodes
from .model import Candidate, Meeting, Plan, Seat, limits_of, new_run


def make_plan(name: str, candidates: dict[str, Candidate]) -> tuple[Plan, list[Seat], list[str]]:
    """Also returns the preflight's warnings."""
    facts = {host: each.survey["facts"] for host, each in candidates.items()}
    nodes = place_nodes(facts, {host: each.given for host, each in candidates.items()})
    head, job = nodes[0], candidates[nodes[0].name].job
    settings = job.settings
    seats = _seat(nodes, candidates, settings["launch_spares"])
    working = [seat for seat in seats if not seat.spare]
    even = len({seat.workers for seat in seats}) == 1
    if not even and len(working) < len(seats):
        raise Refusal("launch_spares needs the same number of workers on every node. Set launch_nproc_per_node.")
    if not even and job.launcher == "accelerate":
        raise Refusal("accelerate needs the same number of workers on every node. Set launch_nproc_per_node.")
    if (without := [seat.host for seat in seats if not seat.gpu_count]) and len(without) < len(seats):
        raise Refusal(
            f"{listed(without)} would train without GPUs, unlike the rest. Mend the driver there, or use --limit."
        )
    if job.uses_mpi:
        _check_mpi(seats, head, required=job.launcher == "mpirun")
    warnings = _check_twins(seats)
    if settings["launch_preflight"]:
        warnings += _preflight(nodes, seats, settings["launch_allow_busy_gpus"])
    if "NCCL_TOPO_FILE" not in job.env:
        warnings += sorted(filter(None, {seat.candidate.survey["image"]["warning"] for seat in seats}))

    ports = candidates[head.name].survey["free_ports"]
    if settings["launch_port"] not in (None, ports[0]):
        raise Refusal(
            f"launch_port {settings['launch_port']} is not free on {head.name}. Leave it out to get a free one."
        )
    limits = limits_of(job)
    if limits["require_rdma"] is None:
        limits["require_rdma"] = len(working) > 1 and all(node.ib_devices for node in nodes[: len(working)])
    run = new_run(name, job, [node.name for node in nodes], sum(seat.workers for seat in working), not without)
    meeting = Meeting(head.fabric_address, head.fabric_kind, ports[0], ports[1])
    return Plan(run, limits, head.name, len(working), even, meeting, batch=None), seats, warnings


def _seat(nodes: list[Node], candidates: dict[str, Candidate], spares: int) -> list[Seat]:
    if spares >= len(nodes):
        raise Refusal(f"launch_spares is {spares}, which leaves none of the {counted(len(nodes), 'node')} to work.")
    seats, first_rank = [], 0
    for node in nodes:
        candidate = candidates[node.name]
        gpus = candidate.job.gpus
        if gpus and max(gpus) >= node.gpu_count:
            raise Refusal(f"launch_gpus names GPU {max(gpus)}, but {node.name} has {counted(node.gpu_count, 'GPU')}.")
        if gpus is None and "gpu_count" in node.stated:
            gpus = list(range(node.gpu_count))
        gpu_count = node.gpu_count if gpus is None else len(gpus)
        workers = candidate.job.settings["launch_nproc_per_node"] or gpu_count or 1
        spare = node.node_rank >= len(nodes) - spares
        seats.append(Seat(node.name, node, candidate, gpus, gpu_count, workers, first_rank, spare))
        first_rank += workers
    return seats


def _check_twins(seats: list[Seat]) -> list[str]:
    """One machine under two names. With a muster_home or GPUs of its own for each name, that is meant."""
    machines: dict[str, list[Seat]] = {}
    for seat in seats:
        machines.setdefault(seat.candidate.survey["facts"]["network_stack"] or seat.host, []).append(seat)
    warnings = []
    for twins in (each for each in machines.values() if len(each) > 1):
        same = f"{listed(seat.host for seat in twins)} are one machine"
        gpus = [index for seat in twins for index in seat.gpus or range(seat.gpu_count)]
        if len(set(gpus)) < len(gpus):
            raise Refusal(f"{same}, and would use the same GPUs. List it once, or give each its own launch_gpus.")
        if not gpus and len({seat.candidate.survey["paths"]["workdir"] for seat in twins}) < len(twins):
            warnings.append(f"{same}. If that is a slip, list it once; if not, give each its own muster_home.")
    return warnings


def _check_mpi(seats: list[Seat], head: Node, required: bool) -> None:
    found = {seat.host: seat.candidate.survey["mpi"] for seat in seats}
    if required and (without := [host for host, mpi in found.items() if not mpi]):
        raise Refusal(f"The launcher mpirun needs Open MPI, which {listed(without)} lacks. Install openmpi-bin.")
    if len(seats) > 1 and ":" in head.fabric_address and (mpi := found[head.name]) and not mpi["speaks_ipv6"]:
        raise Refusal(
            f"The nodes meet over IPv6, and {mpi['mpirun']} was built without it. "
            "Use torchrun, or set fabric_interface to one with IPv4."
        )


def _preflight(nodes: list[Node], seats: list[Seat], allow_busy_gpus: bool) -> list[str]:
    findings = preflight(
        {seat.host: seat.candidate.survey["facts"] for seat in seats},
        nodes,
        {seat.host: seat.gpus for seat in seats},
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
        raise Refusal("\n".join(["Nothing was started.", *failed[:20], "To start anyway, set launch_preflight=false."]))
    return lines("warn")[:20]
