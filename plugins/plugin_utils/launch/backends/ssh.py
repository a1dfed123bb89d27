"""The SSH backend: rank the hosts, choose their addresses and run the preflight checks."""

from dataclasses import dataclass, replace
from typing import Any

from ....module_utils.common.errors import MusterError, not_none
from ....module_utils.common.names import counted, listed
from ....module_utils.common.run_model import BackendSpec, NodeStatus
from ....module_utils.preflight.preflight import preflight
from ....module_utils.topology.placement import NodePlacement, place_nodes
from ...ansible_ext.action import NodeAction
from ...ansible_ext.front_end import command_name
from ...runs.follow import follow
from .. import validation
from ..gpu_nodes import gpu_warnings
from ..image_checks import facts_for_job
from ..images import needs_refresh
from ..job import Job
from ..launchers import Launcher
from ..model import NodeAssignment, Plan, PlannedLaunch, ProbedHost, new_run, policy_of
from ..network import on_one_network, spread_rdma_off
from ..other_runs import awaited_runs, will_free_nodes
from .base import Backend


@dataclass(frozen=True, kw_only=True)
class SshBackend(Backend):
    """An instance holds the rendezvous: node 0's address and ports."""

    name = "ssh"

    address: str
    fabric_kind: str
    worker_port: int
    supervisor_port: int
    awaited: list[str]  # the names of the live runs that this one waits for

    @classmethod
    def node_name(cls, host: str) -> str:
        return host

    @classmethod
    def hosts_needed(cls, job: Job, hosts: list[str]) -> int | None:
        nodes: int | None = job.settings["launch_nodes"]
        return nodes + job.settings["launch_spares"] if nodes else None

    @classmethod
    def plan(cls, name: str, hosts: dict[str, ProbedHost]) -> PlannedLaunch:
        facts = {host: facts_for_job(probed) for host, probed in hosts.items()}
        given = {host: probed.host_variables for host, probed in hosts.items()}
        nodes = spread_rdma_off(place_nodes(facts, given, {host: probed.job.env for host, probed in hosts.items()}))
        head, job = nodes[0], hosts[nodes[0].name].job
        assignments = _assign(nodes, hosts, job.settings["launch_spares"])
        working = [assignment for assignment in assignments if not assignment.spare]
        even = len({assignment.workers for assignment in assignments}) == 1
        if not even and (job.settings["launch_spares"] or job.launcher.needs_equal_workers):
            what = "launch_spares" if job.settings["launch_spares"] else job.launcher.name
            raise MusterError(f"{what} needs the same number of workers on every node. Set launch_nproc_per_node.")
        awaited, will_be_free = awaited_runs(name, hosts), will_free_nodes(name, hosts)
        warnings = _check_nodes(job, nodes, assignments, will_be_free)
        with_nccl, more_warnings = on_one_network([not_none(each.node) for each in assignments if each.gpu_count])
        nodes = list(({node.name: node for node in nodes} | {node.name: node for node in with_nccl}).values())
        assignments = [replace(each, node=node) for each, node in zip(assignments, nodes, strict=True)]
        warnings += more_warnings
        for line, count in {each for probed in hosts.values() for each in probed.job.shell_lines(len(working))}:
            validation.check_command(line, count, under_slurm=False)

        worker_port, supervisor_port = hosts[head.name].facts["free_ports"]
        if (port := job.settings["launch_port"]) not in (None, worker_port) and not will_be_free:
            raise MusterError(f"launch_port {port} is not free on {head.name}. Leave it out to get a free one.")
        policy = policy_of(job)
        if policy["require_rdma"] is None:
            policy["require_rdma"] = len(working) > 1 and all(node.expects_rdma for node in nodes[: len(working)])
        world_size = sum(assignment.workers for assignment in working)
        run = new_run(
            name,
            job,
            [node.name for node in nodes],
            world_size,
            on_gpus=any(assignment.gpu_count for assignment in working),
            after=[run["id"] for run in awaited.values()],
        )
        backend = cls(
            address=head.fabric_address,
            fabric_kind=head.fabric_kind,
            worker_port=port or worker_port,
            supervisor_port=supervisor_port,
            awaited=list(awaited),
        )
        plan = Plan(
            run=run,
            policy=policy,
            head=head.name,
            node_count=len(working),
            even=even,
            backend=backend,
            refresh_image=needs_refresh(assignments),
        )
        return PlannedLaunch(plan, assignments, warnings)

    def describe(self, plan: Plan) -> str:
        return f"rendezvous at {plan.head} ({self.address}, {self.fabric_kind})"

    def template_values(self, assignment: NodeAssignment) -> dict[str, Any]:
        return {"node": assignment.node, "library_folders": facts_for_job(assignment.probed)["site"]["library_folders"]}

    def spec(self, assignment: NodeAssignment) -> BackendSpec:
        node, live = not_none(assignment.node), assignment.probed.facts["live_runs"]
        return {
            "node": node.name,
            "address": node.fabric_address,
            "interface": node.fabric_interface,
            "head_address": self.address,
            "head_port": self.supervisor_port,
            "worker_port": self.worker_port,
            "deadline": None,
            "after": next(iter(self.awaited), None),
            "awaited": {live[name]["id"]: live[name]["folder"] for name in self.awaited if name in live},
        }

    def follow(self, action: NodeAction, plan: Plan, folder: str, detach: bool) -> NodeStatus | None:
        return follow(action, folder, plan.run["id"], plan.policy, detach)


def _check_nodes(
    job: Job, nodes: list[NodePlacement], assignments: list[NodeAssignment], will_be_free: bool
) -> list[str]:
    """Refuse nodes that cannot run the job together. Returns warnings."""
    without_gpus = [assignment.host for assignment in assignments if not assignment.gpu_count]
    if 0 < len(without_gpus) < len(assignments) and not job.task.cpu_nodes:
        raise MusterError(
            f"{listed(without_gpus)} would train without GPUs, unlike the rest. Fix the driver there, or use --limit."
        )
    if job.uses_mpi and not job.container:
        _check_mpi(assignments, nodes[0], job.launcher)
    warnings = _check_duplicate_machines(assignments)
    if job.settings["launch_preflight"]:
        warnings += _preflight(nodes, assignments, will_be_free or job.settings["launch_allow_busy_gpus"])
    return warnings + gpu_warnings([assignment for assignment in assignments if assignment.gpu_count])


def _assign(nodes: list[NodePlacement], hosts: dict[str, ProbedHost], spares: int) -> list[NodeAssignment]:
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
        assignments.append(
            NodeAssignment(
                host=node.name,
                node=node,
                probed=probed,
                gpus=gpus,
                gpu_count=gpu_count,
                workers=workers,
                first_rank=first_rank,
                spare=spare,
            )
        )
        first_rank += workers
    return assignments


def _check_duplicate_machines(assignments: list[NodeAssignment]) -> list[str]:
    """Find one machine under two names. That is allowed where each name has its own muster_home or GPUs."""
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
            warnings.append(f"{same}. If that is a mistake, list it once; if not, give each its own muster_home.")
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
        {assignment.host: facts_for_job(assignment.probed) for assignment in assignments},
        nodes,
        {assignment.host: assignment.gpus for assignment in assignments},
        allow_busy_gpus,
        command_name("stop"),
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
