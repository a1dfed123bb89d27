"""Users' variables, checked against the roles' argument specs, which hold the only copy of each default."""

import difflib
import functools
import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from ansible.module_utils.common.arg_spec import ArgumentSpecValidator
from ansible.module_utils.common.yaml import yaml_load

from ..module_utils.errors import Refusal
from .typed import as_list

ROLES = Path(__file__).parents[2] / "roles"

Settings = dict[str, Any]


@functools.cache
def options(role: str) -> dict[str, dict[str, Any]]:
    return yaml_load((ROLES / role / "meta" / "argument_specs.yml").read_bytes())["argument_specs"]["main"]["options"]


def read_settings(roles: tuple[str, ...], variables: Mapping[str, Any], template: Callable[[Any], Any]) -> Settings:
    """Every option of the roles, as plain values of the declared types. An option that is not set is None."""
    spec = {name: option for role in roles for name, option in options(role).items()}
    given = {name: template(variables[name]) for name in spec if name in variables}
    given |= {name: _items(value) for name, value in given.items() if spec[name]["type"] == "list"}
    result = ArgumentSpecValidator(spec).validate({name: value for name, value in given.items() if value is not None})
    if result.error_messages:
        raise Refusal("\n".join(result.error_messages))
    # The round trip sheds Ansible's tags and lazy containers, so nothing is templated a second time.
    return json.loads(json.dumps(result.validated_parameters, default=str))


def _items(value: Any) -> Any:
    """Ansible would split a string at its commas too, but keep the spaces and brackets."""
    value = as_list(value)
    return [item for part in value.split(",") if (item := part.strip())] if isinstance(value, str) else value


def check_spelling(role: str, variables: Iterable[str]) -> None:
    """Refuse what is surely a slip. Other names with the role's prefix may be the user's own."""
    ours = [name.removeprefix(f"{role}_") for name in options(role) if name.startswith(f"{role}_")]
    for name in variables:
        if name == "_raw_params" or name.startswith("-"):
            raise Refusal(
                "Ansible split a -e name=value at a space. Quote the value inside the quotes, as in "
                "-e \"launch_args='--lr 3e-4'\", or use a job file."
            )
        word = name.removeprefix(f"{role}_")
        if word != name and word not in ours:
            alike = [each for each in ours if abs(len(each) - len(word)) <= max(1, len(each) // 3)]
            for match in difflib.get_close_matches(word.lower(), alike, n=1, cutoff=0.75):
                raise Refusal(f"{name} is not a variable of Muster's. Did you mean {role}_{match}?")


def controller_path(text: str) -> Path:
    """A path as a user gives it for the controller: relative ones start where the command was typed."""
    return Path(text).expanduser().absolute()
