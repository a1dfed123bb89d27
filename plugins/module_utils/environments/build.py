"""Building one environment with uv."""

from __future__ import annotations

import base64
import os
import sys
import tempfile
from pathlib import Path
from typing import Any, TypedDict

from ..common.errors import MusterError
from ..common.home import Home
from .folders import build_once, output_of
from .indexes import Indexes, machine_indexes, merged, secrets_of, usable_here, uv_variables
from .url_credentials import Logins, git_environment, masking, netrc_in_memory
from .uv import VERSION, pinned_uv
from .verify_torch import prove_torch

# What to add to uv's own reason, by a phrase in it.
ADVICE = {
    "Python ABI tag": "Set venv_python to a version that the package is built for.",
    "current Python version": "Set venv_python to a version that the package supports.",
    "Failed to fetch": "If the nodes cannot reach the controller's index, set venv_controller_index=false.",
    "No space left": "Point muster_home and muster_scratch at a larger disk.",
}


class EnvironmentSpec(TypedDict):
    """What was asked for. It holds no credentials."""

    python: str  # as `uv venv --python` takes it, or empty for the node's own
    torch_backend: str
    files: dict[str, str]  # in base64 by name: requirements.txt, constraints.txt, pyproject.toml and wheels


def ensure_environment(
    home: Home, folder: Path, request: EnvironmentSpec, sent: list[Indexes], logins: Logins, check_cuda: bool
) -> dict[str, Any]:
    """Build the environment unless it is ready. `sent` holds the requirements' index settings and the controller's."""
    places = [usable_here(place) for place in [*sent, machine_indexes(os.environ)]]
    python = folder / "bin" / "python"

    def fill() -> dict[str, Any]:
        uv = pinned_uv(home.root / "tools", places)
        packages = _install(uv, home, folder, request, merged(places), logins)
        return {"uv": VERSION, "torch": prove_torch(python, check_cuda), "packages": packages}

    with masking(secret for place in places for secret in secrets_of(place)):
        built = build_once(folder, fill)
        if not built:
            prove_torch(python, check_cuda)  # another node built it in a shared home, and proved only its own driver
    return {"changed": built, "path": str(folder)}


def _install(
    uv: Path, home: Home, folder: Path, request: EnvironmentSpec, indexes: Indexes, logins: Logins
) -> list[str]:
    """Make the environment and return what it holds, as `name==version`."""
    with tempfile.TemporaryDirectory(dir=folder.parent / ".locks") as name, netrc_in_memory(logins) as netrc:
        asked = Path(name)
        for file, content in request["files"].items():
            (asked / file).write_bytes(base64.b64decode(content))
        env = git_environment(logins, {**_uv_environment(home), **uv_variables(indexes, asked), **netrc})

        def run(failure: str, *words: str | Path) -> str:
            try:
                return output_of([uv, *words], failure, cwd=asked, env=env)
            except MusterError as refusal:
                advice = [text for phrase, text in ADVICE.items() if phrase in str(refusal)]
                raise MusterError("\n".join([str(refusal), *advice])) from None

        wanted = request["python"] or sys.executable
        run(f"uv found no Python {wanted} (venv_python)", "venv", "--quiet", "--no-project", "--python", wanted, folder)
        lists = [
            f"--requirements={file}" for file in ("requirements.txt", "pyproject.toml") if file in request["files"]
        ]
        if not lists:
            return []
        options = ["--quiet", "--compile-bytecode", *lists]
        options += ["--constraints=constraints.txt"] * ("constraints.txt" in request["files"])
        options += ["--no-index"] * indexes["no_index"]
        options += [f"--torch-backend={request['torch_backend']}"] * bool(request["torch_backend"])
        run("uv could not install the packages", "pip", "install", "--python", folder, *options)
        return run("uv could not list the packages", "pip", "list", "--python", folder, "--format=freeze").split()


def _uv_environment(home: Home) -> dict[str, str]:
    inherited = ("UV_", "VIRTUAL_ENV", "CONDA_PREFIX", "PYTHON", "SSL_CERT_FILE")
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith(inherited)},
        # Of the Pythons that fit a version, the one that Ansible uses comes first.
        "PATH": f"{Path(sys.executable).resolve().parent}:{os.environ.get('PATH', os.defpath)}",
        "UV_PYTHON_PREFERENCE": "system",
        # Environments link to their Python, so it must be seen wherever they are, which scratch is not.
        "UV_PYTHON_INSTALL_DIR": str(home.root / "tools" / "python"),
        "UV_CACHE_DIR": str(home.caches / "uv"),
        "UV_HTTP_TIMEOUT": "300",
        "UV_NO_WRAP": "1",
        "NO_COLOR": "1",
    }
