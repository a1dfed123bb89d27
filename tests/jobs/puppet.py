"""A worker that does what a test tells it, through the folder in its first argument. See support/stage.py."""

import io
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import zipfile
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


def weights(name, step, size=100, cut=False):
    """A zip file, as torch.save writes. `found` gives its step, or "cut"."""
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr("step", str(step))
        archive.writestr("data", os.urandom(size))
    (OUT / name).parent.mkdir(parents=True, exist_ok=True)
    (OUT / name).write_bytes(data.getvalue()[: data.tell() // 2 if cut else None])


def trainer_save(step, finish=True):
    folder = f"checkpoint-{step}"
    weights(f"{folder}/rng_state_{RANK}.pth", step)
    if RANK == 0:
        save(f"{folder}/config.json", "{}")
        weights(f"{folder}/training_args.bin", step)
        weights(f"{folder}/optimizer.pt", step, size=10_000)
        if finish:
            save(f"{folder}/trainer_state.json", json.dumps({"global_step": step}))


def dcp_save(step, finish=True):
    weights(f"step-{step}/__{RANK}_0.distcp", step)
    if RANK == 0 and finish:
        save(f"step-{step}/.metadata", str(step))


def slow_save(step, names, last_file=None, keep=2):
    """Write this rank's files in two halves each. Once all ranks have, rank 0 writes the last file and rotates."""
    for name in names:
        weights(name, step, cut=True)
        time.sleep(0.05 + 0.05 * RANK)
        weights(name, step)
    (STAGE / f"saved-{step}-{RANK}").touch()
    while len(list(STAGE.glob(f"saved-{step}-*"))) < int(os.environ["WORLD_SIZE"]):
        time.sleep(0.01)
    if RANK == 0:
        if last_file:
            save(last_file, str(step))
        report("saved", step=step)
        for old in sorted(OUT.glob("*/"), key=lambda folder: int(folder.name.rpartition("-")[2]))[:-keep]:
            shutil.rmtree(old)
    train()


def train(steps=3, _numbers=itertools.count(1)):  # noqa: B008
    for _ in range(steps):
        time.sleep(0.15)
        if RANK == 0:
            print(f"step {next(_numbers)}: loss 2.5")


def summary_of(path):
    with open(path, "rb") as source:
        head = source.read(100)
    if head.startswith(b"PK"):
        return int(zipfile.ZipFile(path).read("step")) if zipfile.is_zipfile(path) else "cut"
    return head.decode(errors="replace")


def leave_orphan():
    """A grandchild in a session of its own, with an empty environment and no parent."""
    subprocess.run(["env", "-i", "setsid", "sh", "-c", "trap '' TERM; sleep 1000 &"], check=True)


def in_background(work, *args):
    """The worker goes on taking orders, so one can end it in the middle of this work."""
    threading.Thread(target=work, args=args, daemon=True).start()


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
found = {str(path.relative_to(OUT)): summary_of(path) for path in sorted(OUT.rglob("*"))[:200] if path.is_file()}
sys.stdout.write(f"rank {RANK} is up\n")  # in one piece, or the lines of two workers on a node may mix
report("start", args=sys.argv[2:], env=dict(os.environ), found=found)
obey()
