"""From the hosts' surveys to the plan, or to the reason why nothing starts."""

import shlex

from ...module_utils.common.errors import MusterError
from ..ansible_ext.next_command import next_command
from ..config.per_host import check_same, may_differ
from ..text.names import counted, listed
from ..topology.overrides import read_overrides
from ..topology.placement import rank_keys
from ..workloads.setup_plan import chosen_workload
from . import slurm, ssh, validation
from .job import Job
from .model import MAX_NODES, NodeAssignment, Plan, ProbedHost


def make_plan(
    name: str, reached: dict[str, ProbedHost], unreachable: dict[str, str]
) -> tuple[Plan, list[NodeAssignment], list[str]]:
    """`unreachable` has the reason for each host that could not be probed. Also returns warnings."""
    names = [*reached, *unreachable]
    if len(names) > MAX_NODES:
        raise MusterError(f"The play has {len(names)} nodes, and a job may have {MAX_NODES}. Use --limit.")
    if len(names) > 1 and any(probed.job.under_slurm for probed in reached.values()):
        raise MusterError(
            f"With launch_backend slurm, the play's one host must be a login node. It has {listed(names)}. "
            "Use an inventory with `source: slurm`, or one whose group cluster holds the login node alone."
        )
    _check_one_job({host: probed.job for host, probed in reached.items()})
    hosts = _chosen(reached, unreachable)
    _check_idle(name, hosts)
    host, first = next(iter(hosts.items()))
    plan, assignments, warnings = (
        slurm.make_plan(name, host, first) if first.job.under_slurm else ssh.make_plan(name, hosts)
    )
    for command in {probed.job.command for probed in hosts.values() if probed.job.command}:
        validation.check_command(command, plan.node_count, first.job.under_slurm)
    return plan, assignments, warnings


def _check_one_job(jobs: dict[str, Job]) -> None:
    check_same(
        {
            host: {name: value for name, value in job.settings.items() if not may_differ(name)}
            for host, job in jobs.items()
        }
    )
    check_same({host: _job_wide_effects(job) for host, job in jobs.items()})


def _job_wide_effects(job: Job) -> dict[str, object]:
    """What the variables that may differ by host decide for the whole job."""
    workload = chosen_workload(job.settings)
    return {
        "Whether launch_script is set": bool(job.script),
        "Whether launch_command is set": bool(job.command),
        "Whether launch_command uses mpirun": job.uses_mpi,
        "The workload's checkpoint folder": workload and workload.checkpoint_dir,
        "launch_launcher_args, of which this launcher reads only node 0's,": job.launcher.central and job.launcher_args,
    }


def _chosen(reached: dict[str, ProbedHost], unreachable: dict[str, str]) -> dict[str, ProbedHost]:
    """All hosts, or the first `launch_nodes` and their spares of those that answered."""
    total = len(reached) + len(unreachable)
    job = next((probed.job for probed in reached.values()), None)
    asked = job and not job.under_slurm and job.settings["launch_nodes"]
    needed = asked + job.settings["launch_spares"] if job and asked else total
    if needed > total:
        raise MusterError(f"The job asks for {counted(needed, 'node')}, spares included, and the play has {total}.")
    if needed > len(reached):
        absent = list(unreachable)
        lines = [f"{host} cannot be reached: {unreachable[host]}" for host in absent[:10]]
        limit = shlex.quote(":".join(["cluster", *(f"!{host}" for host in absent)]))
        without = f", or train without {listed(absent)}: --limit {limit}" if reached and not asked else "."
        raise MusterError("\n".join([*lines, f"Nothing was started. Wait for the nodes or fix SSH{without}"]))
    if needed == len(reached):
        return reached
    keys = rank_keys({host: read_overrides(host, probed.host_variables) for host, probed in reached.items()})
    return {host: reached[host] for host in sorted(reached, key=keys.__getitem__)[:needed]}


def _check_idle(name: str, hosts: dict[str, ProbedHost]) -> None:
    if busy := [host for host, each in hosts.items() if name in each.facts["live"]]:
        stop = next_command("stop", "-e", f"launch_name={name}")
        raise MusterError(
            f"The run {name} is still live on {listed(busy)}. Choose another launch_name, or stop it: {stop}"
        )
    measured = [host for host, each in hosts.items() if each.facts["benchmarking"]]
    if measured and not hosts[measured[0]].job.settings["launch_allow_busy_gpus"]:
        raise MusterError(
            f"A benchmark is running on {listed(measured)}, and would blame the nodes for this job's load. "
            "Wait for it, or set launch_allow_busy_gpus=true."
        )
    for host, each in hosts.items():
        settings, paths = each.job.settings, each.facts["paths"]
        changes_folder = settings["launch_src"] or each.job.checkpoint_dir or chosen_workload(settings)
        for other, workdir in each.facts["live"].items():
            if changes_folder and workdir == paths["workdir"]:
                raise MusterError(f"The live run {other} works in {workdir} on {host}. Choose another launch_workdir.")
        may_appear = settings["launch_prepare"] or settings["launch_prepare_once"] or settings["launch_slurm_image"]
        if settings["launch_venv"] and not each.facts["has_python"] and not may_appear:
            raise MusterError(
                f"launch_venv has no {paths['environment']}/bin/python on {host}. Name an environment that is there."
            )
