"""The steps of the benchmark role.

A round takes two tasks. One starts an agent on every node and returns, and the other waits for the agents. So all pairs
run at once, however few hosts Ansible serves at a time.
"""

import os
import time
from collections import defaultdict
from typing import Any

from ..module_utils.benchmark.facts import BenchmarkFacts
from ..module_utils.benchmark.model import RoundSpec, TestCase, TestKind
from ..module_utils.common.errors import MusterError
from ..plugin_utils.ansible_ext import desk, node_bundle
from ..plugin_utils.ansible_ext.action import NodeAction, Result
from ..plugin_utils.ansible_ext.next_command import next_command
from ..plugin_utils.benchmark import node_config
from ..plugin_utils.benchmark.logs import write_logs
from ..plugin_utils.benchmark.nodes import BenchmarkNode, build_nodes
from ..plugin_utils.benchmark.options import ROLES, build_args, environment_args, read_options
from ..plugin_utils.benchmark.scheduler import BenchmarkScheduler
from ..plugin_utils.checks.gpus import holders_of
from ..plugin_utils.reports.publish import publish, report_folder
from ..plugin_utils.text.names import counted, listed
from ..plugin_utils.topology.placement import HOST_VARIABLES
from ..plugin_utils.workloads.setup_plan import environment_steps

ROUNDS = ("each node alone and in pairs", "the suspects again", "all sound nodes together")


class ActionModule(NodeAction):
    def step_request(self) -> Result:
        settings = self.settings(*ROLES)
        read_options(settings)
        build_args(settings)
        report_folder(self, "benchmark")
        desk.put("benchmark", os.urandom(6).hex())
        return {}

    def step_survey(self) -> Result:
        desk.put("lost", None, self.host)
        if found := self._ask("benchmark_facts", environment_args(self.settings(*ROLES))):
            desk.put("surveyed", (found["facts"], self.given(HOST_VARIABLES)), self.host)
        return {}

    def step_admit(self) -> Result:
        lost = self._lost()
        surveyed = {host: desk.get("surveyed", host) for host in self.hosts if host not in lost}
        surveys = {host: facts for host, (facts, _) in surveyed.items()}
        options = read_options(self.settings(*ROLES))
        if not options.allow_busy:
            _refuse_if_busy(surveys)
        benchmark_nodes = build_nodes(surveys, {host: given for host, (_, given) in surveyed.items()})
        for host, node in benchmark_nodes.items():
            desk.put("entrant", node, host)
        desk.put("tournament", BenchmarkScheduler(benchmark_nodes, options, {}))
        return {}

    def step_setup(self) -> Result:
        if desk.get("lost", self.host):
            return {}
        node: BenchmarkNode = desk.get("entrant", self.host)
        settings = self.settings(*ROLES)
        home, changed = self.home_args(settings), False
        if not node.facts["has_perftest"]:
            node.unavailable["perftest"] = "ib_write_bw or ib_write_lat is not installed"
        kinds: list[TestKind] = ["torch", "nccl_tests"] if node.placement.gpu_count else ["torch"]
        wanted = [kind for kind in kinds if kind in settings["benchmark_tests"]]
        if settings["launch_venv"] and not node.facts["has_python"]:
            node.unavailable["torch"] = f"{node.facts['python']} does not exist (launch_venv)"
        try:
            for step in environment_steps(settings) if wanted and not node.facts["built"] else ():
                changed = self._task.check_mode or self.build(step, home)
        except MusterError as error:
            node.unavailable["torch"] = _one_line(error)
        if "nccl_tests" in wanted and not self._task.check_mode:
            args = build_args(settings)
            try:
                built = self.call("nccl_build", home | args, secret=bool(args["secrets"]))
                node.build, changed = built["build"], changed or built["changed"]
            except MusterError as error:
                node.unavailable["nccl_tests"] = _one_line(error)
        desk.put("entrant", node, self.host)
        return {"changed": changed}

    def step_plan(self) -> Result:
        scheduler = self._scheduler()
        if not scheduler.round:
            scheduler.nodes = {host: desk.get("entrant", host) for host in scheduler.nodes}
        tests = [] if self._task.check_mode and scheduler.round else scheduler.next_round()
        if tests:
            verb = "would run" if self._task.check_mode else "has"
            self.say(f"Round {scheduler.round}, {ROUNDS[scheduler.round - 1]}, {verb} {counted(len(tests), 'test')}.")
        if self._task.check_mode:
            tests, scheduler.running = [], []
        own: dict[str, list[TestCase]] = defaultdict(list)
        for test in tests:
            for member in test["members"]:
                own[member["name"]].append(test)
        for host in self.hosts:
            desk.put("tests", own[host], host)
            desk.put("accounts", [], host)
        desk.put("benchmark-token", os.urandom(32).hex())
        desk.put("round", f"{desk.get('benchmark')}-{scheduler.round}")
        desk.put("tournament", scheduler)
        return {}

    def step_start(self) -> Result:
        tests: list[TestCase] = desk.get("tests", self.host)
        if not tests or desk.get("lost", self.host):
            return {}
        own: RoundSpec = {
            "node": self.host,
            "tests": tests,
            "config": node_config.node_config(desk.get("entrant", self.host), read_options(self.settings(*ROLES))),
            "connect_timeout": 120 + 5 * len(self.hosts),
            "token": desk.get("benchmark-token"),
        }
        started = self._in_round("start", {"spec": own, "library": node_bundle.VERSION})
        desk.path("last-start").touch()
        return {"changed": bool(started)}

    def step_collect(self) -> Result:
        if desk.get("tests", self.host) and not desk.get("lost", self.host):
            since = time.time() - desk.path("last-start").stat().st_mtime
            desk.put("accounts", self._in_round("collect", {"since_last_start": since}).get("results", []), self.host)
        return {}

    def step_report(self) -> Result:
        if self._task.check_mode:
            return {}
        scheduler = self._scheduler()
        findings, measurements = scheduler.judge()
        self._write_logs(scheduler)
        result = publish(self, "benchmark", findings, measurements)
        if not measurements["curves"] and not any(cell["gbps"] for cell in measurements["rails"]):
            raise MusterError("Nothing could be measured. The table above says why.")
        return result

    def _ask(self, module: str, args: dict[str, Any]) -> Result:
        """A node that cannot answer drops out with a finding, and the others go on."""
        try:
            return self.call(module, self.home_args(self.settings("common")) | args)
        except MusterError as error:
            desk.put("lost", _one_line(error), self.host)
            return {}

    def _in_round(self, do: str, args: dict[str, Any]) -> Result:
        return self._ask(f"benchmark_{do}", {"round": desk.get("round"), **args})

    def _lost(self) -> dict[str, str]:
        return {host: why for host in self.hosts if (why := desk.get("lost", host))}

    def _scheduler(self) -> BenchmarkScheduler:
        """With all that has happened since it was last put down."""
        scheduler: BenchmarkScheduler = desk.get("tournament")
        scheduler.lost = self._lost()
        if scheduler.running:
            scheduler.record({host: desk.get("accounts", host) for host in self.hosts})
        return scheduler

    def _write_logs(self, scheduler: BenchmarkScheduler) -> None:
        try:
            write_logs(report_folder(self, "benchmark") / "logs", scheduler.completed)
        except OSError as error:  # the verdicts must still be shown
            self.warn(f"The programs' output cannot be saved: {error}")


def _refuse_if_busy(surveys: dict[str, BenchmarkFacts]) -> None:
    nodes = defaultdict(list)
    for host, facts in surveys.items():
        holders = [each for gpu in facts["probe"]["gpus"]["devices"] for each in holders_of(gpu)]
        if facts["live"]:
            nodes[f"The run {listed(facts['live'])} is live"].append(host)
        elif facts["benchmarking"]:
            nodes["Another benchmark is running"].append(host)
        elif holders:
            nodes[f"{holders[0]['name']} holds a GPU"].append(host)
    if nodes:
        lines = [f"{what} on {listed(hosts)}." for what, hosts in nodes.items()]
        stop = f" stop the run with {next_command('stop')}," * any(facts["live"] for facts in surveys.values())
        raise MusterError(
            f"{' '.join(lines[:10])} A benchmark would slow that, and read low itself, so nothing was started. "
            f"Wait,{stop} leave those nodes out with --limit, or add -e benchmark_allow_busy=true."
        )


def _one_line(error: MusterError) -> str:
    return " ".join(str(error).split())
