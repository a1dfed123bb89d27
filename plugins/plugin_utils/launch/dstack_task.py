"""Translate the dstack task file of `launch_task` into Muster's variables."""

import re
import shlex
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...module_utils.common.errors import MusterError
from ...module_utils.common.names import listed
from ...module_utils.containers.model import RegistryLogin
from ..config.dstack_files import read_dstack_file
from ..config.dstack_resources import check_keys, mapping
from ..config.job_values import script_arguments
from ..config.settings import Settings, controller_path, options
from . import dstack_commands
from .container_request import with_image
from .dstack_commands import NodeGroup, as_list

# dstack sets no limit: it counts `retry.duration` from the latest failure.
RETRIES = 1000
RETRY_EVENTS = ("no-capacity", "interruption", "error")

# These choose machines, or do nothing in dstack either. The hosts exist, so the job's result is the same without them.
_IGNORED = (
    *("availability_zones", "backend_options", "backends", "creation_policy", "fleets", "home_dir", "idle_duration"),
    *("instance_types", "instances", "max_price", "priority", "regions", "reservation", "setup", "single_branch"),
    *("spot_policy", "tags", "resources.cpu", "resources.memory", "resources.disk"),
    *("resources.gpu.total_memory", "resources.gpu.compute_capability"),
)
# These are refused, unless they are false or empty.
_INSTEAD = {
    "files": "Use launch_src for code, and launch_data for other files",
    "repos": "Use launch_src, or clone in launch_prepare",
    "user": "Set ansible_user",
    "docker": "Without `docker`, the commands use the node's own Docker, whose containers Muster does not stop",
    "dstack": "There is no dstack server for the commands to reach",
    "schedule": "Start the run from cron",
}
_COPIED = {
    "name": "launch_name",
    "image": "launch_image",
    "startup_order": "launch_startup_order",
    "stop_criteria": "launch_stop_criteria",
}
_SUPPORTED = (
    *("type", "nodes", "groups", "commands", "entrypoint", "shell", "env", "python", "nvcc", "registry_auth"),
    *("volumes", "working_dir", "resources", "retry", "utilization_policy", "max_duration", "stop_duration"),
    *("ports", "privileged", *_COPIED),
)
_RUN_ARGS = re.compile(r"\$\{\{\s*run\.args\s*\}\}")
_VARIABLE = re.compile(r"\$\{\{\s*(env|secrets)\.(\w+)\s*\}\}")
_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


@dataclass(frozen=True)
class Task:
    settings: Settings  # the user's, with the task's values where they set none
    groups: list[NodeGroup] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)  # each group's part of launch_command
    written: str = ""  # the commands as the file has them
    ignored: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    scripts: dict[str, Path] = field(default_factory=dict)  # those beside the file that its commands name
    has_run_args: bool = False  # its commands hold ${{ run.args }}
    has_registry_auth: bool = False  # for the job's image; the login itself is never stored
    secret_names: dict[str, str] = field(default_factory=dict)  # NAME of ${{ secrets.NAME }}, by the variable in `env`
    # What dstack's default image has, and a node without an image must have.
    needs_nvcc: bool = False
    nccl_tests: list[str] = field(default_factory=list)  # the programs' names
    # From `dstack_nodes`: how many nodes have no GPU in a job whose other nodes have.
    cpu_nodes: int = 0

    @property
    def address_marks(self) -> dict[int, str]:
        """What stands in launch_command for a node's address, by the node's rank."""
        mark = dstack_commands.ADDRESS_MARK
        return {int(rank): mark.format(rank) for rank in re.findall(mark.format("([0-9]+)"), " ".join(self.lines))}


def read_task(settings: Settings, given: Container[str] = ()) -> Task:
    """`given` names the variables that the user has set, which win even where they hold their defaults."""
    settings = with_image(settings)
    if not settings["launch_task"]:
        return Task(settings)
    if other := next((name for name in ("launch_script", "launch_command") if settings[name]), None):
        raise MusterError(f"launch_task and {other} are both set. Keep one of them.")
    path = controller_path(settings["launch_task"])
    arguments = shlex.join(script_arguments(settings))  # as text, which is how dstack fills them in
    try:
        return _read(path, settings, given, arguments)
    except MusterError as fault:
        raise MusterError(f"launch_task {path}: {fault}") from None


def _read(path: Path, settings: Settings, given: Container[str], arguments: str) -> Task:
    task = _load(path)
    groups = dstack_commands.read_groups(task)
    lines = dstack_commands.group_lines(task, groups, arguments)
    values = _defaults(task, groups)
    defaults = {name: option.get("default") for name, option in options("launch").items()}
    unset = [name for name in values if settings[name] in (None, None if name in given else defaults.get(name))]
    merged = settings | {name: values[name] for name in unset}
    if len(groups) > 1 and merged["launch_nodes"] != values["launch_nodes"]:
        raise MusterError(f"its `groups` have {values['launch_nodes']} nodes in all, so leave launch_nodes out.")
    merged |= _additions(task, merged) | {"launch_command": dstack_commands.line_for_all_nodes(groups, lines)}
    written, on_hosts = dstack_commands.as_written(task, groups), not merged["launch_image"]
    if on_hosts:
        _check_leaves_hosts_alone(groups, merged["launch_mounts"])
    named = re.findall(r"(?<![\w/$.-])(?:\./)?(\w[\w./-]*\.(?:py|sh))\b", written)
    keys = dict.fromkeys([*task, *(key for group in groups for key in group.keys)])
    builds_nccl_tests = re.search(r"/opt/nccl-tests(?!/build/\w+_perf\b)|git clone.*nccl-tests", written)
    nccl_tests = re.findall(r"/opt/nccl-tests/build/(\w+)", written) if on_hosts and not builds_nccl_tests else []
    return Task(
        settings=merged,
        groups=groups,
        lines=lines,
        written=written,
        ignored=[key for key in keys if key in _IGNORED],
        warnings=_warnings(task, keys, merged),
        scripts={name: path.parent / name for name in named if ".." not in name and (path.parent / name).is_file()},
        has_run_args=bool(_RUN_ARGS.search(written)),
        has_registry_auth="registry_auth" in task and merged["launch_image"] == values["launch_image"],
        secret_names=_environment(task)[1],
        needs_nvcc=on_hosts and bool(task.get("nvcc")),
        nccl_tests=sorted(set(nccl_tests)),
    )


def read_registry_auth(settings: Settings, lookup: Callable[[str], str]) -> RegistryLogin:
    """The task's `registry_auth`, with `${{ env.NAME }}` and `${{ secrets.NAME }}` filled in by `lookup`."""
    task = _load(controller_path(settings["launch_task"]))
    env = _environment(task)[0] | (settings["launch_env"] or {})

    def fill(place: re.Match[str]) -> str:
        if not (value := str(env[place[2]]) if place[1] == "env" and place[2] in env else lookup(place[2])):
            raise MusterError(f"`registry_auth` needs {place[2]}. Export it here, or define it as an Ansible variable.")
        return value

    username, password = (_VARIABLE.sub(fill, str(task["registry_auth"][key])) for key in ("username", "password"))
    return {"username": username, "password": password}


def _load(path: Path) -> dict[str, Any]:
    task = read_dstack_file(path, "task")
    if refused := [key for key in _INSTEAD if task.get(key)]:
        advice = "".join(f" {_INSTEAD[key]}." for key in refused)
        raise MusterError(f"Muster cannot honour {listed(f'`{key}`' for key in refused)}, so remove that.{advice}")
    check_keys(task, {*_SUPPORTED, *_IGNORED, *_INSTEAD})
    login = task.get("registry_auth")
    if login is not None and not ("image" in task and isinstance(login, dict) and {*login} == {"username", "password"}):
        raise MusterError("`registry_auth` must have a `username` and a `password`, and needs `image`.")
    for key, ours in _COPIED.items():
        if (choices := options("launch")[ours].get("choices")) and task.get(key, choices[0]) not in choices:
            raise MusterError(f"`{key}` is {task[key]!r}. It can be {listed(choices)}.")
    return task


def _defaults(task: dict[str, Any], groups: list[NodeGroup]) -> Settings:
    """The values that the user's own variables replace."""
    values: Settings = {ours: str(task[key]) for key, ours in _COPIED.items() if key in task}
    values["launch_nodes"] = sum(group.nodes for group in groups)
    if "python" in task:  # YAML reads 3.10 as the number 3.1
        values["venv_python"] = "3.10" if task["python"] == 3.1 else str(task["python"])
    if seconds := _duration("max_duration", task.get("max_duration")):
        values["launch_time_limit"] = seconds
    if "error" in _retry_events(task):
        values["launch_max_restarts"] = RETRIES
    if "utilization_policy" in task:
        policy = mapping(task["utilization_policy"], "`utilization_policy`")
        check_keys(policy, {"min_gpu_utilization", "time_window"}, "utilization_policy.")
        percent, window = str(policy.get("min_gpu_utilization")), _duration("time_window", policy.get("time_window"))
        if not (re.fullmatch("100|[0-9]{1,2}", percent) and window):
            raise MusterError("`utilization_policy` needs a `min_gpu_utilization` from 0 to 100, and a `time_window`.")
        values |= {"launch_idle_percent": int(percent), "launch_idle_timeout": window}
    return values


def _additions(task: dict[str, Any], settings: Settings) -> Settings:
    """The values that are joined with the user's own."""
    (env, secrets), own_env = _environment(task), settings["launch_env"] or {}
    if template := re.search(r"\$\{\{.*?\}\}", str(env)):
        raise MusterError(f"only dstack can fill in {template[0]}. Name the variable in `env`, and export it here.")
    mounts = [_mount(each, bool(settings["launch_image"])) for each in as_list(task.get("volumes"))]
    return {
        "launch_mounts": [*mounts, *settings["launch_mounts"]],
        "launch_env": env | own_env,
        "launch_secrets": [name for name in secrets if name not in own_env] + settings["launch_secrets"],
    }


def _warnings(task: dict[str, Any], keys: Container[str], settings: Settings) -> list[str]:
    """Where a key does less here than its author may expect."""
    warnings = []
    if "stop_duration" in task:
        _duration("stop_duration", task["stop_duration"])
        warnings.append(
            "`stop_duration` has no effect: in dstack it only limits the wait for network volumes. "
            f"A job that is stopped has launch_save_grace to save, which is {settings['launch_save_grace']:g} s."
        )
    if "interruption" in _retry_events(task) and not settings["launch_spares"]:
        warnings.append("`retry` gets no new machine here. A lost node ends the run, unless launch_spares replaces it.")
    if "ports" in keys:
        warnings.append("`ports` are not forwarded. Use `muster ssh -L PORT`, or ssh.yml with exec_forward.")
    if task.get("privileged") and settings["launch_image"] and not settings["launch_runtime_args"]:
        warnings.append("`privileged` has no effect. With Docker or podman, put --privileged in launch_runtime_args.")
    if "groups" in task and "resources" in task:
        warnings.append("`resources` beside `groups` has no effect, as in dstack. Give each group its own.")
    return [f"launch_task: {warning}" for warning in warnings]


def _check_leaves_hosts_alone(groups: list[NodeGroup], mounts: list[str]) -> None:
    for folder in dstack_commands.overwritten_folders(groups):
        if not any(folder.is_relative_to(mount.partition(":")[0]) for mount in mounts):
            raise MusterError(
                f"its commands overwrite {folder}. In dstack that is the container's, and without `image` it is the "
                f"node's own. Give the task an `image`. If the node's is meant, add {folder}:{folder} to `volumes`."
            )


def _retry_events(task: dict[str, Any]) -> list[str]:
    retry = task.get("retry", False)
    if isinstance(retry, bool):
        return list(RETRY_EVENTS) if retry else []
    retry = mapping(retry, "`retry`")
    check_keys(retry, {"on_events", "duration"}, "retry.")
    events = as_list(retry.get("on_events", list(RETRY_EVENTS)))
    if not events or any(event not in RETRY_EVENTS for event in events):
        raise MusterError(f"`retry.on_events` is {events}. It can have {listed(RETRY_EVENTS)}.")
    return [] if _duration("retry.duration", retry.get("duration")) == 0 else events


def _mount(volume: Any, has_image: bool) -> str:
    both = [volume.get("instance_path"), volume.get("path")] if isinstance(volume, dict) else str(volume).split(":")
    if len(both) != 2 or not all(str(path).startswith("/") for path in both):
        raise MusterError(f"`volumes` has {volume}. Only a host's folder can be mounted, as in /mnt/data:/data.")
    if both[0] != both[1] and not has_image:
        raise MusterError(f"`volumes` has {volume}. With no `image`, a host's folder is only at its own path.")
    return f"{both[0]}:{both[1]}"


def _environment(task: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the plain values, and the secret's name for each variable that holds one.

    A name without a value is taken from where dstack is run, which is how tokens are passed.
    """
    given = task.get("env")
    if not isinstance(given, dict):
        parts = [str(item).partition("=") for item in as_list(given)]
        given = {name: value if sign else None for name, sign, value in parts}
    secrets = {}
    for name, value in given.items():
        if value is None:
            secrets[str(name)] = str(name)
        elif (place := _VARIABLE.fullmatch(str(value))) and place[1] == "secrets":
            secrets[str(name)] = place[2]
    return {str(name): value for name, value in given.items() if str(name) not in secrets}, secrets


def _duration(key: str, value: object) -> int | None:
    """In seconds. None for `off`, which YAML reads as false, and for true, which asks for dstack's default."""
    if isinstance(value, bool) or value in (None, "off"):
        return None
    parts = re.fullmatch(r"([0-9]{1,9}) *([smhdw]?)", str(value))
    if not parts:
        raise MusterError(f"`{key}` must be a time such as 90m or 2h, not {value!r}.")
    return int(parts[1]) * _UNITS[parts[2]]
