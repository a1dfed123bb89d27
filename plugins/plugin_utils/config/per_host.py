"""Which variables of a launch may differ by host. The others describe the whole job, and a difference is refused."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from ...module_utils.common.errors import MusterError
from ...module_utils.common.names import listed

_PER_HOST = {
    *("launch_script", "launch_command", "launch_args", "launch_extra_args", "launch_resume_args"),
    *("launch_src", "launch_src_limit", "launch_workdir", "launch_venv", "launch_env", "launch_secrets"),
    *("launch_gpus", "launch_nproc_per_node", "launch_prepare", "launch_preload", "launch_sf_tensor"),
    *("launch_launcher_args", "muster_env", "muster_home", "muster_scratch"),
    *("launch_runtime", "launch_runtime_args", "launch_mounts"),
}
_PER_HOST_ROLES = ("venv_", "nanogpt_", "smoke_")
_VOLATILE = re.compile(r"\b(now|strftime|random|shuffle|lookup|query|ansible_date_time|date_time)\b")


def volatile_names(names: Iterable[str], variables: Mapping[str, Any]) -> set[str]:
    """The variables whose templates use the time, a random number or a lookup, even through other variables.

    Ansible evaluates those anew for each host, although the user means one value.
    """

    def is_volatile(name: str, seen: frozenset[str]) -> bool:
        text = variables.get(name)
        if name in seen or not isinstance(text, str):
            return False
        code = " ".join(re.findall(r"\{[{%].*?[%}]\}", text, re.DOTALL))
        return bool(_VOLATILE.search(code)) or any(
            is_volatile(word, seen | {name}) for word in re.findall(r"\w+", code)
        )

    return {name for name in names if is_volatile(name, frozenset())}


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
        raise MusterError("\n".join([*lines, "Give one value to all hosts."]))
