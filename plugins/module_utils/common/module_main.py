"""Run the work of an Ansible module, and report its result or its error."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .errors import MusterError


def answer(module: Any, work: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """End an AnsibleModule with what `work` returns for its parameters, or with a plain message."""
    try:
        result = work(module.params)
    except (MusterError, OSError) as error:
        module.fail_json(msg=str(error))
    module.exit_json(**result)
