"""Read the NCCL settings that a node already has, and that a job typed by hand would get."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path

from . import cloud_images, kernel
from .facts import Adapter, Gpu, Setting, Site
from .shell import TIMEOUT, is_network_variable, library_path, login_variables

SYSTEM_CONF = Path("/etc/nccl.conf")
SESSION, PROFILE = "the login environment", "the login profile"
UNREAD_PROFILE = (
    f"The login profile exited, started another shell or took over {TIMEOUT} s, so a job lacks its NCCL settings. "
    "Make it finish without a terminal, or put them in muster_env."
)
# Only these folders of a profile's LD_LIBRARY_PATH are taken. Others, such as CUDA's, often break torch's wheels.
NETWORK_LIBRARIES = re.compile(r"lib[nr]ccl-(net|tuner)|libfabric\.so")


def site(gpus: list[Gpu], adapters: list[Adapter]) -> Site:
    """Return each setting from the first of: the login profile, this session, NCCL's files, the cloud's image."""
    profile = login_variables() if gpus or adapters else {}
    login = profile or {}
    own_conf = Path(login.get("NCCL_CONF_FILE") or os.environ.get("NCCL_CONF_FILE") or Path.home() / ".nccl.conf")
    added = {name: value for name, value in login.items() if os.environ.get(name) != value}
    settings = {
        **_settings(_read_conf(SYSTEM_CONF), str(SYSTEM_CONF), inherited=True),
        **_settings(_read_conf(own_conf), str(own_conf), inherited=True),
        **_settings(os.environ, SESSION, inherited=True),
        **_settings(added, PROFILE, inherited=False),
    }
    folders = [folder for folder in library_path(login) if any(map(NETWORK_LIBRARIES.match, kernel.names(folder)))]
    image = cloud_images.discover(gpus, adapters, {name: each["value"] for name, each in settings.items()}, folders)
    return {
        "settings": _settings(image.variables, image.source, inherited=False) | settings,
        "library_folders": [
            str(folder)
            for folder in dict.fromkeys([*folders, *image.folders])
            if folder not in library_path(os.environ)
        ],
        "efa_plugin": image.efa_plugin,
        "warning": " ".join(filter(None, [image.warning, UNREAD_PROFILE if profile is None else None])) or None,
    }


def _settings(variables: Mapping[str, str], source: str, inherited: bool) -> dict[str, Setting]:
    return {
        name: {"value": value, "source": source, "inherited": inherited}
        for name, value in variables.items()
        if is_network_variable(name)
    }


def _read_conf(path: Path) -> dict[str, str]:
    """Read a file as NCCL does: the first line with a name wins, and quotes and spaces are part of the value."""
    rows = (line.partition("=") for line in reversed((kernel.text(path) or "").splitlines()))
    return {name: value for name, equals, value in rows if equals and not name.startswith("GLOO_")}
