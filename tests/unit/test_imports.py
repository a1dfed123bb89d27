"""The rules of docs/architecture.md on what may import what."""

import ast
import sys
from collections import Counter
from importlib.util import resolve_name

import pytest
from support import ROOT

# ansible-core needs the others, so they are there wherever it is.
ON_THE_CONTROLLER = {"ansible", "jinja2", "markupsafe", "yaml", "packaging"}
MAY_IMPORT = {
    "module_utils": {"plugins.module_utils"},
    "modules": {"plugins.module_utils", "ansible"},
    "plugin_utils": {"plugins.module_utils", "plugins.plugin_utils", *ON_THE_CONTROLLER},
}
# A package may import only those before it, so there is no cycle.
ORDER = {
    "module_utils": "common diagnosis rpc storage transfer slurm containers runs notify checkpoints probe topology "
    "preflight environments workloads metrics watch supervisor mpi benchmark operations",
    "plugin_utils": "text config ansible_ext transfer setup workloads checks providers inventory provisioning "
    "reports runs shell launch benchmark",
}


def imports(path):
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_node_code_needs_only_the_standard_library_and_nothing_imports_an_entry_point():
    files = sorted(ROOT.glob("plugins/*/**/*.py"))
    broken = []
    for path in files:
        allowed = sys.stdlib_module_names | MAY_IMPORT.get(path.relative_to(ROOT).parts[1], MAY_IMPORT["plugin_utils"])
        for name in imports(path):
            if not {name.partition(".")[0], ".".join(name.split(".")[:2])} & allowed:
                broken.append(f"{path.relative_to(ROOT)} imports {name}")
    assert len(files) > 100
    assert broken == []


@pytest.mark.parametrize("layer", ORDER)
def test_every_module_is_in_a_package_and_imports_only_earlier_ones(layer):
    order, top = ORDER[layer].split(), ROOT / "plugins" / layer
    assert {path.name for path in top.iterdir()} - {"__pycache__"} == set(order)
    broken = [
        f"{path.relative_to(ROOT)} imports {name}"
        for position, package in enumerate(order)
        for path in (top / package).rglob("*.py")
        for name in imports(path)
        if name.startswith(f"plugins.{layer}.") and name.split(".")[2] not in order[: position + 1]
    ]
    assert broken == []


def test_a_class_name_has_one_meaning():
    named_by_ansible = {"ActionModule", "FilterModule", "ModuleDocFragment"}
    trees = (ast.parse(path.read_text()) for path in ROOT.glob("plugins/*/**/*.py"))
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert {name for name, count in names.items() if count > 1} == named_by_ansible
