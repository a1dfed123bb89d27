"""List the RDMA devices through libibverbs, as NCCL does."""

from __future__ import annotations


def verbs_devices() -> tuple[list[str], str | None]:
    """Return the devices, or why the library does not load. A device is missing if no provider fits its driver."""
    import ctypes  # slow to import, and needed only on nodes with RDMA devices

    try:
        verbs = ctypes.CDLL("libibverbs.so.1")
    except OSError as error:
        return [], str(error)
    verbs.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)
    verbs.ibv_get_device_name.restype = ctypes.c_char_p
    count = ctypes.c_int()
    devices = verbs.ibv_get_device_list(ctypes.byref(count))
    found = [ctypes.c_void_p(devices[index]) for index in range(count.value if devices else 0)]
    return [verbs.ibv_get_device_name(device).decode() for device in found], None
