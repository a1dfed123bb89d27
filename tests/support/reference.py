"""Generate docs/variables.md and each role's README.md from the roles' argument specs: `make docs`."""

import json
import re
import sys

import yaml

from . import ROOT

sys.path.append(str(ROOT / "collections"))  # for `python -m`; pytest has it already
from ansible_collections.muster.cluster.plugins.plugin_utils.config.per_host import may_differ
from ansible_collections.muster.cluster.plugins.plugin_utils.workloads.setup_plan import ROLES

FIRST = ("common", "launch", "venv")
UNITS = "Times are in seconds, and relative controller paths start where you typed the command."
BY_HOST = """Where "By host" says yes, each host uses its own value, such as one from `host_vars`. Where it says no,
the variable describes the whole job, and a launch is refused if hosts differ."""
HEAD = f"""# Variables

`make docs` writes this page from each role's `meta/argument_specs.yml`.
{UNITS}
[Inventories](inventory.md) has the host variables.

{BY_HOST}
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


def _rows(options, by_host, prefix=""):
    for name, option in options.items():
        default = option.get("default")
        shown = "" if default is None else f"`{default if isinstance(default, str) else json.dumps(default)}`"
        choices = f" Choices: {', '.join(f'`{each}`' for each in option['choices'])}." if "choices" in option else ""
        kind = {"raw": "", "str": "text", "int": "integer", "float": "number"}.get(option["type"], option["type"])
        scope = f" {'yes' if may_differ(name) else 'no'} |" if by_host else ""
        yield f"| `{prefix}{name}` | {kind} | {shown} |{scope} {_markdown(option['description'])}{choices} |"
        yield from _rows(option.get("options", {}), by_host, f"{prefix}{name}.")


def _table(role, spec):
    by_host = role in ROLES
    columns = ["Variable", "Type", "Default", *(["By host"] if by_host else []), "Meaning"]
    head = [f"| {' | '.join(columns)} |", "|" + "---|" * len(columns)]
    return "\n".join([*head, *_rows(spec["options"], by_host)]) + "\n"


def _readme(role, spec):
    parts = [
        f"# muster.cluster.{role}\n",
        "<!-- `make docs` writes this file from meta/argument_specs.yml. -->\n",
        f"{spec['short_description']}.\n",
    ]
    if "description" in spec:
        parts.append(f"{_markdown(spec['description'])}\n")
    parts += ["## Variables\n", _table(role, spec)]
    if role in ROLES:
        parts.append(f"{BY_HOST}\n")
    if role != "common":
        parts.append("The variables of [common](../common/README.md) apply too.\n")
        parts.append(EXAMPLE.format(role=role, hosts=EXAMPLE_HOSTS.get(role, "cluster")))
    return "\n".join(parts)


def pages():
    """Return the text of each generated page, by its path."""
    roles = specs()
    sections = [f"## {role}\n\n{spec['short_description']}.\n\n{_table(role, spec)}" for role, spec in roles.items()]
    readmes = {ROOT / "roles" / role / "README.md": _readme(role, spec) for role, spec in roles.items()}
    return {ROOT / "docs/variables.md": "\n".join([HEAD, *sections]), **readmes}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
