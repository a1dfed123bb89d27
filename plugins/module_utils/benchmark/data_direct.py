"""Find an adapter's Data Direct device: the second PCI function through which a ConnectX-8 reaches its GPU.

NCCL uses it wherever it exists. Without it, a GB300's traffic crosses the CPU, which a job's does not.
"""

from __future__ import annotations

import ctypes
import itertools
import os
from pathlib import Path

PATH_MAX = 4096


def data_direct_device(adapter: str) -> Path | None:
    """Its folder in sysfs. Only libmlx5 can tell, so this asks as NCCL and perftest do."""
    try:
        verbs, query = ctypes.CDLL("libibverbs.so.1"), ctypes.CDLL("libmlx5.so.1").mlx5dv_get_data_direct_sysfs_path
    except (OSError, AttributeError):  # an older rdma-core lacks the function
        return None
    verbs.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)
    verbs.ibv_get_device_name.restype = ctypes.c_char_p
    verbs.ibv_open_device.restype = ctypes.c_void_p
    if not (listing := verbs.ibv_get_device_list(None)):
        return None
    try:
        devices = map(ctypes.c_void_p, itertools.takewhile(bool, listing))
        device = next((each for each in devices if verbs.ibv_get_device_name(each) == adapter.encode()), None)
        if not device or not (context := ctypes.c_void_p(verbs.ibv_open_device(device))):
            return None
        path = ctypes.create_string_buffer(PATH_MAX)
        failed = query(context, path, ctypes.c_size_t(PATH_MAX))
        verbs.ibv_close_device(context)
        return None if failed else Path(f"/sys{os.fsdecode(path.value)}")
    finally:
        verbs.ibv_free_device_list(listing)
