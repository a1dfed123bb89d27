"""Benchmark all-reduce with torch alone, and print the table of nccl-tests with the same bus bandwidth.

Usage: all_reduce.py nccl|gloo SIZE...    with the variables that torchrun sets
"""

from __future__ import annotations

import os
import socket
import sys
import time

try:
    import torch
    import torch.distributed as dist
except ImportError as error:
    sys.exit(f"cannot run: {error}")

SECONDS_PER_SIZE = 0.5
MIN_REPEATS, MAX_REPEATS = 3, 20
FLOAT_BYTES = 4


def time_all_reduce(buffer: torch.Tensor, repeats: int) -> float:
    """The seconds that one all-reduce takes on the slowest rank."""
    seconds = torch.zeros(1, dtype=torch.float64, device=buffer.device)
    dist.all_reduce(seconds)
    seconds.item()  # all ranks have arrived, and the GPU is idle
    start = time.perf_counter()
    for __ in range(repeats):
        dist.all_reduce(buffer)
    if buffer.is_cuda:
        torch.cuda.synchronize()
    seconds.fill_((time.perf_counter() - start) / repeats)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def measure(size: int, device: torch.device) -> tuple[float, int]:
    """The time, and the number of wrong elements on all ranks."""
    ranks = dist.get_world_size()
    # Small whole numbers add up exactly in any order.
    buffer = torch.full((size // FLOAT_BYTES,), float(dist.get_rank() % 7 + 1), device=device)
    first = time_all_reduce(buffer, 1)
    expected = sum(rank % 7 + 1 for rank in range(ranks))
    wrong = sum(torch.count_nonzero(part != expected) for part in buffer.split(1 << 26))
    dist.all_reduce(wrong)
    buffer.zero_()
    return time_all_reduce(buffer, max(MIN_REPEATS, min(MAX_REPEATS, int(SECONDS_PER_SIZE / first)))), int(wrong)


def main(backend: str, sizes: list[int]) -> int:
    device = torch.device("cpu")
    if backend == "nccl":
        if not (dist.is_nccl_available() and torch.cuda.is_available()):
            sys.exit(f"cannot run: torch {torch.__version__} cannot use this node's GPUs")
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group(backend)
    ranks = dist.get_world_size()

    def log(line: str) -> None:
        if dist.get_rank() == 0:
            print(line, flush=True)

    hosts = [""] * ranks
    dist.all_gather_object(hosts, socket.gethostname())
    library = "rccl" if backend == "nccl" and torch.version.hip else backend  # a ROCm build calls RCCL "nccl"
    log(f"# all-reduce through torch {torch.__version__} on {library}")
    log("\n".join(f"#  Rank {rank:2} on {host}" for rank, host in enumerate(hosts)))
    log(f"# {'size':>10} {'count':>12} {'type':>8} {'redop':>6} {'time':>12} {'algbw':>11} {'busbw':>11} #wrong")
    failures = 0
    for size in sizes:
        seconds, wrong = measure(size, device)
        algbw = size / seconds / 1e9
        busbw = algbw * 2 * (ranks - 1) / ranks
        figures = f"{seconds * 1e6:12.1f} {algbw:11.6f} {busbw:11.6f} {wrong:6}"
        log(f"{size:12} {size // FLOAT_BYTES:12}    float    sum {figures}")
        failures += bool(wrong)
    log(f"# Out of bounds values : {failures} {'FAILED' if failures else 'OK'}")
    dist.destroy_process_group()
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], [int(word) for word in sys.argv[2:]]))
