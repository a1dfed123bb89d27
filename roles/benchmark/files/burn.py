"""Load a GPU with torch alone, check every result bit for bit, and print each observation as a line of JSON.

Usage: burn.py load DEVICE SECONDS    matrix products, memory and host copies, on a device such as cuda:0 or cpu
       burn.py peers DEVICE...        copies between each two devices

It gives no verdict, since that needs the other GPUs' figures.
"""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import itertools
import json
import os
import platform
import re
import statistics
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

# These make every GPU of a model choose the same kernel. They are read when torch is imported.
os.environ.update(CUBLAS_WORKSPACE_CONFIG=":4096:8", PYTORCH_TUNABLEOP_ENABLED="0")

try:
    import torch
except (ImportError, OSError) as error:
    sys.exit(f"cannot run: {error}")

# On a CPU, one product must be shorter than a time slice, so that some are timed without another process in between.
MATRIX_SIZE = {"cuda": 8192, "cpu": 256}
PRODUCTS_PER_TIMING = {"cuda": 16, "cpu": 1}
BLOCK_BYTES = {"cuda": 512 << 20, "cpu": 16 << 20}
WINDOWS = 30
MEMORY_SHARE, SHARED_MEMORY_SHARE, CPU_BLOCKS = 0.9, 0.1, 4
MEMORY_PATTERNS = 4  # each is followed by its inverse
MAX_MISMATCHES_SHOWN = 3  # for each test
ODD_MULTIPLIER = 0x5851F42D4C957F2D  # spreads consecutive numbers over all 64 bits
INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
# Errors that are no evidence against the hardware.
UNSUITABLE = re.compile(
    "out of memory|ALLOC_FAILED|no kernel image|invalid device function|NoBinaryForGpu|driver version is insufficient"
    "|busy or unavailable|NOT_SUPPORTED|ARCH_MISMATCH|can't allocate memory"
)
VISIBILITY_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")

mismatches: Counter[str] = Counter()  # by test


def emit(event: str, **values: object) -> None:
    print("burn:", json.dumps({"event": event, "time": round(time.time(), 1), **values}), flush=True)


def begin(phase: str) -> None:
    """Under Muster's agent, wait until it gives this worker its turn."""
    if descriptor := os.environ.get("MUSTER_BURN_CHANNEL"):
        os.write(int(descriptor), b".")
        if not os.read(int(descriptor), 1):
            sys.exit("The agent has ended.")
    emit("phase", name=phase)


def timed(device: torch.device, work: Callable[[], Any]) -> tuple[float, Any]:
    """The seconds that `work` takes on the device, and its result."""
    if device.type == "cpu":
        began = time.perf_counter()
        result = work()
        return time.perf_counter() - began, result
    with torch.cuda.device(device):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        result = work()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000, result


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.equal(first.view(torch.int64), second.view(torch.int64))


def check(test: str, actual: torch.Tensor, expected: torch.Tensor, **where: object) -> None:
    """Report a difference. It is examined on the CPU, since the device can no longer be trusted."""
    if same_bits(actual, expected):
        return
    mismatches[test] += 1
    if mismatches[test] > MAX_MISMATCHES_SHOWN and "target" not in where:  # every faulty pair of GPUs is named
        return
    width = actual.element_size()
    got, wanted = (each.cpu().view(INTEGERS[width]).flatten() for each in (actual, expected))
    differs, example = got != wanted, None
    if count := int(torch.count_nonzero(differs)):  # none if the fault was in the comparison itself
        index = int(differs.to(torch.uint8).argmax())
        bits = [f"0x{int(each[index]) % (1 << 8 * width):0{2 * width}x}" for each in (got, wanted)]
        example = {"index": index, "actual": bits[0], "expected": bits[1]}
    emit("mismatch", test=test, values=count, example=example, **where)


def digest(*tensors: torch.Tensor) -> str:
    hashed = hashlib.sha256()
    for tensor in tensors:
        copy = tensor.cpu().contiguous()
        hashed.update(ctypes.string_at(copy.data_ptr(), copy.numel() * copy.element_size()))  # numpy may be absent
    return hashed.hexdigest()[:16]


def pattern(device: torch.device) -> torch.Tensor:
    """A block in which no two words are equal. It is the same on every device."""
    return torch.arange(1, block_bytes(device) // 8 + 1, device=device).mul_(ODD_MULTIPLIER)


def block_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return BLOCK_BYTES["cpu"]
    return min(BLOCK_BYTES["cuda"], torch.cuda.get_device_properties(device).total_memory >> 25 << 20)


def copy_rate(target: torch.Tensor, source: torch.Tensor, device: torch.device, repeats: int = 1) -> float:
    """The median of five timings, in GB/s, after one to warm up."""

    def copy() -> None:
        for __ in range(repeats):
            target.copy_(source, non_blocking=True)

    seconds = statistics.median([timed(device, copy)[0] for __ in range(6)][1:])
    return round(repeats * source.numel() * source.element_size() / seconds / 1e9, 2)


def describe(device: torch.device) -> dict[str, Any]:
    software = f"torch {torch.__version__}"
    if device.type == "cpu":
        info = Path("/proc/cpuinfo").read_text()
        fields = dict(re.findall(r"(?m)^(model name|model|CPU part|flags|Features)\s*: (.*)", info))
        # Virtual machines give different CPUs the same name, and the kernel that torch chooses depends on the flags.
        variant = hashlib.sha256(repr(sorted(fields.items())).encode()).hexdigest()[:8]
        return {"name": fields.get("model name", platform.machine()), "software": software, "variant": variant}
    gpu = torch.cuda.get_device_properties(device)
    has_address = hasattr(gpu, "pci_bus_id")  # older releases of torch lack it, and the UUID
    return {
        "name": gpu.name,
        "software": f"{software}, "
        + (f"HIP {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"),
        "units": gpu.multi_processor_count,
        "uuid": str(gpu.uuid) if hasattr(gpu, "uuid") else None,
        "slot": f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}" if has_address else None,
        "renumbered": bool(torch.version.hip) or any(name in os.environ for name in VISIBILITY_VARIABLES),
    }


def bind_to_local_cpus(slot: str | None) -> None:
    """Pinned memory is then allocated on the GPU's own NUMA node."""
    with contextlib.suppress(OSError, ValueError):
        mask = int(Path(f"/sys/bus/pci/devices/{slot}.0/local_cpus").read_text().replace(",", ""), 16)
        os.sched_setaffinity(0, {cpu for cpu in os.sched_getaffinity(0) if mask >> cpu & 1})


class Products:
    """Two matrix products: a random one that must repeat, and one of small whole numbers whose result is known."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._size = device, MATRIX_SIZE[device.type]
        if device.type == "cpu":
            dtype = torch.float32
        else:
            dtype = torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
        generator = torch.Generator().manual_seed(0)

        def integers(limit: int, *shape: int) -> torch.Tensor:
            """Random integers, unlike random normal values, are the same on every kind of CPU."""
            return torch.randint(-limit, limit + 1, shape, generator=generator, dtype=torch.int32)

        inputs = [(integers(1 << 20, self._size, self._size) / (1 << 20)).to(dtype) for __ in range(2)]
        self._inputs = [each.to(device) for each in inputs]

        # Rows and columns repeat, so the CPU has little to multiply. The sums are small enough to be exact in BF16.
        period = 61
        rows = integers(1, period, self._size) * (integers(2, period, self._size) == 0)
        columns = integers(1, self._size, period)
        repeat = torch.arange(self._size) % period
        self._exact_inputs = [rows.to(dtype)[repeat].to(device), columns.to(dtype)[:, repeat].contiguous().to(device)]
        exact = (rows[:, :, None] * columns[None, :, :]).sum(1).to(dtype)
        self._exact = exact[repeat][:, repeat].contiguous().to(device)

        # Two of three decide, so that one wrong product does not make all later ones look wrong.
        first = [torch.matmul(*self._inputs) for __ in range(3)]
        self._reference = first[0] if same_bits(first[0], first[1]) else first[2]
        self.count = 0
        self._check(first)
        name = str(dtype).removeprefix("torch.")
        emit("reference", dtype=name, size=self._size, inputs=digest(*inputs), result=digest(self._reference))

    def _check(self, results: list[torch.Tensor]) -> None:
        for result in results:
            self.count += 1
            check("product", result, self._reference, product=self.count)
            if result is not self._reference:
                result.zero_()  # its memory is reused, and must not hold the right answer already

    def run_until(self, end: float) -> None:
        batch = PRODUCTS_PER_TIMING[self._device.type]
        seconds: list[float] = []
        while not seconds or time.monotonic() < end:
            took, results = timed(self._device, lambda: [torch.matmul(*self._inputs) for __ in range(batch)])
            seconds.append(took)
            self._check(results)
            del results
        check("exact", torch.matmul(*self._exact_inputs), self._exact)
        median, best = (batch * 2 * self._size**3 / each / 1e12 for each in (statistics.median(seconds), min(seconds)))
        wrong = mismatches["product"]
        emit("window", tflops=round(median, 6), best_tflops=round(best, 6), products=self.count, wrong=wrong)


def test_host_copies(device: torch.device) -> None:
    original = pattern(device)
    host, returned = torch.empty(original.shape, dtype=original.dtype, pin_memory=True), torch.zeros_like(original)
    emit("host_copy", to_host=copy_rate(host, original, device), to_device=copy_rate(returned, host, device))
    check("host_copy", returned, original)


def test_memory(device: torch.device) -> None:
    base = pattern(device)
    expected = torch.empty_like(base)
    rate = 2 * copy_rate(expected, base, device, repeats=20 if device.type == "cuda" else 1)  # read, and written
    count = CPU_BLOCKS
    if device.type == "cuda":
        torch.cuda.empty_cache()
        is_hosts = getattr(torch.cuda.get_device_properties(device), "is_integrated", False)
        share = SHARED_MEMORY_SHARE if is_hosts else MEMORY_SHARE
        count = int(torch.cuda.mem_get_info(device)[0] * share) // block_bytes(device)
    blocks = [torch.empty_like(base) for __ in range(count)]
    for number, inverse in itertools.product(range(MEMORY_PATTERNS), (0, -1)):
        # Each block differs, and all are written before one is read, so a write to the wrong address shows too.
        keys = [(number * count + index) * ODD_MULTIPLIER % (1 << 63) ^ inverse for index in range(count)]
        for block, key in zip(blocks, keys):
            torch.bitwise_xor(base, key, out=block)
        for index, (block, key) in enumerate(zip(blocks, keys)):
            check("memory", block, torch.bitwise_xor(base, key, out=expected), block=index)
    emit("memory", rate=rate, tested_bytes=count * block_bytes(device))


def runnable_seconds() -> float | None:
    """How long this thread has run or waited for a CPU. The rest of its time it was paused, asleep or throttled."""
    with contextlib.suppress(OSError):
        return sum(map(int, Path("/proc/thread-self/schedstat").read_text().split()[:2])) / 1e9
    return None


def load(device: torch.device, seconds: float) -> None:
    identity = describe(device)
    emit("device", **identity)
    if device.type == "cuda":
        bind_to_local_cpus(identity["slot"])
        torch.cuda.set_device(device)
        if torch.version.hip:
            # Otherwise rocBLAS may add with atomics, in any order.
            torch.use_deterministic_algorithms(True, warn_only=True)
    products = Products(device)
    begin("host copies")
    if device.type == "cuda":
        test_host_copies(device)
    begin("matrix products")
    began, runnable_before = time.monotonic(), runnable_seconds()
    for window in range(1, WINDOWS + 1):
        products.run_until(began + seconds * window / WINDOWS)
    if device.type == "cpu" and runnable_before and (runnable := runnable_seconds()):
        emit("runnable", share=round((runnable - runnable_before) / (time.monotonic() - began), 3))
    del products
    emit("phase", name="the memory test")  # while the GPU is still hot
    test_memory(device)


def copy_between(devices: list[torch.device]) -> None:
    originals = [pattern(device) for device in devices]
    for source, target in itertools.permutations(range(len(devices)), 2):
        ends = {"source": devices[source].index, "target": devices[target].index}
        emit("phase", name="peer copies", **ends)
        copy = torch.zeros_like(originals[target])
        rate = copy_rate(copy, originals[source], devices[source])
        check("peer_copy", copy, originals[target], **ends)
        emit("peer_copy", rate=rate, **ends)


def main(mode: str, *words: str) -> None:
    emit("phase", name="start-up")
    torch.set_num_threads(1)
    devices = [torch.device(word) for word in (words[:1] if mode == "load" else words)]
    for device in devices:
        if device.type == "cuda" and not torch.cuda.is_available():
            sys.exit(f"cannot run: torch {torch.__version__} cannot use this node's GPUs")
        if device.type == "cuda" and device.index >= torch.cuda.device_count():
            sys.exit(f"cannot run: torch does not see {device}")
    if mode == "load":
        load(devices[0], float(words[1]))
    else:
        copy_between(devices)
    emit("done")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Exception as error:
        traceback.print_exc()
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        is_fault = isinstance(error, RuntimeError) and not UNSUITABLE.search(reason)
        sys.exit(f"{'failed' if is_fault else 'cannot run'}: {reason}")
