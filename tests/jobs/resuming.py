"""Trains, saves every 50 steps and resumes. Each rank adds a line for each step to the file named first."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

SAVE = Path("out/model.pt")

if attempt := os.environ.get("TORCHELASTIC_RESTART_COUNT"):
    # torchrun's store outlives a restart, and its stale keys would send gloo to the ports of dead workers.
    store, rank, size = next(dist.rendezvous("env://"))
    dist.init_process_group("gloo", store=dist.PrefixStore(attempt, store), rank=rank, world_size=size)
else:
    dist.init_process_group("gloo")
torch.set_num_threads(1)
model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
optimizer = torch.optim.AdamW(model.parameters())
step = 0
if SAVE.exists():
    saved = torch.load(SAVE)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    step = saved["step"]
network = torch.nn.parallel.DistributedDataParallel(model)

while True:
    step += 1
    optimizer.zero_grad()
    loss = network(torch.randn(32, 256)).square().mean()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss:.4f}")
    with open(sys.argv[1], "a") as steps:
        steps.write(f"{dist.get_rank()} {os.getpid()} {step} {time.time()}\n")
    if step % 50 == 0:
        SAVE.parent.mkdir(exist_ok=True)
        if dist.get_rank() == 0:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, "saving")
            os.replace("saving", SAVE)
        dist.barrier()
    time.sleep(0.1)
