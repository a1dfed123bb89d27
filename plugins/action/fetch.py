"""The steps of the fetch role."""

from pathlib import Path, PurePosixPath
from typing import Any

from ..module_utils.common.errors import MusterError
from ..module_utils.common.run_model import Run
from ..module_utils.storage.blobs import Blobs, Tree
from ..plugin_utils.ansible_ext import desk
from ..plugin_utils.ansible_ext.action import Result
from ..plugin_utils.ansible_ext.next_command import short_path
from ..plugin_utils.runs import fetching
from ..plugin_utils.runs.action import RunsAction
from ..plugin_utils.runs.downloading import download
from ..plugin_utils.runs.fetch_saves import SavesPlan, plan_saves
from ..plugin_utils.text.names import counted, listed
from ..plugin_utils.text.units import size


class ActionModule(RunsAction):
    def step_choose(self) -> Result:
        catalog = self.catalog()
        info = catalog.named_or_latest(self.run_name)
        paths = self._paths()
        if paths is None and not info.run["checkpoint_dir"]:
            raise MusterError(f"{info.run['name']} has no launch_checkpoint_dir. Say what to fetch with fetch_paths.")
        if paths and self.settings("fetch")["fetch_latest"]:
            raise MusterError("fetch_latest and fetch_paths are both set. Keep one of them.")
        self.choose(info)
        nodes = catalog.record(info)["nodes"]
        desk.put("seats", {node["node_rank"]: node["name"] for node in nodes if node["node_rank"] is not None})
        return {}

    def step_scan(self) -> Result:
        status = None if self._paths() else self.chosen()[1]
        desk.put("saves", status and self.call("run_saves", {"folder": status["folder"]})["saves"], self.host)
        return {}

    def step_plan(self) -> Result:
        reports = self._by_rank("saves")
        latest = self.settings("fetch")["fetch_latest"]
        desk.put("saves plan", plan_saves(reports, desk.get("chosen"), latest) if reports else None)
        return {}

    def step_offer(self) -> Result:
        desk.put("offer", None, self.host)
        if status := self.chosen()[1]:
            saves: SavesPlan = desk.get("saves plan") or SavesPlan()
            args = {"patterns": self._paths() or [], "paths": saves.paths.get(self.host, []), "parts": saves.parts}
            desk.put("offer", self.call("run_manifest", {"folder": status["folder"], **args})["manifest"], self.host)
        return {}

    def step_assign(self) -> Result:
        run: Run = desk.get("chosen")
        offers = self._by_rank("offer")
        if not offers:
            raise MusterError(f"No node of {run['name']} could list its files.")
        from_login = offers.keys().isdisjoint(run["nodes"])
        selection = fetching.select(offers, desk.get("saves plan"), desk.get("seats"))
        if not (selection.files or self._paths()):
            nothing = f"The run has saved nothing in {run['checkpoint_dir']} on the nodes that can be reached."
            raise MusterError(" ".join([nothing, *selection.notes]))
        if self._paths() and not from_login and (absent := [node for node in run["nodes"] if node not in offers]):
            selection.notes.append(f"Files that only {listed(absent)} holds are not among these.")
        if not self._task.check_mode:
            self.archive(run).own("files")
        shares = fetching.assign(selection.files, offers, self._target())
        for host in self.hosts:
            desk.put("share", shares.get(host, {}), host)
        desk.put("selection", (selection, [node for node, share in shares.items() if share]))
        return {}

    def step_download(self) -> Result:
        share: Tree = desk.get("share", self.host)
        if share and not self._task.check_mode:
            download(self, share, desk.get("offer", self.host)["sources"], self._target())
        return {"changed": bool(share)}

    def step_report(self) -> Result:
        selection, senders = desk.get("selection")
        if failed := set(senders) - set(self.hosts):
            raise MusterError(
                f"The files from {listed(sorted(failed))} did not arrive. Fetch again; what is here stays."
            )
        total = size(sum(entry.get("size", 0) for entry in selection.files.values()))
        what = f"{counted(len(selection.files), 'file')} ({total})"
        for note in selection.notes:
            self.warn(note)
        if self._task.check_mode:
            self.say(f"Would fetch {what} to {short_path(self._target())}.")
            return {}
        for name, entry in selection.files.items():
            if "link" in entry:
                Blobs(self._target()).copy_out(entry, fetching.destination(self._target(), name))
        self.say(f"{short_path(self._target())} holds {what}, each verified by its SHA-256.")
        return {}

    def step_mark(self) -> Result:
        (run, status), offer = self.chosen(), desk.get("offer", self.host)
        saved = PurePosixPath(run["checkpoint_dir"]) if run and run["checkpoint_dir"] else None
        if status and saved and not self._task.check_mode and any(map(saved.is_relative_to, self._paths() or ["."])):
            self.call("run_mark", {"folder": status["folder"], "mark": (desk.get("saves", self.host) or offer)["mark"]})
        return {}

    def _by_rank(self, key: str) -> dict[str, Any]:
        """The hosts' answers, in the order of their ranks."""
        ranks = {node: rank for rank, node in desk.get("seats").items()}
        hosts = sorted(self.hosts, key=lambda host: ranks.get(host, len(ranks)))
        return {host: answer for host in hosts if (answer := desk.get(key, host))}

    def _paths(self) -> list[str] | None:
        paths = self.settings("fetch")["fetch_paths"] or []
        for path in paths:
            if path.startswith(("/", "~")) or ".." in PurePosixPath(path).parts:
                raise MusterError(
                    f"fetch_paths holds {path}. Give paths inside the run's working folder, relative to it."
                )
        return paths or None

    def _target(self) -> Path:
        return self.archive(desk.get("chosen")).folder / "files"
