"""Rank 2 never reaches the second collective."""

import os
import threading
import time

ready = threading.Event()


def chatter():
    """A slow import must not pass for the hang."""
    while not ready.wait(0.2):
        print("starting")


def load_batch():
    time.sleep(1000)


threading.Thread(target=chatter).start()

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
ready.set()
if os.environ["RANK"] == "2":
    load_batch()
dist.all_reduce(torch.ones(1))
