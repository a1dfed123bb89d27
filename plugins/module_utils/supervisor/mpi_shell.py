"""Replace ssh when mpirun starts its daemons: `muster-shell --serve`, and `muster-shell HOST COMMAND...`.

The server is a process of the job or benchmark, so no key or sshd is needed. The commands that it runs get their own
node's environment, write to that node's log and end with the job. It serves only callers that hold the token.
"""

from __future__ import annotations

import asyncio
import os
import socket
import subprocess
import sys
from asyncio import StreamReader, StreamWriter

from ..rpc import protocol

TIMEOUT = 60


async def _run(__: str, reader: StreamReader, writer: StreamWriter) -> None:
    command = (await protocol.receive(reader))["command"]
    process = await asyncio.create_subprocess_exec("bash", "-c", command, stdin=subprocess.DEVNULL)
    writer.write(protocol.frame({"exit_code": await process.wait()}))
    await writer.drain()


async def serve(token: str) -> int:
    os.chdir(os.environ["MUSTER_WORKDIR"])
    listener = socket.socket(fileno=int(os.environ["MUSTER_SHELL_SOCKET"]))
    await (await protocol.listen(listener, token, _run)).serve_forever()
    return 0


async def call(token: str, args: list[str]) -> int:
    while args[0].startswith("-"):  # options that are meant for ssh
        del args[0]
    with open(os.environ["MUSTER_SHELL_HOSTS"]) as rows:
        endpoints = {name: (address, int(port)) for name, address, __, port in map(str.split, rows)}
    if args[0] not in endpoints:
        sys.exit(f"muster-shell: {args[0]} is not a node of this job. Give mpirun --hostfile $MUSTER_HOSTFILE.")
    reader, writer = await protocol.dial(*endpoints[args[0]], token, "mpirun", TIMEOUT)
    writer.write(protocol.frame({"command": " ".join(args[1:])}))
    return (await protocol.receive(reader))["exit_code"]


def main(args: list[str]) -> int:
    token = os.environ["MUSTER_SHELL_TOKEN"]
    try:
        return asyncio.run(serve(token) if args == ["--serve"] else call(token, args))
    except protocol.CONNECTION_ERRORS as error:
        print(f"muster-shell: Connection closed by peer: {error}", file=sys.stderr)
        return 255


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
