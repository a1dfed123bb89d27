"""The phrases about a run that its summary in the terminal and its report share."""

from ...module_utils.common.names import counted
from ...module_utils.common.run_model import past_tense
from ...module_utils.common.units import duration
from .record import LIVE, Record

TRANSPORTS = {"ib": "InfiniBand", "roce": "RoCE", "socket": "TCP sockets", "other": "a network plugin"}


def outcome(record: Record) -> str:
    """Such as `gpt succeeded after 5 min 2 s`."""
    state = record["state"]
    verb = f"is {state}" if state in LIVE else past_tense(state)
    took = f" after {duration(record['seconds'])}" if record["seconds"] is not None and state not in LIVE else ""
    return f"{record['name']} {verb}{took}"


def extent(record: Record) -> str:
    """Such as `16 workers on 2 nodes, NCCL over InfiniBand, 2 attempts`."""
    active = sum(node["node_rank"] is not None for node in record["nodes"])
    size = counted(record["world_size"], "worker") + (f" on {counted(active, 'node')}" if active else "")
    network = f", NCCL over {TRANSPORTS[record['transport']]}" if record["transport"] in TRANSPORTS else ""
    attempts = f", {counted(record['attempts'], 'attempt')}" if record["attempts"] > 1 else ""
    return f"{size}{network}{attempts}"
