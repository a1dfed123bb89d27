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
        self.warn_of_typos("common", "status")  # they choose the home and the run
        catalog = Catalog.of({host: desk.get("runs", host) for host in self.hosts})
        if catalog.unreachable:
            self.warn(f"{listed(catalog.unreachable)} cannot be reached: {next(iter(catalog.unreachable.values()))}")
        return catalog

    @property
    def run_name(self) -> str | None:
        name = self.variable("launch_name")
        return None if name is None else str(name)

    def choose(self, info: RunInfo | None) -> None:
        """Leave the run for the next steps, which find their node's part with `chosen`."""
        desk.put("chosen", info.run if info else None)
        for host in self.hosts:
            desk.put("chosen status", info.statuses.get(host) if info else None, host)

    def chosen(self) -> tuple[Run | None, NodeStatus | None]:
        return desk.get("chosen"), desk.get("chosen status", self.host)

    def archive(self, run: Run) -> Archive:
        return Archive(controller_path(self.settings("common")["muster_output"]), run)

    def collect_chosen(self, stop: bool = False) -> None:
        run, status = self.chosen()
        if run and status:
            self.collect(run, status["folder"], stop)
        else:
            runs = desk.get("runs", self.host)
            self.keep_view(runs if isinstance(runs, str) else None)

    def collect(self, run: Run, folder: str, stop: bool = False, settle: float = 0) -> None:
        """Bring home what is new in the host's logs. With `stop` or `settle`, first wait for the job to end there."""
        status = self._collect_log(run, folder, stop, settle)
        for member in status["members"] if status and not isinstance(status, str) else ():
            self._collect_log(run, member["folder"])
        self.keep_view(status)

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
            chunk: LogChunk | None = answer["chunk"]
            if chunk is None:
                return None
            data, status = text_of(chunk), chunk["status"]
            skipped = chunk["offset"] - max(offset, status["state"]["log_start"])
            archive.extend_log(node, chunk["offset"], data, skipped)
            archive.save_dumps(node, answer["dumps"])
            offset, settle = chunk["offset"] + len(data), 0
            if not (stop and status["supervised"] and is_live(status)):
                end = end or chunk["end"]
                if offset >= end or not data:
                    return status

    def keep_view(self, status: NodeStatus | str | None) -> None:
        """Store the node's status for `save_record`, or the reason why it cannot be reached."""
        desk.put("status", status, self.host)

    def save_record(self, run: Run, aborted: Cause | None = None) -> tuple[Record, Path]:
        answers = {host: desk.get("status", host) for host in self.hosts}
        statuses = {host: status for host, status in answers.items() if status and not isinstance(status, str)}
        record = make_record(
            run, statuses, {host for host, status in answers.items() if isinstance(status, str)}, aborted
        )
        archive = self.archive(run)
        for node in record["nodes"]:
            archive.open_log(node["name"])  # an earlier run's must not pass for this one's
        from_head = bool(statuses and (record["slurm"] or run["nodes"][0] in statuses))
        return archive.save_record(record, from_head), archive.folder
