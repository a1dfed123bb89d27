"""Run functions at once on a fake clock, in an order that a seed decides, switching at each request and each sleep."""

import contextlib
import threading
import time
from dataclasses import dataclass, field

import pytest
from ansible import constants
from ansible_collections.muster.cluster.plugins.module_utils.common.errors import MusterError
from ansible_collections.muster.cluster.plugins.plugin_utils.providers.http import Api


class Killed(BaseException):
    pass


@dataclass
class Runner:
    action: object
    home: str  # its ANSIBLE_HOME. Runs on one machine share it.
    kill_after: int | None = None  # it dies once this many of its requests have arrived
    wake_at: float = 0
    requests: int = 0
    outcome: BaseException | str | None = None
    turn: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))


def interleave(runners, clock, random):
    """Only one runs at a time. Errors that are meant for the user become `outcome`, and others are raised."""
    send, scheduler, current = Api._send, threading.Semaphore(0), threading.local()
    # Either the runs take strict turns, so that both pass a check before either acts, or a request is sometimes slow.
    in_step = random.random() < 0.5

    def sleep(seconds):
        current.runner.wake_at = clock.now + seconds
        scheduler.release()
        current.runner.turn.acquire()

    def sending(*arguments):
        sleep(0 if in_step else random.choice([0] * 12 + [1, 8]))
        try:
            return send(*arguments)
        finally:
            current.runner.requests += 1
            if current.runner.requests == current.runner.kill_after:
                raise Killed

    def run(runner):
        current.runner = runner
        runner.turn.acquire()
        try:
            runner.action()
            runner.outcome = "done"
        except BaseException as error:
            runner.outcome = error
        scheduler.release()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "sleep", sleep)
        patch.setattr(Api, "_send", sending)
        for runner in runners:
            threading.Thread(target=run, args=(runner,), daemon=True).start()
        while alive := [runner for runner in runners if runner.outcome is None]:
            clock.now = max(clock.now, min(runner.wake_at for runner in alive))
            ready = [runner for runner in alive if runner.wake_at <= clock.now]
            runner = min(ready, key=lambda runner: runner.requests) if in_step else random.choice(ready)
            patch.setattr(constants, "ANSIBLE_HOME", runner.home)
            runner.turn.release()
            scheduler.acquire()
    for runner in runners:
        with contextlib.suppress(Killed, MusterError):
            if runner.outcome != "done":
                raise runner.outcome
