"""The program with which an environment's or an image's Python proves that its torch can use the GPUs."""

from __future__ import annotations

import os
from typing import TypedDict

# With an argument, it runs a kernel on one GPU of each kind: a build without code for a GPU starts CUDA all the same.
SCRIPT = """
import importlib.util, json, sys
found = None
if importlib.util.find_spec("torch"):
    import torch
    try:  # uv compiles nothing, so this leaves the bytecode that every launch needs
        import torch.distributed.run
    except Exception:
        pass
    found = {"version": torch.__version__, "cuda": torch.version.cuda, "gpus": 0, "error": None}
    found["hip"] = getattr(torch.version, "hip", None)
    if sys.argv[1:]:
        try:
            torch.cuda.init()
            count = torch.cuda.device_count()
            for index in {torch.cuda.get_device_capability(index): index for index in range(count)}.values():
                try:
                    total = torch.arange(1000, device=f"cuda:{index}").sum().item()
                except RuntimeError as error:  # a GPU that another job fills says nothing about the build
                    if "out of memory" not in str(error) and "busy or unavailable" not in str(error):
                        raise
                else:
                    if total != 499500:
                        raise RuntimeError(f"GPU {index} added the numbers below 1000 to {total}")
            found["gpus"] = count
        except Exception as error:
            found["error"] = str(error).strip().partition("\\n")[0] or repr(error)
print("\\n" + json.dumps(found))
"""


class Torch(TypedDict):
    version: str
    cuda: str | None  # the release that it was built for
    hip: str | None
    gpus: int  # that it can use
    error: str | None  # why it cannot


def proof_environment() -> dict[str, str]:
    """Show all GPUs, whatever the login hides. Under Slurm, the others belong to other jobs."""
    hidden = () if "SLURM_JOB_ID" in os.environ else ("CUDA_VISIBLE_DEVICES",)
    return {name: value for name, value in os.environ.items() if name not in hidden}
