"""Run nanoGPT's sample.py and print only the generated text.

sample.py reports its settings as it goes, and its command line cannot carry every prompt.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import io
import os
import runpy
import sys
import tempfile
import types
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out-dir", required=True)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--prompt", default="\n")
    parser.add_argument("--length", type=int, default=300)
    args = parser.parse_args()
    if not Path(args.out_dir, "ckpt.pt").exists():
        sys.exit(f"There is no checkpoint in {Path(args.out_dir).absolute()}. The job ended before it saved one.")
    if not importlib.util.find_spec("tiktoken"):
        sys.modules["tiktoken"] = types.ModuleType("tiktoken")  # always imported, never used for a character model
    # One character at a time gains nothing from threads, and on a busy node they spin while they wait for each other.
    os.environ.setdefault("OMP_NUM_THREADS", "1")

    printed: list[str] = []
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as prompt, contextlib.redirect_stdout(io.StringIO()):
        prompt.write(args.prompt)
        prompt.flush()
        settings = {
            "out_dir": args.out_dir,
            "device": args.device,
            "start": f"FILE:{prompt.name}",
            "num_samples": 1,
            "max_new_tokens": args.length,
        }
        sys.argv = [
            "sample.py",
            *(f"--{name}=" + repr(value).replace("=", r"\x3d") for name, value in settings.items()),
        ]
        try:
            runpy.run_path("sample.py", {"print": lambda text="", *_, **__: printed.append(str(text))}, "__main__")
        except KeyError as error:
            if error.args[0] not in set(args.prompt):
                raise
            sys.exit(f"The model never saw the character {error.args[0]!r}. Give a prompt without it.")
    print(next(text for text in reversed(printed) if text.strip("-")))  # a line of hyphens follows each sample


if __name__ == "__main__":
    main()
