"""Wait for the burn-in, and tell each node that the controller is still there.

The other tests take seconds, so a node may finish them for nobody. A burn-in can take hours.
"""

import contextlib
import os
import shlex
import signal
import threading
import time
from collections.abc import Iterator

from ansible.errors import AnsibleError

from ....module_utils.benchmark.rounds import HEARTBEAT, LOCK, RESULTS, STOP
from ...ansible_ext.action import NodeAction

CALLS_AT_ONCE = 32
MIN_INTERVAL, MAX_INTERVAL = 0.5, 5
STOP_TIMEOUT = 5  # how long Ctrl-C may take. A node that was not reached by then stops when its heartbeat expires.


def heartbeat_timeout(node_count: int) -> float:
    """How long a node carries on without a heartbeat. More nodes take longer to call."""
    return 60 + node_count / 4


def wait_for_nodes(action: NodeAction, folders: dict[str, str], seconds: float) -> None:
    """Return when each host's round has ended, or the host has been silent for so long that it has stopped."""
    parent, stopping, slots = os.getppid(), threading.Event(), threading.Semaphore(CALLS_AT_ONCE)
    interval = min(MAX_INTERVAL, max(MIN_INTERVAL, seconds / 60, len(folders) / 20))

    def follow(node: NodeAction, folder: str) -> None:
        enter = f"cd {shlex.quote(folder)}"
        beat = f"{enter} && {{ touch {HEARTBEAT}; test ! -e {RESULTS}; }} && ! flock -ns {LOCK} true || echo round-over"
        last_answer = time.monotonic()
        while not stopping.is_set():
            with slots, contextlib.suppress(AnsibleError):
                result = node.shell(beat)
                if "round-over" in result["stdout"]:
                    return
                if result["rc"] == 0:
                    last_answer = time.monotonic()
            if time.monotonic() - last_answer > heartbeat_timeout(len(folders)):
                return
            stopping.wait(interval)
        with slots, contextlib.suppress(AnsibleError):
            node.shell(f"{enter} && touch {STOP}")

    threads = [
        threading.Thread(target=follow, args=(action.for_host(host), folder), daemon=True)
        for host, folder in folders.items()
    ]
    with _deferring_signals() as received:
        for thread in threads:
            thread.start()
        # Ansible's workers outlive a controller that was killed.
        while any(thread.is_alive() for thread in threads) and not received and os.getppid() == parent:
            time.sleep(0.1)
        stopping.set()
        deadline = time.monotonic() + STOP_TIMEOUT
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))
    action.end_if_orphaned()


@contextlib.contextmanager
def _deferring_signals() -> Iterator[list[int]]:
    """Collect SIGINT and SIGTERM in a list, and deliver the first one after the block."""
    received: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM)
    wakeup = signal.set_wakeup_fd(-1)  # through which a thread of `worker_exit` would end the worker at once
    handlers = {number: signal.signal(number, lambda number, frame: received.append(number)) for number in numbers}
    try:
        yield received
    finally:
        signal.set_wakeup_fd(wakeup)
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])
