"""Bundle the probe as one Python script, which the inventory plugin runs on nodes before there is a play."""

import ast
import functools
import json
import shlex
from importlib.util import resolve_name
from pathlib import Path

from ...module_utils.probe.facts import Facts

MODULE_UTILS = Path(__file__).parents[2] / "module_utils"
ENTRY_POINT = "muster.probe.gather"  # on the node, module_utils is the package `muster`

# Login scripts may print before the facts and after them.
MARK = "MUSTER-FACTS "

SCRIPT = """
import sys
sys.path[:] = filter(None, sys.path)  # so that a file in the home directory cannot shadow a standard module
import importlib.util, json

class Importer:
    def find_spec(self, name, path=None, target=None):
        return importlib.util.spec_from_loader(name, self, is_package=True) if name in SOURCES else None
    def create_module(self, spec):
        return None
    def exec_module(self, module):
        if module.__name__ not in PACKAGES:
            module.__spec__.submodule_search_locations = None
            module.__package__ = module.__spec__.parent
        exec(compile(SOURCES[module.__name__], module.__name__, "exec"), vars(module))

sys.meta_path.insert(0, Importer())
from muster.probe.gather import probe
print("\\n" + MARK + json.dumps(probe()))
"""

# The system's Python comes first: the PATH may lead to pyenv's shims, which fail for a version that is not selected.
PYTHONS = ("/usr/bin/python3", "python3", *(f"python3.{minor}" for minor in range(14, 8, -1)))
FIND_PYTHON = (
    f"for python in {' '.join(PYTHONS)}; do "
    '$python -S -c "import sys; sys.exit(sys.hexversion < 0x3090000)" </dev/null 2>/dev/null && exec $python -; '
    "done; echo The node has no Python 3.9 or later. >&2; exit 127"
)


def command(interpreter: str | None) -> str:
    """Return a command that runs the script from stdin. It works in any login shell."""
    chosen = interpreter and not interpreter.startswith("auto")
    return shlex.join(["/bin/sh", "-c", f"exec {interpreter} -" if chosen else FIND_PYTHON])


@functools.cache
def script() -> bytes:
    """Return the script, with the source of the probe and of the modules that it imports."""
    sources: dict[str, str] = {}
    _add_with_imports(ENTRY_POINT, sources)
    packages = [name for name in sources if _path(name).is_dir()]
    return f"MARK, PACKAGES, SOURCES = {(MARK, packages, sources)!a}\n{SCRIPT}".encode()


def _add_with_imports(name: str, sources: dict[str, str]) -> None:
    """Add a module, its parent packages and all that it imports from module_utils."""
    package = name.rpartition(".")[0]
    if name in sources:
        return
    if package:
        _add_with_imports(package, sources)
    if _path(name).is_dir():
        sources[name] = ""  # our __init__.py files hold only docstrings
    elif (file := _path(name).with_suffix(".py")).is_file():  # if not, the name is a class or a function
        sources[name] = file.read_text(encoding="utf-8")
        for node in ast.walk(ast.parse(sources[name])):
            if isinstance(node, ast.ImportFrom) and node.level:
                module = resolve_name("." * node.level + (node.module or ""), package)
                for alias in node.names:
                    _add_with_imports(f"{module}.{alias.name}", sources)


def _path(name: str) -> Path:
    return MODULE_UTILS.joinpath(*name.split(".")[1:])


def read_facts(output: bytes) -> Facts | None:
    for line in output.decode(errors="replace").splitlines():
        if line.startswith(MARK):
            return json.loads(line.removeprefix(MARK))
    return None
