"""Prepare a benchmark: probe the nodes, check that they are idle, and install the tests' programs."""

from collections import defaultdict

from ...module_utils.benchmark.facts import BenchmarkFacts
from ...module_utils.common.errors import MusterError
from ...module_utils.common.names import listed
from ...module_utils.preflight.gpus import holders_of
from ...module_utils.topology.placement import HOST_VARIABLES
from ..ansible_ext.action import NodeAction
from ..ansible_ext.next_command import next_command
from ..reports.publish import report_folder
from ..setup import same_versions
from ..workloads.setup_plan import environment_steps
from .nodes import build_nodes
from .options import ROLES, build_args, environment_args, read_options, shared_options
from .scheduler import BenchmarkScheduler
from .state import BenchmarkState, call_node, one_line


def probe_node(action: NodeAction, state: BenchmarkState) -> None:
    settings = action.settings(*ROLES)
    state.options[action.host] = read_options(settings)
    build_args(settings)  # only to validate, before any node is changed
    state.host_variables[action.host] = action.given(HOST_VARIABLES)
    if result := call_node(action, state, "benchmark_facts", environment_args(settings)):
        state.facts[action.host] = result["facts"]


def check_nodes(action: NodeAction, state: BenchmarkState) -> None:
    report_folder(action, "benchmark")  # fail now, not after the tests, if the report cannot be replaced
    options, facts = state.options.all(), state.facts.all()
    shared = shared_options(options)
    _refuse_if_busy({host: facts[host] for host in facts if not options[host].allow_busy})
    env = {host: each.env for host, each in options.items()}
    nodes = build_nodes(facts, state.host_variables.all(), env, need_network=set(shared.tests) != {"burn"})
    for host, node in nodes.items():
        state.nodes[host] = node
    state.scheduler = BenchmarkScheduler(nodes, shared)


def set_up_node(action: NodeAction, state: BenchmarkState) -> bool:
    """Build what the node's tests need, and record which tests cannot run. Returns whether the node changed."""
    if action.host in state.lost:
        return False
    node, settings = state.nodes[action.host], action.settings(*ROLES)
    home, changed = action.home_args(settings), False
    needs_nccl_tests = "nccl_tests" in settings["benchmark_tests"] and node.has_cuda
    needs_environment = needs_nccl_tests or {"torch", "burn"} & {*settings["benchmark_tests"]}  # NCCL comes with torch
    if not node.facts["has_perftest"]:
        node.unavailable["perftest"] = "ib_write_bw or ib_write_lat is not installed"
    if settings["launch_venv"] and not node.facts["has_python"]:
        node.unavailable["torch"] = f"{node.facts['python']} does not exist (launch_venv)"
    if needs_environment and not node.facts["environment_ready"]:
        try:
            for step in environment_steps(settings):
                changed |= action.check_mode or same_versions.build(action, step, home)
        except MusterError as error:
            node.unavailable["torch"] = one_line(error)
    if needs_nccl_tests and not action.check_mode:
        args = build_args(settings)
        try:
            result = action.call("nccl_build", home | args, secret=bool(args["secrets"]))
        except MusterError as error:
            node.unavailable["nccl_tests"] = one_line(error)
        else:
            node.build = result["build"]
            changed |= result["changed"]
    state.nodes[action.host] = node
    return changed


def _refuse_if_busy(facts_by_host: dict[str, BenchmarkFacts]) -> None:
    hosts_by_reason = defaultdict(list)
    for host, facts in facts_by_host.items():
        gpu_processes = [process for gpu in facts["probe"]["gpus"]["devices"] for process in holders_of(gpu)]
        if facts["live_runs"]:
            hosts_by_reason[f"The run {listed(facts['live_runs'])} is live"].append(host)
        elif facts["benchmarking"]:
            hosts_by_reason["Another benchmark is running"].append(host)
        elif gpu_processes:
            hosts_by_reason[f"{gpu_processes[0]['name']} holds a GPU"].append(host)
    if not hosts_by_reason:
        return
    reasons = [f"{reason} on {listed(hosts)}." for reason, hosts in hosts_by_reason.items()]
    has_live_run = any(facts["live_runs"] for facts in facts_by_host.values())
    stop = f" stop the run with {next_command('stop')}," if has_live_run else ""
    raise MusterError(
        f"{' '.join(reasons[:10])} A benchmark would slow that work and measure too little, so nothing was started. "
        f"Wait,{stop} leave those nodes out with --limit, or add -e benchmark_allow_busy=true."
    )
