"""Find out which variables a login profile or a vendor's script sets."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path

from ..common.login_shell import in_login_shell, parse_variables, read_answer
from .programs import Program

TIMEOUT = 10
_NETWORK_VARIABLE = re.compile(r"(NCCL|RCCL|FI|OFI_NCCL|HSA|IONIC)_\w+|GLOO_SOCKET_IFNAME", re.ASCII)


def is_network_variable(name: str) -> bool:
    """Muster needs NCCL's INFO lines in the job's output, so the site's logging settings are not among these."""
    return bool(_NETWORK_VARIABLE.fullmatch(name)) and not name.startswith("NCCL_DEBUG")


def login_variables() -> dict[str, str] | None:
    """None if the profile exits, starts another shell or takes too long."""
    answer = read_answer(Program(in_login_shell("/usr/bin/env -0", TIMEOUT), TIMEOUT).result()[1])
    return parse_variables(answer[1]) if answer else None


def variables_after(line: str) -> dict[str, str]:
    """Run a line in bash, and return the environment after it. It is empty if the line exits or takes too long."""
    return parse_variables(Program(["bash", "-c", f"{{ {line}; }} >/dev/null 2>&1; exec env -0"], TIMEOUT).result()[1])


def library_path(variables: Mapping[str, str]) -> list[Path]:
    return [Path(folder) for folder in variables.get("LD_LIBRARY_PATH", "").split(":") if os.path.isabs(folder)]
