"""Find typos in the names of variables, which Ansible would silently ignore."""

import difflib
from collections.abc import Collection, Iterable

from ...module_utils.common.errors import MusterError
from .settings import options


def check_spelling(role: str, variables: Iterable[str]) -> None:
    """Refuse a name that is clearly a typo. Other names with the role's prefix may be the user's own."""
    known = [name.removeprefix(f"{role}_") for name in options(role) if name.startswith(f"{role}_")]
    for name in variables:
        if name == "_raw_params" or name.startswith("-"):
            raise MusterError(
                "Ansible split a -e name=value at a space. Quote the value inside the quotes, as in "
                "-e \"launch_args='--lr 3e-4'\", or use a job file."
            )
        word = name.removeprefix(f"{role}_")
        if word != name and word not in known:
            alike = [each for each in known if abs(len(each) - len(word)) <= max(1, len(each) // 3)]
            if matches := difflib.get_close_matches(word.lower(), alike, n=1, cutoff=0.75):
                raise MusterError(f"{name} is not a variable of Muster's. Did you mean {role}_{matches[0]}?")


def near_misses(roles: Iterable[str], variables: Collection[str]) -> list[str]:
    """Warnings for names that are a letter or so from one that is not set. They may be the user's own."""
    known = {name for role in roles for name in options(role)}
    unset = known.difference(variables)
    return [
        f"{name} is not a variable of Muster's, and has no effect on it. Did you mean {match}?"
        for name in variables
        if name not in known
        for match in difflib.get_close_matches(name.lower(), unset, n=1, cutoff=0.9)
    ]
