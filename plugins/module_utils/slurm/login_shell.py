"""Take the environment of the user's login shell, where many sites set up Slurm, NCCL and libfabric.

A command over SSH gets no login shell, so it misses /etc/profile.d and each `module load` in the user's profile.
"""

from __future__ import annotations

import contextlib
import os
import shlex
import subprocess
from pathlib import Path
from typing import NamedTuple

from ..common.files import write_atomic
from ..common.login_shell import in_login_shell, parse_variables, read_answer

TIMEOUT = 30

# In the batch folder: what Slurm's commands need, so that following a job does not run the profile again and again.
FILE = "slurm.env"
_STORED = ("PATH", "LD_LIBRARY_PATH", "SLURM_CONF", "SLURM_CONF_SERVER")


class LoginEnvironment(NamedTuple):
    variables: dict[str, str]
    warning: str | None


def login_environment() -> LoginEnvironment:
    """This process's variables, and those that the profile adds."""
    done = subprocess.run(
        in_login_shell("/usr/bin/env -0", TIMEOUT), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, check=False
    )
    answer = read_answer(os.fsdecode(done.stdout))
    if not answer or answer[0]:
        warning = (
            f"The login shell's profile exited, started another shell or took over {TIMEOUT} s, so the job lacks its "
            "variables. Make it finish without a terminal, or set what the job needs in muster_env."
        )
        return LoginEnvironment(dict(os.environ), warning)
    variables = parse_variables(answer[1])
    for name, value in os.environ.items():
        if name.endswith("PATH") and name in variables and value and value != variables[name]:
            # /etc/profile may start a search path anew. Whatever else is set already was set on purpose.
            is_list = ":" in value + variables[name] or name in _STORED
            value = ":".join(dict.fromkeys([*variables[name].split(":"), *value.split(":")])) if is_list else value
        variables[name] = value
    return LoginEnvironment(variables, None)


def store(folder: Path, variables: dict[str, str]) -> None:
    lines = (f"export {name}={shlex.quote(variables[name])}\n" for name in _STORED if name in variables)
    write_atomic(folder / FILE, "".join(lines))


def stored(folder: Path) -> dict[str, str]:
    """The environment for Slurm's commands. A job of release 0.1.0 has stored none."""
    variables = dict(os.environ)
    with contextlib.suppress(FileNotFoundError):
        words = shlex.split(os.fsdecode((folder / FILE).read_bytes()))
        variables.update(word.partition("=")[::2] for word in words if "=" in word)
    return variables
