"""Read the saves of real frameworks from the hosts' folders. This shares no code with Muster, so it can check it.

Each function takes the checkpoint folders of all hosts, in rank order, with one worker on each host.
"""

import json
import pickletools
import re
import zipfile
from dataclasses import dataclass


@dataclass(frozen=True)
class Saves:
    complete: int = 0  # the step of the newest complete save, or 0
    partial: bool = False  # whether a newer save has begun and is not complete


def trainer(folders):
    def is_complete(name):
        states = [folder / name / f"rng_state_{rank}.pth" for rank, folder in enumerate(folders)]
        return _is_json(folders[0] / name / "trainer_state.json") and all(map(zipfile.is_zipfile, states))

    return _numbered(folders, "checkpoint-*", is_complete)


def dcp(folders):
    return _numbered(folders, "step-*", lambda name: (folders[0] / name / ".metadata").exists())


def deepspeed(folders):
    return _numbered(folders, "global_step*", lambda name: _text(folders[0] / "latest") == name)


def lightning(folders):
    pattern = "lightning_logs/version_*/checkpoints/*.ckpt"
    return _numbered(folders[:1], pattern, lambda name: zipfile.is_zipfile(folders[0] / name))


def single_file(folders):
    """A ckpt.pt with the key `iter_num`. The step is read from the pickle's opcodes, which needs no torch."""
    try:
        with zipfile.ZipFile(folders[0] / "ckpt.pt") as archive:
            operations = pickletools.genops(archive.read("ckpt/data.pkl"))
    except FileNotFoundError:
        return Saves()
    except (zipfile.BadZipFile, EOFError, OSError):
        return Saves(partial=True)
    next(value for _, value, _ in operations if value == "iter_num")
    return Saves(complete=next(value for code, value, _ in operations if code.name.startswith("BININT")))


def _numbered(folders, pattern, is_complete):
    """For saves whose names end with their step."""
    try:
        names = {str(path.relative_to(folder)) for folder in folders for path in folder.glob(pattern)}
    except FileNotFoundError:  # a folder was moved while it was listed
        return Saves()
    steps = {name: int(re.findall(r"\d+", name)[-1]) for name in names}
    complete = next((steps[name] for name in sorted(names, key=steps.get, reverse=True) if is_complete(name)), 0)
    return Saves(complete=complete, partial=max(steps.values(), default=0) > complete)


def _text(path):
    try:
        return path.read_text()
    except FileNotFoundError:
        return ""


def _is_json(path):
    try:
        json.loads(_text(path))
    except ValueError:
        return False
    return True
