"""The steps of the fetch role."""

import base64
import os
import tempfile
from pathlib import Path, PurePosixPath

from ..module_utils.blobs import Blobs, Tree, digest_of
from ..module_utils.errors import Refusal
from ..module_utils.parcels import unpack
from ..module_utils.runs.model import Run
from ..module_utils.runs.outputs import Offer
from ..plugin_utils import desk
from ..plugin_utils.action import PIECE, Result
from ..plugin_utils.hints import short_path
from ..plugin_utils.naming import counted, listed
from ..plugin_utils.runs import fetching
from ..plugin_utils.runs.action import RunsAction
from ..plugin_utils.tables import size

# Smaller files travel in parcels. Larger ones come as they are, so that the node needs no room for a second copy.
LARGE_FILE = 4 << 20
LARGE_PARCEL = 128 << 20


class ActionModule(RunsAction):
    def step_choose(self) -> Result:
        catalog = self.catalog()
        known = catalog.named_or_latest(self.run_name)
        paths = self._paths()
        if paths is None and not known.run["checkpoint_dir"]:
            raise Refusal(f"{known.run['name']} has no launch_checkpoint_dir. Say what to fetch with fetch_paths.")
        self.choose(known)
        nodes = catalog.record(known)["nodes"]
        desk.put("seats", {node["node_rank"]: node["name"] for node in nodes if node["node_rank"] is not None})
        return {}

    def step_offer(self) -> Result:
        desk.put("offer", None, self.host)
        if view := self.chosen()[1]:
            args = {"folder": view["folder"], "paths": self._paths()}
            desk.put("offer", self.call("run_offer", args)["offer"], self.host)
        return {}

    def step_assign(self) -> Result:
        run: Run = desk.get("chosen")
        ranks = {node: rank for rank, node in enumerate(run["nodes"])}
        hosts = sorted(self.hosts, key=lambda host: ranks.get(host, 0))
        offers = {host: offer for host in hosts if (offer := desk.get("offer", host))}
        if not offers:
            raise Refusal(f"No node of {run['name']} could list its files.")
        from_login = not offers.keys() & ranks.keys()
        selection = fetching.select(offers, None if self._paths() else run["checkpoint_dir"], desk.get("seats"))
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
            self._target().mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".fetch-", dir=self._target()) as staging:
                self._download(share, desk.get("offer", self.host), Path(staging))
        return {"changed": bool(share)}

    def step_report(self) -> Result:
        selection, senders = desk.get("selection")
        if failed := set(senders) - set(self.hosts):
            raise Refusal(f"The files from {listed(sorted(failed))} did not arrive. Fetch again; what is here stays.")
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
        (run, view), offer = self.chosen(), desk.get("offer", self.host)
        saved = PurePosixPath(run["checkpoint_dir"]) if run and run["checkpoint_dir"] else None
        if view and saved and not self._task.check_mode and any(map(saved.is_relative_to, self._paths() or ["."])):
            self.call("run_mark", {"folder": view["folder"], "mark": offer["mark"]})
        return {}

    def _download(self, share: Tree, offer: Offer, staging: Path) -> None:
        parcel: Tree = {}
        room = limit = PIECE if self._by_calls else LARGE_PARCEL
        for name, entry in share.items():
            if entry["size"] < LARGE_FILE:
                parcel[name] = entry
                room -= entry["size"]
                if room < 0:
                    self._download_parcel(parcel, offer, staging)
                    parcel, room = {}, limit
                continue
            draft, target = staging / "file", fetching.destination(self._target(), name)
            self._download_file(offer["sources"][entry["digest"]], entry["size"], draft)
            os.truncate(draft, entry["size"])  # a log may have grown since
            if digest_of(draft) != entry["digest"]:
                raise Refusal(f"{name} changed or was damaged on its way from {self.host}. Fetch again.")
            target.parent.mkdir(parents=True, exist_ok=True)
            draft.replace(target)
        if parcel:
            self._download_parcel(parcel, offer, staging)

    @property
    def _by_calls(self) -> bool:
        """Ansible's own transfer reads as the login user, whatever `become` says."""
        return bool(self._connection.become) or self.has_banner

    def _download_file(self, source: str, count: int, draft: Path) -> None:
        if not self._by_calls:
            self._connection.fetch_file(source, str(draft))
            return
        with open(draft, "wb") as out:
            for offset in range(0, count, PIECE):
                piece = self.call("run_piece", {"path": source, "offset": offset, "size": PIECE})
                out.write(base64.b64decode(piece["data"]))

    def _download_parcel(self, parcel: Tree, offer: Offer, staging: Path) -> None:
        sizes = {entry["digest"]: entry["size"] for entry in parcel.values()}
        files = [[digest, offer["sources"][digest], count] for digest, count in sizes.items()]
        if self._by_calls:
            (staging / "parcel").write_bytes(base64.b64decode(self.call("run_pack", {"files": files})["data"]))
        else:
            remote = f"{self.remote_folder()}/parcel"
            self.call("run_pack", {"files": files, "parcel": remote})
            self._connection.fetch_file(remote, str(staging / "parcel"))
        blobs = Blobs(staging / "blobs")
        with open(staging / "parcel", "rb") as source:
            unpack(source, blobs)
        for name, entry in parcel.items():
            blobs.copy_out(entry, fetching.destination(self._target(), name))
        blobs.keep_only(())

    def _paths(self) -> list[str] | None:
        paths = self.settings("fetch")["fetch_paths"] or []
        for path in paths:
            if path.startswith(("/", "~")) or ".." in PurePosixPath(path).parts:
                raise Refusal(f"fetch_paths holds {path}. Give paths inside the run's working folder, relative to it.")
        return paths or None

    def _target(self) -> Path:
        return self.archive(desk.get("chosen")).folder / "files"
