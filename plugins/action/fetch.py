"""The steps of the fetch role: choose a run's files, download them and verify them."""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import TypeVar

from ..module_utils.common.errors import MusterError
from ..module_utils.common.names import counted, listed
from ..module_utils.common.units import size
from ..module_utils.operations.outputs import FileManifest, SavesReport
from ..module_utils.storage.blobs import Blobs, Tree
from ..plugin_utils.ansible_ext.action import Result
from ..plugin_utils.ansible_ext.front_end import as_option
from ..plugin_utils.ansible_ext.next_command import short_path
from ..plugin_utils.ansible_ext.play_state import HostValues, PerHost, Shared
from ..plugin_utils.provisioning.after_job import note_fetched
from ..plugin_utils.runs import fetching
from ..plugin_utils.runs.action import RunsAction, RunsState
from ..plugin_utils.runs.downloading import Downloader, finish_downloads, prepare_downloads
from ..plugin_utils.runs.fetch_saves import SavesPlan, SavesScope, plan_saves

T = TypeVar("T")


class FetchState(RunsState):
    ranked_nodes = Shared[dict[int, str]]()
    saves = PerHost[SavesReport]()
    saves_plan = Shared[SavesPlan | None]()
    manifests = PerHost[FileManifest]()
    selection = Shared[fetching.FetchList]()
    shares = PerHost[Tree]()  # the files that each host sends
    senders = Shared[list[str]]()
    absent = Shared[list[str]]()  # before a teardown, the nodes whose files are not known


class ActionModule(RunsAction):
    state = FetchState()

    def step_choose(self) -> Result:
        catalog = self.catalog()
        if self._final_run_id:
            info = next((each for each in catalog.runs if each.run["id"] == self._final_run_id), None)
            if info is None:
                raise MusterError("The nodes no longer hold this run. It was cleaned, or its name was used again.")
            if info.live:
                raise MusterError(f"{info.run['name']} still has processes on the nodes, which may save again.")
        else:
            info, paths = catalog.named_or_latest(self.run_name), fetching.fetch_paths(self.settings("fetch"))
            if not (paths or info.run["checkpoint_dir"]):
                advice = f"Say what to fetch with {as_option('fetch_paths', 'PATH')}."
                raise MusterError(f"{info.run['name']} has no launch_checkpoint_dir. {advice}")
            if paths and self.settings("fetch")["fetch_latest"]:
                raise MusterError("fetch_latest and fetch_paths are both set. Keep one of them.")
        self.choose(info)
        nodes = catalog.record(info)["nodes"]
        self.state.ranked_nodes = {node["node_rank"]: node["name"] for node in nodes if node["node_rank"] is not None}
        return {}

    def step_scan(self) -> Result:
        if (status := self.status) and self._wants_saves():
            self.state.saves[self.host] = self.call("run_saves", {"folder": status["folder"]})["saves"]
        return {}

    def step_plan(self) -> Result:
        reports = self._by_rank(self.state.saves)
        scope = SavesScope.LATEST if self.settings("fetch")["fetch_latest"] else SavesScope.ALL
        scope = SavesScope.FINAL if self._final_run_id else scope
        self.state.saves_plan = plan_saves(reports, self.state.run, scope) if reports else None
        return {}

    def step_manifest(self) -> Result:
        if status := self.status:
            saves = self.state.saves_plan or SavesPlan()
            args = {"patterns": self._paths(), "paths": saves.paths.get(self.host, []), "parts": saves.parts}
            with self.progress("Computing checksums"):
                answer = self.call("run_manifest", {"folder": status["folder"], **args})
            self.state.manifests[self.host] = answer["manifest"]
        return {}

    def step_assign(self) -> Result:
        run = self.state.run
        manifests = self._by_rank(self.state.manifests)
        if not manifests:
            raise MusterError(f"No node of {run['name']} could list its files.")
        from_login = manifests.keys().isdisjoint(run["nodes"])
        selection = fetching.select(manifests, self.state.saves_plan, self.state.ranked_nodes)
        if not (selection.files or self._paths()):
            nothing = f"The run has saved nothing in {run['checkpoint_dir']} on the nodes that can be reached."
            raise MusterError(" ".join([nothing, *selection.notes]))
        if self._final_run_id and (
            absent := [node for node in self.state.ranked_nodes.values() if node not in manifests]
        ):
            self.state.absent = absent
        if self._paths() and not from_login and (absent := [node for node in run["nodes"] if node not in manifests]):
            selection.notes.append(f"Files that only {listed(absent)} holds are not among these.")
        if not self.check_mode:
            self.archive().subfolder("files")
        shares = fetching.assign(selection.files, manifests, self._target())
        if any(shares.values()) and not self.check_mode:
            with self._writing():
                prepare_downloads(list(shares.values()), self._target())
        for host in self.hosts:
            self.state.shares[host] = shares.get(host, {})
        self.state.selection = selection
        self.state.senders = [node for node, share in shares.items() if share]
        return {}

    def step_download(self) -> Result:
        share = self.state.shares[self.host]
        if share and not self.check_mode:
            sources, home = self.state.manifests[self.host]["sources"], self.home_args(self.settings("common"))
            with self._writing():
                Downloader(self, share, sources, self._target()).run(home)
        return {"changed": bool(share)}

    def step_report(self) -> Result:
        selection = self.state.selection
        if failed := set(self.state.senders) - set(self.hosts):
            raise MusterError(
                f"The files from {listed(sorted(failed))} did not arrive. Fetch again; what is here stays."
            )
        total = size(sum(entry.get("size", 0) for entry in selection.files.values()))
        what = f"{counted(len(selection.files), 'file')} ({total})"
        for note in selection.notes:
            self.warn(note)
        if self.check_mode:
            self.say(f"Would fetch {what} to {short_path(self._target())}.")
            return {}
        finish_downloads(self._target())
        for name, entry in selection.files.items():
            if "link" in entry:
                Blobs(self._target()).copy_out(entry, fetching.destination(self._target(), name))
        self.say(f"{short_path(self._target())} holds {what}, each verified by its SHA-256.")
        if self.state.has("absent"):
            raise MusterError(f"{listed(self.state.absent)} could not be asked, and may hold newer files.")
        if self._final_run_id:
            note_fetched(self._final_run_id)
        return {}

    def step_mark(self) -> Result:
        run, status = self.state.run, self.status
        saved = PurePosixPath(run["checkpoint_dir"]) if run["checkpoint_dir"] else None
        if status and saved and not self.check_mode and any(map(saved.is_relative_to, self._paths() or ["."])):
            report = self.state.saves.get(self.host) or self.state.manifests[self.host]
            self.call("run_mark", {"folder": status["folder"], "mark": report["mark"]})
        return {}

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise MusterError(f"{short_path(self._target())} could not be written: {error}") from None

    def _by_rank(self, values: HostValues[T]) -> dict[str, T]:
        """The hosts' answers, in the order of their ranks."""
        ranks = {node: rank for rank, node in self.state.ranked_nodes.items()}
        hosts = sorted(self.hosts, key=lambda host: ranks.get(host, len(ranks)))
        return {host: answer for host in hosts if (answer := values.get(host))}

    @property
    def _final_run_id(self) -> str | None:
        """Set by train_and_teardown.yml, which removes the nodes after this fetch."""
        return self.variable("__fetch_before_teardown")

    def _wants_saves(self) -> bool:
        return bool(self.state.run["checkpoint_dir"] and (self._final_run_id or not self._paths()))

    def _paths(self) -> list[str]:
        """A job that names no checkpoint folder may have written its results anywhere in the working folder."""
        paths = fetching.fetch_paths(self.settings("fetch"))
        return ["."] if self._final_run_id and not self.state.run["checkpoint_dir"] else paths

    def _target(self) -> Path:
        return self.archive().folder / "files"
