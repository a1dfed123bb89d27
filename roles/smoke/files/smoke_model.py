"""Define the smoke model, which predicts the next character, and save and load its checkpoint."""

from __future__ import annotations

import os
import string
import sys
import warnings
from pathlib import Path
from typing import Any

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")  # nothing here uses it
    import torch

__all__ = ["CONTEXT", "encode", "generate", "load", "new_model", "save", "torch"]

ALPHABET = "\n " + string.ascii_letters + string.digits + string.punctuation
CONTEXT = 24
CHECKPOINT = "smoke.pt"
FORMAT_VERSION = 1


def new_model() -> torch.nn.Module:
    per_character, hidden = 16, 256
    return torch.nn.Sequential(
        torch.nn.Embedding(len(ALPHABET), per_character),
        torch.nn.Dropout1d(0.05),  # drops whole characters, so the model learns to recover from its mistakes
        torch.nn.Flatten(),
        torch.nn.Linear(CONTEXT * per_character, hidden),
        torch.nn.GELU(),
        torch.nn.Linear(hidden, hidden),
        torch.nn.GELU(),
        torch.nn.Linear(hidden, len(ALPHABET)),
    )


def encode(text: str) -> list[int]:
    """Characters outside the alphabet count as spaces."""
    return [ALPHABET.index(character if character in ALPHABET else " ") for character in text]


def generate(model: torch.nn.Module, prompt: str, length: int) -> str:
    """The prompt and `length` more characters, from a model on the CPU."""
    codes = encode("The wind was cold and the sea was grey.\n" + prompt)  # a whole context to begin with
    start = len(codes)
    model.eval()
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for __ in range(length):
            scores = model(torch.tensor([codes[-CONTEXT:]]))[0]
            codes.append(int(torch.multinomial(torch.softmax(scores / 0.5, 0), 1, generator=generator)))
    return prompt + "".join(ALPHABET[code] for code in codes[start:])


def save(folder: Path, state: dict[str, Any]) -> None:
    """Replace the checkpoint atomically, so that a kill leaves the previous one intact."""
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder.resolve().parent / f".{folder.name}.draft"  # outside, so that the folder holds only whole files
    torch.save({"format_version": FORMAT_VERSION, **state}, draft)
    os.replace(draft, folder / CHECKPOINT)


def load(folder: Path) -> dict[str, Any]:
    if not (folder / CHECKPOINT).exists():
        sys.exit(f"There is no checkpoint in {folder.absolute()}.")
    return torch.load(folder / CHECKPOINT, map_location="cpu", weights_only=True)
