"""Decide which nodes are sent `launch_data` and large sources, and send them once all those nodes are set up."""

import base64
import io
from dataclasses import dataclass
from typing import Any

from ...module_utils.common.errors import MusterError, not_none
from ...module_utils.common.names import counted, listed
from ...module_utils.common.units import size
from ..ansible_ext.action import NodeAction, PlayFailure
from ..ansible_ext.connections import needs_password
from ..ansible_ext.play_state import PerHost, Shared
from ..runs.action import RunsState
from ..transfer.model import Destination, Upload
from .data import Dataset, collect_data, data_key
from .job import Job
from .model import NodeAssignment
from .request import sources_key
from .sources import Sources

# Changed files of up to this many bytes are sent within the call that starts the job.
MAX_INLINE_BYTES = 2 << 20


@dataclass(frozen=True, kw_only=True)
class Delivery:
    source_key: str | None  # a `sources_key`, or None for launch_data
    lacking: list[str]
    holder: str | None  # a host that has it all, and so can spare the controller the sending

    @property
    def hosts(self) -> list[str]:
        return [self.holder, *self.lacking] if self.holder else self.lacking


@dataclass(frozen=True, kw_only=True)
class Route:
    """How a host takes part in deliveries."""

    command: list[str] | None
    is_relayed: bool  # whether another host's process can run the command
    address: str | None
    source_folder: str
    data_folder: str


class UploadState(RunsState):
    # Hosts whose variables name the same files share an entry, by `sources_key`.
    sources = PerHost[Sources]()
    digests = PerHost[tuple[str | None, str]]()  # of the tree, and of all blobs; quicker to load than `sources`
    datasets = Shared[list[Dataset]]()  # only with launch_data
    data_blobs = Shared[Sources]()

    token = Shared[str]()
    deliveries = Shared[list[Delivery]]()
    routes = PerHost[Route]()
    inline_bundles = PerHost[str]()


def hash_data(action: NodeAction, state: UploadState, job: Job) -> None:
    """For the first host to hold the state's lock. The plan refuses a `launch_data` that differs between hosts."""
    if job.settings["launch_data"] and not state.has("datasets"):
        state.datasets, state.data_blobs = collect_data(action, job)


def data_request(state: UploadState, job: Job) -> list[str]:
    """The copies that the probe looks for."""
    return [dataset.copy_name for dataset in state.datasets] if job.settings["launch_data"] else []


def plan_deliveries(state: UploadState, assignments: list[NodeAssignment]) -> list[Delivery]:
    groups: dict[str, list[NodeAssignment]] = {}
    for assignment in assignments:
        groups.setdefault(sources_key(assignment.probed.job), []).append(assignment)
    deliveries = []
    for key, group in groups.items():
        missing = {each.host: each.probed.facts["missing_blobs"] for each in group}
        sources = state.sources[key] if any(missing.values()) else Sources()
        if lacking := [host for host, digests in missing.items() if sources.size(digests) > MAX_INLINE_BYTES]:
            holder = next((host for host, digests in missing.items() if not digests), None)
            deliveries.append(Delivery(source_key=key, lacking=lacking, holder=holder))
    copies = {each.host: facts["missing"] for each in assignments if (facts := each.probed.facts["data"])}
    if lacking := [host for host, names in copies.items() if names]:
        holder = next((host for host, names in copies.items() if not names), None)
        deliveries.append(Delivery(source_key=None, lacking=lacking, holder=holder))
    return deliveries


def receives(state: UploadState, host: str) -> bool:
    return any(host in delivery.lacking for delivery in state.deliveries)


def describe_data(state: UploadState, assignments: list[NodeAssignment]) -> list[str]:
    """A line for each entry of `launch_data`, for --check."""
    lines = []
    for dataset in state.datasets if state.has("datasets") else ():
        lacking = [
            each.host for each in assignments if dataset.copy_name in not_none(each.probed.facts["data"])["missing"]
        ]
        action = f"would be sent to {listed(lacking)}" if lacking else "already on the nodes"
        amount = f"{counted(dataset.file_count, 'file')}, {size(dataset.size)}"
        lines.append(f"Data: {dataset.path} as {dataset.target} ({amount}), {action}.")
    return lines


def data_links(state: UploadState, assignment: NodeAssignment) -> dict[str, str]:
    facts = assignment.probed.facts["data"]
    return {dataset.target: dataset.location(facts["folder"]) for dataset in state.datasets} if facts else {}


def deliver(action: NodeAction, state: UploadState, assignment: NodeAssignment, home: dict[str, Any]) -> None:
    """Pack the host's small changes for the call that starts the job, and take part in the deliveries."""
    deliveries, host, inline = state.deliveries, assignment.host, io.BytesIO()
    missing = assignment.probed.facts["missing_blobs"]
    if missing and not any(delivery.source_key and host in delivery.lacking for delivery in deliveries):
        state.sources[sources_key(assignment.probed.job)].pack(inline, missing)
    state.inline_bundles[host] = base64.b64encode(inline.getvalue()).decode()
    if any(host in delivery.hosts for delivery in deliveries):
        _take_part(action, state, assignment, home)


def _take_part(action: NodeAction, state: UploadState, assignment: NodeAssignment, home: dict[str, Any]) -> None:
    """The last host to come here sends to all, so it does not matter how many forks Ansible has."""
    from ..transfer.links import prepare_agent  # slow to import, and most launches send nothing

    deliveries, host = state.deliveries, assignment.host
    command, source_folder = prepare_agent(action, home)
    data = assignment.probed.facts["data"]
    route = Route(
        command=command,
        is_relayed=bool(command) and not needs_password(action),
        address=assignment.node.fabric_address if assignment.node else None,
        source_folder=source_folder,
        data_folder=data["folder"] if data else "",
    )
    if not route.is_relayed:
        for delivery in deliveries:
            if host in delivery.lacking:
                _send(action, state, delivery, {host: route})
    with state.lock():
        state.routes[host] = route
        if not all(other in state.routes for delivery in deliveries for other in delivery.hosts):
            return
    for delivery in deliveries:
        routes = {other: route for other in delivery.hosts if (route := state.routes[other]).is_relayed}
        if routes.keys() & delivery.lacking:
            _send(action, state, delivery, routes)


def _send(action: NodeAction, state: UploadState, delivery: Delivery, routes: dict[str, Route]) -> None:
    from ..transfer.relay import Relay

    destinations = [
        Destination(
            host=host,
            folder=route.source_folder if delivery.source_key else route.data_folder,
            address=route.address,
            command=route.command,
            is_holder=host == delivery.holder,
        )
        for host, route in routes.items()
    ]
    try:
        Relay(action, _upload(state, delivery, bool(destinations[0].address)), destinations, state.token).run()
    except MusterError as error:
        raise PlayFailure(str(error)) from None


def _upload(state: UploadState, delivery: Delivery, uses_scratch: bool) -> Upload:
    variable = "muster_scratch" if uses_scratch or delivery.source_key else "muster_home"
    advice = f"Make room, perhaps with Muster's clean, or set {variable} to a folder on a larger disk."
    if delivery.source_key:
        trees = {"source": not_none(state.digests[delivery.source_key][0])}
        blobs = state.sources[delivery.source_key].blobs
        return Upload(what="launch_src", blobs=blobs, trees=trees, data_key=None, room_advice=advice)
    datasets = state.datasets
    return Upload(
        what="launch_data",
        blobs=state.data_blobs.blobs,
        trees={dataset.copy_name: dataset.tree for dataset in datasets},
        data_key=data_key(datasets),
        room_advice=advice,
    )
