"""Read a Python project on the controller: its name, dependencies, console scripts and import folders."""

import ast
import contextlib
import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ...module_utils.common.errors import MusterError
from ...module_utils.common.names import listed
from ..ansible_ext.next_command import short_path
from .files import parse_toml, read_text

_COMPILING_BACKENDS = ("maturin", "scikit_build_core", "mesonpy")
_VERSION_FILES = ("__init__.py", "_version.py", "version.py", "__about__.py", "__version__.py")


def normalized(name: str) -> str:
    """A package's, extra's or group's name as PEP 503 compares it."""
    return re.sub(r"[-_.]+", "-", name).lower()


def is_project(folder: Path) -> bool:
    return (folder / "pyproject.toml").is_file() or (folder / "setup.py").is_file()


class Project:
    """A folder with pyproject.toml or setup.py. Nothing in it is run, so values that code computes are unknown."""

    def __init__(self, folder: Path, variable: str, file_name: str = "pyproject.toml") -> None:
        self.folder, self.variable = folder.resolve(), variable
        self.file = self.folder / file_name
        self.text = read_text(self.file, variable) if self.file.exists() or not is_project(self.folder) else ""
        self._document = parse_toml(self.text, self.file, variable)
        self._setup = _setup_arguments(self.folder / "setup.py")
        self.uv: dict[str, Any] = self._get("tool.uv", {})
        self.name = normalized(self._get("project.name", "") or self._setup.get("name") or self.folder.name)

    def _get(self, key: str, default: Any) -> Any:
        """A value by its dotted key. It must have the type of `default`."""
        value: Any = self._document
        for part in key.split("."):
            if isinstance(value, dict):
                value = value.get(part)
        if value is not None and not isinstance(value, type(default)):
            kind = {"dict": "a table", "list": "a list", "str": "text"}[type(default).__name__]
            raise self.error(f"has a wrong type for {key}, which must be {kind}")
        return default if value is None else value

    def error(self, problem: str) -> MusterError:
        return MusterError(f"{self.variable}: {short_path(self.file if self.text else self.folder)} {problem}.")

    @property
    def python(self) -> str:
        return str(self._get("project.requires-python", ""))

    @property
    def is_workspace_only(self) -> bool:
        return "workspace" in self.uv and "project" not in self._document

    @property
    def is_package(self) -> bool:
        """Whether `uv sync` would install it, and not only its dependencies."""
        return bool(self.uv.get("package", "build-system" in self._document or not self.text))

    @property
    def needs_compiler(self) -> bool:
        backend = self._get("build-system.build-backend", "")
        extensions = "ext_modules" in self._setup or self._get("tool.setuptools.ext-modules", [])
        return bool(backend.startswith(_COMPILING_BACKENDS) or extensions)

    def is_dynamic(self, key: str) -> bool:
        return "project" not in self._document or key in self._get("project.dynamic", [])

    @property
    def dependencies(self) -> list[str] | None:
        """None if the project does not list them as plain data."""
        if not self.is_dynamic("dependencies"):
            return list(self._get("project.dependencies", []))
        given = self._setup.get("install_requires", [] if self._setup else None)
        return list(given) if isinstance(given, list | tuple) else None

    @property
    def dependency_files(self) -> list[Path]:
        """The requirements files from which setuptools reads the dependencies."""
        files = self._get("tool.setuptools.dynamic.dependencies", {}).get("file", [])
        return [self.folder / file for file in ([files] if isinstance(files, str) else files)]

    @property
    def extras(self) -> dict[str, list[str]]:
        given = self._get("project.optional-dependencies", {}) or self._setup.get("extras_require") or {}
        return {normalized(name): list(items) for name, items in given.items()}

    @property
    def groups(self) -> dict[str, list[str]]:
        """The dependency groups, with included groups expanded."""
        given = {normalized(name): items for name, items in self._get("dependency-groups", {}).items()}
        if older := self._get("tool.uv.dev-dependencies", []):
            given["dev"] = [*given.get("dev", ()), *older]

        def expand(name: str, parents: tuple[str, ...]) -> Iterator[str]:
            if name in parents:
                raise self.error(f"has a group {name} that includes itself")
            if name not in given:
                raise self.error(f"includes a group {name} that it does not have")
            for item in given[name]:
                if isinstance(item, dict):
                    yield from expand(normalized(item.get("include-group", "")), (*parents, name))
                else:
                    yield item

        return {name: list(expand(name, ())) for name in given}

    @property
    def default_groups(self) -> list[str]:
        named = self.uv.get("default-groups", ["dev"])
        return [name for name in self.groups if named == "all" or name in map(normalized, named)]

    def choose(self, variable: str, asked: Sequence[str], offered: dict[str, list[str]]) -> list[str]:
        """Normalize the names of extras or groups, and refuse those that the project lacks."""
        if unknown := [name for name in asked if normalized(name) not in offered]:
            choices = f"It has {listed(offered, 20)}" if offered else "It has none"
            raise MusterError(f"{variable}: {short_path(self.file)} does not have {listed(unknown)}. {choices}.")
        return sorted({normalized(name) for name in asked})

    def sources(self, name: str, selected: Sequence[str]) -> list[dict[str, Any]]:
        """The entries of [tool.uv.sources] for a package that hold for these extras or groups."""
        given = {normalized(key): value for key, value in self._get("tool.uv.sources", {}).items()}.get(name, [])
        return [
            {key: value for key, value in source.items() if key not in ("extra", "group")}
            for source in (given if isinstance(given, list) else [given])
            if normalized(source.get("extra") or source.get("group") or "") in ("", *selected)
        ]

    @property
    def for_sync(self) -> dict[str, Any]:
        """What `uv sync --frozen` reads of pyproject.toml. The rest must not change the environment's hash."""
        keys = ("name", "requires-python", "optional-dependencies")
        project = {key: value for key, value in self._get("project", {}).items() if key in keys}
        uv = {key: value for key, value in self.uv.items() if key not in ("required-version", "sources")}
        document = {"dependency-groups": self._get("dependency-groups", {}), "tool": {"uv": uv}}
        return document | ({"project": project | {"version": "0"}} if project else {})

    @property
    def pinned_python(self) -> str:
        """The version in .python-version. pyenv also keeps the names of environments there."""
        path = self.folder / ".python-version"
        text = read_text(path, self.variable) if path.is_file() else ""
        return next(iter(re.findall(r"(?m)^(?:cpython[-@])?(3\.\d+(?:\.\d+)?t?)\b", text)), "")

    @property
    def members(self) -> list[Path]:
        """The folders of the workspace that this project is the root of."""
        found = {
            key: {path for pattern in self._get(f"tool.uv.workspace.{key}", []) for path in self._glob(pattern)}
            for key in ("members", "exclude")
        }
        return sorted(path for path in found["members"] - found["exclude"] if (path / "pyproject.toml").is_file())

    def _glob(self, pattern: str) -> Iterator[Path]:
        return ((self.folder / path).resolve() for path in glob.glob(pattern, root_dir=self.folder, recursive=True))

    @property
    def workspace_root(self) -> "Project":
        """The root of the uv workspace that has this project as a member, or else itself."""
        above = next((folder for folder in self.folder.parents if (folder / "pyproject.toml").is_file()), None)
        if above and "workspace" not in self.uv:
            with contextlib.suppress(MusterError):  # a broken file above is not this project's fault
                if self.folder in (root := Project(above, self.variable)).members:
                    return root
        return self

    @property
    def entry_points(self) -> dict[str, dict[str, str]]:
        groups = {
            group: {line.partition("=")[0].strip(): line.partition("=")[2].strip() for line in lines if "=" in line}
            for group, lines in (self._setup.get("entry_points") or {}).items()
        }
        scripts = self._get("project.scripts", {}) or self._get("tool.poetry.scripts", {})
        groups["console_scripts"] = groups.get("console_scripts", {}) | scripts
        return groups | self._get("project.entry-points", {})

    @property
    def import_folders(self) -> list[Path]:
        """The folders that an editable install puts on sys.path, from the settings of the common build backends."""
        package_dir = self._get("tool.setuptools.package-dir", {}) or self._setup.get("package_dir") or {}
        find = self._get("tool.setuptools", {}).get("packages")
        hatch = self._get("tool.hatch.build", {}) | self._get("tool.hatch.build.targets.wheel", {})
        named = [
            *(os.path.dirname(path.rstrip("/")) if package else path for package, path in package_dir.items()),
            *(find.get("find", {}).get("where", ()) if isinstance(find, dict) else ()),
            *(os.path.dirname(path.strip("/")) for path in hatch.get("packages", ())),
            *hatch.get("sources", ()),
            *(package.get("from", "") for package in self._get("tool.poetry.packages", [])),
            self._get("tool.uv.build-backend", {}).get("module-root"),
            self._get("tool.pdm.build", {}).get("package-dir"),
            self._get("tool.maturin", {}).get("python-source"),
        ]
        if folders := [self.folder / path for path in dict.fromkeys(named) if path is not None]:
            return folders
        source, module = self.folder / "src", self.name.replace("-", "_")
        is_flat = (self.folder / module / "__init__.py").exists() or (source / "__init__.py").exists()
        return [source if source.is_dir() and not is_flat else self.folder]

    @property
    def version(self) -> str:
        """A dynamic version is looked for where projects usually keep it."""
        packages = [folder / self.name.replace("-", "_") for folder in self.import_folders]
        files = (package / name for package in packages for name in _VERSION_FILES if (package / name).is_file())
        found = (re.search(r"""(?m)^__version__\b[^=]*=\s*["'](\d[\w.+]*)["']""", _code(file)) for file in files)
        given = self._get("project.version", "") or self._setup.get("version")
        return str(given or next((match[1] for match in found if match), "0.0.0"))


def _code(path: Path) -> str:
    return path.read_text("utf-8-sig", "replace")


def _setup_arguments(path: Path) -> dict[str, Any]:
    """The keyword arguments of `setup()` in a setup.py. One that is not a literal is None."""
    arguments: dict[str, Any] = {}
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        for node in ast.walk(ast.parse(_code(path))):
            if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] == "setup":
                for keyword in node.keywords:
                    arguments[keyword.arg or "install_requires"] = None  # **options may hold them
                    with contextlib.suppress(ValueError, TypeError):
                        arguments[keyword.arg or ""] = ast.literal_eval(keyword.value)
    if not isinstance(arguments.get("entry_points"), dict):
        arguments.pop("entry_points", None)
    return arguments
