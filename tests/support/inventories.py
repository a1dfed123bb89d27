"""Writing inventory folders, and reading them back through ansible-inventory."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import yaml


@dataclass
class Listed:
    hosts: dict[str, dict]
    groups: dict[str, list[str]]
    said: str  # warnings and errors, on one line

    def column(self, variable):
        return {host: variables.get(variable) for host, variables in self.hosts.items()}


def write_inventory(parent, files=None, **options):
    """A new folder with a muster.yml of these options, and `files` by relative path: text, or values for YAML."""
    folder = Path(tempfile.mkdtemp(dir=parent))
    for name, content in {"muster.yml": {"plugin": "muster.cluster.nodes", **options}, **(files or {})}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else yaml.safe_dump(content))
    return folder


def list_inventory(lab, inventory, *args, env=None):
    with tempfile.NamedTemporaryFile(dir=lab.dir) as output:
        result = lab.run(["ansible-inventory", "-i", inventory, "--list", "--output", output.name, *args], env)
        assert result.returncode == 0, result.stdout
        # Text that Ansible will not template comes wrapped.
        listing = json.loads(
            Path(output.name).read_bytes(), object_hook=lambda group: group.get("__ansible_unsafe", group)
        )
    hosts = listing.pop("_meta")["hostvars"]
    return Listed(
        hosts, {name: group.get("hosts", []) for name, group in listing.items()}, " ".join(result.stdout.split())
    )
