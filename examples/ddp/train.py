"""DistributedDataParallel, with a distributed sampler and mixed precision: every worker holds the whole model."""

import argparse
from pathlib import Path

import muster
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

DATA = Path("data/points.pt")
FEATURES, CLASSES = 32, 10


def save_whole(state, path):
    """A kill in mid-write leaves the earlier file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(state, path.with_suffix(".draft"))
    path.with_suffix(".draft").replace(path)


@muster.once_per_node(shared=True)
def prepare_data():
    """Download your data here. This makes up a cloud of points for each class."""
    if not DATA.exists():
        chance = torch.Generator().manual_seed(0)
        labels = torch.randint(CLASSES, (8192,), generator=chance)
        centres = torch.randn(CLASSES, FEATURES, generator=chance)
        save_whole((centres[labels] + 2 * torch.randn(len(labels), FEATURES, generator=chance), labels), DATA)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=64, help="for each worker")
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoints/last.pt"))
    parser.add_argument("--resume", action="store_true")
    args = parser.parse_args()

    device = muster.init()
    muster.log(f"world size {dist.get_world_size()} on {device.type}")
    prepare_data()
    dataset = TensorDataset(*torch.load(DATA))
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, args.batch_size, sampler=sampler, pin_memory=device.type == "cuda")

    model = nn.Sequential(nn.Linear(FEATURES, 64), nn.GELU(), nn.Linear(64, CLASSES)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    # GPUs before Ampere lack bfloat16, and float16 needs its gradients scaled.
    old_gpu = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    precision = torch.float16 if old_gpu else torch.bfloat16
    scaler = torch.amp.GradScaler(device.type, enabled=old_gpu)
    parts = {"model": model, "optimizer": optimizer, "scaler": scaler}

    done = 0
    if args.resume:
        state = torch.load(args.checkpoint, map_location="cpu")
        for name, part in parts.items():
            part.load_state_dict(state[name])
        done = state["epoch"]
        muster.log(f"resumed from epoch {done}")
    network = DistributedDataParallel(model)

    for epoch in range(done + 1, args.epochs + 1):
        sampler.set_epoch(epoch)  # or every epoch has the same order
        sums = torch.zeros(3, device=device)
        for points, labels in loader:
            points, labels = points.to(device, non_blocking=True), labels.to(device, non_blocking=True)
            with torch.autocast(device.type, precision):
                scores = network(points)
                loss = nn.functional.cross_entropy(scores, labels)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            sums[0] += loss.detach() * len(labels)
            sums[1] += (scores.argmax(1) == labels).sum()
            sums[2] += len(labels)

        dist.all_reduce(sums)  # each worker has seen only its share
        loss_sum, right, seen = sums.tolist()
        muster.log(f"epoch {epoch}: loss {loss_sum / seen:.3f} over {seen:.0f} points")
        muster.log_metrics({"loss": loss_sum / seen, "accuracy": right / seen}, step=epoch * len(loader))
        if muster.rank() == 0:
            save_whole({"epoch": epoch} | {name: part.state_dict() for name, part in parts.items()}, args.checkpoint)


if __name__ == "__main__":
    main()
    dist.destroy_process_group()  # after the model is gone, or freeing a gloo group can deadlock
