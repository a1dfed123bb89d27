"""Frame JSON messages on a TCP connection, and authenticate both ends with a shared token.

The handshake is an HMAC challenge and response, so the token is never sent. A caller without it gets no answer.
"""

from __future__ import annotations

import asyncio
import hmac
import json
import os
import socket
from asyncio import StreamReader, StreamWriter
from collections.abc import Awaitable, Callable
from typing import Any

Message = dict[str, Any]

GREETING_LIMIT = 1024
MESSAGE_LIMIT = 4 << 20
GREETING_TIMEOUT = 10
MAX_UNAUTHENTICATED = 1024  # connections that are still in the handshake; beyond this, the oldest is closed


class ProtocolError(ConnectionError):
    """The other end does not speak our protocol, or lacks the token."""


# The exceptions with which a connection can end.
CONNECTION_ERRORS = (OSError, EOFError, asyncio.TimeoutError)


def frame(message: Message) -> bytes:
    body = json.dumps(message, separators=(",", ":")).encode()
    return len(body).to_bytes(4, "big") + body


async def receive(reader: StreamReader, limit: int = MESSAGE_LIMIT) -> Message:
    size = int.from_bytes(await reader.readexactly(4), "big")
    if size > limit:
        raise ProtocolError(f"a message of {size} bytes")
    try:
        message = json.loads(await reader.readexactly(size))
    except (ValueError, RecursionError) as error:
        raise ProtocolError("a message that is not JSON") from error
    if not isinstance(message, dict):
        raise ProtocolError("a message that is not an object")
    return message


def _proof(token: str, *parts: Any) -> str:
    return hmac.new(token.encode(), json.dumps(parts).encode(), "sha256").hexdigest()


def _check(message: Message, token: str, *parts: Any) -> None:
    if not hmac.compare_digest(json.dumps(message.get("proof")), json.dumps(_proof(token, *parts))):
        raise ProtocolError("a wrong token")


async def dial(address: str, port: int, token: str, node: str, timeout: float) -> tuple[StreamReader, StreamWriter]:
    reader, writer = await asyncio.wait_for(asyncio.open_connection(address, port, limit=1 << 20), timeout)
    try:
        nonce = os.urandom(16).hex()
        writer.write(frame({"node": node, "nonce": nonce, "proof": _proof(token, "hello", node, nonce)}))
        challenge = await asyncio.wait_for(receive(reader, GREETING_LIMIT), GREETING_TIMEOUT)
        _check(challenge, token, "server", nonce, challenge.get("nonce"))
        writer.write(frame({"proof": _proof(token, "client", node, challenge["nonce"])}))
    except BaseException:
        writer.close()
        raise
    return reader, writer


async def _authenticate(reader: StreamReader, writer: StreamWriter, token: str) -> str:
    hello = await receive(reader, GREETING_LIMIT)
    _check(hello, token, "hello", hello.get("node"), hello.get("nonce"))
    nonce = os.urandom(16).hex()  # new for each connection, so that a recorded handshake cannot be replayed
    writer.write(frame({"nonce": nonce, "proof": _proof(token, "server", hello["nonce"], nonce)}))
    _check(await receive(reader, GREETING_LIMIT), token, "client", hello["node"], nonce)
    return hello["node"]


async def listen(
    listener: socket.socket, token: str, serve: Callable[[str, StreamReader, StreamWriter], Awaitable[None]]
) -> asyncio.Server:
    """Call `serve` with the node's name for each connection that authenticates."""
    unauthenticated: dict[StreamWriter, None] = {}

    async def accept(reader: StreamReader, writer: StreamWriter) -> None:
        if len(unauthenticated) >= MAX_UNAUTHENTICATED:
            oldest = next(iter(unauthenticated))
            del unauthenticated[oldest]
            oldest.close()
        unauthenticated[writer] = None
        try:
            node = await asyncio.wait_for(_authenticate(reader, writer, token), GREETING_TIMEOUT)
            unauthenticated.pop(writer, None)
            await serve(node, reader, writer)
        except CONNECTION_ERRORS:
            pass
        finally:
            unauthenticated.pop(writer, None)
            writer.close()

    return await asyncio.start_server(accept, sock=listener, backlog=MAX_UNAUTHENTICATED)
