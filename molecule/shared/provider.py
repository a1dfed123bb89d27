"""Offer containers as a stopped virtual cluster, from a stand-in API on loopback that lasts as long as they do.

The arguments are the scenario's ephemeral folder and the containers' names.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from support.elice import EliceApi

folder, *names = sys.argv[1:]
api = EliceApi()
api.add_cluster("training", dict(zip(names, names, strict=True)), username="trainer")
source = {"plugin": "muster.cluster.nodes", "source": "elice", "cluster": "training", "probe": False}
Path(folder, "inventory/muster.yml").write_text(json.dumps(source | {"api_url": api.env["MUSTER_API_URL"]}))

if not os.fork():
    os.setsid()
    os.closerange(0, 3)  # or Ansible would wait for more output
    with api:
        subprocess.run(["podman", "wait", *names], capture_output=True)
