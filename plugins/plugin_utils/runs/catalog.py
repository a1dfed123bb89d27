"""The runs that the nodes know of, and which one the user means."""

from dataclasses import dataclass, field

from ...module_utils.common.errors import MusterError
from ...module_utils.common.run_model import BATCH, NodeStatus, Run, is_live
from ..text.names import listed
from .record import Record, make_record


def with_members(view: NodeStatus) -> list[NodeStatus]:
    return [view, *view["members"]]


@dataclass
class RunInfo:
    run: Run
    views: dict[str, NodeStatus] = field(default_factory=dict)  # by host

    @property
    def places(self) -> dict[str, tuple[str, NodeStatus]]:
        """By node, in rank order: the host that can be asked about it, and its view."""
        found = {
            each["state"]["node"]: (host, each) for host, view in self.views.items() for each in with_members(view)
        }
        return {node: found[node] for node in (*self.run["nodes"], BATCH) if node in found}

    @property
    def live(self) -> bool:
        return any(map(is_live, self.views.values()))


@dataclass
class Catalog:
    runs: list[RunInfo]  # oldest first; a name comes twice if a node still holds an earlier run of it
    unreachable: dict[str, str]

    @classmethod
    def of(cls, answers: dict[str, dict[str, NodeStatus] | str]) -> "Catalog":
        """From each node's runs by name, or the reason why it could not be asked."""
        unreachable = {host: why for host, why in answers.items() if isinstance(why, str)}
        if len(unreachable) == len(answers):
            host, why = next(iter(unreachable.items()))
            raise MusterError(f"No node can be reached. {host}: {why}")
        runs: dict[str, RunInfo] = {}
        for host, views in answers.items():
            for view in () if isinstance(views, str) else views.values():
                run = view["state"]["run"]
                if not (view["slurm"] and run["id"] in runs):  # every host that shares the home sees such a run
                    runs.setdefault(run["id"], RunInfo(run)).views[host] = view
        return cls(sorted(runs.values(), key=lambda known: known.run["created"]), unreachable)

    @property
    def current(self) -> list[RunInfo]:
        """Without the runs whose name has been used again."""
        newest = {known.run["name"]: known for known in self.runs}
        return [known for known in self.runs if newest[known.run["name"]] is known or known.live]

    def record(self, known: RunInfo) -> Record:
        return make_record(known.run, known.views, set(self.unreachable))

    def named_or_latest(self, name: str | None) -> RunInfo:
        found = [known for known in self.runs if name in (None, known.run["name"])]
        if found:
            return found[-1]
        names = listed(known.run["name"] for known in reversed(self.current))
        missed = f" {listed(self.unreachable)} could not be asked." if self.unreachable else ""
        if not names:
            raise MusterError(f"The nodes have no runs. If you set muster_home for the job, set it here too.{missed}")
        raise MusterError(f"The nodes have no run with the launch_name {name}. They have {names}.{missed}")

    def to_stop(self, name: str | None) -> RunInfo | None:
        live = [known for known in self.runs if known.live and name in (None, known.run["name"])]
        if len(live) > 1 and name is None:
            names = listed(known.run["name"] for known in live)
            raise MusterError(f"Several runs are live: {names}. Say which to stop with -e launch_name=NAME.")
        return live[-1] if live else self.named_or_latest(name) if name else None
