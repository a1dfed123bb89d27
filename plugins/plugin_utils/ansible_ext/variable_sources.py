"""Look at the command line and the inventory behind a host's variables, for input that Ansible has dropped."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ansible import context
from ansible.errors import AnsibleError
from ansible.module_utils.common.validation import check_type_dict
from ansible.parsing.dataloader import DataLoader
from ansible.parsing.splitter import parse_kv
from ansible.plugins.action import ActionBase
from ansible.utils.display import Display
from ansible.utils.vars import load_extra_vars
from ansible.vars.plugins import get_vars_from_inventory_sources

from ...module_utils.common.errors import MusterError
from ...module_utils.common.names import listed
from ..config.arguments import argument_warnings
from ..config.parsing import VARIABLE_NAME
from ..config.settings import ROLES, controller_path
from ..config.typos import check_all_named, misplaced_environment, near_misses, split_values, unused_extra_variables
from .inventory_context import command_line_playbooks


def check_extra_variables(variables: Mapping[str, Any]) -> None:
    """Refuse a `-e name=value` of which Ansible has dropped a part, or taken it for another variable."""
    for option in _extra_options():
        if option.startswith(("@", "{", "[")):
            continue
        pairs = parse_kv(option)
        check_all_named(pairs)
        for name, message in split_values(option, pairs, variables) if len(pairs) > 1 else ():
            if _runs_only_our_playbooks() or not VARIABLE_NAME.fullmatch(name):
                raise MusterError(message)
            Display().warning(message)  # the user's own tasks may read it


def _runs_only_our_playbooks() -> bool:
    ours = (ROLES.parent / "playbooks").resolve()
    return all(
        name.startswith("muster.cluster.") or Path(name).resolve().parent == ours for name in command_line_playbooks()
    )


def name_warnings(roles: Collection[str], variables: Mapping[str, Any]) -> list[str]:
    """Warnings for variables, and for parts of a job's arguments, that do not have the effect that they seem to."""
    given = load_extra_vars(DataLoader())  # Ansible has read them already, and kept them
    warnings = near_misses(roles, variables) + unused_extra_variables(roles, given, variables)
    if "launch" in roles:
        warnings += [*misplaced_environment(given, variables), *argument_warnings(variables)]
    return warnings


def replaced_environment(action: ActionBase, variables: Mapping[str, Any], received: Collection[str]) -> list[str]:
    """Warnings for names that the job does not receive, because Ansible keeps only one value of each variable."""
    warnings = []

    def warn_of_lost(variable: str, layers: Iterable[Mapping[str, Any]], reason: str) -> None:
        names = {name for layer in layers for name in _names_in(layer.get(variable), action._templar.template)}
        if lost := sorted(names.difference(received)):
            warnings.append(f"The job does not get {listed(lost)}, because {reason}")

    if "launch_env" in variables:
        warn_of_lost(
            "launch_env",
            _inventory_layers(action, variables),
            "another launch_env replaces the inventory's. Rename the inventory's to muster_env to get both.",
        )
        warn_of_lost(
            "launch_env",
            _extra_layers(action._loader),
            "launch_env is given with more than one -e, and the last replaces the others. Give all names in one.",
        )
    if "muster_env" in load_extra_vars(action._loader):
        warn_of_lost(
            "muster_env",
            _inventory_layers(action, variables),
            "a muster_env from -e or a job file replaces the inventory's. Rename it to launch_env to get both.",
        )
    return warnings


def _names_in(value: Any, template: Callable[[Any], Any]) -> list[str]:
    with contextlib.suppress(AnsibleError, TypeError):  # a value that is replaced need not be valid
        return list(map(str, value if isinstance(value, Mapping) else check_type_dict(template(value or {}))))
    return []


def _inventory_layers(action: ActionBase, variables: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    host = action._task.get_variable_manager()._inventory.get_host(variables["inventory_hostname"])
    folders = [*variables["ansible_inventory_sources"], variables["playbook_dir"]]
    for entity in (*host.get_groups(), host):
        yield entity.vars
        yield get_vars_from_inventory_sources(action._loader, folders, [entity], "task")


def _extra_layers(loader: DataLoader) -> Iterator[Mapping[str, Any]]:
    """The variables of each -e option but the last, which nothing replaces."""
    for option in _extra_options()[:-1]:
        if not option.startswith("@"):
            yield loader.load(option) if option.startswith(("{", "[")) else parse_kv(option)
        elif (path := controller_path(option[1:])).is_file():  # a pipe cannot be read again
            yield loader.load_from_file(str(path), trusted_as_template=True)


def _extra_options() -> list[str]:
    return [option for option in context.CLIARGS.get("extra_vars") or () if option]
