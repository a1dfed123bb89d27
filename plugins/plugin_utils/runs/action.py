"""The steps that all playbooks about runs share."""

from pathlib import Path, PurePosixPath

from ...module_utils.common.run_model import Cause, NodeStatus, Run, is_live
from ...module_utils.operations.control import LogChunk
from ..ansible_ext import desk
from ..ansible_ext.action import CALL_TIMEOUT, NodeAction, Result, Unreachable
from ..config.settings import controller_path
from ..config.typos import check_spelling
from ..text.names import listed
from .archive import Archive
from .catalog import Catalog, RunInfo
from .record import Record, make_record
from .screen import text_of


class RunsAction(NodeAction):
    def step_list(self) -> Result:
        """Ask each node for its runs. One that cannot answer is reported, and the others go on."""
        check_spelling("launch", self.variables)
        try:
            runs = self.call("run_list", self.home_args(self.settings("common")), timeout=CALL_TIMEOUT)["runs"]
        except Unreachable as error:
            runs = str(error)
        desk.put("runs", runs, self.host)
        return {}

    def catalog(self) -> Catalog:
        self.warn_of_slips("common", "status")  # they choose the home and the run
        catalog = Catalog.of({host: desk.get("runs", host) for host in self.hosts})
        if catalog.unreachable:
            self.warn(f"{listed(catalog.unreachable)} cannot be reached: {next(iter(catalog.unreachable.values()))}")
        return catalog

    @property
    def run_name(self) -> str | None:
        name = self.variable("launch_name")
        return None if name is None else str(name)

    def choose(self, known: RunInfo | None) -> None:
        """Leave the run for the next steps, which find their node's part with `chosen`."""
        desk.put("chosen", known.run if known else None)
        for host in self.hosts:
            desk.put("chosen view", known.views.get(host) if known else None, host)

    def chosen(self) -> tuple[Run | None, NodeStatus | None]:
        return desk.get("chosen"), desk.get("chosen view", self.host)

    def archive(self, run: Run) -> Archive:
        return Archive(controller_path(self.settings("common")["muster_output"]), run)

    def collect_chosen(self, stop: bool = False) -> None:
        run, view = self.chosen()
        if run and view:
            self.collect(run, view["folder"], stop)
        else:
            runs = desk.get("runs", self.host)
            self.keep_view(runs if isinstance(runs, str) else None)

    def collect(self, run: Run, folder: str, stop: bool = False, settle: float = 0) -> None:
        """Bring home what is new in the host's logs. With `stop` or `settle`, first wait for the job to end there."""
        view = self._collect_log(run, folder, stop, settle)
        for member in view["members"] if view and not isinstance(view, str) else ():
            self._collect_log(run, member["folder"])
        self.keep_view(view)

    def _collect_log(self, run: Run, folder: str, stop: bool = False, settle: float = 0) -> NodeStatus | str | None:
        archive, node = self.archive(run), PurePosixPath(folder).name
        offset = archive.open_log(node)
        end = None  # a job that floods its log must not keep us here for ever
        while True:
            most = 10 if stop else settle
            wait = {"until": "ended", "least": 0, "most": most}
            args = {"folder": folder, "id": run["id"], "offset": offset, "stop": stop, "wait": wait, "dumps": True}
            try:
                answer = self.call("run_read", args, timeout=CALL_TIMEOUT + most)
            except Unreachable as error:
                return str(error)
            news: LogChunk | None = answer["news"]
            if news is None:
                return None
            data, view = text_of(news), news["view"]
            skipped = news["offset"] - max(offset, view["state"]["log_start"])
            archive.extend_log(node, news["offset"], data, skipped)
            archive.save_dumps(node, answer["dumps"])
            offset, settle = news["offset"] + len(data), 0
            if not (stop and view["supervised"] and is_live(view)):
                end = end or news["end"]
                if offset >= end or not data:
                    return view

    def keep_view(self, view: NodeStatus | str | None) -> None:
        """For `save_record`: the node's view, the reason why it cannot be reached, or None if it has nothing to say."""
        desk.put("view", view, self.host)

    def save_record(self, run: Run, aborted: Cause | None = None) -> tuple[Record, Path]:
        answers = {host: desk.get("view", host) for host in self.hosts}
        views = {host: view for host, view in answers.items() if view and not isinstance(view, str)}
        record = make_record(run, views, {host for host, view in answers.items() if isinstance(view, str)}, aborted)
        archive = self.archive(run)
        for node in record["nodes"]:
            archive.open_log(node["name"])  # an earlier run's must not pass for this one's
        from_head = bool(views and (record["slurm"] or run["nodes"][0] in views))
        return archive.save_record(record, from_head), archive.folder
