"""FSDP with sharded checkpoints: each worker holds, and saves, only its share of the model and the optimizer."""

import argparse
import shutil
from pathlib import Path

import muster
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

VOCABULARY, LENGTH = 64, 16


class Model(nn.Module):
    def __init__(self, width, layers):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True, norm_first=True)
            for __ in range(layers)
        )
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], hidden.device, hidden.dtype)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(hidden)


def batch(step, size):
    """Load your data here. These rows count upwards; the step and the rank decide where they start."""
    chance = torch.Generator().manual_seed(step * muster.world_size() + muster.rank())
    return (torch.randint(VOCABULARY, (size, 1), generator=chance) + torch.arange(LENGTH + 1)) % VOCABULARY


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def step_of(folder):
    return int(folder.name.removeprefix("step-"))


@muster.once_per_node
def remove_old_saves(checkpoints, step):
    """Keep this step's save and the one before it, which is needed if a node is lost before the new one is copied."""
    older = sorted((folder for folder in checkpoints.glob("step-*") if step_of(folder) < step), key=step_of)
    for folder in older[:-1]:
        shutil.rmtree(folder, ignore_errors=True)  # a node that shares the folder may be deleting it too


def resume(checkpoints, model, optimizer):
    # The .metadata file is written last, so a save that was cut short has none.
    folder = max((file.parent for file in checkpoints.glob("step-*/.metadata")), key=step_of)
    state = state_of(model, optimizer)
    dcp.load(state, checkpoint_id=folder)  # also with another number of workers than saved it
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    muster.log(f"resumed from step {step_of(folder)}")
    return step_of(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-every", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=8, help="for each worker")
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--checkpoints", type=Path, default=Path("checkpoints"))
    parser.add_argument("--resume", action="store_true")
    args = parser.parse_args()

    device = muster.init()
    muster.log(f"world size {dist.get_world_size()} on {device.type}")
    torch.manual_seed(0)  # each worker keeps its share of the weights that it drew, so all must draw the same
    model = Model(args.width, args.layers)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    precision = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for part in [*model.blocks, model]:  # block by block, so that a worker never gathers the whole model
        fully_shard(part, mesh=mesh, mp_policy=precision)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    own = sum(weights.to_local().numel() for weights in model.parameters())
    muster.log(f"rank 0 holds {own} of {sum(weights.numel() for weights in model.parameters())} parameters")

    done = resume(args.checkpoints, model, optimizer) if args.resume else 0
    for step in range(done + 1, args.steps + 1):
        tokens = batch(step, args.batch_size).to(device)
        loss = nn.functional.cross_entropy(model(tokens[:, :-1]).float().flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in (done + 1, args.steps) or step % 10 == 0:
            mean = loss.detach() / dist.get_world_size()
            dist.all_reduce(mean)
            muster.log(f"step {step}: loss {mean:.3f}")
            muster.log_metrics({"loss": mean}, step=step)
        if step == args.steps or step % args.save_every == 0:
            dcp.save(state_of(model, optimizer), checkpoint_id=args.checkpoints / f"step-{step}")
            remove_old_saves(args.checkpoints, step)


if __name__ == "__main__":
    main()
    dist.destroy_process_group()  # after the model is gone, or freeing a gloo group can deadlock
