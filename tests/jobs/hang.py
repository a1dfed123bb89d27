"""Rank 2 never reaches the second collective."""

import importlib
import os
import subprocess
import time


def load_batch():
    time.sleep(1000)


# A slow import must not pass for the hang.
chatter = subprocess.Popen(["sh", "-c", "while sleep 0.3; do echo starting; done"])
torch = importlib.import_module("torch")
torch.distributed.init_process_group("gloo")
torch.distributed.all_reduce(torch.ones(1))
chatter.kill()
if os.environ["RANK"] == "2":
    load_batch()
torch.distributed.all_reduce(torch.ones(1))
