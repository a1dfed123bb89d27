"""Run the uv commands that fill an environment, and turn their errors into advice."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict

from ..common.errors import MusterError
from ..probe.facts import Gpus
from .folders import output_of
from .torch_builds import cuda_release, fitting_builds, misfit
from .verify_torch import SKIP

# Where a locked project's files lie. It is deep, so that a lock can name a wheel in a folder above the project.
LOCKED_PROJECT = "locked/1/2/3"

# What the setup.py of flash-attn and its like imports besides torch. They are added for the build alone.
BUILD_TOOLS = ("setuptools", "wheel", "packaging", "ninja", "psutil")

# Advice to append to uv's error, by a pattern that the error matches.
ADVICE = {
    "Python ABI tag": "Set venv_python to a version that the package is built for.",
    "current Python version": "Set venv_python to a version that the package supports.",
    "lockfile's supported environments": "Set venv_python to a version that the lock covers. It overrides "
    ".python-version.",
    "Failed to fetch": "If the nodes cannot reach the controller's index, set venv_controller_index=false.",
    "No space left": "Point muster_home and muster_scratch at a larger disk.",
    r"no version of torch\w*==[\d.]+\+(\w[\w.]*\w)": r"PyPI does not have that build. Set venv_torch_backend=\1.",
    r"not found at: file:///": "That path is of the machine on which the list was written. Name a version instead.",
}
_FAILED_BUILD = re.compile(r"Failed to (?:download and )?build `([\w.-]+)(?:==| @|`)")
_MISSING_MODULE = re.compile(r"No module named '(\w+)")


class EnvironmentSpec(TypedDict):
    """The requested environment. It holds no credentials."""

    python: str  # a value for `uv venv --python`, or empty for the node's Python
    torch_backend: str
    files: dict[str, str]  # in base64 by name: requirements.txt, constraints.txt, pyproject.toml, a lock, and wheels
    sync_options: list[str]  # for `uv sync`, or empty if there is no lock
    projects: dict[str, str]  # by name, the wheels of the projects whose code is in the working folder
    no_build_isolation: list[str]  # "*" stands for any package that fails to build by itself


class Installer:
    """Nothing is byte-compiled: that takes many times as long as installing, and a job imports few of the files."""

    def __init__(
        self, uv: Path, folder: Path, workdir: Path, env: dict[str, str], request: EnvironmentSpec, no_index: bool
    ) -> None:
        self._uv, self._folder, self._workdir, self._request = uv, folder, workdir, request
        self._torch_backend = request["torch_backend"]
        self._env = {**env, "UV_PROJECT_ENVIRONMENT": str(folder)}
        self._pip_install = ["pip", "install", "--quiet", f"--python={folder}", *(["--no-index"] if no_index else [])]

    def create(self) -> None:
        wanted = self._request["python"] or sys.executable
        command = ["venv", "--quiet", "--clear", "--no-project", "--python", wanted, str(self._folder)]
        self._run(f"uv found no Python {wanted} (from venv_python, or else the project)", command)

    def choose_torch(self, gpus: Gpus, pins: list[str]) -> None:
        """Resolve without downloading. If that torch cannot run here, take a build of it that can, or raise."""
        self._torch_backend = self._request["torch_backend"]
        last = [name for name in self._request["no_build_isolation"] if name != "*"]
        planned = self._planned(pins, last) or self._planned([], last)
        torch = next((package for package in planned if package.startswith("torch==")), "")
        release = cuda_release(planned)
        is_plain = bool(torch) and "+" not in torch  # a local version, such as +cu121, comes from the user's index
        problem = misfit(release, gpus) if release else None
        if not (problem or (is_plain and not release and os.uname().machine == "aarch64")):  # no CUDA there before 2.11
            return
        builds, is_locked = fitting_builds(gpus), bool(self._request["sync_options"])
        if is_plain and not (is_locked or self._torch_backend):
            for versions, build in itertools.product(([torch], []), builds):  # the same version, if it has a build
                self._torch_backend = build
                if self._planned(versions, last):
                    return
            self._torch_backend = ""
            advice = (
                f"PyTorch's own index gave no build that fits ({', '.join(builds) or 'none does'}). "
                "Let the node reach that index, or use another version of torch."
            )
        elif not builds:
            advice = "Upgrade the driver, or use launch_venv."
        elif is_locked:
            advice = f"uv.lock chooses that build. Lock one from PyTorch's index {builds[0]}."
        else:
            advice = (
                f"Take that build out of your index settings or requirements, or set venv_torch_backend={builds[0]}."
            )
        if problem:  # otherwise nothing is proved against the build yet
            raise MusterError(f"{torch.replace('==', ' ')} {problem}, so it was not installed. {advice} {SKIP}")

    def _planned(self, pins: list[str], without: list[str]) -> list[str]:
        """Return what uv would install, as `name==version`, or nothing if it cannot resolve that."""
        __, arguments = next(self._commands(pins, without), ("", []))
        command = [str(self._uv), *(word for word in arguments if word != "--quiet"), "--dry-run"]
        result = subprocess.run(
            command, cwd=self._workdir, env=self._env, stdin=subprocess.DEVNULL, capture_output=True, check=False
        )
        return [] if result.returncode else re.findall(r"(?m)^ \+ (\S+==\S+)", result.stderr.decode(errors="replace"))

    def install(self, pins: list[str]) -> list[str]:
        """Return the packages, as `name==version`. Those that build against the environment are installed last."""
        last = [name for name in self._request["no_build_isolation"] if name != "*"]
        while failed := self._install_first(pins, last):
            last.append(failed)
        if last:
            self._install_last(pins, last)
        if wheels := [f"./{name}" for name in self._request["projects"].values()]:
            self._run("uv could not install the project", [*self._pip_install, "--no-deps", *wheels])
        return self._packages()

    def _install_first(self, pins: list[str], last: list[str]) -> str | None:
        """Install all but `last`. Returns a package that must join them, if the requirements allow that for any."""
        try:
            self._install(pins, last, [], {})
        except MusterError as error:
            failed, missing = _FAILED_BUILD.search(str(error)), _MISSING_MODULE.search(str(error))
            if failed and failed[1] not in last and "*" in self._request["no_build_isolation"]:
                return failed[1]
            if failed and missing:
                raise MusterError(
                    f"{failed[1]} needs {missing[1]} to build, and does not declare that. To build it against the "
                    f"environment, set venv_no_build_isolation={','.join([*last, failed[1]])}."
                ) from None
            raise
        return None

    def _install_last(self, pins: list[str], names: list[str]) -> None:
        installed, tools = self._packages(), self._workdir / "build-tools"
        versions = dict(package.lower().split("==") for package in installed)
        for tool in (tool for tool in BUILD_TOOLS if tool not in versions):
            with contextlib.suppress(MusterError):  # the build says so if it needs the tool
                self._run("", [*self._pip_install, f"--target={tools}", tool])
        env = {
            "PYTHONPATH": str(tools),
            "PATH": f"{tools / 'bin'}:{self._env['PATH']}",
            # uv would reuse a wheel that was built against another torch.
            "UV_CACHE_DIR": f"{self._env['UV_CACHE_DIR']}-torch-{versions.get('torch', 'none')}",
        }
        try:
            self._install(pins, [], [f"--no-build-isolation-package={name}" for name in names], env)
        except MusterError as error:
            failed, missing = _FAILED_BUILD.search(str(error)), _MISSING_MODULE.search(str(error))
            if failed and missing:
                raise MusterError(
                    f"{failed[1]} needs {missing[1]} to build, and the environment lacks it. Add it to venv_packages."
                ) from None
            raise

    def _install(self, pins: list[str], without: list[str], options: list[str], env: dict[str, str]) -> None:
        for failure, arguments in self._commands(pins, without):
            self._run(failure, [*arguments, *options], env)

    def _commands(self, pins: list[str], without: list[str]) -> Iterator[tuple[str, list[str]]]:
        """Yield each of uv's commands with the message for its failure. The second reads what the first installed."""
        failure, request = "uv could not install the packages", self._request
        if request["sync_options"]:
            sync = ["sync", "--quiet", "--frozen", "--inexact", f"--python={self._folder / 'bin' / 'python'}"]
            sync += [f"--project={LOCKED_PROJECT}", *(f"--no-install-package={name}" for name in without)]
            yield f"{failure} of uv.lock", [*sync, *request["sync_options"]]
        lists = [
            f"--requirements={name}" for name in ("requirements.txt", "pyproject.toml") if name in request["files"]
        ]
        if not lists:
            return
        if request["sync_options"]:  # what is added must not move a locked version
            pins = self._packages()
        (self._workdir / "pins.txt").write_text("\n".join(pins))
        (self._workdir / "excludes.txt").write_text("\n".join([*without, *request["projects"]]))
        options = ["--constraints=pins.txt", "--excludes=excludes.txt"]
        if "constraints.txt" in request["files"]:
            options.append("--constraints=constraints.txt")
        if self._torch_backend:
            options.append(f"--torch-backend={self._torch_backend}")
        yield failure, [*self._pip_install, *lists, *options]

    def _packages(self) -> list[str]:
        command = ["pip", "list", f"--python={self._folder}", "--format=freeze"]
        return self._run("uv could not list the packages", command).split()

    def _run(self, failure: str, arguments: list[str], env: dict[str, str] | None = None) -> str:
        try:
            return output_of([self._uv, *arguments], failure, cwd=self._workdir, env={**self._env, **(env or {})})
        except MusterError as error:
            advice = [found.expand(text) for key, text in ADVICE.items() if (found := re.search(key, str(error)))]
            raise MusterError("\n".join([str(error), *advice])) from None
