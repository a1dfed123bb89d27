"""Build one virtual environment with uv."""

from __future__ import annotations

import base64
import os
import sys
import tempfile
from pathlib import Path
from typing import Any, TypedDict

from ..common.errors import MusterError
from ..common.home import READY, Home
from ..probe.facts import Gpus
from .folders import build_once
from .indexes import Indexes, machine_indexes, merged, secrets_of, usable_here, uv_variables
from .install import EnvironmentSpec, Installer
from .url_credentials import Logins, git_environment, masking, netrc_in_memory
from .uv import VERSION, pinned_uv
from .verify_torch import verify_torch, working_gpus
from .versions import installed_versions, node_kind


class Pins(TypedDict):
    """The versions that other nodes have in this environment."""

    by_kind: dict[str, list[str]]  # see `node_kind`
    rebuild: bool  # this play has just built the environment, with other versions


def ensure_environment(
    home: Home,
    folder: Path,
    request: EnvironmentSpec,
    controller_indexes: list[Indexes],
    logins: Logins,
    check_cuda: bool,
    pins: Pins | None = None,
    kind: type[Installer] = Installer,
) -> dict[str, Any]:
    """Build the environment unless it is ready. `controller_indexes` includes the requirements file's settings."""
    sources = [usable_here(source) for source in [*controller_indexes, machine_indexes(os.environ)]]
    python = folder / "bin" / "python"

    def build() -> dict[str, Any]:
        uv = pinned_uv(home.root / "tools", sources)
        by_kind = pins["by_kind"] if pins else {}
        gpus = working_gpus(check_cuda and kind is Installer)  # an image brings its own torch
        packages = _install(uv, home, folder, request, merged(sources), logins, by_kind, kind, gpus)
        return {"uv": VERSION, "torch": verify_torch(python, check_cuda), "packages": packages}

    if pins and pins["rebuild"]:
        (folder / READY).unlink(missing_ok=True)
    with masking(secret for source in sources for secret in secrets_of(source)):
        built = build_once(folder, build)
        if not built:
            verify_torch(python, check_cuda)  # another node built it in a shared home, and checked only its own driver
    return {"changed": built, "path": str(folder), "versions": installed_versions(folder)}


def _install(
    uv: Path,
    home: Home,
    folder: Path,
    request: EnvironmentSpec,
    indexes: Indexes,
    logins: Logins,
    pins: dict[str, list[str]],
    kind: type[Installer],
    gpus: Gpus | None,
) -> list[str]:
    """Create the environment and return its packages, as `name==version`."""
    with tempfile.TemporaryDirectory(dir=folder.parent / ".locks") as name, netrc_in_memory(logins) as netrc:
        workdir = Path(name)
        for file, content in request["files"].items():
            (workdir / file).parent.mkdir(parents=True, exist_ok=True)
            (workdir / file).write_bytes(base64.b64decode(content))
        env = git_environment(logins, {**_uv_environment(home), **uv_variables(indexes, workdir), **netrc})
        installer = kind(uv, folder, workdir, env, request, indexes["no_index"])
        installer.create()
        versions = [] if request["sync_options"] else pins.get(node_kind(folder), [])
        if gpus:
            installer.choose_torch(gpus, versions)
        if versions:
            try:
                return installer.install(versions)
            except MusterError:  # an index may have dropped one of them. The controller warns of the difference.
                installer.create()
        return installer.install([])


def _uv_environment(home: Home) -> dict[str, str]:
    inherited = ("UV_", "VIRTUAL_ENV", "CONDA_PREFIX", "PYTHON", "SSL_CERT_FILE")
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith(inherited)},
        # Among the Pythons that match a version, prefer the one that Ansible uses.
        "PATH": f"{Path(sys.executable).resolve().parent}:{os.environ.get('PATH', os.defpath)}",
        "UV_PYTHON_PREFERENCE": "system",
        # Environments link to their Python, so it goes in the home with them. Scratch may not be shared.
        "UV_PYTHON_INSTALL_DIR": str(home.root / "tools" / "python"),
        "UV_CACHE_DIR": str(home.caches / "uv"),
        "UV_HTTP_TIMEOUT": "300",
        "UV_NO_WRAP": "1",
        "NO_COLOR": "1",
    }
