"""Whether other nodes answer over the fabric. It needs neither root nor a listener: a refusal is an answer too."""

from __future__ import annotations

import socket

# The discard port is closed and leaves no line in a log. SSH's is tried only where a firewall hides the first.
PORTS = (9, 22)
TIMEOUT = 2.5  # long enough to send a lost packet again


def attempts(addresses: list[str], source: str | None) -> list[str | None]:
    """For each address, why it did not answer, or None if it did."""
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
