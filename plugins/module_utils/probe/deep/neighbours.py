"""Test TCP connectivity to other nodes. A refused connection counts as success, so no listener is needed."""

from __future__ import annotations

import socket

# The discard port is closed and logs nothing. The SSH port is tried only if a firewall blocks the first.
PORTS = (9, 22)
TIMEOUT = 2.5  # long enough for one retransmission


def attempts(addresses: list[str], source: str | None) -> list[str | None]:
    """Return the connection error for each address, or None where it answered."""
    from concurrent.futures import ThreadPoolExecutor  # slow to import, and seldom needed

    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda address: _attempt(address, source), addresses))


def _attempt(address: str, source: str | None) -> str | None:
    reason = None
    for port in PORTS:
        try:
            socket.create_connection((address, port), TIMEOUT, (source, 0) if source else None).close()
        except ConnectionRefusedError:
            pass
        except OSError as error:
            reason = error.strerror or "no answer"
            continue
        return None
    return reason
