"""The model, data and options of the jobs in this folder. None of them knows that Muster runs it."""

import argparse
import hashlib
import os
import time

import torch
from torch import nn

VOCABULARY, WIDTH, CLASSES, BATCH_SIZE = 131072, 64, 10, 8
RANK, WORLD_SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def argument_parser():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--save-every", type=int, required=True)
    parser.add_argument("--step-seconds", type=float, default=0, help="a pause that stands for a GPU's work")
    return parser


class Model(nn.Module):
    """A classifier on a frozen embedding table of 32 MB, so that saves take a while and steps cost little."""

    def __init__(self, step_seconds, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.step_seconds = step_seconds
        self.embedding = nn.Embedding(VOCABULARY, WIDTH).requires_grad_(False)
        self.head = nn.Sequential(nn.Linear(WIDTH, 512), nn.GELU(), nn.Dropout(dropout), nn.Linear(512, CLASSES))

    def forward(self, tokens, labels):
        time.sleep(self.step_seconds)
        return {"loss": nn.functional.cross_entropy(self.head(self.embedding(tokens)), labels)}


def examples(count, seed=0):
    tokens = torch.randint(VOCABULARY, (count,), generator=torch.Generator().manual_seed(seed))
    return tokens, tokens % CLASSES


def batch(step):
    return examples(BATCH_SIZE, seed=step * WORLD_SIZE + RANK)


def print_weights(model):
    """Print a checksum of the weights that this worker holds."""
    digest = hashlib.sha256()
    for weights in model.state_dict().values():
        digest.update((weights.to_local() if hasattr(weights, "to_local") else weights).numpy().tobytes())
    print(f"final weights {digest.hexdigest()}")
