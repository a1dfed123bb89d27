"""The base action of the roles that work on runs: list the runs, choose one, collect its logs and record it."""

from pathlib import Path, PurePosixPath

from ...module_utils.common.errors import MusterError
from ...module_utils.common.names import listed
from ...module_utils.common.run_model import Cause, NodeStatus, Run, is_live
from ...module_utils.operations.control import LogChunk
from ..ansible_ext.action import CALL_TIMEOUT, NodeAction, Result, Unreachable
from ..ansible_ext.play_state import HostValues, PerHost, PlayState, Shared
from ..config.per_host import check_same
from ..config.settings import controller_path
from ..config.typos import check_spelling
from .archive import Archive
from .catalog import Catalog, RunInfo
from .record import Record, make_record
from .screen import text_of


class RunsState(PlayState):
    selectors = PerHost[dict[str, str | None]]()  # the variables that choose the run and its record
    runs = PerHost[dict[str, NodeStatus]]()  # by name
    unreachable = PerHost[str]()  # the reason
    run = Shared[Run]()  # the chosen one
    status = PerHost[NodeStatus]()  # the newest that is known of the chosen run


class RunsAction(NodeAction):
    state = RunsState()
    FIRST_STEP = "list"

    def step_list(self) -> Result:
        """Ask each node for its runs. One that cannot answer is reported, and the others go on."""
        with self.refusing_once():
            check_spelling("launch", self.variables)
            settings = self.settings("common")
            self.state.selectors[self.host] = {"launch_name": self.run_name, "muster_output": settings["muster_output"]}
        if self.host in self.state.refusals:
            return {}
        try:
            self.state.runs[self.host] = self.call("run_list", self.home_args(settings), timeout=CALL_TIMEOUT)["runs"]
        except Unreachable as error:
            self.state.unreachable[self.host] = str(error)
        return {}

    def catalog(self) -> Catalog:
        self.warn_of_typos("common", "status")  # they choose the home and the run
        check_same(self.state.selectors.all())
        catalog = Catalog.of(self.state.runs.all(), self.state.unreachable.all())
        if catalog.unreachable:
            self.warn(f"{listed(catalog.unreachable)} cannot be reached: {next(iter(catalog.unreachable.values()))}")
        return catalog

    @property
    def run_name(self) -> str | None:
        name = self.variable("launch_name")
        if name is not None and not str(name).strip():  # it must not mean any run, or all of them
            raise MusterError("launch_name is empty. Give it a value, or leave it out.")
        return None if name is None else str(name)

    def choose(self, info: RunInfo) -> None:
        """Store the run, and each host's status of it, for the next steps."""
        self.state.run = info.run
        for host, status in info.statuses.items():
            self.state.status[host] = status

    @property
    def status(self) -> NodeStatus | None:
        """This host's status of the chosen run, if it took part and could be asked."""
        return self.state.status.get(self.host)

    def archive(self, run: Run | None = None) -> Archive:
        """The folder of the chosen run, or of another."""
        return Archive(controller_path(self.settings("common")["muster_output"]), run or self.state.run)

    def collect(self, folder: str, stop: bool = False, settle: float = 0) -> None:
        """Copy what is new in the host's logs, and refresh its status.

        With `stop`, stop the job first. With `settle`, wait so many seconds for it to end on this host.
        """
        self.state.status.discard(self.host)
        try:
            self.read_logs(self.state.run, folder, self.state.status, stop, settle)
        except Unreachable as error:
            if self.host not in self.state.status:
                self.state.unreachable[self.host] = str(error)

    def read_logs(self, run: Run, folder: str, statuses: HostValues[NodeStatus], stop: bool, settle: float = 0) -> None:
        """As `collect`, for any run. The host's status goes into `statuses`."""
        with self.progress(f"Stopping {run['name']}" if stop else "Copying the logs"):
            if status := self._collect_log(run, folder, stop, settle):
                statuses[self.host] = status
                for member in status["members"]:
                    self._collect_log(run, member["folder"])

    def _collect_log(self, run: Run, folder: str, stop: bool = False, settle: float = 0) -> NodeStatus | None:
        """Returns None if the folder does not hold this run."""
        archive, node, run_id = self.archive(run), PurePosixPath(folder).name, run["id"]
        offset = archive.open_log(node)
        end = None  # fixed at the first answer, so that a job that floods its log cannot keep us here
        while True:
            seconds = 10 if stop else settle
            wait = {"until": "ended", "least": 0, "most": seconds}
            args = {"folder": folder, "id": run_id, "offset": offset, "stop": stop, "wait": wait, "dumps": True}
            mark = archive.history_mark()
            answer = self.call("run_read", {**args, "history": mark}, timeout=CALL_TIMEOUT + seconds)
            chunk: LogChunk | None = answer["chunk"]
            if chunk is None:
                return None
            data, status = text_of(chunk), chunk["status"]
            skipped = chunk["offset"] - max(offset, status["state"]["log_start"])
            archive.extend_log(node, chunk["offset"], data, skipped)
            archive.save_dumps(node, answer["dumps"])
            archive.extend_history(mark, answer["history"])
            offset, settle = chunk["offset"] + len(data), 0
            if not (stop and status["supervised"] and is_live(status)):
                end = end or chunk["end"]
                if offset >= end or not data:
                    return status

    def save_record(self, aborted: Cause | None = None) -> tuple[Record, Path]:
        """Write run.json and report.html, except in check mode. Returns the record and its folder."""
        run, statuses, archive = self.state.run, self.state.status.all(), self.archive()
        record = make_record(run, statuses, set(self.state.unreachable.all()), aborted)
        if self.check_mode:
            return record, archive.folder
        for node in record["nodes"]:
            archive.open_log(node["name"])  # moves an earlier run's log away, even if this node sent none
        from_head = bool(statuses and (record["slurm"] or run["nodes"][0] in statuses))
        record = archive.save_record(record, from_head)
        if problem := archive.save_report(record):
            self.warn(problem)
        return record, archive.folder
