"""The steps of the logs role: print the last lines of each node's log, and follow them if asked."""

import time
from collections.abc import Callable

from ..module_utils.common.errors import MusterError, not_none
from ..module_utils.common.names import listed
from ..module_utils.common.run_model import BATCH, Ending, NodeStatus, blame, has_leader, is_live, past_tense
from ..module_utils.operations.control import MAX_BYTES
from ..module_utils.runs.log_index import NOTES, SHARED
from ..plugin_utils.ansible_ext.action import CALL_TIMEOUT, Result, Unreachable
from ..plugin_utils.ansible_ext.next_command import next_command
from ..plugin_utils.ansible_ext.play_state import PerHost, Shared
from ..plugin_utils.runs.action import RunsAction, RunsState
from ..plugin_utils.runs.catalog import with_members
from ..plugin_utils.runs.follow import new_head, wait_for_allocation
from ..plugin_utils.runs.log_lines import POLL_BYTES, LineReader, LogLine, OpenLine
from ..plugin_utils.runs.ranks import RankRanges, parse_ranks
from ..plugin_utils.runs.record import make_record
from ..plugin_utils.runs.screen import Screen
from ..plugin_utils.runs.tailing import Tail, follow_all


class LogsState(RunsState):
    shown = Shared[dict[str, str]]()  # the nodes to show, each with the host that reads its log
    ending = Shared[Ending | None]()  # of a run that had ended before
    ranks = Shared[RankRanges | None]()
    lines = PerHost[list[LogLine]]()  # by node
    tails = PerHost[Tail]()  # by node, for those that are followed


class ActionModule(RunsAction):
    state = LogsState()

    def step_choose(self) -> Result:
        settings = self.settings("logs")
        if settings["logs_lines"] < 0:
            raise MusterError(f"logs_lines must be 0 or more, not {settings['logs_lines']}.")
        catalog = self.catalog()
        info = catalog.named_or_latest(self.run_name)
        record = catalog.record(info)
        self.state.ending = None if info.live else {"state": record["state"], "cause": record["cause"], "agreed": True}
        nodes = list(dict.fromkeys([*info.run["nodes"], *info.nodes]))
        asked = settings["logs_nodes"] or ["all"]
        if unknown := set(asked) - {*nodes, "all"}:
            raise MusterError(f"logs_nodes names {listed(sorted(unknown))}, but the run's nodes are {listed(nodes)}.")
        shown = {node: host for node, (host, __) in info.nodes.items() if node in asked or "all" in asked}
        if not shown:
            raise MusterError("None of the nodes in logs_nodes can be reached.")
        if settings["logs_follow"] and info.live and info.nodes.keys().isdisjoint(info.run["nodes"]):
            raise MusterError(f"{info.run['name']} is still in Slurm's queue. status says why.")
        self.state.ranks = parse_ranks(settings["logs_ranks"], info.run)
        self.choose(info)
        self.state.shown = shown
        return {}

    def step_read(self) -> Result:
        shown, host_status = self.state.shown, self.status
        for status in with_members(host_status) if host_status else ():
            if (node := status["state"]["node"]) in shown:
                try:
                    self._read_last_lines(node, status)
                except Unreachable as error:
                    self.state.lines[node] = [LogLine(NOTES, f"[cannot be reached: {error}]")]
        return {}

    def _read_last_lines(self, node: str, status: NodeStatus) -> None:
        settings = self.settings("logs")
        count, follows = settings["logs_lines"], settings["logs_follow"] and is_live(status)
        if status["slurm"] and not new_head(not_none(self.status), -1):
            follows = False  # until the allocation has begun, in `_follow_requeues`
        for newest in (POLL_BYTES, MAX_BYTES):
            tail = self._tail(self.host, status, offset=0)
            chunk = self.call("run_output", tail.request(newest), timeout=CALL_TIMEOUT)["chunk"]
            lines = tail.take(chunk)  # if the log is cut, the first one says so
            if len(lines) > count or not (chunk and chunk["skipped"]):
                break
        if follows:
            self.state.tails[node] = tail
        else:
            lines += [LogLine(line.source, line.text) for line in tail.reader.open_lines()]
        self.state.lines[node] = lines[-count:] if count else []

    def _tail(self, host: str, status: NodeStatus, offset: int) -> Tail:
        state = status["state"]
        place = (host, state["node"], status["folder"], state["run"]["id"])
        return Tail(*place, self.state.ranks, LineReader(offset), allocation=state.get("allocation", 0))

    def _follow_requeues(
        self, host: str, batch: NodeStatus, show: Callable[[str, list[LogLine], list[OpenLine]], None]
    ) -> Ending | None:
        """Follow the later allocations of a Slurm job, and return the run's end."""
        run, asked, login = self.state.run, self.settings("logs")["logs_nodes"] or ["all"], self.for_host(host)
        followed, policy = batch["state"]["allocation"] - (not new_head(batch, -1)), batch["state"]["limits"]
        while status := wait_for_allocation(login, batch["folder"], run["id"], policy, followed):
            if not new_head(status, followed):
                record = make_record(run, {host: status}, set())
                return {"state": record["state"], "cause": record["cause"], "agreed": True}
            number = status["state"]["allocation"]
            parts = {
                each["state"]["node"]: each for each in with_members(status) if each["state"]["allocation"] == number
            }
            if has_leader(status["members"]) and parts.keys() != {BATCH, *status["state"]["run"]["nodes"]}:
                time.sleep(1)  # some tasks have not started yet
                continue
            shown = [each for node, each in parts.items() if node in asked or "all" in asked]
            follow_all(self, [self._tail(host, each, each["state"]["allocation_log_start"]) for each in shown], show)
            followed = number
        return None

    def step_show(self) -> Result:
        settings, run, hosts = self.settings("logs"), self.state.run, set(self.hosts)
        nodes = [node for node, host in self.state.shown.items() if host in hosts]
        width, digits = max(map(len, nodes), default=0), len(str(run["world_size"] - 1))
        ranks, without_ranks = self.state.ranks, set()

        def labelled(node: str, line: LogLine | OpenLine) -> str:
            rank = f"rank {line.source:>{digits}} on " if line.source >= 0 else " " * (digits + len("rank  on "))
            return f"{rank if settings['logs_ranks'] else ''}{node:<{width}} | {line.text}"

        def show(node: str, lines: list[LogLine], open_lines: list[OpenLine]) -> None:
            if ranks and node not in without_ranks and any(line.source == SHARED for line in lines):
                without_ranks.add(node)
                lines = [LogLine(NOTES, "[No line of this node has a rank, so all are shown.]"), *lines]
            open_lines = [line._replace(text=labelled(node, line)) for line in open_lines]
            screen.show([labelled(node, line) for line in lines], open_lines, node)

        with Screen(self) as screen:
            tails = {node: tail for node in nodes if (tail := self.state.tails.get(node))}
            for node in nodes:
                show(node, self.state.lines[node], tails[node].reader.open_lines() if node in tails else [])
            ending = follow_all(self, list(tails.values()), show) or self.state.ending
            for host, status in self.state.status.all().items() if settings["logs_follow"] else ():
                if status["slurm"] and is_live(status) and "slurm_requeues" in status["state"]["limits"]:
                    ending = self._follow_requeues(host, status, show)
        if settings["logs_follow"] and ending:
            why = f": {blame(cause)}" if (cause := ending["cause"]) and cause["id"] != "stopped" else ""
            self.say(f"{run['name']} {past_tense(ending['state'])}{why}.")
        elif settings["logs_follow"]:
            self.say(f"No node reports on {run['name']} any more. See: {next_command('status')}")
        elif ranks and settings["logs_lines"] and not any(self.state.lines[node] for node in nodes):
            self.say(f"The logs of {listed(nodes)} have no line of rank {', '.join(settings['logs_ranks'])}.")
        return {}
