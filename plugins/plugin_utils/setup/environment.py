"""Turn the venv_* variables into the set-up step that builds the environment."""

import base64
import hashlib
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...module_utils.common.errors import MusterError
from ...module_utils.common.names import listed, split_names
from ...module_utils.environments.indexes import machine_indexes, no_indexes, secrets_of
from ...module_utils.environments.install import EnvironmentSpec
from ...module_utils.environments.url_credentials import secrets_in, without_logins
from ..ansible_ext.next_command import short_path
from ..config.settings import Settings, controller_path
from ..config.setup_steps import SetupStep
from .files import read_text
from .local_projects import LocalProjects
from .project import Project, normalized
from .requirements import Requirements

TORCH = ("torch==2.13.0", "numpy")
TORCH_PYTHON = ">=3.10"


def fingerprint(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:16]


def project_folder(settings: Settings) -> Path | None:
    """The folder of venv_project. The command `muster run` names it in venv_requirements, which -e can override."""
    for name in ("venv_project", "venv_requirements"):
        if settings[name]:
            path = controller_path(settings[name])
            if path.name == "uv.lock" or (name == "venv_project" and path.name == "pyproject.toml"):
                return path.parent
            if name == "venv_project" or path.is_dir():
                return path
    return None


def _requirements(settings: Settings, default_packages: Sequence[str]) -> Requirements:
    folder = project_folder(settings)
    source = controller_path(settings["launch_src"]) if settings["launch_src"] else folder
    projects = LocalProjects(source or (Path.cwd() if settings["launch_workdir"] else None))
    requirements = Requirements(projects)
    file = controller_path(settings["venv_requirements"]) if settings["venv_requirements"] else None
    extras, groups = split_names(settings["venv_extras"] or []), settings["venv_groups"]
    if folder:
        variable = "venv_project" if settings["venv_project"] else "venv_requirements"
        projects.add_main(Project(folder, variable), extras, None if groups is None else split_names(groups))
    elif extras or groups:
        raise MusterError("venv_extras and venv_groups need venv_project, the folder of pyproject.toml.")
    requirements.add_packages(list(default_packages) if _uses_defaults(settings) else settings["venv_packages"])
    if file and folder != (file.parent if file.name == "uv.lock" else file):
        if file.suffix == ".toml":
            projects.add_dependencies_only(Project(file.parent, "venv_requirements", file.name))
        else:
            requirements.add_file(file)
        lock = file.with_name("uv.lock")
        if not folder and lock.is_file() and "uv export" not in read_text(file, "venv_requirements")[:500]:
            projects.warnings.append(
                f"{short_path(lock)} is not used, so the versions may differ from the locked ones. "
                f"To use it, set venv_project={short_path(file.parent)} in place of venv_requirements."
            )
    if projects.sync_options and settings["venv_torch_backend"]:
        raise MusterError(
            "venv_torch_backend cannot change the torch of uv.lock. Choose the build in pyproject.toml, or with "
            "venv_extras if the project has an extra for it."
        )
    named = [*split_names(settings["venv_no_build_isolation"] or []), *projects.no_build_isolation]
    requirements.no_build_isolation |= set(map(normalized, named))
    return requirements


def _uses_defaults(settings: Settings) -> bool:
    return settings["venv_packages"] is None and not (settings["venv_requirements"] or settings["venv_project"])


def environment_step(settings: Settings, default_packages: Sequence[str]) -> SetupStep:
    """Return the step that installs the user's requirements, or `default_packages` if there are none."""
    requirements = _requirements(settings, default_packages)
    projects, files = requirements.projects, requirements.files()
    request = EnvironmentSpec(
        python=_python(settings["venv_python"])
        or projects.python
        or (TORCH_PYTHON if _uses_defaults(settings) else ""),
        torch_backend=_torch_backend(settings["venv_torch_backend"]),
        files={name: base64.b64encode(content).decode() for name, content in files.items()},
        sync_options=projects.sync_options,
        projects=projects.wheels,
        no_build_isolation=sorted(requirements.no_build_isolation),
    )
    folder = "envs/" + fingerprint(request["python"], request["torch_backend"], requirements.identity(files))
    indexes = [requirements.indexes, machine_indexes(os.environ) if settings["venv_controller_index"] else no_indexes()]
    secrets = [*requirements.secrets, *(secret for source in indexes for secret in secrets_of(source))]
    args = {"folder": folder, "request": request, "indexes": indexes, "check_cuda": settings["venv_check_cuda"]}
    args |= login_args(requirements.logins, secrets)
    return SetupStep(
        "the Python environment",
        folder,
        "environment",
        args,
        secret=bool(args["secrets"]),
        detail=_detail(request),
        warnings=tuple(projects.warnings),
    )


def _detail(request: EnvironmentSpec) -> str:
    work = "uv is installing " + ("the packages of uv.lock" if request["sync_options"] else "the packages")
    named = [name for name in request["no_build_isolation"] if name != "*"]
    return f"{work}, and then building {listed(named)}, which can take long" if named else work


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
