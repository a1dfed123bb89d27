"""One all-reduce on gloo, which shows how large the world is."""

import os
import sys

import torch
import torch.distributed as dist

if "--accelerate" in sys.argv:
    from accelerate import Accelerator

    assert Accelerator(cpu=True).num_processes == int(os.environ["MUSTER_WORLD_SIZE"])
else:
    dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
sys.stdout.write(f"rank {dist.get_rank()} of {int(total)} sees GPUs [{os.environ.get('CUDA_VISIBLE_DEVICES')}]\n")
dist.barrier()
dist.destroy_process_group()
