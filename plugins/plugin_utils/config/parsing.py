"""Parse lists, arguments, environments and folders, from a YAML file or from `-e name=value`."""

import contextlib
import json
import re
import shlex
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

import yaml

from ...module_utils.common.errors import MusterError

VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")

# These libraries read only 0 and 1, and silently ignore "true".
_NUMBERS_ONLY = ("NCCL_", "TORCH_", "CUDA_", "UCX_")


def as_list(value: Any) -> Any:
    """`-e name=[a,b]` arrives as text. Its items keep their spelling, and any other value is returned as it is."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        with contextlib.suppress(yaml.YAMLError, RecursionError):
            return yaml.load(str(value), yaml.BaseLoader)
    return value


def words(variable: str, value: Any) -> list[str]:
    """A list, or a string that is split as a shell would."""
    value = as_list(value)
    if isinstance(value, str):
        try:
            return shlex.split(value.replace("\\\n", " "))
        except ValueError as error:
            raise MusterError(
                f"{variable} cannot be split as a shell would: {error}. Fix the quotes, or give a list."
            ) from None
    items = [] if value is None else value if isinstance(value, list) else [value]
    for item in items:
        if isinstance(item, bool):
            alike = "true, True, yes and on" if item else "false, False, no and off"
            raise MusterError(f"{variable} holds one of {alike}, which YAML reads alike. Put the word in quotes.")
        if item is None or isinstance(item, dict | list):
            raise MusterError(
                f"{variable} holds {json.dumps(item)}, which is not a word. Give a flat list, and quote each item."
            )
    return [str(item) for item in items]


def environment(variable: str, given: Mapping[str, Any]) -> dict[str, str]:
    texts = {}
    for name, value in given.items():
        if not VARIABLE_NAME.fullmatch(name):
            raise MusterError(f"{variable} has the name {name!r}. Names are letters, digits and '_'.")
        if value is None or isinstance(value, dict | list):
            raise MusterError(f'{variable} gives {name} no plain value. Quote it; "" is the empty one.')
        if isinstance(value, bool):
            value = int(value) if name.startswith(_NUMBERS_ONLY) else str(value).lower()
        texts[name] = str(value)
    return texts


def inner_folder(variable: str, text: str | None) -> str | None:
    if not text:
        return None
    path = PurePosixPath(text)
    if path.is_absolute() or text.startswith("~") or ".." in path.parts or not path.parts:
        raise MusterError(
            f"{variable} {text!r} must be a folder of its own inside the working folder, such as 'out'. "
            "To save elsewhere, set launch_workdir."
        )
    return str(path)
