"""nanoGPT's command line. It takes a value only as a Python literal of exactly the type that the setting has."""

import ast
import contextlib
import difflib
import math
import re
from collections.abc import Mapping
from typing import Any

from ansible.module_utils.parsing.convert_bool import boolean

from ...module_utils.common.errors import MusterError
from ..config.parsing import words

Value = bool | int | float | str
Values = dict[str, Any]

_NAMES: dict[type, str] = {
    int: "eval_interval log_interval eval_iters gradient_accumulation_steps batch_size block_size n_layer n_head "
    "n_embd max_iters warmup_iters lr_decay_iters",
    float: "dropout learning_rate weight_decay beta1 beta2 grad_clip min_lr",
    bool: "eval_only always_save_checkpoint wandb_log bias decay_lr compile",
    str: "out_dir init_from wandb_project wandb_run_name dataset backend device dtype",
}
TYPES = {name: kind for kind, names in _NAMES.items() for name in names.split()}
MAY_BE_ZERO = {"warmup_iters", "lr_decay_iters"}
IN_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}

CONFIG = "config/train_shakespeare_char.py"
# What that file sets, as far as it is needed to check the user's values.
IN_CONFIG = {
    "out_dir": "out-shakespeare-char",
    "dataset": "shakespeare_char",
    "block_size": 256,
    "n_head": 6,
    "n_embd": 384,
}

EVERYWHERE = {
    "max_iters": 500,
    "eval_iters": 20,
    "compile": False,
    # Otherwise it saves only on a new best loss: a short run may leave nothing, and a restart loses more.
    "always_save_checkpoint": True,
}
ON_GPUS = {"gradient_accumulation_steps": 16}
ON_CPUS = {
    "gradient_accumulation_steps": 1,
    "backend": "gloo",
    "device": "cpu",
    "dtype": "float32",
    "n_layer": 4,
    "n_head": 4,
    "n_embd": 128,
    "block_size": 64,
    "batch_size": 12,
    "dropout": 0.0,
}


def typed(given: Mapping[str, Any], *, upstream: bool) -> Values:
    """nanogpt_args with the types that nanoGPT demands. Only a fork may have settings that upstream lacks."""
    values = {}
    for key, value in given.items():
        name = key.removeprefix("--")
        if not name.isidentifier() or (upstream and name not in TYPES):
            near = difflib.get_close_matches(name, TYPES, 1)
            hint = f"Did you mean {near[0]}?" if near else f"It has {', '.join(sorted(TYPES))}."
            raise MusterError(f"nanogpt_args: nanoGPT has no setting {key!r}. {hint}")
        values[name] = _convert(name, value, "nanogpt_args") if name in TYPES else _guess(name, value)
    return values


def later_values(launch_args: object) -> Values:
    """The settings in launch_args. They follow ours and win, so ours are fitted around them."""
    values = {}
    for word in words("launch_args", launch_args):
        if (setting := re.fullmatch(r"--(\w+)=(.*)", word)) and setting[1] in TYPES:
            name, value = setting[1], _literal(setting[2])
            if type(value) is not TYPES[name]:
                right = argument(name, _convert(name, setting[2], "launch_args"))
                raise MusterError(f"launch_args: nanoGPT would refuse the type of {word}. Write {right}.")
            values[name] = _convert(name, value, "launch_args")
    return values


def fitted(given: Values, later: Values, world_size: int, on_gpus: bool) -> Values:
    """Our defaults and the user's values, made to agree with each other and with the number of workers."""
    values: Values = {**(ON_GPUS if on_gpus else ON_CPUS), **EVERYWHERE, **given, **later}
    steps = values["max_iters"]
    values.setdefault("warmup_iters", min(50, steps // 10))
    values.setdefault("lr_decay_iters", max(steps, values["warmup_iters"] + 1))
    # nanoGPT saves only when it evaluates, so the last step should be one at which it does.
    even = next((interval for interval in range(100, 19, -1) if steps % interval == 0), 100)
    values["eval_interval"] = min(values.get("eval_interval", even), steps)
    accumulation = math.ceil(values["gradient_accumulation_steps"] / world_size) * world_size
    if later.get("gradient_accumulation_steps", accumulation) != accumulation:
        raise MusterError(
            f"launch_args: gradient_accumulation_steps must be a multiple of the {world_size} workers. "
            "In nanogpt_args it is rounded up for you."
        )
    values["gradient_accumulation_steps"] = accumulation
    if values["warmup_iters"] == values["lr_decay_iters"] and values.get("decay_lr", True):
        raise MusterError("nanogpt_args: nanoGPT divides by zero when warmup_iters equals lr_decay_iters. Change one.")
    shape = {**IN_CONFIG, **values}
    if shape["n_embd"] % shape["n_head"]:
        raise MusterError(f"nanogpt_args: n_embd ({shape['n_embd']}) must be a multiple of n_head ({shape['n_head']}).")
    return values


def argument(name: str, value: Value) -> str:
    """A text is quoted where nanoGPT would read it as something else, and nanoGPT splits at every `=`."""
    plain = isinstance(value, str) and re.fullmatch(r"[A-Za-z/][\w./-]*", value) and _literal(value) == value
    return f"--{name}=" + (str(value) if plain else repr(value).replace("=", r"\x3d"))


def _convert(name: str, value: Any, variable: str) -> Value:
    kind = TYPES[name]
    with contextlib.suppress(TypeError, ValueError):
        if kind is bool:
            return bool(boolean(value))
        if kind is str and isinstance(value, str | int | float):
            return str(value)
        if not isinstance(value, bool) and math.isfinite(number := float(value)):
            least = 1 if kind is int and name not in MAY_BE_ZERO else 0
            if number < least:
                raise MusterError(f"{variable}: {name} is {value}. It must be {least} or more.")
            if kind is float or number.is_integer():
                return number if kind is float else int(number)
    raise MusterError(f"{variable}: {name} is {value!r}. It must be {IN_WORDS[kind]}.")


def _guess(name: str, value: Any) -> Value:
    """The type of a fork's own setting is not known here, so it is taken as written."""
    if isinstance(value, str):
        literal = {"true": True, "false": False}.get(value, _literal(value))
        return literal if isinstance(literal, Value) else value
    if not isinstance(value, Value):
        raise MusterError(f"nanogpt_args: {name} is {value!r}. nanoGPT takes only numbers, text, true and false.")
    return value


def _literal(text: str) -> object:
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError, TypeError):
        return text
