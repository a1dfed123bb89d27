"""Decide what a launch does about the live runs on its hosts: wait for them, replace one, or refuse to start."""

from ...module_utils.common.errors import MusterError
from ...module_utils.common.names import listed
from ...module_utils.operations.launch_facts import LiveRun
from ..ansible_ext.front_end import as_option
from ..ansible_ext.next_command import next_command
from ..workloads.setup_plan import chosen_workload
from .model import ProbedHost


def awaited_runs(name: str, hosts: dict[str, ProbedHost]) -> dict[str, LiveRun]:
    """The live runs to wait for, by name: the one in `launch_after`, and then those that this one waits for.

    With all of them, stopping a run in the middle of a row does not let the next one start early. A run that replaces a
    waiting one takes its place.
    """
    live, replaced = _live_runs(hosts), replaced_run(name, hosts)
    if named := next(iter(hosts.values())).job.settings["launch_after"]:
        ids = [live[named]["id"], *live[named]["after"]] if named in live else []
    else:
        ids = replaced["after"] if replaced else []
    by_id = {run["id"]: other for other, run in live.items()}
    return {by_id[run_id]: live[by_id[run_id]] for run_id in ids if run_id in by_id}


def replaced_run(name: str, hosts: dict[str, ProbedHost]) -> LiveRun | None:
    return _live_runs(hosts).get(name) if next(iter(hosts.values())).job.settings["launch_replace"] else None


def will_free_nodes(name: str, hosts: dict[str, ProbedHost]) -> bool:
    """Whether a run that now holds GPUs and ports will have ended before this one starts."""
    return bool(awaited_runs(name, hosts) or replaced_run(name, hosts))


def check_other_runs(name: str, hosts: dict[str, ProbedHost]) -> list[str]:
    """Refuse a launch that would disturb a live run. Returns warnings."""
    settings = next(iter(hosts.values())).job.settings
    if settings["launch_replace"] and not settings["launch_name"]:
        raise MusterError("launch_replace needs launch_name, the name of the run to replace.")
    _check_after(name, settings["launch_after"], hosts)
    replaced, awaited = replaced_run(name, hosts), awaited_runs(name, hosts)
    if not replaced and (busy := [host for host, probed in hosts.items() if name in probed.facts["live"]]):
        stop = next_command("stop", "-e", f"launch_name={name}")
        remedy = "Add the nodes that it runs on" if settings["launch_replace"] else f"Add {as_option('launch_replace')}"
        raise MusterError(
            f"The run {name} is still live on {listed(busy)}. {remedy}, choose another launch_name, or stop it: {stop}"
        )
    for host, probed in hosts.items():
        job = probed.job
        # Files are put in place at once, and saves only at the start.
        sends_files = job.settings["launch_src"] or chosen_workload(job.settings)
        for other, workdir in probed.facts["live"].items():
            disturbs = sends_files or (job.checkpoint_dir and other not in awaited)
            if other != name and disturbs and workdir == probed.facts["paths"]["workdir"]:
                raise MusterError(f"The live run {other} works in {workdir} on {host}. Choose another launch_workdir.")
    others = {other: run for other, run in _live_runs(hosts).items() if other != name}
    if replaced and (waiting := [other for other, run in others.items() if replaced["id"] in run["after"]]):
        raise MusterError(
            f"{name} was not replaced, since {listed(waiting)} would stop waiting for it and run beside the new run. "
            "Stop the waiting runs first, from the last to the first, and queue them again afterwards."
        )
    ahead = next(iter(awaited), None)
    rivals = [other for other, run in others.items() if ahead and awaited[ahead]["id"] in run["after"]]
    if not rivals:
        return []
    last = max(rivals, key=lambda other: len(others[other]["after"]))
    return [
        f"This run will share the nodes with {listed(rivals)}, which {ahead} also holds back. "
        f"To run them in turn, stop this one and launch it with {as_option('launch_after', last)}."
    ]


def _check_after(name: str, after: str | None, hosts: dict[str, ProbedHost]) -> None:
    if after == name:
        raise MusterError(f"launch_after names this run itself, {name}. Give the new run another launch_name.")
    known = sorted({known for probed in hosts.values() for known in probed.facts["run_names"]})
    if after and after not in known:
        have = f"They have {listed(known)}." if known else "They have no runs."
        raise MusterError(f"launch_after is {after}, and the nodes have no run of that name. {have}")


def _live_runs(hosts: dict[str, ProbedHost]) -> dict[str, LiveRun]:
    return {name: run for probed in hosts.values() for name, run in probed.facts["live_runs"].items()}
