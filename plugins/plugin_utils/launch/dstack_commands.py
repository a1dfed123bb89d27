"""Read the node groups of a dstack task, and join their commands into one shell line for all nodes."""

import itertools
import re
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from ...module_utils.common.errors import MusterError
from ...module_utils.common.names import counted
from ..config.dstack_resources import Hardware, check_keys, mapping, read_resources

# command.sh replaces this with the node's address, which a spare or Slurm decides only at the start.
ADDRESS_MARK = "MUSTER_ADDRESS_OF_NODE_{}_"

# dstack reads `$$` as `$` only where no plain `$` has come since the last placeholder.
_PLACEHOLDER = re.compile(r"([^$]*\$)\$|(.*?)\$\{\{(.*?)\}\}|(.+)", re.DOTALL)
_ADDRESS = re.compile(r"groups\[([0-9]{1,6})\]\.nodes\[([0-9]{1,6})\]\.IP_ADDRESS")
# Unpacking into a folder, or removing one. In dstack that changes only the task's container.
_OVERWRITE = re.compile(
    r"(?:^|[;&|(]\s*|\b(?:sudo|then|do|else)\s+)"
    r"(?:tar\b(?=[^;&|\n]*\s(?:-?[a-z]*x[a-z]*|--extract)\s)[^;&|\n]*\s(?:-C\s*|--directory[= ])"
    r"|unzip\b[^;&|\n]*\s-d\s*|rm\s+(?:-\S+\s+)*)"
    r"[\"']?(/(?:etc|opt|usr)(?:/[^\s\"';&|)]*)?)(?![\w-])",
    re.MULTILINE,
)


@dataclass(frozen=True)
class NodeGroup:
    """Nodes with consecutive ranks that run the same commands. A task without `groups` has one."""

    name: str
    nodes: int
    commands: list[str]  # as written
    hardware: Hardware
    keys: list[str]  # those that were written, with the ones inside `resources`


def read_groups(task: dict[str, Any]) -> list[NodeGroup]:
    if "groups" not in task:
        return [_group(task, "0", task)]
    if beside := [key for key in ("nodes", "commands", "ports", "entrypoint") if task.get(key)]:
        raise MusterError(f"`{beside[0]}` cannot be beside `groups`. Each group has its own `nodes` and `commands`.")
    if not (isinstance(task["groups"], list) and task["groups"]):
        raise MusterError("`groups` must be a list, whose items have `nodes` and `commands`.")
    groups = []
    for index, item in enumerate(task["groups"]):
        written = mapping(item, "An item of `groups`")
        check_keys(written, {"name", "nodes", "commands", "resources", "ports"}, f"groups[{index}].")
        groups.append(_group(written, str(written.get("name", index)), task))
    return groups


def _group(written: dict[str, Any], name: str, task: dict[str, Any]) -> NodeGroup:
    commands = as_list(written.get("commands"))
    if not commands and "entrypoint" not in task and "image" in task:
        raise MusterError("Muster does not run an image's own command. Write it in `commands`.")
    if not (commands or "entrypoint" in task) or not all(type(command) in (str, int, float) for command in commands):
        raise MusterError("`commands` must be a list of shell lines. Put a line that holds ': ' in quotes.")
    if not re.fullmatch("[1-9][0-9]{0,5}", str(written.get("nodes", 1))):
        raise MusterError(f"`nodes` must be a number from 1, not {written['nodes']!r}.")
    hardware, resources = read_resources(written.get("resources"))
    return NodeGroup(
        name=name,
        nodes=int(written.get("nodes", 1)),
        commands=list(map(str, commands)),
        hardware=hardware,
        keys=[*written, *resources],
    )


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def group_lines(task: dict[str, Any], groups: list[NodeGroup], arguments: str) -> list[str]:
    """Each group's shell line, with its placeholders filled in."""
    first_ranks = [0, *itertools.accumulate(group.nodes for group in groups)]

    def value_of(name: str) -> str:
        if name == "run.args":
            return arguments
        if not (address := _ADDRESS.fullmatch(name)):
            raise MusterError(f"only dstack can fill in ${{{{ {name} }}}}. Name it in `env`, and export it here.")
        index, node = int(address[1]), int(address[2])
        if index >= len(groups) or node >= groups[index].nodes:
            raise MusterError(f"the task has no groups[{index}].nodes[{node}]. Both count from 0.")
        return ADDRESS_MARK.format(first_ranks[index] + node)

    return [_line(task, [_fill(command, value_of) for command in group.commands]) for group in groups]


def _fill(command: str, value_of: Callable[[str], str]) -> str:
    def replace(match: re.Match[str]) -> str:
        escaped, before, name, rest = match.groups()
        return escaped or rest or before + value_of(name.strip())

    return _PLACEHOLDER.sub(replace, command)


def _line(task: dict[str, Any], commands: list[str]) -> str:
    shell = str(task.get("shell", "bash"))
    if shell not in ("sh", "bash") and not shell.startswith("/"):
        raise MusterError(f"`shell` is {shell!r}. It can be sh, bash or an absolute path.")
    if "entrypoint" in task:  # as in Docker, the commands are its arguments
        try:
            commands = [shlex.join([*shlex.split(str(task["entrypoint"])), *commands])]
        except ValueError as error:
            raise MusterError(f"`entrypoint` cannot be split into words: {error}.") from None
    elif PurePosixPath(shell).name not in ("sh", "bash"):  # bash runs what was written for sh
        commands = [shlex.join([shell, "-c", _joined(commands)])]
    if "working_dir" in task:
        home, rest = re.findall(r"(?s)^(~(?:/|$))?(.*)", str(task["working_dir"]))[0]
        folder = home + (shlex.quote(rest) if rest else "") or "."
        commands = [f"mkdir -p {folder} && cd {folder} && export DSTACK_WORKING_DIR=$PWD", *commands]
    return _joined(commands)


def _joined(commands: list[str]) -> str:
    return " &&\n".join(f"{{\n{command.strip() or ':'}\n}}" for command in commands)


def line_for_all_nodes(groups: list[NodeGroup], lines: list[str]) -> str:
    """A node picks its group by its rank when it starts, since a spare or Slurm can change that rank."""
    if len(groups) == 1:
        return lines[0]
    ends = itertools.accumulate(group.nodes for group in groups)
    branches = (f"((MUSTER_NODE_RANK < {end})); then\n{line}\n" for end, line in zip(ends, lines, strict=True))
    return f"if {'elif '.join(branches)}fi"


def as_written(task: dict[str, Any], groups: list[NodeGroup]) -> str:
    """The commands for the screen and the record, with a heading for each of several groups."""
    lines = [f"# entrypoint: {task['entrypoint']}"] if "entrypoint" in task else []
    for group in groups:
        if len(groups) > 1:
            lines.append(f"# group {group.name}, {counted(group.nodes, 'node')}")
        lines += [command.strip() for command in group.commands]
    return "\n".join(lines)


def overwritten_folders(groups: list[NodeGroup]) -> Iterator[PurePosixPath]:
    """The system's folders that the commands visibly unpack into or remove."""
    for command in (command for group in groups for command in group.commands):
        lines = re.sub(r"(?m)^\s*(#.*)?", "", command.replace("\\\n", " "))
        yield from map(PurePosixPath, _OVERWRITE.findall(lines))
