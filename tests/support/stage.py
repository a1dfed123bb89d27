"""Runs of jobs/puppet.py on a lab, with the means to steer their workers and to see what became of them."""

import itertools
import json
import os
import re
import signal
import sys
import tempfile
from pathlib import Path

from . import ROOT, eventually

JOBS = ROOT / "tests/jobs"

# A job that needs neither torch nor a new environment.
PLAIN = {"launch_venv": sys.prefix, "launch_launcher": "direct"}

_numbers = itertools.count()


def peak_megabytes(host):
    (supervisor,) = (each for each in host.processes() if "muster_node.supervisor.main" in each.argv)
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{supervisor.pid}/status").read_text())[1]) / 1000


class Stage:
    """One launch_name. `variables` go to each of its launches."""

    def __init__(self, lab, inventory=None, **variables):
        self.lab = lab
        self.inventory = inventory
        self.name = f"run-{next(_numbers)}"
        self.folder = Path(tempfile.mkdtemp(prefix="stage-", dir=lab.dir))
        self.output = lab.dir / "runs" / self.name
        job = {"launch_script": JOBS / "puppet.py", "launch_args": [self.folder], "launch_grace": 1}
        self.variables = PLAIN | job | {"launch_name": self.name} | variables

    def play(self, playbook, *args, **variables):
        return self.lab.playbook(playbook, {"launch_name": self.name} | variables, args, self.inventory)

    def train(self, *args, env=None, **variables):
        return self.lab.playbook("train", self.variables | variables, args, self.inventory, env)

    def attach(self, *args, **variables):
        """Start train.yml without waiting for anything."""
        self.controller = self.lab.start_playbook("train", self.variables | variables, args, self.inventory)
        return self.controller

    def start(self, workers, *args, **variables):
        """Start train.yml, and wait for so many more workers."""
        before = len(self.events("start"))
        self.attach(*args, **variables)
        eventually(lambda: len(self.events("start")) >= before + workers or self.controller.poll(), "the workers")
        assert len(self.events("start")) >= before + workers, self.screen
        return self

    def finish(self):
        """Wait for train.yml, and return the record."""
        self.controller.wait(timeout=180)
        assert (self.output / "run.json").exists(), self.screen
        assert (self.controller.returncode == 0) == (self.record["state"] == "succeeded"), self.screen
        return self.record

    def status(self, *args):
        result = self.play("status", *args)
        assert result.returncode == 0, result.stdout
        return self.record

    @property
    def screen(self):
        return self.controller.log.read_text(errors="replace")

    @property
    def record(self):
        return json.loads((self.output / "run.json").read_text())

    def log(self, node):
        return (self.output / f"{node}.log").read_text(errors="replace")

    def events(self, event, **like):
        lines = (self.folder / "events").read_text().split("\n")[:-1] if (self.folder / "events").exists() else []
        found = [each for each in map(json.loads, lines) if each.items() >= {"event": event, **like}.items()]
        return sorted(found, key=lambda each: each["rank"])

    def started(self, workers, attempt):
        def are_up():
            return len(self.events("start", attempt=attempt)) >= workers

        def has_ended():
            return bool(self.state(self.lab.hosts[0]).get("ending"))

        eventually(lambda: are_up() or has_ended(), f"attempt {attempt}")
        folder = self.node_folder(self.lab.hosts[0])
        assert are_up(), "\n".join(path.read_text(errors="replace")[-3000:] for path in folder.glob("*.log"))
        return self.events("start", attempt=attempt)

    def tell(self, ranks, code, until="told"):
        """Have workers run Python code, and wait until they have been `told` or are `done`."""
        ranks = [ranks] if isinstance(ranks, int) else list(ranks)
        before = {rank: len(self.events(until, rank=rank)) for rank in ranks}
        for rank in ranks:
            (self.folder / "draft").write_text(code)
            (self.folder / "draft").rename(self.folder / f"order-{rank}-{next(_numbers):06d}")
        if until:
            eventually(lambda: all(len(self.events(until, rank=rank)) > before[rank] for rank in ranks), code)

    def do(self, ranks, code):
        self.tell(ranks, code, until="done")

    def node_folder(self, host):
        return host.home / ".muster/runs" / self.name / host.name

    def workdir(self, host):
        return host.home / ".muster/work" / self.name

    def state(self, host):
        path = self.node_folder(host) / "state.json"
        return json.loads(path.read_text()) if path.exists() else {}

    def wait_for_checkpoint(self, number, head=None):
        head = head or self.lab.hosts[0]
        eventually(lambda: (self.state(head)["summary"]["checkpoint"] or 0) >= number, f"checkpoint {number}")

    def wait_for_save(self, name, whole=True, number=1):
        """Wait until it is the newest save, and Muster has made its copies."""

        def is_there():
            summary = self.state(self.lab.hosts[0])["summary"]
            save = summary["newest_save"] or {}
            return (save.get("name"), save.get("whole")) == (name, whole) and (summary["checkpoint"] or 0) >= number

        eventually(is_there, f"the save {name}")

    def kill(self, host, word, number=signal.SIGKILL):
        """Signal the first process of this run on the host that has `word` as an argument, or at the end of one."""
        ours = [each for each in host.processes() if self.name in f"{each.argv} {each.environ.get('MUSTER_NAME')}"]
        os.kill(next(each for each in ours if any(arg.endswith(word) for arg in each.argv)).pid, number)

    def wait_until_clear(self, hosts=None):
        for host in hosts or self.lab.hosts:
            eventually(lambda host=host: not host.processes(), f"{host.name} to have no process")
