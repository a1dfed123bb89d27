"""Users' requirements, read on the controller into a form that stands alone on a node and holds no credentials."""

import hashlib
import os
import re
import tomllib
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement

from ...module_utils.common.errors import MusterError
from ...module_utils.environments.indexes import as_url, no_indexes, search_like_pip
from ...module_utils.environments.url_credentials import LOGIN_IN_URL, Logins, logins_in, without_logins
from ..ansible_ext.next_command import short_path
from ..config.parsing import as_list

SEND_LIMIT = 50_000_000  # bytes; what is sent travels inside a module's arguments
ARCHIVES = (".whl", ".tar.gz", ".zip")
OPTION = re.compile(r"(--[a-z-]+|-[a-z])[=\s]*(.*)")
VARIABLE = re.compile(r"\$\{([A-Z0-9_]+)\}")
OWN_CODE = "An environment never changes, so it cannot hold code that you edit. Send that with launch_src."


def read_to_send(path: Path, variable: str) -> bytes:
    try:
        if path.stat().st_size > SEND_LIMIT:
            raise MusterError(too_large(variable, path))
        return path.read_bytes()
    except OSError as error:
        raise MusterError(f"{variable}: cannot read {short_path(path)} on the controller: {error.strerror}.") from None


def too_large(variable: str, path: Path) -> str:
    return (
        f"{variable}: {short_path(path)} is over the {SEND_LIMIT // 10**6} MB that set-up sends. "
        "Put it on the nodes or behind a URL, and name that."
    )


class Requirements:
    """Collects packages and files. Included files are folded in, so comments and layout make no new environment."""

    def __init__(self) -> None:
        self.python = ""  # a pyproject.toml's requires-python
        self.indexes = no_indexes()
        self.logins: Logins = {}
        self.secrets: list[str] = []
        self._lines: dict[str, list[str]] = {"requirements.txt": [], "constraints.txt": []}
        self._archives: dict[str, bytes] = {}
        self._pyproject = ""
        self._read: set[tuple[Path, str]] = set()

    def files(self) -> dict[str, bytes]:
        texts = {name: "".join(f"{line}\n" for line in lines) for name, lines in self._lines.items()}
        texts["pyproject.toml"] = self._pyproject
        return {name: text.encode() for name, text in texts.items() if text} | self._archives

    def identity(self) -> list[Any]:
        """Everything that decides what gets installed."""
        document = tomllib.loads(self._pyproject)
        places = [self.indexes["index"], *self.indexes["extra"], *self.indexes["find_links"]]
        return [
            [sorted(set(lines)) for lines in self._lines.values()],
            {name: hashlib.sha256(content).hexdigest() for name, content in self._archives.items()},
            [document.get("project", {}).get(key) for key in ("dependencies", "optional-dependencies")],
            document.get("tool", {}).get("uv"),
            [self.indexes["no_index"], *map(without_logins, places)],
        ]

    def add_packages(self, given: object) -> None:
        for package in _package_list(given):
            self._add_line(package.strip(), "venv_packages", Path.cwd(), "requirements.txt")

    def add_file(self, path: Path) -> None:
        if path.suffix == ".toml":
            self._add_pyproject(path)
        else:
            self._add_list(path, "requirements.txt")

    def _add_list(self, path: Path, target: str) -> None:
        if (path.resolve(), target) in self._read:
            return
        self._read.add((path.resolve(), target))
        pending = ""
        for number, line in enumerate([*_text(path).splitlines(), ""], 1):
            pending += re.sub(r"(^|\s)#.*", "", line).rstrip()
            if pending.endswith("\\"):
                pending = pending[:-1]
            else:
                where = f"venv_requirements: {short_path(path)}, line {number}"
                self._add_line(" ".join(pending.split()), where, path.parent, target)
                pending = ""

    def _add_line(self, line: str, where: str, start: Path, target: str) -> None:
        if not line:
            return
        if (option := OPTION.fullmatch(line)) and self._take_option(option[1], option[2], where, start, target):
            return
        line = self._take_logins(line)
        requirement = re.split(r"\s+--?[a-zA-Z]", line)[0]
        name, place = re.split(r"\s*@\s*", requirement, maxsplit=1) if "@" in requirement else ("", requirement)
        if option or "://" in requirement or VARIABLE.search(requirement) or place.startswith("/"):
            pass  # uv judges these, on the node
        elif place.endswith(ARCHIVES):
            archive = start / Path(place.removeprefix("file:")).expanduser()
            self._archives[archive.name] = read_to_send(archive, where)
            line = line.replace(requirement, f"{name}{' @ ' * bool(name)}./{archive.name}")
        elif place.startswith((".", "~", "file:")):
            raise MusterError(f"{where}: {line!r} is a folder on the controller. {OWN_CODE}")
        elif fault := _fault(requirement):
            raise MusterError(f"{where}: {line!r} is not a requirement: {fault}.")
        self._lines[target].append(line)

    def _take_option(self, option: str, value: str, where: str, start: Path, target: str) -> bool:
        """Act on an option that must not reach uv as a line. Returns whether it was one."""
        value = _expanded(value.strip("\"'"))
        match option:
            case "-r" | "--requirement" if "://" not in value:
                self._add_list(start / value, target)
            case "-c" | "--constraint" if "://" not in value:
                self._add_list(start / value, "constraints.txt")
            case "-e" | "--editable":
                raise MusterError(f"{where}: {without_logins(value)!r} is editable. {OWN_CODE}")
            case "-i" | "--index-url" | "--extra-index-url" | "-f" | "--find-links" if unset := VARIABLE.search(value):
                raise MusterError(f"{where}: {unset[1]} is not set in the controller's environment.")
            case "-i" | "--index-url":
                self.indexes["index"] = as_url(value, start)
            case "--extra-index-url":
                self.indexes["extra"].append(as_url(value, start))
                if "UV_INDEX_STRATEGY" not in os.environ:
                    search_like_pip(self.indexes["variables"])
            case "-f" | "--find-links":
                self.indexes["find_links"].append(as_url(value, start))
            case "--no-index":
                self.indexes["no_index"] = True
            case "--trusted-host":
                self.indexes["trusted_hosts"].append(value)
            case _:
                return False
        return True

    def _take_logins(self, text: str) -> str:
        """The text without credentials. Other `${NAME}`s stay in it, and uv gets their values in its environment."""
        for url in LOGIN_IN_URL.finditer(text):
            if unset := VARIABLE.search(_expanded(url[2])):
                raise MusterError(f"The login for {url[3]} needs {unset[1]}, which the controller's environment lacks.")
            self.logins |= logins_in(_expanded(url[0]))
        text = without_logins(text)
        for name in os.environ.keys() & VARIABLE.findall(text):
            self.indexes["variables"][name] = os.environ[name]
            self.secrets.append(os.environ[name])
        return text

    def _add_pyproject(self, path: Path) -> None:
        where = f"venv_requirements: {short_path(path)}"
        text = _text(path)
        try:
            document = tomllib.loads(text)
        except tomllib.TOMLDecodeError as error:
            raise MusterError(f"{where} is not valid TOML: {error}.") from None
        project, tools = document.get("project", {}), document.get("tool", {})
        self.python = project.get("requires-python", "")
        if "dependencies" in project.get("dynamic", ()):
            files = tools.get("setuptools", {}).get("dynamic", {}).get("dependencies", {}).get("file")
            for file in [files] if isinstance(files, str) else files or ():
                self._add_list(path.parent / file, "requirements.txt")
            if files:
                return
        if "dependencies" not in project:
            raise MusterError(f"{where} has no dependencies under [project]. Export a requirements file and name that.")
        for name, given in tools.get("uv", {}).get("sources", {}).items():
            for source in given if isinstance(given, list) else [given]:
                if source.get("workspace") or not source.get("path", "/").startswith("/"):
                    raise MusterError(f"{where}: {name} comes from a path on the controller. {OWN_CODE}")
        for dependency in project["dependencies"]:
            if fault := _fault(without_logins(dependency)):
                raise MusterError(f"{where}: {without_logins(dependency)!r} is not a requirement: {fault}.")
        self._pyproject = self._take_logins(text)


def _text(path: Path) -> str:
    try:
        return read_to_send(path, "venv_requirements").decode("utf-8-sig")
    except UnicodeDecodeError:
        raise MusterError(f"venv_requirements: {short_path(path)} is not UTF-8 text. Save it as UTF-8.") from None


def _expanded(text: str) -> str:
    return VARIABLE.sub(lambda name: os.environ.get(name[1], name[0]), text)


def _fault(requirement: str) -> str | None:
    try:
        Requirement(requirement)
    except InvalidRequirement as error:
        return str(error).splitlines()[0]
    return None


def _package_list(given: Any) -> list[str]:
    """`-e venv_packages=...` gives a string, whether it was typed as a list, with commas or with spaces."""
    given = as_list(given)
    if isinstance(given, str):
        given = given.strip()[1:-1] if given.lstrip().startswith("[") else given  # no YAML, as with [a[extra]]
        given = re.split(r"[,\s]+(?=[A-Za-z./])(?![^\[]*\])", given) if _fault(given) else [given]
    if given is None:
        return []
    if not isinstance(given, list) or not all(isinstance(item, str) and "\n" not in item.strip() for item in given):
        raise MusterError('venv_packages must be a list of requirements, such as ["torch==2.13.0", "numpy"].')
    return given
