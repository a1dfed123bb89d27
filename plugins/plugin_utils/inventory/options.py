"""Validate the options of an inventory file beyond what Ansible checks."""

import difflib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ansible.module_utils.parsing.convert_bool import BOOLEANS

from ...module_utils.common.errors import MusterError
from ...module_utils.common.names import listed
from ..providers.base import Provider
from ..providers.registry import PROVIDERS

COMMON_OPTIONS = ("user", "ssh_args")  # every provider gets these
SOURCE_OPTIONS = sorted({name for provider in PROVIDERS.values() for name in provider.OPTIONS})


def check_switches(config: Mapping[str, Any]) -> None:
    """Ansible reads any word that it does not know as false."""
    for name in ("probe", "strict", "cache"):
        value = config.get(name)
        if value is not None and "{{" not in str(value) and str(value).strip().lower() not in BOOLEANS:
            raise MusterError(f"`{name}` is {value!r}, but it must be true or false.")


def choose_provider(source: str | None, given: Iterable[str], known: Collection[str]) -> type[Provider]:
    """Return the provider for `source`. Refuse unknown options, since a misspelt one could select the wrong nodes."""
    if source not in PROVIDERS:
        problem = f"`source` is {source!r}" if source else "`source` is missing"
        raise MusterError(f"{problem}. The sources are {listed(PROVIDERS, len(PROVIDERS))}.")
    provider = PROVIDERS[source]
    for name in map(str, given):
        if name not in known:
            similar = difflib.get_close_matches(name, known, 1)
            advice = f"Did you mean `{similar[0]}`?" if similar else "Variables go in group_vars/cluster.yml."
            raise MusterError(f"`{name}` is not an option of muster.cluster.nodes. {advice}")
        if name in SOURCE_OPTIONS and name not in provider.OPTIONS:
            raise MusterError(f"`source: {source}` does not take `{name}`. Remove it.")
    return provider
