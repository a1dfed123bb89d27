"""Build one virtual environment with uv."""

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
from .verify_torch import verify_torch

# Advice to append to uv's error, by a phrase that the error contains.
ADVICE = {
    "Python ABI tag": "Set venv_python to a version that the package is built for.",
    "current Python version": "Set venv_python to a version that the package supports.",
    "Failed to fetch": "If the nodes cannot reach the controller's index, set venv_controller_index=false.",
    "No space left": "Point muster_home and muster_scratch at a larger disk.",
}


class EnvironmentSpec(TypedDict):
    """The requested environment. It holds no credentials."""

    python: str  # a value for `uv venv --python`, or empty for the node's Python
    torch_backend: str
    files: dict[str, str]  # in base64 by name: requirements.txt, constraints.txt, pyproject.toml and wheels


def ensure_environment(
    home: Home,
    folder: Path,
    request: EnvironmentSpec,
    controller_indexes: list[Indexes],
    logins: Logins,
    check_cuda: bool,
) -> dict[str, Any]:
    """Build the environment unless it is ready. `controller_indexes` includes the requirements file's settings."""
    sources = [usable_here(source) for source in [*controller_indexes, machine_indexes(os.environ)]]
    python = folder / "bin" / "python"

    def build() -> dict[str, Any]:
        uv = pinned_uv(home.root / "tools", sources)
        packages = _install(uv, home, folder, request, merged(sources), logins)
        return {"uv": VERSION, "torch": verify_torch(python, check_cuda), "packages": packages}

    with masking(secret for source in sources for secret in secrets_of(source)):
        built = build_once(folder, build)
        if not built:
            verify_torch(python, check_cuda)  # another node built it in a shared home, and checked only its own driver
    return {"changed": built, "path": str(folder)}


def _install(
    uv: Path, home: Home, folder: Path, request: EnvironmentSpec, indexes: Indexes, logins: Logins
) -> list[str]:
    """Create the environment and return its packages, as `name==version`."""
    with tempfile.TemporaryDirectory(dir=folder.parent / ".locks") as name, netrc_in_memory(logins) as netrc:
        workdir = Path(name)
        for file, content in request["files"].items():
            (workdir / file).write_bytes(base64.b64decode(content))
        env = git_environment(logins, {**_uv_environment(home), **uv_variables(indexes, workdir), **netrc})

        def run(failure: str, *arguments: str | Path) -> str:
            try:
                return output_of([uv, *arguments], failure, cwd=workdir, env=env)
            except MusterError as error:
                advice = [text for phrase, text in ADVICE.items() if phrase in str(error)]
                raise MusterError("\n".join([str(error), *advice])) from None

        wanted = request["python"] or sys.executable
        run(f"uv found no Python {wanted} (venv_python)", "venv", "--quiet", "--no-project", "--python", wanted, folder)
        requirements = [
            f"--requirements={file}" for file in ("requirements.txt", "pyproject.toml") if file in request["files"]
        ]
        if not requirements:
            return []
        options = ["--quiet", "--compile-bytecode", *requirements]
        if "constraints.txt" in request["files"]:
            options.append("--constraints=constraints.txt")
        if indexes["no_index"]:
            options.append("--no-index")
        if request["torch_backend"]:
            options.append(f"--torch-backend={request['torch_backend']}")
        run("uv could not install the packages", "pip", "install", "--python", folder, *options)
        return run("uv could not list the packages", "pip", "list", "--python", folder, "--format=freeze").split()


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
