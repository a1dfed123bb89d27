"""Generate docs/variables.md and each role's README.md from the roles' argument specs: `make docs`."""

import json
import re

import yaml

from . import ROOT

FIRST = ("common", "launch", "venv")
UNITS = "Times are in seconds, and relative controller paths start where you typed the command."
HEAD = f"""# Variables

`make docs` writes this page from each role's `meta/argument_specs.yml`.
{UNITS}
[Inventories](inventory.md) has the host variables.
"""
EXAMPLE = """## Example

```yaml
- hosts: {hosts}
  gather_facts: false
  roles:
    - muster.cluster.{role}
```
"""
EXAMPLE_HOSTS = {"provision": "localhost", "teardown": "localhost,cluster"}


def specs():
    paths = sorted(ROOT.glob("roles/*/meta/argument_specs.yml"))
    found = {path.parts[-3]: yaml.safe_load(path.read_text())["argument_specs"]["main"] for path in paths}
    return {role: found[role] for role in (*FIRST, *found)}


def _markdown(description):
    joined = " ".join(description) if isinstance(description, list) else description
    return re.sub(r"\b[CEMOV]\(([^)]*)\)", r"`\1`", " ".join(joined.split())).replace("|", r"\|")


def _rows(options, prefix=""):
    for name, option in options.items():
        default = option.get("default")
        shown = "" if default is None else f"`{default if isinstance(default, str) else json.dumps(default)}`"
        choices = f" Choices: {', '.join(f'`{each}`' for each in option['choices'])}." if "choices" in option else ""
        kind = {"raw": "", "str": "text", "int": "integer", "float": "number"}.get(option["type"], option["type"])
        yield f"| `{prefix}{name}` | {kind} | {shown} | {_markdown(option['description'])}{choices} |"
        yield from _rows(option.get("options", {}), f"{prefix}{name}.")


def _table(spec):
    return "\n".join(["| Variable | Type | Default | Meaning |", "|---|---|---|---|", *_rows(spec["options"])]) + "\n"


def _readme(role, spec):
    parts = [
        f"# muster.cluster.{role}\n",
        "<!-- `make docs` writes this file from meta/argument_specs.yml. -->\n",
        f"{spec['short_description']}.\n",
    ]
    if "description" in spec:
        parts.append(f"{_markdown(spec['description'])}\n")
    parts += ["## Variables\n", _table(spec)]
    if role != "common":
        parts.append("The variables of [common](../common/README.md) apply too.\n")
        parts.append(EXAMPLE.format(role=role, hosts=EXAMPLE_HOSTS.get(role, "cluster")))
    return "\n".join(parts)


def pages():
    """Return the text of each generated page, by its path."""
    roles = specs()
    sections = [f"## {role}\n\n{spec['short_description']}.\n\n{_table(spec)}" for role, spec in roles.items()]
    readmes = {ROOT / "roles" / role / "README.md": _readme(role, spec) for role, spec in roles.items()}
    return {ROOT / "docs/variables.md": "\n".join([HEAD, *sections]), **readmes}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
