"""Read and validate the values of `launch_secrets`."""

import os
import re
from collections.abc import Callable
from typing import Any

from ...module_utils.common.errors import MusterError
from ...module_utils.containers.model import PASSWORD, USERNAME, RegistryLogin
from ..config.parsing import VARIABLE_NAME
from .dstack_task import read_registry_auth
from .job import MAX_TEXT_LENGTH, Job

# A shorter value may well turn up in an argument by chance.
_MIN_DISTINCTIVE_LENGTH = 6


def read_secrets(job: Job, variable: Callable[[str], Any]) -> dict[str, str]:
    """The job's secrets. With an image, those of the registry login are not among them."""
    secrets = _read_listed(job, variable)
    return {name: value for name, value in secrets.items() if not (job.container and name in (USERNAME, PASSWORD))}


def read_registry_login(job: Job, variable: Callable[[str], Any]) -> RegistryLogin | None:
    listed = _read_listed(job, variable)
    if (USERNAME in listed) != (PASSWORD in listed):
        raise MusterError(f"A registry login needs both {USERNAME} and {PASSWORD} in launch_secrets.")
    if PASSWORD in listed:
        login: RegistryLogin = {"username": listed[USERNAME], "password": listed[PASSWORD]}
    elif job.task.has_registry_auth:
        login = read_registry_auth(job.settings, lambda name: _value(name, variable))
    else:
        return None
    if not re.fullmatch(r"[^\s:\0]+", login["username"]) or "\0" in login["password"]:
        raise MusterError("A registry's user name has no space or colon, and its password no NUL character.")
    return login


def _value(name: str, variable: Callable[[str], Any]) -> str:
    value = variable(name)
    return os.environ.get(name, "") if value is None else str(value)


def _read_listed(job: Job, variable: Callable[[str], Any]) -> dict[str, str]:
    """No message here may repeat a value, or a name that could be one."""
    secrets = {}
    for position, name in enumerate(job.settings["launch_secrets"], 1):
        if not VARIABLE_NAME.fullmatch(name):
            raise MusterError(f"Item {position} of launch_secrets is not a variable's name. List names, never values.")
        source = job.task.secret_names.get(name, name)
        secret = _value(source, variable) or _value(name, variable)
        if not secret and source != name:
            raise MusterError(
                f"launch_task takes {name} from the secret {source}, which has no value. Export {source} or {name} "
                "here, or define one of them as an Ansible variable."
            )
        if not secret:
            shown = name if name.isupper() or name.islower() else f"Item {position}"
            raise MusterError(
                f"{shown} of launch_secrets has no value. Export it here, or define it as an Ansible variable."
            )
        if "\0" in secret or len(secret) > MAX_TEXT_LENGTH:
            raise MusterError(
                f"{name} of launch_secrets holds a NUL character or more than {MAX_TEXT_LENGTH} characters."
            )
        if name in job.env:
            raise MusterError(f"{name} is in both launch_secrets and launch_env. Remove it from launch_env.")
        for holder, texts in job.texts.items() if name != USERNAME else ():
            if len(secret) >= _MIN_DISTINCTIVE_LENGTH and any(secret in text for text in texts):
                raise MusterError(
                    f"{holder} holds the value of the secret {name}, which would put it in a file on the nodes. "
                    f"Let the job read ${name} from its environment."
                )
        secrets[name] = secret
    return secrets
