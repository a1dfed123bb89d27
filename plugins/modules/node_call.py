#!/usr/bin/python
"""Run one function of `module_utils/operations/dispatch.py` from the copy of Muster's code that the node already has.

An ordinary module is built on the controller for each play, and unpacked and compiled on the node for each call. That
is most of the time that a launch would take. Ansible fills in this one's arguments as text and sends it as it is.
"""

from __future__ import annotations

DOCUMENTATION = """
module: node_call
short_description: Run one of Muster's functions on a node
description:
  - Gathers facts from a node, starts a job, or reads, stops, fetches or cleans a run.
  - Muster's roles call this module. Its options may change between releases, so use the roles.
options:
  request:
    description: The function, its arguments and where its code is, as JSON in base 64.
    type: str
    required: true
  code:
    description: That code as a zip file in base 64, for a node that lacks it.
    type: str
author: The Muster maintainers (!UNKNOWN)
"""

EXAMPLES = """
- name: Use the role, which calls this module
  ansible.builtin.import_role:
    name: muster.cluster.launch
"""

import sys

if "" in sys.path:  # a file in the login directory must not shadow a standard module
    sys.path.remove("")

import base64
import importlib
import json
import os
from typing import Any

ARGUMENTS = r"""<<INCLUDE_ANSIBLE_MODULE_JSON_ARGS>>"""


def call(library: str, request: dict[str, Any]) -> dict[str, Any]:
    sys.path.insert(0, library)
    return importlib.import_module("muster_node.operations.dispatch").answer(request["name"], request["args"])


def main(arguments: dict[str, str]) -> dict[str, Any]:
    if sys.hexversion < 0x3090000:
        return {"failed": True, "msg": f"{sys.executable} is older than Python 3.9. Set ansible_python_interpreter."}
    request = json.loads(base64.b64decode(arguments["request"]))
    ready = os.path.join(os.path.expanduser("~"), os.path.expanduser(request["ready"]))
    if os.path.exists(ready):
        return {**call(os.path.dirname(ready), request), "has_code": True}
    if not arguments.get("code"):
        return {"lacks_code": True}

    import io
    import tempfile
    import zipfile

    with tempfile.TemporaryDirectory(prefix="muster-") as folder:  # most calls must leave the node as it was
        zipfile.ZipFile(io.BytesIO(base64.b64decode(arguments["code"]))).extractall(folder)
        return {**call(folder, request), "has_code": os.path.exists(ready)}


if __name__ == "__main__":
    print("\n" + json.dumps(main(json.loads(ARGUMENTS))))
