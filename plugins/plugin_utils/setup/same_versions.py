"""Run set-up steps so that nodes of one kind get the same versions of packages that the requirements leave open."""

import re
from collections.abc import Mapping
from typing import Any

from ...module_utils.common.files import locked, read_json, write_json
from ...module_utils.common.names import listed
from ...module_utils.environments.versions import Versions
from ..ansible_ext.action import NodeAction
from ..ansible_ext.play_state import temp_path
from ..config.setup_steps import SetupStep


def _oldest(folder: str, seen: Versions | None, is_new: bool) -> dict[str, Versions]:
    """Note a node's versions, and return those to follow, by kind. Nodes' clocks only order earlier plays' builds."""
    path = temp_path(f"versions-{folder}")
    with locked(temp_path("versions.lock")):
        by_kind: dict[str, Versions] = read_json(path, {})
        known = seen and by_kind.get(seen["kind"])
        if seen and (not known or (not is_new and seen["built"] < known["built"])):
            by_kind[seen["kind"]] = seen
            write_json(path, by_kind)
    return by_kind


def note_versions(ready: Mapping[str, Mapping[str, Versions]]) -> None:
    """Call this before any node builds. `ready` is by host, and then by folder."""
    for folders in ready.values():
        for folder, versions in folders.items():
            _oldest(folder, versions, is_new=False)


def build(action: NodeAction, step: SetupStep, home: dict[str, Any]) -> bool:
    """Run a set-up step on the action's host. Returns whether it changed the host."""

    def call(**more: Any) -> dict[str, Any]:
        with action.progress(": ".join(filter(None, [f"Setting up {step.what}", step.detail]))):
            return action.call(step.module, home | step.args | more, secret=step.secret)

    def pins(seen: Versions | None) -> dict[str, list[str]]:
        return {kind: each["packages"] for kind, each in _oldest(step.folder, seen, is_new=True).items()}

    if step.module not in ("environment", "image_environment") or action.check_mode:
        return bool(call()["changed"])
    given = pins(None)
    result = call(pins={"by_kind": given, "rebuild": False})
    own, changed = result["versions"], result["changed"]
    wanted = pins(own)[own["kind"]]
    if changed and own["packages"] != wanted and own["kind"] not in given:  # it was built while the first one was
        own = call(pins={"by_kind": pins(None), "rebuild": True})["versions"]
    if own["packages"] != wanted:
        action.warn(_difference(action.host, own["packages"], "other nodes", wanted))
    return bool(changed)


def differences(ready: Mapping[str, Mapping[str, Versions]]) -> list[str]:
    """Warnings about environments that were built earlier. `ready` is by host, and then by folder."""
    first: dict[tuple[str, str], tuple[str, list[str]]] = {}
    for host, folders in ready.items():
        for folder, versions in folders.items():
            other, packages = first.setdefault((folder, versions["kind"]), (host, versions["packages"]))
            if packages != versions["packages"]:
                return [_difference(host, versions["packages"], other, packages)]
    return []


def _difference(host: str, own: list[str], other: str, theirs: list[str]) -> str:
    here, there = sorted(set(own) - set(theirs)), sorted(set(theirs) - set(own))
    builds = [package.partition("+")[2] for package in (*here, *there) if re.match(r"torch==.*\+(cu|rocm)", package)]
    advice = (
        f"For one build, set venv_torch_backend={builds[0]}." if builds else "Pin these versions in the requirements."
    )
    return (
        f"The nodes' Python environments differ: {host} has {listed(here) or 'fewer packages'}, against "
        f"{listed(there) or 'fewer'} on {other}. {advice}"
    )
