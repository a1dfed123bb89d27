"""The steps of the logs role: print the last lines of each node's log, and follow them if asked."""

from ..module_utils.common.errors import MusterError
from ..module_utils.common.run_model import NodeStatus, is_live
from ..module_utils.operations.control import MAX_BYTES
from ..plugin_utils.ansible_ext.action import CALL_TIMEOUT, Result, Unreachable
from ..plugin_utils.ansible_ext.play_state import PerHost, Shared
from ..plugin_utils.runs import screen
from ..plugin_utils.runs.action import RunsAction, RunsState
from ..plugin_utils.runs.catalog import with_members
from ..plugin_utils.runs.tailing import Tail, follow_all
from ..plugin_utils.text.names import listed


class LogsState(RunsState):
    shown = Shared[dict[str, str]]()  # the nodes to show, each with the host that reads its log
    lines = PerHost[list[str]]()  # by node
    tails = PerHost[Tail]()  # by node, for those whose log may still grow


class ActionModule(RunsAction):
    state = LogsState()

    def step_choose(self) -> Result:
        settings = self.settings("logs")
        if settings["logs_lines"] < 0:
            raise MusterError(f"logs_lines must be 0 or more, not {settings['logs_lines']}.")
        info = self.catalog().named_or_latest(self.run_name)
        nodes = list(dict.fromkeys([*info.run["nodes"], *info.nodes]))
        asked = settings["logs_nodes"] or ["all"]
        if unknown := set(asked) - {*nodes, "all"}:
            raise MusterError(f"logs_nodes names {listed(sorted(unknown))}, but the run's nodes are {listed(nodes)}.")
        shown = {node: host for node, (host, __) in info.nodes.items() if node in asked or "all" in asked}
        if not shown:
            raise MusterError("None of the nodes in logs_nodes can be reached.")
        if settings["logs_follow"] and info.live and info.nodes.keys().isdisjoint(info.run["nodes"]):
            raise MusterError(f"{info.run['name']} is still in Slurm's queue. status says why.")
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
                    self.state.lines[node] = [f"[cannot be reached: {error}]"]
        return {}

    def _read_last_lines(self, node: str, status: NodeStatus) -> None:
        count, node_state = self.settings("logs")["logs_lines"], status["state"]
        for newest in (screen.MAX_BYTES, MAX_BYTES):
            tail = Tail(host=self.host, node=node, folder=status["folder"], run_id=node_state["run"]["id"])
            chunk = self.call("run_read", tail.request(newest), timeout=CALL_TIMEOUT)["chunk"]
            cut = chunk is not None and chunk["offset"] > node_state["log_start"]
            lines = tail.take(chunk)[2 if cut else 0 :]  # a cut log begins with a note and half a line
            if len(lines) >= count or not cut:
                break
        self.state.lines[node] = lines[-count:] if count else []
        if is_live(status):
            self.state.tails[node] = tail

    def step_show(self) -> Result:
        hosts = set(self.hosts)
        nodes = [node for node, host in self.state.shown.items() if host in hosts]
        width = max(map(len, nodes), default=0)

        def show(node: str, lines: list[str]) -> None:
            if lines:
                self.say("\n".join(f"{node:<{width}} | {line}" for line in lines))

        for node in nodes:
            show(node, self.state.lines[node])
        if self.settings("logs")["logs_follow"]:
            follow_all(self, [tail for node in nodes if (tail := self.state.tails.get(node))], show)
            self.say(f"{self.state.run['name']} has ended on the nodes that can be reached.")
        return {}
