"""Read steps, ranks and purposes from the names of files and folders."""

from __future__ import annotations

import functools
import posixpath
import re

_RANK = re.compile(
    r"\d+-of-\d+|^__\d+_\d+|(?<![a-z])(?:rank|shard|part|node|host|proc(?:ess)?|worker|gpu|[tpdme]p|r|rng_state)[-_=]?\d+"
    r"(?:_\d+)*",
    re.IGNORECASE,
)
_STEP_WORDS = (
    re.compile(r"(?<![a-z])(?:global)?(?:step|iter|iteration|update)s?[-_=]?(\d+)", re.IGNORECASE),
    re.compile(r"(?<![a-z])(?:epoch|ep)[-_=]?(\d+)", re.IGNORECASE),
)
_SAVE_WORD = re.compile(r"(?<![a-z])(?:checkpoint|ckpt|chkpt|snapshot|save)[-_=.]?(\d+)(?![a-z\d])", re.IGNORECASE)
_PLAIN_NUMBER = re.compile(r"(?:^|[-_=])(\d+)(?=$|[-_.])")
_MODEL_FILE = re.compile(r"(model|state|weights|optim|optimizer|meta)[-_=]\d", re.IGNORECASE)
_RUN_FOLDER = re.compile(r"(?<![a-z])(version|run|seed|fold|trial|exp)[-_=]?\d+", re.IGNORECASE)
_TEMPORARY = re.compile(
    r"(^|/)(tmp|temp)(?![-_=]\d+\.\d)[._-]|(^|[/._-])(tmp|temp|draft|partial|incomplete)($|[/.])|[._-]tmp[-_]"
    r"|(^|/)\.(tmp|nfs|[^/]*/)|\.(part|new)$"
)
_HYPERPARAMETER = re.compile(
    r"(?<![a-z])((lr|bs|wd|seed|warmup|steps|iters|updates)[-_=]?\d|max[-_]?(step|iter|epoch))"
    r"|(?<!ckpt)(?<!checkpoint)(?<!model)[-_]ep[-_]?\d",
    re.IGNORECASE,
)
_BEST = re.compile(r"(?<![a-z])best(?![a-z])", re.IGNORECASE)
_STATE_WORD = re.compile(
    r"(?<![a-z])(model|ckpt|checkpoint|snapshot|state|optim|optimizer|weight|param|last|latest|resume)s?(?![a-z])", re.I
)
_OUTPUT_WORD = re.compile(
    r"(?<![a-z])(sample|pred|prediction|generation|result|metric|plot|image|eval|logit|embedding)s?(?![a-z])", re.I
)
_INPUT_WORD = re.compile(r"(?<![a-z])(tokenizer|vocab|cache|dataset)(?![a-z])", re.I)
_WEIGHTS_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".tar", ".distcp", ".h5", ".keras", ".msgpack")
_ARRAY_SUFFIXES = (".pkl", ".pickle", ".npy", ".npz", ".joblib", ".parquet", ".arrow")
MEDIA_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".svg", ".pdf", ".html", ".wav", ".mp3", ".mp4")


def pattern(path: str) -> str:
    """The path with `#` for each number, so that shards, and saves at different steps, compare equal."""
    return re.sub(r"\d+", "#", path)


def without_ranks(path: str) -> str:
    return "/".join(_RANK.sub(lambda found: pattern(found[0]), name) for name in path.split("/"))


@functools.lru_cache(maxsize=4096)
def named_step(name: str) -> int | None:
    """The number after a word such as `step` or `epoch`."""
    return next((int(found[1]) for words in _STEP_WORDS if (found := words.search(name))), None)


def epoch_beside_step(name: str) -> str:
    """For names such as `epoch1_step400`, whose step may start again with each epoch."""
    step, epoch = (words.search(name) for words in _STEP_WORDS)
    return f"-{epoch[1]}" if step and epoch else ""


@functools.lru_cache(maxsize=4096)
def folder_step(name: str) -> int | None:
    """The step of a folder whose name leaves no doubt, such as `checkpoint-40` but not `lr3e-4_steps5000`."""
    if _HYPERPARAMETER.search(name):
        return None
    step = named_step(name)
    return int(found[1]) if step is None and (found := _SAVE_WORD.search(name)) else step


def plain_number(name: str) -> int | None:
    """A number that may be a step, a rank or a part of the name."""
    if _RUN_FOLDER.search(name):
        return None
    name = without_ranks(name)
    found = _SAVE_WORD.search(name) or _PLAIN_NUMBER.search(name)
    return int(found[1]) if found else None


def names_a_save(name: str) -> bool:
    return bool(_SAVE_WORD.search(name) or _MODEL_FILE.match(name))


def is_run_folder(name: str) -> bool:
    return bool(_RUN_FOLDER.search(name))


def is_temporary(path: str) -> bool:
    """A name under which a script writes before it renames, or a hidden folder. Scripts load from neither."""
    return bool(_TEMPORARY.search(path))


def is_best(path: str) -> bool:
    """The best model so far is written only now and then, so it never belongs with the other files."""
    return bool(_BEST.search(path))


def is_output(path: str) -> bool:
    """Pictures, samples and predictions. A folder such as `results/` may hold weights too."""
    name = posixpath.basename(path)
    if name.lower().endswith(MEDIA_SUFFIXES):
        return True
    return not _STATE_WORD.search(name) and bool(_OUTPUT_WORD.search(name if is_weights_file(name) else path))


def is_input(path: str) -> bool:
    """What a job prepares before it trains, such as a tokenizer."""
    return bool(_INPUT_WORD.search(path)) and not _STATE_WORD.search(posixpath.basename(path).removesuffix(".model"))


def is_weights_file(path: str) -> bool:
    return path.endswith(_WEIGHTS_SUFFIXES)


def is_plain_array(path: str) -> bool:
    """A pickle or an array whose name does not say that it holds the job's state."""
    return path.endswith(_ARRAY_SUFFIXES) and not _STATE_WORD.search(path)
