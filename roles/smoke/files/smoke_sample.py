"""Print text generated from the smoke model's checkpoint."""

from __future__ import annotations

import argparse
from pathlib import Path

from smoke_model import generate, load, new_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint-dir", type=Path, default=Path("checkpoints"))
    parser.add_argument("--prompt", default="")
    parser.add_argument("--length", type=int, default=300)
    args = parser.parse_args()
    model = new_model()
    model.load_state_dict(load(args.checkpoint_dir)["model"])
    print(generate(model, args.prompt, args.length))


if __name__ == "__main__":
    main()
