"""A worker that does what a test tells it, through the folder in its first argument. See support/stage.py."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

STAGE = Path(sys.argv[1])
RANK = int(os.environ.get("RANK") or os.environ["MUSTER_NODE_RANK"])
OUT = Path("out")


def report(event, **more):
    who = {"rank": RANK, "attempt": int(os.environ["MUSTER_ATTEMPT"]), "node": os.environ["MUSTER_NODE"]}
    with open(STAGE / "events", "a") as events:
        events.write(json.dumps({"event": event, "time": time.time(), **who, **more}) + "\n")


def save(name, text):
    (OUT / name).parent.mkdir(parents=True, exist_ok=True)
    (OUT / name).write_text(text)


def leave_orphan():
    """A grandchild in a session of its own, with an empty environment and no parent."""
    subprocess.run(["env", "-i", "setsid", "sh", "-c", "trap '' TERM; sleep 1000 &"], check=True)


def on_sigterm(work):
    signal.signal(signal.SIGTERM, lambda *_: work())


def obey():
    while True:
        for order in sorted(STAGE.glob(f"order-{RANK}-*")):
            code = order.read_text()
            order.unlink()
            report("told")
            exec(code, globals())
            report("done")
        time.sleep(0.02)


if "--save-on-sigterm" in sys.argv:  # slowly, so that a grace that is cut short shows
    on_sigterm(lambda: (time.sleep(2), save(f"rank-{RANK}", "saved"), sys.exit(0)))
found = {str(path.relative_to(OUT)): path.read_text()[:100] for path in OUT.rglob("*") if path.is_file()}
sys.stdout.write(f"rank {RANK} is up\n")  # in one piece, or the lines of two workers on a node may mix
report("start", args=sys.argv[2:], env=dict(os.environ), found=found)
obey()
