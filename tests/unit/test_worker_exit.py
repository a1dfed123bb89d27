"""A signal ends one of Ansible's workers and its children, whichever thread gets it."""

import multiprocessing
import os
import select
import signal
import subprocess
import threading
from pathlib import Path

from ansible_collections.muster.cluster.plugins.plugin_utils.ansible_ext import worker_exit
from support import eventually


def work(writer):
    os.setsid()
    worker_exit.handle_signals.cache_clear()
    worker_exit.handle_signals()
    subprocess.Popen(["sleep", "100"], stdout=writer)

    def signal_this_thread():
        main = Path(f"/proc/self/task/{os.getpid()}/stat")
        eventually(lambda: main.read_text().rpartition(") ")[2].startswith("S"), "the main thread to sleep")
        signal.pthread_kill(threading.get_ident(), signal.SIGTERM)

    threading.Timer(0.1, signal_this_thread).start()
    threading.Event().wait(100)


def test_a_signal_to_another_thread_ends_a_worker_that_waits_for_its_threads():
    reader, writer = os.pipe()
    worker = multiprocessing.get_context("fork").Process(target=work, args=(writer,))
    worker.start()
    os.close(writer)
    with open(reader, "rb") as pipe:
        assert select.select([pipe], [], [], 60)[0], "the worker or its child still has the pipe open"
    worker.join()
    assert worker.exitcode == 1
