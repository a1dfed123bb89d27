"""Put a job in place and leave a supervisor beside it."""

from __future__ import annotations

import base64
import io
from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.blobs import Blobs
from ..module_utils.entry import answer
from ..module_utils.home import HOME_OPTIONS, Home
from ..module_utils.parcels import unpack
from ..module_utils.runs.start import start

DOCUMENTATION = """
module: run_start
short_description: Put a job in place and leave a supervisor beside it
description:
  - Returns once the supervisor is up. The job starts when all nodes have met.
  - Muster's roles call this module. Its options may change between releases, so use the roles.
extends_documentation_fragment: muster.cluster.home
options:
  orders:
    description: What the supervisor is told.
    type: dict
    required: true
  layout:
    description: The job's files.
    type: dict
    required: true
  parcel:
    description: Files that the node lacks, in base 64.
    type: str
    required: true
  token:
    description: Proves to the other supervisors that this one is of the run.
    type: str
    required: true
  secrets:
    description: Variables for the job that are written nowhere.
    type: dict
    required: true
author: The Muster maintainers
"""

OPTIONS = {
    **HOME_OPTIONS,
    "orders": {"type": "dict", "required": True},
    "layout": {"type": "dict", "required": True},
    "parcel": {"type": "str", "required": True},
    "token": {"type": "str", "required": True, "no_log": True},
    "secrets": {"type": "dict", "required": True, "no_log": True},
}


def work(params: dict[str, Any]) -> dict[str, Any]:
    home = Home.of(params)
    # Taken out, or Ansible would search all of it for secrets and send it back.
    parcel, orders, layout = params.pop("parcel"), params.pop("orders"), params.pop("layout")
    if parcel:
        unpack(io.BytesIO(base64.b64decode(parcel)), Blobs(home.sources))
    orders.update(token=params["token"], secrets=params["secrets"])
    return {"changed": True, "notes": start(home, orders, layout)}


if __name__ == "__main__":
    answer(AnsibleModule(OPTIONS, supports_check_mode=False), work)
