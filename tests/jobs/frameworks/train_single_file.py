"""DDP that saves as nanoGPT does: rank 0 overwrites the only checkpoint in place, and every rank loads it."""

import os

import torch
import torch.distributed as dist
from common import RANK, Model, argument_parser, batch, print_weights
from torch.nn.parallel import DistributedDataParallel


def main():
    parser = argument_parser()
    parser.add_argument("--resume", action="store_true")
    args = parser.parse_args()
    model = Model(args.step_seconds)
    optimizer = torch.optim.AdamW(model.head.parameters(), lr=1e-3)
    os.makedirs("out", exist_ok=True)

    done = 0
    if args.resume:
        checkpoint = torch.load("out/ckpt.pt")
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        done = checkpoint["iter_num"]
    network = DistributedDataParallel(model)
    print(f"starting after {done} steps")

    for step in range(done + 1, args.steps + 1):
        loss = network(*batch(step))["loss"]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss:.4f}")
        if step % args.save_every == 0 and RANK == 0:
            checkpoint = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "iter_num": step}
            torch.save(checkpoint, "out/ckpt.pt")
    print_weights(model)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.destroy_process_group()
