"""Ports on node 0 at which the workers and the supervisors can meet."""

from __future__ import annotations

import contextlib
import random
import socket


def free_ports(asked: int | None) -> list[int]:
    """Two, of which the one asked for comes first if it is free.

    The rest are from below the range that Linux gives to outgoing connections, so that none of those takes ours.
    """
    candidates = [port for port in random.sample(range(20000, 29400), 40) if port != asked]
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    free = []
    for port in [asked, *candidates] if asked else candidates:
        with contextlib.suppress(OSError):
            socket.create_server(("", port), family=family, dualstack_ipv6=both).close()
            free.append(port)
        if len(free) == 2:
            break
    return free
