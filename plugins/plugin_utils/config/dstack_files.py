"""Load a dstack task or fleet file."""

from pathlib import Path
from typing import Any, Literal

import yaml
from ansible.module_utils.common.yaml import yaml_load

from ...module_utils.common.errors import MusterError

MAX_BYTES = 1_000_000

_OTHER = {"task": "A fleet file goes to provision.yml", "fleet": "A task goes to train.yml, as launch_task"}


def read_dstack_file(path: Path, kind: Literal["task", "fleet"]) -> dict[str, Any]:
    """Return the keys that have values. The caller adds the file's name to an error."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise MusterError(f"It is larger than {MAX_BYTES} bytes.")
        written = yaml_load(path.read_bytes())
    except OSError as error:
        raise MusterError(f"It cannot be read: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise MusterError(f"It is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(written, dict) or written.get("type") != kind:
        raise MusterError(f"This is not a dstack {kind}, which has `type: {kind}`. {_OTHER[kind]}.")
    return {str(key): value for key, value in written.items() if value is not None}
