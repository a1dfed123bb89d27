"""Run a line after the user's login profile, which a command over SSH does not get, and read its output."""

from __future__ import annotations

import shlex

BEGIN, END = "muster-output-begins", "muster-output-ends"

# csh takes -l only as its sole option. The last `sed` ends the output even if the profile has left an agent running.
# The line runs in bash, since dash would drop the functions that the profile exports, such as `module`.
_SCRIPT = """
case $SHELL in
  *csh) shell=(bash -c 'exec -l "$SHELL" -c "$0"') ;;
  *) shell=("${SHELL:-bash}" -l -c) ;;
esac
timeout --signal=KILL "$0" "${shell[@]}" "$BASH $1" </dev/null 2>&1 | sed "/^$2/q"
"""


def in_login_shell(line: str, timeout: float) -> list[str]:
    """A command that runs a line of bash after the profile. `read_answer` takes what it prints."""
    marked = f'echo; echo {BEGIN}; {line}; code=$?; echo; echo {END} "$code"'
    script = " ".join(_SCRIPT.replace("esac\n", "esac;").split())  # csh refuses a newline within quotes
    return ["bash", "-c", script, str(timeout), shlex.join(["--norc", "-c", marked]), END]


def read_answer(output: str) -> tuple[int, str] | None:
    """The line's exit code and output, without the profile's. None if the shell never came to the line."""
    text, found, code = output.replace(f"{BEGIN}\r\n", f"{BEGIN}\n").partition(f"\n{BEGIN}\n")[2].partition(f"\n{END} ")
    return (int(code.split()[0]), text) if found else None


def parse_variables(output: str) -> dict[str, str]:
    """Parse the output of `env -0`."""
    return dict(entry.split("=", 1) for entry in output.split("\0") if "=" in entry)
