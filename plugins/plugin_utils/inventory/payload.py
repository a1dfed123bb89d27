"""The probe as one script, for use before there is a play to run the module."""

import functools
import json
import shlex
from pathlib import Path

from ...module_utils.probe.facts import Facts

MODULE_UTILS = Path(__file__).parents[2] / "module_utils"

# Login scripts may print before the facts and after them.
MARK = "MUSTER-FACTS "

SCRIPT = """
import sys
sys.path[:] = filter(None, sys.path)  # a file in the login's folder must not pass for a standard module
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
    """Runs the script from its standard input. The login shell need not be a POSIX one."""
    chosen = interpreter and not interpreter.startswith("auto")
    return shlex.join(["/bin/sh", "-c", f"exec {interpreter} -" if chosen else FIND_PYTHON])


@functools.cache
def script() -> bytes:
    packages = {"muster": MODULE_UTILS, "muster.probe": MODULE_UTILS / "probe"}
    sources = dict.fromkeys(packages, "") | {
        f"{package}.{file.stem}": file.read_text(encoding="utf-8")
        for package, folder in packages.items()
        for file in folder.glob("[!_.]*.py")
    }
    return f"MARK, PACKAGES, SOURCES = {(MARK, list(packages), sources)!a}\n{SCRIPT}".encode()


def read_facts(output: bytes) -> Facts | None:
    for line in output.decode(errors="replace").splitlines():
        if line.startswith(MARK):
            return json.loads(line.removeprefix(MARK))
    return None
