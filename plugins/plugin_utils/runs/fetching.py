"""Choose which files `fetch` downloads, and from which node."""

from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from ...module_utils.common.errors import MusterError
from ...module_utils.common.names import listed
from ...module_utils.operations.outputs import FileManifest
from ...module_utils.storage.blobs import Entry, Tree, inside
from ...module_utils.storage.trees import holds
from ..config.settings import Settings
from .fetch_saves import SavesPlan


@dataclass
class FetchList:
    files: Tree = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add(self, node: str, name: str, entry: Entry) -> None:
        """If nodes have different files at one path, the first keeps the path and the others go to by-node/."""
        if _contents(self.files.setdefault(name, entry)) != _contents(entry):
            self.files[f"by-node/{node}/{name}"] = entry


def fetch_paths(settings: Settings) -> list[str]:
    paths: list[str] = settings["fetch_paths"] or []
    for path in paths:
        if path.startswith(("/", "~")) or ".." in PurePosixPath(path).parts:
            raise MusterError(f"fetch_paths holds {path}. Give paths inside the run's working folder, relative to it.")
    return paths


def _contents(entry: Entry) -> str:
    return entry.get("digest") or "-> " + entry["link"]


def select(offers: dict[str, FileManifest], saves: SavesPlan | None, nodes: dict[int, str]) -> FetchList:
    """`offers` are in rank order. They also answer `fetch_paths`. `nodes` has the names by rank."""
    selection = FetchList(notes=list(saves.notes) if saves else [])
    for rank, name, entry in saves.copies if saves else ():
        selection.add(nodes.get(rank, f"rank-{rank}"), name, entry)
    for node, offer in offers.items():
        for name, entry in offer["files"].items():
            selection.add(node, name, entry)
    if unmatched := set.intersection(*(set(offer["unmatched"]) for offer in offers.values())) - {"."}:
        raise MusterError(f"No node has {listed(sorted(unmatched))} of fetch_paths in the run's working folder.")
    if any(name.startswith("by-node/") for name in selection.files):
        selection.notes.append("Where nodes had different files of one name, the later nodes' are under by-node/.")
    return selection


def assign(files: Tree, offers: dict[str, FileManifest], target: Path) -> dict[str, Tree]:
    """The files that `target` lacks, shared out so that the nodes send about the same."""
    holders: dict[str, list[str]] = {}
    for node, offer in offers.items():
        for digest in offer["sources"]:
            holders.setdefault(digest, []).append(node)
    shares: dict[str, Tree] = {node: {} for node in offers}
    load = dict.fromkeys(offers, 0)
    senders: dict[str, str] = {}  # by digest, since equal files are downloaded once
    for name, entry in files.items():
        if "digest" in entry and not holds(destination(target, name), entry):
            if entry["digest"] not in holders:
                raise MusterError(f"The job replaced {name} while it was being listed. Fetch again.")
            node = senders.setdefault(entry["digest"], min(holders[entry["digest"]], key=load.__getitem__))
            shares[node][name] = entry
            load[node] += entry["size"]
    return shares


def destination(target: Path, name: str) -> Path:
    """Names and links come from the nodes, and neither may lead out of `target`."""
    path = inside(target, name)
    if not path.parent.resolve().is_relative_to(target.resolve()):
        raise MusterError(f"{path} lies behind a link that leads out of {target}. Remove the link.")
    return path
