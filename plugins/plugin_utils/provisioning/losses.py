"""Warn about what a teardown would destroy: running jobs, and checkpoints that were never fetched."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ...module_utils.common.names import listed, natural_key
from ..ansible_ext.next_command import next_command


@dataclass(frozen=True)
class NodeRuns:
    """The names of the runs on one node that a teardown would affect."""

    live: list[str] = field(default_factory=list)
    unfetched: list[str] = field(default_factory=list)
    error: str | None = None  # why the node could not be asked


def loss_warnings(nodes: dict[str, NodeRuns], later: bool = False) -> Iterator[str]:
    """With `later`, the teardown follows a job that has not yet started."""
    for name in sorted({name for runs in nodes.values() for name in runs.live}):
        if later:
            yield f"{name} is running. If it has ended by then, what it saved is removed and not fetched."
        else:
            stop = next_command("stop", "-e", f"launch_name={name}")
            yield f"{name} is still running, and will end without saving. To stop it first: {stop}"
    for name in sorted({name for runs in nodes.values() for name in runs.unfetched}):
        fetch = next_command("fetch", "-e", f"launch_name={name}")
        yield f"The newest checkpoint of {name} was never fetched. To keep it: {fetch}"
    if failed := sorted((host for host, runs in nodes.items() if runs.error), key=natural_key):
        yield f"{listed(failed)} could not be asked for checkpoints that were never fetched: {nodes[failed[0]].error}"
