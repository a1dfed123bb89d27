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

TIMEOUT = 30
BEGIN, END = "muster-output-begins", "muster-output-ends"

# In the batch folder: what Slurm's commands need, so that following a job does not run the profile again and again.
FILE = "slurm.env"
_STORED = ("PATH", "LD_LIBRARY_PATH", "SLURM_CONF", "SLURM_CONF_SERVER")

# csh takes -l only as its sole option. The last `sed` ends the output even if the profile has left an agent running.
_SCRIPT = """
case $SHELL in
  *csh) shell=(bash -c 'exec -l "$SHELL" -c "$0"') ;;
  *) shell=("${SHELL:-bash}" -l -c) ;;
esac
timeout --signal=KILL "$0" "${shell[@]}" "$1" </dev/null 2>&1 | sed "/^$2/q"
"""


class LoginEnvironment(NamedTuple):
    variables: dict[str, str]
    warning: str | None


def in_login_shell(line: str) -> list[str]:
    """A command that runs a line of sh after the profile. `read_answer` takes what it prints."""
    marked = f'echo; echo {BEGIN}; {line}; code=$?; echo; echo {END} "$code"'
    script = " ".join(_SCRIPT.replace("esac\n", "esac;").split())  # csh refuses a newline within quotes
    return ["bash", "-c", script, str(TIMEOUT), shlex.join(["/bin/sh", "-c", marked]), END]


def read_answer(output: str) -> tuple[int, str] | None:
    """The line's exit code and output, without the profile's. None if the shell never came to the line."""
    text, found, code = output.replace(f"{BEGIN}\r\n", f"{BEGIN}\n").partition(f"\n{BEGIN}\n")[2].partition(f"\n{END} ")
    return (int(code.split()[0]), text) if found else None


def login_environment() -> LoginEnvironment:
    """This process's variables, and those that the profile adds."""
    done = subprocess.run(
        in_login_shell("/usr/bin/env -0"), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, check=False
    )
    answer = read_answer(os.fsdecode(done.stdout))
    if not answer or answer[0]:
        warning = (
            f"The login shell's profile exited, started another shell or took over {TIMEOUT} s, so the job lacks its "
            "variables. Make it finish without a terminal, or set what the job needs in muster_env."
        )
        return LoginEnvironment(dict(os.environ), warning)
    variables = dict(entry.split("=", 1) for entry in answer[1].split("\0") if "=" in entry)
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
