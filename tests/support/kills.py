"""Kill the workers of a real training job at seeded moments, and record what each restart resumed from."""

import contextlib
import enum
import os
import random
import re
import signal
import time
from dataclasses import dataclass
from pathlib import Path

from .framework_saves import Saves

POLL_SECONDS = 0.003
TIMEOUT = 180  # only guards against a test that hangs


class Moment(enum.Enum):
    IN_SAVE = "in a save"
    AFTER_SAVE = "within a second after a save"
    TRAINING = "at any step"
    STARTING = "while it imports or loads"


@dataclass(frozen=True)
class Kill:
    moment: Moment
    rank: int
    last_step: int  # the last step that the killed attempt printed, or 0
    saved_step: int  # the newest save that has been seen complete, in this attempt or an earlier one
    torn: bool  # whether the attempt left a partial save


class KilledRun:
    """One run of a Stage with one worker on each host. The job prints "step N" after each step.

    `read_saves` is a function of framework_saves, and the job saves every `save_every` steps.
    """

    def __init__(self, stage, read_saves, save_every, step_seconds, seed):
        self.stage = stage
        self.kills = []
        self._read_saves = read_saves
        self._save_every = save_every
        self._step_seconds = step_seconds
        self._random = random.Random(seed)
        self._folders = [stage.workdir(host) / stage.variables["launch_checkpoint_dir"] for host in stage.lab.hosts]
        self._offsets = []  # for each attempt, where its output begins in each host's log
        self._saved_step = 0
        self._start_seconds = 0

    @staticmethod
    def steps_needed(moments, save_every):
        """One save interval before the first kill, one for each kill, and two so that the job outlasts the last."""
        return (len(moments) + 3) * save_every

    def run(self, moments, **variables):
        """Kill one worker for each of the moments, in a random order. Returns the run's record."""
        moments = self._random.sample(moments, len(moments))
        self.stage.attach(launch_max_restarts=len(moments), **variables)
        workers = self._wait_for_attempt()
        for interval, moment in enumerate(moments, start=2):
            rank = self._random.randrange(len(workers))
            self._wait_for_moment(moment, interval * self._save_every)
            os.kill(workers[rank], signal.SIGKILL)
            torn = self._watch_until_ended(workers).partial
            saved_step = self._saved_step
            workers = self._wait_for_attempt()
            last_step = max(self.steps(attempt=len(self.kills) + 1), default=0)
            self.kills.append(Kill(moment=moment, rank=rank, last_step=last_step, saved_step=saved_step, torn=torn))
        return self.stage.finish()

    def output(self, attempt, rank=0):
        """What one host printed in an attempt, counted from 1."""
        start, end, *_ = [offsets[rank] for offsets in self._offsets[attempt - 1 :]] + [None]
        return self._log(self.stage.lab.hosts[rank])[start:end].decode(errors="replace")

    def steps(self, attempt, rank=0):
        return [int(step) for step in re.findall(r"^step (\d+)", self.output(attempt, rank), re.MULTILINE)]

    def describe(self):
        """The kills, the folders and the end of each log, for the message of a failed assertion."""
        lines = [f"kill {number}: {kill}" for number, kill in enumerate(self.kills, start=1)]
        for host, folder in zip(self.stage.lab.hosts, self._folders, strict=True):
            files = sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))
            log = self._log(host).decode(errors="replace").splitlines()
            notes = [line for line in log[:-30] if line.startswith("[muster]")]
            lines += [f"--- {host.name} holds {files[-40:]}", *notes, *log[-30:]]
        return "\n".join(lines)

    def _wait_for_attempt(self):
        """Returns the process ids of the next attempt's workers, by rank."""
        attempt = str(len(self._offsets) + 1)

        def worker(host):
            for process in host.processes():
                is_python = process.argv and Path(process.argv[0]).name.startswith("python")
                if is_python and "RANK" in process.environ and process.environ.get("MUSTER_ATTEMPT") == attempt:
                    return process.pid
            return None

        hosts = self.stage.lab.hosts
        self._wait(lambda: all(map(worker, hosts)), f"attempt {attempt}", poll_seconds=0.05)
        # The workers are still importing torch, so all that the logs hold is from earlier attempts.
        self._offsets.append([len(self._log(host)) for host in hosts])
        return [worker(host) for host in hosts]

    def _wait_for_moment(self, moment, save_step):
        """Wait for a moment in the interval that ends with the save at `save_step`."""
        # Draw the same numbers on every path, so that timing never changes the later kills.
        fraction, steps_before = self._random.random(), self._random.randrange(self._save_every)
        if moment is Moment.STARTING:
            time.sleep(fraction * self._start_seconds)
            return
        began = time.monotonic()
        self._wait_for_step(1)
        self._start_seconds = time.monotonic() - began
        if moment is Moment.TRAINING:
            self._wait_for_step(save_step - steps_before)
            time.sleep(fraction * self._step_seconds)
            return
        self._wait_for_step(save_step - 1)
        if moment is Moment.IN_SAVE:
            self._wait(lambda: self._look().partial or self._saved_step >= save_step, f"save {save_step} to begin")
            time.sleep(fraction * 0.02)
        else:
            self._wait(lambda: self._look().complete >= save_step, f"save {save_step} to end")
            time.sleep(fraction)

    def _wait_for_step(self, step):
        def reached():
            self._look()
            return max(self.steps(len(self._offsets)), default=0) >= step

        self._wait(reached, f"step {step}", poll_seconds=0.03)

    def _watch_until_ended(self, workers):
        """Returns the saves as the last worker left them. A worker that survives the kill may finish its save."""
        saves = Saves()

        def ended():
            nonlocal saves
            alive = any(map(_is_running, workers))
            saves = self._look()
            return not alive

        self._wait(ended, "the other workers to end")
        return saves

    def _look(self):
        saves = self._read_saves(self._folders)
        self._saved_step = max(self._saved_step, saves.complete)
        return saves

    def _wait(self, condition, what, poll_seconds=POLL_SECONDS):
        deadline = time.monotonic() + TIMEOUT
        while not condition():
            ended = self.stage.controller.poll() is not None
            assert not ended, f"the run ended before {what}\n{self.describe()}\n{self.stage.screen[-3000:]}"
            assert time.monotonic() < deadline, f"gave up waiting for {what}\n{self.describe()}"
            time.sleep(poll_seconds)

    def _log(self, host):
        return b"".join(path.read_bytes() for path in sorted(self.stage.node_folder(host).glob("output-*.log")))


def _is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False
