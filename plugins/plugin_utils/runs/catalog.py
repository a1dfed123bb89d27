"""Merge the nodes' lists of runs, and find the run that the user means."""

from dataclasses import dataclass, field

from ...module_utils.common.errors import MusterError
from ...module_utils.common.names import listed
from ...module_utils.common.run_model import NodeStatus, Run, is_live
from ..ansible_ext.next_command import next_command
from .record import Record, make_record


def with_members(status: NodeStatus) -> list[NodeStatus]:
    return [status, *status["members"]]


@dataclass
class RunInfo:
    run: Run
    statuses: dict[str, NodeStatus] = field(default_factory=dict)  # by host

    @property
    def nodes(self) -> dict[str, tuple[str, NodeStatus]]:
        """By node, in rank order: the host that can be asked about it, and its status."""
        found = {
            member["state"]["node"]: (host, member)
            for host, status in self.statuses.items()
            for member in with_members(status)
        }
        return {node: found[node] for node in (*self.run["nodes"], *found) if node in found}

    @property
    def live(self) -> bool:
        return any(map(is_live, self.statuses.values()))

    @property
    def is_queued(self) -> bool:
        """Whether it has launch_after, and has not started."""
        started = any(status["state"]["attempt"] for __, status in self.nodes.values())
        return bool(self.run.get("after")) and not started


@dataclass
class Catalog:
    runs: list[RunInfo]  # oldest first; a name comes twice if a node still holds an earlier run of it
    unreachable: dict[str, str]

    @classmethod
    def of(cls, runs_by_host: dict[str, dict[str, NodeStatus]], unreachable: dict[str, str]) -> "Catalog":
        """`unreachable` has the reason for member host that could not be asked."""
        if not runs_by_host:
            host, reason = next(iter(unreachable.items()))
            raise MusterError(f"No node can be reached. {host}: {reason}")
        runs: dict[str, RunInfo] = {}
        seen = set()
        for host, statuses in runs_by_host.items():
            for status in statuses.values():
                run = status["state"]["run"]
                if (run["id"], status["state"]["node"]) not in seen:  # all hosts of a shared home see a queued run
                    seen.add((run["id"], status["state"]["node"]))
                    runs.setdefault(run["id"], RunInfo(run)).statuses[host] = status
        return cls(sorted(runs.values(), key=lambda info: info.run["created"]), unreachable)

    @property
    def current(self) -> list[RunInfo]:
        """Without the runs whose name has been used again."""
        newest = {info.run["name"]: info for info in self.runs}
        return [info for info in self.runs if newest[info.run["name"]] is info or info.live]

    def record(self, info: RunInfo) -> Record:
        return make_record(info.run, info.statuses, set(self.unreachable))

    def named_or_latest(self, name: str | None) -> RunInfo:
        """The latest run is not one that waits for a running one."""
        found = [info for info in self.runs if name in (None, info.run["name"])]
        if found:
            is_any_running = any(info.live and not info.is_queued for info in found)
            return next(info for info in reversed(found) if not (is_any_running and info.is_queued))
        names = listed(info.run["name"] for info in reversed(self.current))
        missed = f" {listed(self.unreachable)} could not be asked." if self.unreachable else ""
        if not names:
            raise MusterError(f"The nodes have no runs. If you set muster_home for the job, set it here too.{missed}")
        raise MusterError(f"The nodes have no run with the launch_name {name}. They have {names}.{missed}")

    def run_to_stop(self, name: str | None) -> RunInfo | None:
        live = [info for info in self.runs if info.live and name in (None, info.run["name"])]
        if len(live) > 1 and name is None:
            names = listed(info.run["name"] for info in live)
            raise MusterError(
                f"Several runs are live: {names}. Say which to stop: {next_command('stop', '-e', 'launch_name=NAME')}"
            )
        if live:
            return live[-1]
        return self.named_or_latest(name) if name else None
