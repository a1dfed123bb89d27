"""Read and validate the values of `launch_secrets`."""

import os
from collections.abc import Callable
from typing import Any

from ...module_utils.common.errors import MusterError
from ..config.parsing import VARIABLE_NAME
from .job import MAX_TEXT_LENGTH, Job

# A shorter value may well turn up in an argument by chance.
_MIN_DISTINCTIVE_LENGTH = 6


def read_secrets(job: Job, variable: Callable[[str], Any]) -> dict[str, str]:
    """No message here may repeat a value, or a name that could be one."""
    secrets = {}
    for position, name in enumerate(job.settings["launch_secrets"], 1):
        if not VARIABLE_NAME.fullmatch(name):
            raise MusterError(f"Item {position} of launch_secrets is not a variable's name. List names, never values.")
        value = variable(name)
        secret = os.environ.get(name, "") if value is None else str(value)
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
        for holder, texts in job.texts.items():
            if len(secret) >= _MIN_DISTINCTIVE_LENGTH and any(secret in text for text in texts):
                raise MusterError(
                    f"{holder} holds the value of the secret {name}, which would put it in a file on the nodes. "
                    f"Let the job read ${name} from its environment."
                )
        secrets[name] = secret
    return secrets
