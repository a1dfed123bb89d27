"""Find out which variables a login profile or a vendor's script sets."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path

from .programs import Program

TIMEOUT = 10
_START = "\0muster-variables\0"
_NETWORK_VARIABLE = re.compile(r"(NCCL|RCCL|FI|OFI_NCCL|HSA|IONIC)_\w+|GLOO_SOCKET_IFNAME", re.ASCII)


def is_network_variable(name: str) -> bool:
    """Muster needs NCCL's INFO lines in the job's output, so the site's logging settings are not among these."""
    return bool(_NETWORK_VARIABLE.fullmatch(name)) and not name.startswith("NCCL_DEBUG")


def variables_after(line: str, login: bool = False) -> dict[str, str]:
    """Run a line in bash, and return the environment after it. It is empty if the shell fails or takes too long."""
    script = f"{{ {line}; }} >/dev/null 2>&1; printf '\\0muster-variables\\0'; exec env -0"
    output = Program(["bash", "-lc" if login else "-c", script], TIMEOUT).result()[1]
    rows = (entry.partition("=") for entry in output.partition(_START)[2].split("\0"))
    return {name: value for name, equals, value in rows if equals}


def library_path(variables: Mapping[str, str]) -> list[Path]:
    return [Path(folder) for folder in variables.get("LD_LIBRARY_PATH", "").split(":") if os.path.isabs(folder)]
