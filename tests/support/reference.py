"""Write docs/variables.md from the roles' argument specs: `make docs`."""

import json
import re

import yaml

from . import ROOT

PAGE = ROOT / "docs/variables.md"
FIRST = ("common", "launch", "venv")
HEAD = """# Variables

`make docs` writes this page from each role's `meta/argument_specs.yml`. Times are in seconds, and relative controller
paths start where you typed the command. [Inventories](inventory.md) has the host variables.
"""


def specs():
    paths = sorted(ROOT.glob("roles/*/meta/argument_specs.yml"))
    found = {path.parts[-3]: yaml.safe_load(path.read_text())["argument_specs"]["main"] for path in paths}
    return {role: found[role] for role in (*FIRST, *found)}


def _text(description):
    joined = " ".join(description) if isinstance(description, list) else description
    return re.sub(r"\b[CEMOV]\(([^)]*)\)", r"`\1`", " ".join(joined.split())).replace("|", r"\|")


def _row(name, option):
    default = option.get("default")
    shown = "" if default is None else f"`{default if isinstance(default, str) else json.dumps(default)}`"
    choices = f" Choices: {', '.join(f'`{each}`' for each in option['choices'])}." if "choices" in option else ""
    kind = {"raw": "", "str": "text", "int": "integer", "float": "number"}.get(option["type"], option["type"])
    return f"| `{name}` | {kind} | {shown} | {_text(option['description'])}{choices} |"


def page():
    parts = [HEAD]
    for role, spec in specs().items():
        rows = [_row(name, option) for name, option in spec["options"].items()]
        table = "\n".join(["| Variable | Type | Default | Meaning |", "|---|---|---|---|", *rows])
        parts.append(f"## {role}\n\n{spec['short_description']}.\n\n{table}\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
