"""Decide whether the cluster may be removed after a job, when nobody is there to be asked."""

from collections.abc import Collection, Mapping
from typing import Any

from ...module_utils.common.names import listed
from ...module_utils.common.run_model import RunState
from ..ansible_ext.play_state import temp_path
from .losses import NodeRuns


def note_fetched(run_id: str) -> None:
    """For the fetch role, once every file of a run is verified. The note lasts until the playbook ends."""
    temp_path(f"fetched-{run_id}").touch()


def reason_to_keep(record: Mapping[str, Any], nodes: Mapping[str, NodeRuns], accepted: Collection[str]) -> str | None:
    """`record` is launch_result. `accepted` names the runs whose loss the user was warned of at the start."""
    name = record["name"]
    if record["state"] in ("unknown", RunState.PENDING, RunState.RUNNING):
        return f"{name} may still be running"
    if not record.get("attempts"):
        return "the job did not start"
    if not temp_path(f"fetched-{record['id']}").exists():
        return f"the fetch of {name} failed"
    if live := sorted({run for runs in nodes.values() for run in runs.live}):
        return f"{listed(live)} {'is' if len(live) == 1 else 'are'} running there"
    gone = {node["name"] for node in record["nodes"] if node["state"] in ("replaced", "lost")}
    if unknown := [host for host, runs in nodes.items() if runs.error and host not in gone]:
        return f"{listed(unknown)} could not be asked for other runs: {nodes[unknown[0]].error}".rstrip(".")
    if unfetched := sorted({run for runs in nodes.values() for run in runs.unfetched} - {name, *accepted}):
        return f"{listed(unfetched)} saved there in the meantime, and that was never fetched"
    return None
