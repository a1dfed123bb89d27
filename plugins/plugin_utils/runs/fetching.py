"""Which files `fetch` brings home, and from which node."""

from dataclasses import dataclass, field
from pathlib import Path

from ...module_utils.blobs import Entry, Tree, inside
from ...module_utils.checkpoints.store import merge, newest_first
from ...module_utils.errors import Refusal
from ...module_utils.runs.outputs import Offer
from ...module_utils.trees import holds
from ..naming import listed


@dataclass
class Selection:
    files: Tree = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add(self, node: str, name: str, entry: Entry) -> None:
        """Where nodes hold different files of one name, the first node's gets the name."""
        if _contents(self.files.setdefault(name, entry)) != _contents(entry):
            self.files[f"by-node/{node}/{name}"] = entry


def _contents(entry: Entry) -> str:
    return entry.get("digest") or "-> " + entry["link"]


def select(offers: dict[str, Offer], checkpoint_dir: str | None, seats: dict[int, str]) -> Selection:
    """`offers` are in rank order. With `checkpoint_dir`, it is the checkpoint that is wanted."""
    selection = Selection()
    if checkpoint_dir:
        _add_snapshot(selection, offers, checkpoint_dir, seats)
    for node, offer in offers.items():
        for name, entry in offer["files"].items():
            if not (checkpoint_dir and _has_snapshots(offers) and not offer["snapshots"]):
                selection.add(node, name, entry)
    unmatched = set.intersection(*(set(offer["unmatched"]) for offer in offers.values()))
    if checkpoint_dir and not selection.files:
        raise Refusal(f"The run has saved nothing in {checkpoint_dir} on the nodes that can be reached.")
    if unmatched and not checkpoint_dir:
        raise Refusal(f"No node has {listed(sorted(unmatched))} of fetch_paths in the run's working folder.")
    if any(name.startswith("by-node/") for name in selection.files):
        selection.notes.append("Where nodes had different files of one name, the later nodes' are under by-node/.")
    return selection


def _has_snapshots(offers: dict[str, Offer]) -> bool:
    return any(offer["snapshots"] for offer in offers.values())


def _add_snapshot(selection: Selection, offers: dict[str, Offer], checkpoint_dir: str, seats: dict[int, str]) -> None:
    """The folder itself may be half written, or on a node that is gone."""
    parts = {part: tree for offer in offers.values() for part, tree in offer["parts"].items()}
    snapshots = newest_first({each["id"]: each for offer in offers.values() for each in offer["snapshots"]}.values())
    if not snapshots:
        selection.notes.append("No checkpoint was seen to be finished, so these files may be cut short.")
        return
    whole = next((each for each in snapshots if parts.keys() >= set(each["parts"].values())), None)
    if whole is None:
        raise Refusal(
            "The nodes that can be reached hold no whole checkpoint. "
            f"To fetch what their folders hold, add -e fetch_paths={checkpoint_dir}."
        )
    if whole is not snapshots[0]:
        selection.notes.append(
            f"Checkpoint {snapshots[0]['number']} is not whole on these nodes; this is {whole['number']}."
        )
    ranked = {int(rank): parts[part] for rank, part in whole["parts"].items()}
    selection.files = {f"{checkpoint_dir}/{name}": entry for name, entry in merge(ranked)[0].items()}
    newest = max(entry.get("mtime_ns", 0) for tree in ranked.values() for entry in tree.values())
    if any(offer["last_save"] > newest for offer in offers.values()):
        selection.notes.append(
            f"{checkpoint_dir} also holds newer files, which were not seen to be finished. "
            f"To fetch them too, add -e fetch_paths={checkpoint_dir}."
        )
    for rank, tree in ranked.items():  # nodes that each saved their own file under one name
        for name, entry in tree.items():
            if entry["snapshot"] == selection.files[f"{checkpoint_dir}/{name}"]["snapshot"]:
                selection.add(
                    seats.get(rank, f"rank-{rank}"),
                    f"{checkpoint_dir}/{name}",
                    entry,
                )


def assign(files: Tree, offers: dict[str, Offer], target: Path) -> dict[str, Tree]:
    """The files that `target` lacks, shared out so that the nodes send about the same."""
    holders: dict[str, list[str]] = {}
    for node, offer in offers.items():
        for digest in offer["sources"]:
            holders.setdefault(digest, []).append(node)
    shares: dict[str, Tree] = {node: {} for node in offers}
    load = dict.fromkeys(offers, 0)
    for name, entry in files.items():
        if "digest" in entry and not holds(destination(target, name), entry):
            node = min(holders[entry["digest"]], key=load.__getitem__)
            shares[node][name] = entry
            load[node] += entry["size"]
    return shares


def destination(target: Path, name: str) -> Path:
    """Names and links come from the nodes, and neither may lead out of `target`."""
    path = inside(target, name)
    if not path.parent.resolve().is_relative_to(target.resolve()):
        raise Refusal(f"{path} lies behind a link that leads out of {target}. Remove the link.")
    return path
