"""A sitecustomize that plants faults in real torch, and makes its CPU stand in for GPUs.

~/faults.json maps a device, such as "cpu" or "cuda:1", to a fault of the worker that loads it. On AMD its
key "slots" lists the devices' PCI addresses.
"""

import itertools
import json
import os
import signal
import sys
import time

import torch

with open(os.path.expanduser("~/faults.json")) as file:
    faults, device = json.load(file), sys.orig_argv[-2]
fault = faults.get(device) if "load" in sys.orig_argv else None
real_matmul, real_xor, real_device, real_dumps = torch.matmul, torch.bitwise_xor, torch.device, json.dumps
products, writes = itertools.count(1), itertools.count(1)


def matmul(first, second):
    began, number = time.perf_counter(), next(products)
    result = real_matmul(first, second)
    if fault == "flip always" or fault == f"flip {number}":
        result.view(torch.int32)[3, 5] ^= 1
    elif fault == "slow":
        time.sleep(min(10 * (time.perf_counter() - began), 0.05))
    elif fault == "hang" and number == 20:
        os.kill(os.getpid(), signal.SIGSTOP)
    elif fault == "crash" and number == 20:
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered\nCompile with TORCH_USE_CUDA_DSA")
    elif fault == "full":
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 128.00 MiB.")
    return result


def bitwise_xor(*arguments, out):
    real_xor(*arguments, out=out)
    if fault == "memory" and next(writes) == 2:
        out[7] ^= 1 << 40
    return out


def dumps(value):
    """Give the worker the identity that torch reads from a GPU."""
    if value.get("event") == "device" and device != "cpu":
        index, slots = device.partition(":")[2], faults.get("slots")
        value |= {"units": 1, "renumbered": bool(slots)} | ({"slot": slots[int(index)]} if slots else {"uuid": index})
    return real_dumps(value)


torch.matmul, torch.bitwise_xor, json.dumps = matmul, bitwise_xor, dumps
torch.device = lambda name: real_device(name.replace("cuda", "cpu"))
