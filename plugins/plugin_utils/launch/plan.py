"""Choose the hosts of a launch, check that they are idle and agree on the job, and let the backend plan it."""

import shlex

from ...module_utils.common.errors import MusterError
from ...module_utils.common.names import counted, listed
from ...module_utils.topology.overrides import read_overrides
from ...module_utils.topology.placement import rank_keys
from ..config.per_host import check_same, may_differ
from ..workloads.setup_plan import chosen_workload
from .backends.registry import backend_for
from .dstack_nodes import fit_to_task
from .job import Job
from .model import MAX_NODES, PlannedLaunch, ProbedHost
from .other_runs import check_other_runs, replaced_run


def make_plan(name: str, reached: dict[str, ProbedHost], unreachable: dict[str, str]) -> PlannedLaunch:
    """`unreachable` has the reason for each host that could not be probed."""
    names = [*reached, *unreachable]
    if len(names) > MAX_NODES:
        raise MusterError(f"The play has {len(names)} nodes, and a job may have {MAX_NODES}. Use --limit.")
    if not reached:
        raise _unreachable_error(unreachable, offer_limit=False)
    volatile = set.intersection(*(probed.volatile for probed in reached.values()))
    _check_one_job({host: probed.job for host, probed in reached.items()}, volatile)
    job = next(iter(reached.values())).job
    backend = backend_for(job)
    hosts = _choose_hosts(reached, unreachable, backend.hosts_needed(job, names))
    hosts, warnings = fit_to_task(hosts)
    warnings += check_other_runs(name, hosts)
    _check_ready(hosts)
    planned = backend.plan(name, hosts)
    if replaced := replaced_run(name, hosts):  # its node 0 ends last, and the other nodes start without waiting
        planned.plan.policy["start_timeout"] += replaced["save_grace"]
    return planned._replace(warnings=warnings + planned.warnings)


def _check_one_job(jobs: dict[str, Job], volatile: set[str]) -> None:
    check_same(
        {
            host: {name: value for name, value in job.settings.items() if not (may_differ(name) or name in volatile)}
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


def _unreachable_error(unreachable: dict[str, str], offer_limit: bool) -> MusterError:
    lines = [f"{host} cannot be reached: {reason}" for host, reason in unreachable.items()][:10]
    limit = shlex.quote(":".join(["cluster", *(f"!{host}" for host in unreachable)]))
    without = f", or train without {listed(unreachable)}: --limit {limit}" if offer_limit else "."
    return MusterError("\n".join([*lines, f"Nothing was started. Wait for the nodes or fix SSH{without}"]))


def _choose_hosts(
    reached: dict[str, ProbedHost], unreachable: dict[str, str], asked: int | None
) -> dict[str, ProbedHost]:
    """All hosts, or the first `asked` by rank of those that answered."""
    total = len(reached) + len(unreachable)
    needed = asked or total
    if needed > total:
        raise MusterError(f"The job asks for {counted(needed, 'node')}, spares included, and the play has {total}.")
    if needed > len(reached):
        raise _unreachable_error(unreachable, offer_limit=not asked)
    if needed == len(reached):
        return reached
    keys = rank_keys({host: read_overrides(host, probed.host_variables) for host, probed in reached.items()})
    return {host: reached[host] for host in sorted(reached, key=keys.__getitem__)[:needed]}


def _check_ready(hosts: dict[str, ProbedHost]) -> None:
    measured = [host for host, probed in hosts.items() if probed.facts["benchmarking"]]
    if measured and not hosts[measured[0]].job.settings["launch_allow_busy_gpus"]:
        raise MusterError(
            f"A benchmark is running on {listed(measured)}, and would blame the nodes for this job's load. "
            "Wait for it, or set launch_allow_busy_gpus=true."
        )
    for host, probed in hosts.items():
        settings, paths = probed.job.settings, probed.facts["paths"]
        may_appear = settings["launch_prepare"] or settings["launch_prepare_once"] or settings["launch_image"]
        if settings["launch_venv"] and not probed.facts["has_python"] and not may_appear:
            raise MusterError(
                f"launch_venv has no {paths['environment']}/bin/python on {host}. Name an environment that is there."
            )
