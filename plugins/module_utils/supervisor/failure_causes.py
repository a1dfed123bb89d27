"""Build the failure causes that only supervisors can see, such as lost nodes, time-outs and hangs."""

from __future__ import annotations

from collections import Counter

from ..common.run_model import AGAIN, Cause, SupervisorSpec, cause
from ..slurm.requeue_policy import OUT_OF_TIME
from .stacks import StackLocation


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def stopped() -> Cause:
    return cause("stopped", None, "The job was asked to stop.", AGAIN)


def signalled_by_slurm() -> Cause:
    return cause("stopped", None, "Slurm has signalled the job, as it does on scancel and on preemption.", AGAIN)


def time_limit(seconds: float) -> Cause:
    return cause("time_limit", None, f"The job reached launch_time_limit, {seconds:g} s.", AGAIN)


def gpu_idle(node: str, gpu: int, percent: float, seconds: float) -> Cause:
    advice = "Check what the job was waiting for. To allow that, raise launch_idle_timeout or the task's `time_window`."
    return cause(
        "gpu_idle", node, f"The use of GPU {gpu} on {node} stayed below {percent:g}% for {seconds:g} s.", advice
    )


def allocation_ending() -> Cause:
    return cause("time_limit", None, OUT_OF_TIME, AGAIN)


def silent(node: str, observer: str, seconds: float) -> Cause:
    advice = f"Check {node} and its link, then run the same name again, with --limit if the node is gone for good."
    return cause("node_lost", node, f"{observer} heard nothing from {node} for {seconds:g} s.", advice)


def cut_off(head: str) -> Cause:
    advice = f"Check the link of {head}, then run the same name again, with --limit if the node is gone for good."
    return cause("node_lost", head, f"{head} lost touch with all the other nodes at once.", advice)


def supervisor_gone(node: str) -> Cause:
    advice = f"Look in the kernel log of {node} for a reboot or an out-of-memory kill, then run the same name again."
    return cause("node_lost", node, f"The supervisor on {node} closed its connection and is gone.", advice)


def head_never_connected(spec: SupervisorSpec, error: str) -> Cause:
    head, seconds = spec["run"]["nodes"][0], spec["limits"]["start_timeout"]
    where = f"{spec['head_address']} port {spec['head_port']}"
    evidence = f"{spec['node']} could not reach {head} at {where} within {seconds:g} s: {error}."
    return cause("start_timeout", spec["node"], evidence, _START_ADVICE)


def never_joined(absent: list[str], spec: SupervisorSpec) -> Cause:
    where = f"{spec['head_address']} port {spec['head_port']}"
    evidence = f"{_some(absent)} did not reach {spec['node']} at {where} within {spec['limits']['start_timeout']:g} s."
    return cause("start_timeout", absent[0], evidence, _START_ADVICE)


_START_ADVICE = (
    "If the controller was interrupted, run the job again. Otherwise check that the nodes can reach each other "
    "over fabric_interface, with no firewall between them."
)


def never_prepared(slow: list[str], seconds: float) -> Cause:
    evidence = f"{_some(slow)} was still preparing {seconds:g} s after the controller left."
    return cause("start_timeout", slow[0], evidence, "Stay attached until the job runs, or raise launch_start_timeout.")


def node_error(node: str, error: str) -> Cause:
    return cause("node_error", node, f"Muster could not do its work there: {error}", "Fix that and run the job again.")


def restore_failed(node: str, error: str) -> Cause:
    advice = "Fix that, and run the same name again. The saves are kept."
    return cause("restore_failed", node, f"The save could not be put in place: {error}", advice)


def save_lost(evidence: str) -> Cause:
    advice = "Add the nodes that hold it, if there are any. To start from zero instead, set launch_fresh=true."
    return cause("restore_failed", None, evidence, advice)


def sockets(node: str, evidence: str, reason: str) -> Cause:
    return cause(
        "socket_fallback", node, evidence, f"{reason} To train over TCP anyway, set launch_require_rdma=false."
    )


def hang(places: list[tuple[str, StackLocation]], seconds: float) -> Cause:
    """Name the ranks whose stacks differ from the rest, preferring those that are not in a collective."""
    evidence = f"Nothing was printed or saved for {seconds:g} s."
    advice = "The stacks are in the nodes' logs and in dumps/. If the job was only quiet, raise launch_hang_timeout."
    if not places:
        return cause("hang", None, evidence, advice)
    sizes = Counter(place["where"] for __, place in places)
    node, odd = min(places, key=lambda each: (each[1]["waiting"], sizes[each[1]["where"]]))
    if len(sizes) == 1 and len(places) > 1:
        return cause("hang", None, f"{evidence} All {len(places)} processes are at {odd['where']}.", advice)
    ranks = [str(place["rank"]) for __, place in places if place["where"] == odd["where"]]
    if odd["rank"] is None:
        who = "The job is"
    else:
        who = f"Rank {ranks[0]} is" if len(ranks) == 1 else f"Ranks {_some(ranks)} are"
    evidence += f" {who} at {odd['where']}"
    del sizes[odd["where"]]
    if sizes:
        where, count = sizes.most_common(1)[0]
        evidence += f"; {count} other{' is' if count == 1 else 's are'} at {where}"
    return cause("hang", node, evidence + ".", advice, odd["rank"])
