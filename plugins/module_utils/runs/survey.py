"""All that a launch must know of a node, learnt in one call that changes nothing."""

from __future__ import annotations

import contextlib
import os
import random
import socket
from typing import Any, TypedDict

from ..home import READY, Home, node_path
from ..probe.facts import Facts
from ..probe.gather import probe
from . import state
from .model import is_live


class Paths(TypedDict):
    """Absolute, as the command file needs them."""

    run: str
    workdir: str
    environment: str
    library: str
    store: str
    caches: str
    login_home: str


class Survey(TypedDict):
    facts: Facts
    paths: Paths
    live: dict[str, str]  # the working folders of live runs, by name
    unbuilt: list[str]  # of the folders that set-up builds
    has_python: bool
    missing_blobs: list[str]
    free_ports: list[int]  # the one asked for comes first, if it is free


def survey(home: Home, wish: dict[str, Any]) -> Survey:
    name = wish["name"]
    environment = node_path(wish["venv"]) if wish["venv"] else home.root / wish["environment"]
    present = set(os.listdir(home.sources)) if home.sources.is_dir() else set()
    return {
        "facts": probe(),
        "paths": {
            "run": str(home.run_folder(name)),
            "workdir": str(node_path(wish["workdir"]) if wish["workdir"] else home.work / name),
            "environment": str(environment),
            "library": str(home.library(wish["library"])),
            "store": str(home.checkpoint_store(name)),
            "caches": str(home.caches),
            "login_home": str(node_path("~")),
        },
        "live": {name: view["state"]["workdir"] for name, view in state.views(home).items() if is_live(view)},
        "unbuilt": [folder for folder in wish["folders"] if not (home.root / folder / READY).exists()],
        "has_python": os.access(environment / "bin" / "python", os.X_OK),
        "missing_blobs": [digest for digest in wish["blobs"].split() if digest not in present],
        "free_ports": _free_ports(wish["port"]),
    }


def _free_ports(asked: int | None) -> list[int]:
    """From below the range that Linux gives to outgoing connections, so that none of those takes ours meanwhile."""
    candidates = [port for port in random.sample(range(20000, 29400), 40) if port != asked]
    free = []
    for port in [asked, *candidates] if asked else candidates:
        both = socket.has_dualstack_ipv6()
        with contextlib.suppress(OSError):
            socket.create_server(
                ("", port), family=socket.AF_INET6 if both else socket.AF_INET, dualstack_ipv6=both
            ).close()
            free.append(port)
        if len(free) == 2:
            break
    return free
