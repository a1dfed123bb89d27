"""Validate the health role's variables and turn them into HealthOptions."""

import difflib
import fnmatch
import math
import re
from collections.abc import Iterable
from typing import Any

from ...module_utils.common.errors import MusterError
from ...module_utils.common.names import listed, split_names
from ...module_utils.preflight.node_data import HealthOptions
from ...module_utils.probe.shell import is_network_variable
from ..config import parsing
from ..config.settings import Settings, options
from .counters import COUNTER_LIMITS
from .health_registry import HEALTH_CHECKS
from .xids import CLASSES

REACHABLE = "node_reachable"  # always runs, since every other check depends on it
NAMES = (REACHABLE, *(check.name for check in HEALTH_CHECKS))
VERSIONS = ("ib_firmware", "gpu_driver_version")


def read_health_options(settings: Settings) -> HealthOptions:
    selected, skipped = split_names(settings["health_checks"]), split_names(settings["health_skip"])
    checks = (_matching("health_checks", selected) if selected else {*NAMES}) - _matching("health_skip", skipped)
    if not checks:
        raise MusterError("health_checks and health_skip leave no check to run.")
    if not 0 < settings["health_timeout"] <= 3600:
        raise MusterError("health_timeout must be a number of seconds, above 0 and up to 3600.")
    wanted = {
        name: _value(f"{variable}.{name}", name, value)
        for variable in ("health_thresholds", "health_expect")
        for name, value in settings[variable].items()
        if value is not None
    }
    defaults = {
        name: option.get("default") for name, option in options("health")["health_thresholds"]["options"].items()
    }
    wanted = {name: value for name, value in defaults.items() if value is not None} | wanted
    required = checks & {*selected, *(name for name, value in wanted.items() if value != defaults.get(name))}
    xids = _xids(settings["health_xids"])
    env = parsing.environment("muster_env", settings.get("muster_env") or {})
    job_env = {name: value for name, value in env.items() if is_network_variable(name)}
    return HealthOptions(frozenset(checks), frozenset(required), wanted, xids, job_env)


def _matching(variable: str, patterns: list[str]) -> set[str]:
    matches = set()
    for pattern in patterns:
        if not (names := fnmatch.filter(NAMES, pattern)):
            raise MusterError(f"{variable} has {pattern!r}, which is no check. {_choices(pattern, NAMES)}")
        matches.update(names)
    return matches


def _choices(word: str, names: Iterable[str]) -> str:
    close = difflib.get_close_matches(word.lower(), names, n=1, cutoff=0.7)
    return f"Did you mean {close[0]}?" if close else f"Choose from {listed(names, 99)}."


def _value(where: str, name: str, value: Any) -> Any:
    if name in VERSIONS:
        # YAML reads 550.90 as the number 550.9.
        if isinstance(value, float) or not re.fullmatch(r"[0-9]+(\.[0-9]+)*", str(value).strip()):
            raise MusterError(f'{where} is {value!r}, but it must be a version in quotes, such as "550.90".')
        return str(value).strip()
    if isinstance(value, dict):
        if unknown := sorted(value.keys() - COUNTER_LIMITS.keys()):
            raise MusterError(
                f"{where} has {unknown[0]!r}, which is not checked. {_choices(unknown[0], COUNTER_LIMITS)}"
            )
        return {counter: _amount(f"{where}.{counter}", rate) for counter, rate in value.items()}
    _amount(where, value)
    return value


def _amount(where: str, value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise MusterError(f"{where} is {value!r}, but it must be a number from 0 up.")
    return number


def _xids(table: dict[str, Any]) -> dict[int, str]:
    for code, name in table.items():
        if not code.isdecimal() or str(name) not in CLASSES:
            raise MusterError(f"health_xids has {code}: {name}. Give each Xid's number one of {', '.join(CLASSES)}.")
    return {int(code): name for code, name in table.items()}
