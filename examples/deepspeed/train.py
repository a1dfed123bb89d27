"""DeepSpeed ZeRO-2: every worker holds the whole model, but only its share of the gradients and the optimizer."""

import argparse
import shutil
from pathlib import Path

import deepspeed
import muster
import torch
import torch.distributed as dist
from torch import nn

FEATURES, CLASSES = 32, 10
CENTRES = torch.randn(CLASSES, FEATURES, generator=torch.Generator().manual_seed(0))


def batch(step, size):
    """Load your data here. This draws points around each class's centre; the step and the rank decide which."""
    generator = torch.Generator().manual_seed(step * muster.world_size() + muster.rank())
    labels = torch.randint(CLASSES, (size,), generator=generator)
    return CENTRES[labels] + 2 * torch.randn(size, FEATURES, generator=generator), labels


def step_of(folder):
    return int(folder.name.removeprefix("global_step"))


@muster.once_per_node
def remove_old_saves(checkpoints, step):
    """Keep this step's save and the one before it. DeepSpeed itself deletes none."""
    older = sorted((folder for folder in checkpoints.glob("global_step*") if step_of(folder) < step), key=step_of)
    for folder in older[:-1]:
        shutil.rmtree(folder, ignore_errors=True)  # a node that shares the folder may be deleting it too


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-every", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=64, help="for each worker")
    parser.add_argument("--checkpoints", type=Path, default=Path("checkpoints"))
    parser.add_argument("--resume-from", type=Path, help="a folder such as checkpoints/global_step100")
    args = parser.parse_args()

    device = muster.init()  # DeepSpeed uses this process group, so its own launcher and hostfile are not needed
    muster.log(f"world size {dist.get_world_size()} on {device.type}")
    on_gpus = device.type == "cuda"
    if not on_gpus:
        # Otherwise DeepSpeed compiles a shared-memory all-reduce, which needs g++ and is only used within one node.
        deepspeed.ops.__compatible_ops__ = {}

    model = nn.Sequential(nn.Linear(FEATURES, 64), nn.GELU(), nn.Linear(64, CLASSES))
    config = {
        "train_micro_batch_size_per_gpu": args.batch_size,
        # Without torch_adam, DeepSpeed compiles its fused Adam, which needs nvcc on each node.
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "torch_adam": True}},
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 5_000_000},
        "bf16": {"enabled": on_gpus},
    }
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]

    if args.resume_from:
        loaded, __ = engine.load_checkpoint(args.resume_from.parent, tag=args.resume_from.name)
        if loaded is None:  # DeepSpeed would only warn, and train from zero
            raise FileNotFoundError(f"no DeepSpeed checkpoint in {args.resume_from}")
        muster.log(f"resumed from step {engine.global_steps}")

    done = engine.global_steps
    for step in range(done + 1, args.steps + 1):
        points, labels = batch(step, args.batch_size)
        scores = engine(points.to(device, torch.bfloat16 if on_gpus else torch.float32))
        loss = nn.functional.cross_entropy(scores.float(), labels.to(device))
        engine.backward(loss)
        engine.step()
        if step in (done + 1, args.steps) or step % 10 == 0:
            mean = loss.detach() / dist.get_world_size()
            dist.all_reduce(mean)
            muster.log(f"step {step}: loss {mean:.3f}")
            muster.log_metrics({"loss": mean}, step=step)
        if step == args.steps or step % args.save_every == 0:
            engine.save_checkpoint(args.checkpoints)  # on every worker, since each writes its own optimizer shard
            remove_old_saves(args.checkpoints, step)


if __name__ == "__main__":
    main()
    dist.destroy_process_group()  # after the model is gone, or freeing a gloo group can deadlock
