"""The steps of the benchmark role.

A round takes two tasks. One starts an agent on every node and returns, and the other waits for the agents. So all pairs
run at once, however few hosts Ansible serves at a time.
"""

import os
import shutil
import time
from collections import defaultdict
from typing import Any
from urllib.parse import quote

from ..module_utils.benchmark.facts import BenchmarkFacts
from ..module_utils.benchmark.model import RoundSpec, TestCase, TestKind
from ..module_utils.common.errors import MusterError
from ..module_utils.common.files import write_atomic
from ..plugin_utils.ansible_ext import desk
from ..plugin_utils.ansible_ext.action import NodeAction, Result
from ..plugin_utils.ansible_ext.next_command import next_command
from ..plugin_utils.benchmark import node_config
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
        if found := self._ask("benchmark_survey", environment_args(self.settings(*ROLES))):
            desk.put("surveyed", (found["survey"], self.given(HOST_VARIABLES)), self.host)
        return {}

    def step_admit(self) -> Result:
        lost = self._lost()
        surveyed = {host: desk.get("surveyed", host) for host in self.hosts if host not in lost}
        surveys = {host: survey for host, (survey, _) in surveyed.items()}
        options = read_options(self.settings(*ROLES))
        if not options.allow_busy:
            _refuse_if_busy(surveys)
        entrants = build_nodes(surveys, {host: given for host, (_, given) in surveyed.items()})
        for host, entrant in entrants.items():
            desk.put("entrant", entrant, host)
        desk.put("tournament", BenchmarkScheduler(entrants, options, {}))
        return {}

    def step_setup(self) -> Result:
        if desk.get("lost", self.host):
            return {}
        entrant: BenchmarkNode = desk.get("entrant", self.host)
        settings = self.settings(*ROLES)
        home, changed = self.home_args(settings), False
        if not entrant.survey["has_perftest"]:
            entrant.unfit["perftest"] = "ib_write_bw or ib_write_lat is not installed"
        kinds: list[TestKind] = ["torch", "nccl_tests"] if entrant.node.gpu_count else ["torch"]
        wanted = [kind for kind in kinds if kind in settings["benchmark_tests"]]
        if settings["launch_venv"] and not entrant.survey["has_python"]:
            entrant.unfit["torch"] = f"{entrant.survey['python']} does not exist (launch_venv)"
        try:
            for step in environment_steps(settings) if wanted and not entrant.survey["built"] else ():
                changed = self._task.check_mode or self.build(step, home)
        except MusterError as refusal:
            entrant.unfit["torch"] = _one_line(refusal)
        if "nccl_tests" in wanted and not self._task.check_mode:
            args = build_args(settings)
            try:
                built = self.call("nccl_build", home | args, secret=bool(args["secrets"]))
                entrant.build, changed = built["build"], changed or built["changed"]
            except MusterError as refusal:
                entrant.unfit["nccl_tests"] = _one_line(refusal)
        desk.put("entrant", entrant, self.host)
        return {"changed": changed}

    def step_plan(self) -> Result:
        tournament = self._tournament()
        if not tournament.round:
            tournament.entrants = {host: desk.get("entrant", host) for host in tournament.entrants}
        bouts = [] if self._task.check_mode and tournament.round else tournament.next_round()
        if bouts:
            verb = "would run" if self._task.check_mode else "has"
            self.say(f"Round {tournament.round}, {ROUNDS[tournament.round - 1]}, {verb} {counted(len(bouts), 'test')}.")
        if self._task.check_mode:
            bouts, tournament.current = [], []
        own: dict[str, list[TestCase]] = defaultdict(list)
        for bout in bouts:
            for member in bout["members"]:
                own[member["name"]].append(bout)
        for host in self.hosts:
            desk.put("bouts", own[host], host)
            desk.put("accounts", [], host)
        desk.put("benchmark-token", os.urandom(32).hex())
        desk.put("round", f"{desk.get('benchmark')}-{tournament.round}")
        desk.put("tournament", tournament)
        return {}

    def step_introduce(self) -> Result:
        """The leader of an mpirun makes its key, and the others say how to log in to them."""
        if bout := self._mpirun_bout():
            leads = bout["members"][0]["name"] == self.host
            address = None if leads else desk.get("entrant", self.host).node.fabric_address
            desk.put("introduction", self._in_round("introduce", {"address": address}), self.host)
        return {}

    def step_start(self) -> Result:
        bouts: list[TestCase] = desk.get("bouts", self.host)
        if not bouts or desk.get("lost", self.host):
            return {}
        own: RoundSpec = {
            "node": self.host,
            "bouts": bouts,
            "kit": node_config.node_config(desk.get("entrant", self.host), read_options(self.settings(*ROLES))),
            "patience": 120 + 5 * len(self.hosts),
            "public_key": None,
            "logins": [],
            "cannot_mpirun": None,
        }
        if bout := self._mpirun_bout():
            leader, *others = (member["name"] for member in bout["members"])
            if leader == self.host:
                own["logins"] = [desk.get("introduction", name).get("login") for name in others]
            else:
                own["public_key"] = desk.get("introduction", leader).get("public_key")
            own["cannot_mpirun"] = desk.get("introduction", self.host).get("problem")
        started = self._in_round("start", {"orders": own, "token": desk.get("benchmark-token")})
        desk.path("last-start").touch()
        return {"changed": bool(started)}

    def step_collect(self) -> Result:
        if desk.get("bouts", self.host) and not desk.get("lost", self.host):
            since = time.time() - desk.path("last-start").stat().st_mtime
            desk.put("accounts", self._in_round("collect", {"since": since}).get("accounts", []), self.host)
        return {}

    def step_report(self) -> Result:
        if self._task.check_mode:
            return {}
        tournament = self._tournament()
        findings, measurements = tournament.judge()
        self._write_logs(tournament)
        result = publish(self, "benchmark", findings, measurements)
        if not measurements["curves"] and not any(cell["gbps"] for cell in measurements["rails"]):
            raise MusterError("Nothing could be measured. The table above says why.")
        return result

    def _ask(self, module: str, args: dict[str, Any]) -> Result:
        """A node that cannot answer drops out with a finding, and the others go on."""
        try:
            return self.call(module, self.home_args(self.settings("common")) | args)
        except MusterError as refusal:
            desk.put("lost", _one_line(refusal), self.host)
            return {}

    def _in_round(self, do: str, args: dict[str, Any]) -> Result:
        return self._ask("benchmark_round", {"do": do, "round": desk.get("round"), **args})

    def _lost(self) -> dict[str, str]:
        return {host: why for host in self.hosts if (why := desk.get("lost", host))}

    def _tournament(self) -> BenchmarkScheduler:
        """With all that has happened since it was last put down."""
        tournament: BenchmarkScheduler = desk.get("tournament")
        tournament.lost = self._lost()
        if tournament.current:
            tournament.record({host: desk.get("accounts", host) for host in self.hosts})
        return tournament

    def _mpirun_bout(self) -> TestCase | None:
        bouts: list[TestCase] = desk.get("bouts", self.host)
        return next((bout for bout in bouts if bout["kind"] == "nccl_tests" and len(bout["members"]) > 1), None)

    def _write_logs(self, tournament: BenchmarkScheduler) -> None:
        by_node = defaultdict(list)
        for check, played in tournament.played.items():
            for each in played:
                for node in each.accounts:
                    by_node[node].append((check, each))
        folder = report_folder(self, "benchmark") / "logs"
        shutil.rmtree(folder, ignore_errors=True)
        try:
            for node, own in by_node.items():
                write_atomic(folder / f"{quote(node, safe='')}.log", node_config.log(node, own))
        except OSError as error:  # the verdicts must still be shown
            self.warn(f"The programs' output cannot be saved: {error}")


def _refuse_if_busy(surveys: dict[str, BenchmarkFacts]) -> None:
    nodes = defaultdict(list)
    for host, survey in surveys.items():
        holders = [each for gpu in survey["facts"]["gpus"]["devices"] for each in holders_of(gpu)]
        if survey["live"]:
            nodes[f"The run {listed(survey['live'])} is live"].append(host)
        elif survey["benchmarking"]:
            nodes["Another benchmark is running"].append(host)
        elif holders:
            nodes[f"{holders[0]['name']} holds a GPU"].append(host)
    if nodes:
        lines = [f"{what} on {listed(hosts)}." for what, hosts in nodes.items()]
        stop = f" stop the run with {next_command('stop')}," * any(survey["live"] for survey in surveys.values())
        raise MusterError(
            f"{' '.join(lines[:10])} A benchmark would slow that, and read low itself, so nothing was started. "
            f"Wait,{stop} leave those nodes out with --limit, or add -e benchmark_allow_busy=true."
        )


def _one_line(refusal: MusterError) -> str:
    return " ".join(str(refusal).split())
