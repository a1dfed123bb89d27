"""The steps of the logs role."""

from ..module_utils.common.errors import MusterError
from ..module_utils.common.run_model import BATCH, NodeStatus, Run, is_live
from ..module_utils.operations.control import MAX_BYTES
from ..plugin_utils.ansible_ext import desk
from ..plugin_utils.ansible_ext.action import CALL_TIMEOUT, Result, Unreachable
from ..plugin_utils.runs import screen
from ..plugin_utils.runs.action import RunsAction
from ..plugin_utils.runs.catalog import with_members
from ..plugin_utils.runs.tailing import Tail, follow_all
from ..plugin_utils.text.names import listed


class ActionModule(RunsAction):
    def step_choose(self) -> Result:
        settings = self.settings("logs")
        if settings["logs_lines"] < 0:
            raise MusterError(f"logs_lines must be 0 or more, not {settings['logs_lines']}.")
        info = self.catalog().named_or_latest(self.run_name)
        nodes = [*info.run["nodes"], *info.nodes.keys() & {BATCH}]
        asked = settings["logs_nodes"] or ["all"]
        if unknown := set(asked) - {*nodes, "all"}:
            raise MusterError(f"logs_nodes names {listed(sorted(unknown))}, but the run's nodes are {listed(nodes)}.")
        shown = {node: host for node, (host, _) in info.nodes.items() if node in asked or "all" in asked}
        if not shown:
            raise MusterError("None of the nodes in logs_nodes can be reached.")
        if settings["logs_follow"] and info.live and list(info.nodes) == [BATCH]:
            raise MusterError(f"{info.run['name']} is still in Slurm's queue. status says why.")
        self.choose(info)
        desk.put("shown", shown)
        return {}

    def step_read(self) -> Result:
        shown, status = desk.get("shown"), self.chosen()[1]
        for each in with_members(status) if status else ():
            if each["state"]["node"] in shown:
                desk.put("tail", self._last_lines(each), each["state"]["node"])
        return {}

    def _last_lines(self, status: NodeStatus) -> tuple[Tail | None, list[str]]:
        """Also returns where to go on from, if there may be more."""
        count, own = self.settings("logs")["logs_lines"], status["state"]
        for newest in (screen.MAX_BYTES, MAX_BYTES):
            tail = Tail(self.host, own["node"], status["folder"], own["run"]["id"])
            try:
                chunk = self.call("run_read", tail.request(newest), timeout=CALL_TIMEOUT)["chunk"]
            except Unreachable as error:
                return None, [f"[cannot be reached: {error}]"]
            cut = chunk is not None and chunk["offset"] > own["log_start"]
            lines = tail.take(chunk)[2 if cut else 0 :]  # a cut log begins with a note and half a line
            if len(lines) >= count or not cut:
                break
        return tail if is_live(status) else None, lines[-count:] if count else []

    def step_show(self) -> Result:
        run: Run = desk.get("chosen")
        asked = set(self.hosts)
        read = {node: desk.get("tail", node) for node, host in desk.get("shown").items() if host in asked}
        width = max(map(len, read), default=0)

        def show(node: str, lines: list[str]) -> None:
            if lines:
                self.say("\n".join(f"{node:<{width}} | {line}" for line in lines))

        for node, (_, lines) in read.items():
            show(node, lines)
        if self.settings("logs")["logs_follow"]:
            follow_all(self, [tail for tail, _ in read.values() if tail], show)
            self.say(f"{run['name']} has ended on the nodes that can be reached.")
        return {}
