"""From the nodes' surveys to each node's orders, or to the reason why nothing starts."""

import os
import time
from dataclasses import dataclass
from typing import Any

from ...module_utils.errors import Refusal
from ...module_utils.runs.model import Limits, Run
from ...module_utils.runs.survey import Survey
from ..checks.preflight import preflight
from ..fabric import Node, place_nodes
from ..hints import next_command
from ..naming import counted, listed
from ..setup import chosen_workload
from ..setup_steps import SetupStep
from .job import Job

MOST_NODES = 1024


@dataclass(frozen=True)
class Candidate:
    """One host, after its first call."""

    job: Job
    given: dict[str, Any]  # its host variables
    survey: Survey
    setup: list[SetupStep]  # those that it still needs


@dataclass(frozen=True)
class Seat:
    node: Node
    candidate: Candidate
    gpus: list[int] | None  # None leaves all visible
    gpu_count: int
    workers: int
    first_rank: int
    spare: bool


@dataclass(frozen=True)
class Plan:
    """What is the same for all nodes."""

    run: Run
    limits: Limits
    head: Node
    worker_port: int
    supervisor_port: int
    even: bool  # all nodes have the same number of workers

    @property
    def seat_count(self) -> int:
        return len(self.run["nodes"]) - self.run["spares"]


def make_plan(name: str, candidates: dict[str, Candidate]) -> tuple[Plan, list[Seat], list[str]]:
    """Also returns the preflight's warnings."""
    _check_idle(name, candidates)
    facts = {host: each.survey["facts"] for host, each in candidates.items()}
    nodes = place_nodes(facts, {host: each.given for host, each in candidates.items()})
    head = candidates[nodes[0].name]
    settings, workload = head.job.settings, chosen_workload(head.job.settings)
    seats = _seat(nodes, candidates, settings["launch_spares"])
    working = [seat for seat in seats if not seat.spare]
    even = len({seat.workers for seat in seats}) == 1
    if not even and len(working) < len(seats):
        raise Refusal("launch_spares needs the same number of workers on every node. Set launch_nproc_per_node.")
    if (without := [seat.node.name for seat in seats if not seat.gpu_count]) and len(without) < len(seats):
        raise Refusal(
            f"{listed(without)} would train without GPUs, unlike the rest. Mend the driver there, or use --limit."
        )
    warnings = _preflight(seats, settings["launch_allow_busy_gpus"]) if settings["launch_preflight"] else []

    ports = head.survey["free_ports"]
    if settings["launch_port"] not in (None, ports[0]):
        raise Refusal(
            f"launch_port {settings['launch_port']} is not free on {nodes[0].name}. Leave it out to get a free one."
        )
    require_rdma = settings["launch_require_rdma"]
    if require_rdma is None:
        require_rdma = len(working) > 1 and all(seat.node.ib_devices for seat in working)
    run: Run = {
        "id": f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{os.urandom(3).hex()}",
        "name": name,
        "created": time.time(),
        "nodes": [node.name for node in nodes],
        "spares": len(seats) - len(working),
        "world_size": sum(seat.workers for seat in working),
        "on_gpus": not without,
        "launcher": "command" if head.job.command else settings["launch_launcher"],
        "workload": workload.name if workload else None,
        "checkpoint_dir": head.job.checkpoint_dir or (workload.checkpoint_dir if workload else None),
    }
    limits: Any = {key: settings[f"launch_{key}"] for key in Limits.__annotations__} | {"require_rdma": require_rdma}
    return Plan(run, limits, nodes[0], ports[0], ports[1], even), seats, warnings


def _check_idle(name: str, candidates: dict[str, Candidate]) -> None:
    if busy := [host for host, each in candidates.items() if name in each.survey["live"]]:
        stop = next_command("stop", "-e", f"launch_name={name}")
        raise Refusal(f"The run {name} is still live on {listed(busy)}. Choose another launch_name, or stop it: {stop}")
    for host, each in candidates.items():
        settings, paths = each.job.settings, each.survey["paths"]
        changes_folder = settings["launch_src"] or each.job.checkpoint_dir or chosen_workload(settings)
        for other, workdir in each.survey["live"].items():
            if changes_folder and workdir == paths["workdir"]:
                raise Refusal(f"The live run {other} works in {workdir} on {host}. Choose another launch_workdir.")
        if settings["launch_venv"] and not each.survey["has_python"] and not settings["launch_prepare"]:
            raise Refusal(
                f"launch_venv has no {paths['environment']}/bin/python on {host}. Name an environment that is there."
            )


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
        seats.append(Seat(node, candidate, gpus, gpu_count, workers, first_rank, node.node_rank >= len(nodes) - spares))
        first_rank += workers
    return seats


def _preflight(seats: list[Seat], allow_busy_gpus: bool) -> list[str]:
    findings = preflight(
        {seat.node.name: seat.candidate.survey["facts"] for seat in seats},
        [seat.node for seat in seats],
        {seat.node.name: seat.gpus for seat in seats},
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
