"""Which variables of a launch may differ by host. The others describe the whole job, and a difference is refused."""

from collections.abc import Mapping
from typing import Any

from ...module_utils.common.errors import MusterError
from ..text.names import listed

_PER_HOST = {
    *("launch_script", "launch_command", "launch_args", "launch_resume_args", "launch_launcher_args"),
    *("launch_src", "launch_src_limit", "launch_workdir", "launch_venv", "launch_env", "launch_secrets"),
    *("launch_gpus", "launch_nproc_per_node", "launch_prepare", "launch_preload", "launch_sf_tensor"),
    *("muster_home", "muster_scratch"),
}
_PER_HOST_ROLES = ("venv_", "nanogpt_", "smoke_")


def may_differ(variable: str) -> bool:
    return variable in _PER_HOST or variable.startswith(_PER_HOST_ROLES)


def check_same(values_by_host: Mapping[str, Mapping[str, Any]]) -> None:
    """Refuse any value that differs between hosts. The message names no value, since one may be a secret."""
    hosts = list(values_by_host)
    lines = []
    for name, value in values_by_host[hosts[0]].items() if hosts else ():
        if others := [host for host in hosts if values_by_host[host][name] != value]:
            lines.append(f"{name} must be the same on all hosts, but differs between {hosts[0]} and {listed(others)}.")
    if lines:
        advice = "Give one value to all hosts. If it holds the time or a random number, use set_fact with run_once."
        raise MusterError("\n".join([*lines, advice]))
