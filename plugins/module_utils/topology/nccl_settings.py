"""Combine the job's and the site's NCCL settings, and match NCCL's lists of interfaces and ports."""

from __future__ import annotations

from collections.abc import Mapping

from ..probe.facts import Facts, Setting

JOB = "the job's environment"

Settings = Mapping[str, Setting]


def settings_of(facts: Facts, job_env: Mapping[str, str]) -> Settings:
    """Return what NCCL would get if Muster chose nothing. NCCL takes an empty value for none."""
    own: Settings = {name: {"value": value, "source": JOB, "inherited": True} for name, value in job_env.items()}
    return {name: setting for name, setting in {**facts["site"]["settings"], **own}.items() if setting["value"]}


def describe(settings: Settings, name: str) -> str:
    return f"{name}={settings[name]['value']} of {settings[name]['source']}"


def matches(pattern: str, name: str, port: int | None = None) -> bool:
    """Apply a value of NCCL_IB_HCA or NCCL_SOCKET_IFNAME: `^` excludes, and without `=` each entry is a prefix."""
    excludes, pattern = pattern.startswith("^"), pattern.removeprefix("^")
    exact, pattern = pattern.startswith("="), pattern.removeprefix("=")
    entries = [(*entry.split(":"), "")[:2] for entry in pattern.split(",") if entry.partition(":")[0]]
    is_listed = any(
        (name == prefix if exact else name.startswith(prefix)) and (port is None or number in ("", str(port)))
        for prefix, number in entries
    )
    return (is_listed or not entries) != excludes
