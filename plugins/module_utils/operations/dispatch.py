"""The functions that the controller calls on a node through the module `node_call`. Each imports only what it needs."""

from __future__ import annotations

import base64
import contextlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..common.errors import MusterError
from ..common.files import locked
from ..common.home import READY, Home, is_ready

Args = dict[str, Any]


def launch_facts(args: Args) -> Args:
    from .launch_facts import gather

    return {"facts": gather(Home.of(args), args["request"])}


def transfer_setup(args: Args) -> Args:
    """Return the command that starts a transfer's agent, or None if its code cannot be installed, as on a full disk."""
    home = Home.of(args)
    library, start = home.library(args["library"]), "from muster_node.transfer.agent import main; main()"
    command = [sys.executable, "-I", "-S", "-c", f"import sys; sys.path.insert(0, sys.argv[1]); {start}", str(library)]
    with contextlib.suppress(OSError):
        _install_code(library)
    return {"command": command if is_ready(library) else None, "sources": str(home.sources)}


def transfer_call(args: Args) -> Args:
    from ..transfer.agent import answer_call

    return answer_call(args)


def image_facts(args: Args) -> Args:
    from .images import runtime_facts

    return {"facts": runtime_facts(Home.of(args), args["request"])}


def image_prepare(args: Args) -> Args:
    from .images import prepare

    _install_code(Path(args["needs"]["library"]))
    return {"prepared": prepare(Home.of(args), args["request"], args["needs"], args["login"], args["refresh"])}


def image_contents(args: Args) -> Args:
    """This one is called in a container."""
    from ..containers.contents import inspect_image

    return {"contents": inspect_image(**args)}


def image_environment(args: Args) -> Args:
    from .image_environment import ensure_in_container

    return ensure_in_container(args)


def image_packages(args: Args) -> Args:
    """This one is called in a container."""
    from .image_environment import build_here

    return build_here(args)


def run_start(args: Args) -> Args:
    from .start import start

    _install_code(Home.of(args).library(args["files"]["library"]))
    return {"changed": True, "notes": start(Home.of(args), args["backend"], args["spec"], args["files"])}


def run_list(args: Args) -> Args:
    from ..runs.status import read_statuses

    return {"runs": read_statuses(Home.of(args))}


def run_read(args: Args) -> Args:
    """Return a run's status and new output. It can first stop the run, and wait for it to start, print or end."""
    from ..runs.metrics import read_history
    from . import control

    folder, offset = Path(args["folder"]), args.get("offset", 0)
    changed = control.stop_and_wait(folder, args["id"], offset, args.get("stop", False), args.get("wait"))
    chunk = control.read_log(folder, args["id"], offset)
    ended = chunk and chunk["status"]["state"]["ending"]
    return {
        "changed": changed,
        "chunk": chunk,
        "dumps": control.dumps(folder) if ended and args.get("dumps") else {},
        "history": read_history(folder, args["id"], args["history"]) if "history" in args else None,
    }


def run_output(args: Args) -> Args:
    """Return a run's status and its newest output by rank, for the screen."""
    from .control import read_output

    return {"chunk": read_output(Path(args.pop("folder")), **args)}


def run_saves(args: Args) -> Args:
    from .outputs import report_saves

    return {"saves": report_saves(Path(args["folder"]))}


def run_manifest(args: Args) -> Args:
    from .outputs import offer

    return {"manifest": offer(Path(args["folder"]), args["patterns"], args["paths"], args["parts"])}


def run_piece(args: Args) -> Args:
    with open(args["path"], "rb") as source:
        source.seek(args["offset"])
        return {"data": base64.b64encode(source.read(args["size"])).decode()}


def run_mark(args: Args) -> Args:
    from .outputs import mark_fetched

    mark_fetched(Path(args["folder"]), args["mark"])
    return {}


def run_exec(args: Args) -> Args:
    from .user_commands import run_commands

    return {"by_node": run_commands(args["commands"], args["timeout"])}


def run_clean(args: Args) -> Args:
    """Measure what could be removed. With `only`, remove those paths."""
    from . import cleaning

    home, ended = Home.of(args), set(args["ended"])
    if "only" in args:
        return {"changed": cleaning.remove(home, ended, args["unused"], args["only"])}
    return {"items": cleaning.measure(home, ended, args["unused"])}


def node_setup(args: Args) -> Args:
    """Return which of the set-up folders are missing, and the versions in those that are not."""
    from ..environments.versions import ready_versions

    home = Home.of(args)
    if args["library"]:
        _install_code(home.library(args["library"]))
    return {
        "missing": home.unbuilt(args["folders"]),
        "paths": [str(home.root / name) for name in args["folders"]],
        "versions": ready_versions(home.root, args["folders"]),
    }


def benchmark_facts(args: Args) -> Args:
    from ..benchmark.facts import gather_facts

    home = Home.of(args)
    return {"facts": gather_facts(home, home.environment(args))}


def benchmark_start(args: Args) -> Args:
    from .benchmark_round import start

    home = Home.of(args)
    library = home.library(args["library"])
    _install_code(library)
    return {"changed": True, "folder": str(start(home, library, args["round"], args["spec"]))}


def benchmark_collect(args: Args) -> Args:
    from .benchmark_round import collect

    return {"results": collect(Home.of(args), args["round"], args["since_last_start"])}


def _install_code(library: Path) -> None:
    """Copy the code that is running now into the home, so that later calls need not send it."""
    if not is_ready(library):
        import shutil

        with locked(library.with_name(".lock")):
            if not is_ready(library):
                shutil.copytree(Path(__file__).parents[2], library, dirs_exist_ok=True)
                (library / READY).touch()


_ALL = (
    launch_facts,
    transfer_setup,
    transfer_call,
    image_facts,
    image_prepare,
    image_contents,
    image_environment,
    image_packages,
    run_start,
    run_list,
    run_read,
    run_output,
    run_saves,
    run_manifest,
    run_piece,
    run_mark,
    run_exec,
    run_clean,
    node_setup,
    benchmark_facts,
    benchmark_start,
    benchmark_collect,
)
CALLS: dict[str, Callable[[Args], Args]] = {function.__name__: function for function in _ALL}


def answer(name: str, args: Args) -> Args:
    try:
        return CALLS[name](args)
    except (MusterError, OSError) as error:
        return {"failed": True, "msg": str(error)}
