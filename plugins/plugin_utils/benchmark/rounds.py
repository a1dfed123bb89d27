"""Plan, start and collect the rounds of a benchmark, and report the results.

One task starts an agent on every node and returns, and the next waits for the agents. So all pairs run at once, however
few hosts Ansible serves at a time.
"""

import os
import time
from collections import defaultdict

from ...module_utils.benchmark.model import RoundSpec, TestCase
from ...module_utils.common.errors import MusterError
from ...module_utils.common.names import counted
from ...module_utils.common.units import duration
from ..ansible_ext import node_bundle
from ..ansible_ext.action import NodeAction, Result
from ..reports.publish import publish, report_folder
from ..reports.terminal import printable
from .burn.heartbeat import wait_for_nodes
from .burn.judge import summary
from .logs import write_logs
from .node_config import node_config
from .scheduler import BenchmarkScheduler
from .state import BenchmarkState, call_node

ROUND_TITLES = ("each node alone and in pairs", "the suspects again", "all healthy nodes together")
LAST_START = "last-start"  # a file whose mtime is when the round's last agent was started


def plan(action: NodeAction, state: BenchmarkState) -> None:
    scheduler = _updated_scheduler(state)
    if action.check_mode and scheduler.round:  # the later rounds depend on results
        return
    if not scheduler.round:
        scheduler.nodes = state.nodes.all()  # set-up has added what each node can run
    if tests := scheduler.next_round():
        verb = "would run" if action.check_mode else "has"
        title = ROUND_TITLES[scheduler.round - 1]
        action.say(f"Round {scheduler.round}, {title}, {verb} {counted(len(tests), 'test')}.")
    by_host: dict[str, list[TestCase]] = defaultdict(list)
    for test in tests:
        for member in test["members"]:
            by_host[member["name"]].append(test)
    for host in action.hosts:
        state.tests[host] = [] if action.check_mode else by_host[host]
        state.results.discard(host)
    state.round_id = f"{os.urandom(6).hex()}-{scheduler.round}"
    state.token = os.urandom(32).hex()
    state.scheduler = scheduler


def start(action: NodeAction, state: BenchmarkState) -> bool:
    """Return whether an agent was started on this node."""
    if not _takes_part(state, action.host):
        return False
    spec: RoundSpec = {
        "node": action.host,
        "tests": state.tests[action.host],
        "config": node_config(state.nodes[action.host], state.options[action.host], len(action.hosts)),
        "connect_timeout": 120 + 5 * len(action.variables["ansible_play_hosts_all"]),
        "token": state.token,
    }
    args = {"round": state.round_id, "spec": spec, "library": node_bundle.VERSION}
    result = call_node(action, state, "benchmark_start", args)
    state.path(LAST_START).touch()
    if result:
        state.folder[action.host] = result["folder"]
    return result is not None


def wait_for_burn(action: NodeAction, state: BenchmarkState) -> None:
    hosts = [host for host in action.hosts if _takes_part(state, host) and state.tests[host][-1]["kind"] == "burn"]
    if hosts:
        seconds = state.options[hosts[0]].burn_seconds
        with action.progress(f"Burn-in of {duration(seconds)} on {counted(len(hosts), 'node')}"):
            wait_for_nodes(action, {host: state.folder[host] for host in hosts}, seconds)


def collect(action: NodeAction, state: BenchmarkState) -> None:
    if _takes_part(state, action.host):
        args = {"round": state.round_id, "since_last_start": time.time() - state.path(LAST_START).stat().st_mtime}
        if result := call_node(action, state, "benchmark_collect", args):
            state.results[action.host] = result["results"]


def report(action: NodeAction, state: BenchmarkState) -> Result:
    scheduler = _updated_scheduler(state)
    findings, measurements = scheduler.judge()
    try:
        write_logs(report_folder(action, "benchmark") / "logs", scheduler.completed)
    except OSError as error:  # the verdicts must still be shown
        action.warn(f"The programs' output cannot be saved: {error}")
    if burned := list(summary(measurements.get("burn", []))):
        action.say("\n".join(map(printable, burned)))
    result = publish(action, "benchmark", findings, measurements)
    if not burned and not measurements["curves"] and not any(rail["gbps"] for rail in measurements["rails"]):
        raise MusterError("Nothing could be measured. The table above says why.")
    return result


def _takes_part(state: BenchmarkState, host: str) -> bool:
    return bool(state.tests[host]) and host not in state.lost


def _updated_scheduler(state: BenchmarkState) -> BenchmarkScheduler:
    """Load the scheduler, and add the last round's results and lost nodes."""
    scheduler = state.scheduler
    scheduler.lost = state.lost.all()
    scheduler.record(state.results.all())
    return scheduler
