"""Install the hooks that a process's environment asks for. Each is a module with a function `install()`.

`install()` runs when Python starts, and again in each process that muster_preload forks, once its environment is set.
The preload server has no RANK, and a hook must start no thread in a process without one.
Every Python process of a job pays for a hook's imports, so they should be few.
"""

import os

# The variable that turns a hook on, and its module.
_HOOKS = (
    ("MUSTER_SHARED_ENV", "muster_hook_layer"),
    ("MUSTER_OUTPUT", "muster_hook_output"),
    ("MUSTER_STACKS", "muster_hook_stacks"),
    ("MUSTER_TORCHRUN", "muster_hook_torchrun"),
    ("MUSTER_WATCH", "muster_hook_watch"),
)


def install() -> None:
    for variable, module in _HOOKS:
        if os.environ.get(variable):
            try:
                __import__(module).install()
            except ModuleNotFoundError:
                continue
            except Exception as error:  # a hook never harms the job
                _warn(module, error)


def _warn(module: str, error: Exception) -> None:
    if os.environ.get("LOCAL_RANK") == "0":  # once for each node
        try:  # noqa: SIM105 (importing contextlib would take longer than all the rest)
            os.write(2, f"[muster] The job runs without {module}, which failed: {error}\n".encode(errors="replace"))
        except OSError:
            pass
