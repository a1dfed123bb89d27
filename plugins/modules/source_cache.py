"""Add files to a node's source cache."""

from __future__ import annotations

from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.blobs import Blobs
from ..module_utils.entry import answer
from ..module_utils.home import HOME_OPTIONS, Home
from ..module_utils.parcels import unpack

DOCUMENTATION = """
module: source_cache
short_description: Add files to a node's source cache
description:
  - Unpacks a parcel that is too large to come with the start of a job.
  - Muster's roles call this module. Its options may change between releases, so use the roles.
extends_documentation_fragment: muster.cluster.home
options:
  parcel:
    description: Its path on the node.
    type: str
    required: true
author: The Muster maintainers
"""

OPTIONS = {**HOME_OPTIONS, "parcel": {"type": "str", "required": True}}


def work(params: dict[str, Any]) -> dict[str, Any]:
    with open(params["parcel"], "rb") as parcel:
        unpack(parcel, Blobs(Home.of(params).sources))
    return {"changed": True}


if __name__ == "__main__":
    answer(AnsibleModule(OPTIONS, supports_check_mode=False), work)
