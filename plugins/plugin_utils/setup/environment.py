"""Turn the venv_* variables into the set-up step that builds the environment."""

import base64
import hashlib
import json
import os
import re
from collections.abc import Sequence
from typing import Any

from ...module_utils.common.errors import MusterError
from ...module_utils.environments.build import EnvironmentSpec
from ...module_utils.environments.indexes import machine_indexes, no_indexes, secrets_of
from ...module_utils.environments.url_credentials import secrets_in, without_logins
from ..config.settings import Settings, controller_path
from ..config.setup_steps import SetupStep
from .requirements import Requirements

TORCH = ("torch==2.13.0", "numpy")
TORCH_PYTHON = ">=3.10"


def fingerprint(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:16]


def environment_step(settings: Settings, default_packages: Sequence[str]) -> SetupStep:
    """Return the step that installs the user's requirements, or `default_packages` if there are none."""
    requirements = Requirements()
    use_defaults = settings["venv_packages"] is None and not settings["venv_requirements"]
    requirements.add_packages(list(default_packages) if use_defaults else settings["venv_packages"])
    if settings["venv_requirements"]:
        requirements.add_file(controller_path(settings["venv_requirements"]))
    request = EnvironmentSpec(
        python=_python(settings["venv_python"]) or requirements.python or (TORCH_PYTHON if use_defaults else ""),
        torch_backend=_torch_backend(settings["venv_torch_backend"]),
        files={name: base64.b64encode(content).decode() for name, content in requirements.files().items()},
    )
    folder = "envs/" + fingerprint(request["python"], request["torch_backend"], requirements.identity())
    indexes = [requirements.indexes, machine_indexes(os.environ) if settings["venv_controller_index"] else no_indexes()]
    secrets = [*requirements.secrets, *(secret for source in indexes for secret in secrets_of(source))]
    args = {"folder": folder, "request": request, "indexes": indexes, "check_cuda": settings["venv_check_cuda"]}
    args |= login_args(requirements.logins, secrets)
    return SetupStep("the Python environment", folder, "environment", args, secret=bool(args["secrets"]))


def login_args(logins: dict[str, str], secrets: Sequence[str] = ()) -> dict[str, Any]:
    """Return a module's credential options. Ansible masks every string in `secrets` in its output."""
    passwords = secrets_in(site.replace("://", f"://{login}@") for site, login in logins.items())
    return {"logins": logins, "secrets": sorted(filter(None, {*secrets, *passwords}))}


def _python(given: object) -> str:
    if given == 3.1:
        raise MusterError('venv_python is 3.1, which is how YAML reads 3.10. Put it in quotes: "3.10".')
    text = "" if given is None else str(given).strip()
    if not text or text.startswith("/"):
        return text
    if version := re.fullmatch(r"(?:python ?)?(3(?:\.\d+){0,2}t?)", text, re.IGNORECASE):
        return version[1]
    # ansible-core installs packaging, but ansible-test imports each plugin without it.
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    try:
        return str(SpecifierSet(text))
    except InvalidSpecifier:
        raise MusterError(
            f'venv_python is {without_logins(text)!r}. Give a version such as "3.12", a range such as ">=3.11", '
            "or the absolute path of a Python on the nodes."
        ) from None


def _torch_backend(given: str | None) -> str:
    # uv's `auto` is refused: nodes with different drivers would get different builds under one hash.
    if given and not re.fullmatch(r"cpu|xpu|cu\d+|rocm[\d.]+", given):
        raise MusterError(f"venv_torch_backend is {given!r}. Name one of PyTorch's builds, such as cu126 or cpu.")
    return given or ""
