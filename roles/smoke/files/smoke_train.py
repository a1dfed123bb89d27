"""Train a small character model: alone, under torchrun, or as one plain process per rank."""

from __future__ import annotations

import argparse
import os
import signal
import sys
import threading
from pathlib import Path

from smoke_corpus import corpus
from smoke_model import CONTEXT, encode, generate, load, new_model, save, torch

BATCH = 128  # for each rank


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=positive, default=600, help="the step at which training ends")
    parser.add_argument("--save-every", type=positive, default=300, help="steps between checkpoints")
    parser.add_argument("--print-every", type=positive, default=100, help="steps between lines of progress")
    parser.add_argument("--checkpoint-dir", type=Path, default=Path("checkpoints"))
    parser.add_argument("--resume", action="store_true", help="resume from the checkpoint, which every node must have")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args()


class World:
    """This job's process group. Without a launcher the world size is 1."""

    def __init__(self, kind: str) -> None:
        self.rank, self.size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0))
        self.distributed = "RANK" in os.environ
        self.backend = "nccl" if kind == "cuda" else "gloo"
        self.device = torch.device("cuda", self.local_rank) if kind == "cuda" else torch.device("cpu")
        if kind == "cuda":
            torch.cuda.set_device(self.device)
        if self.distributed:
            torch.distributed.init_process_group(self.backend, device_id=self.device if kind == "cuda" else None)

    def means(self, *values: float) -> list[float]:
        """Each value's mean over the ranks, the same for all of them."""
        sums = torch.tensor(values, dtype=torch.float64, device=self.device)
        if self.distributed:
            torch.distributed.all_reduce(sums)
        return (sums / self.size).tolist()

    def log(self, line: str) -> None:
        if self.rank == 0:
            print(line, flush=True)


def resume(folder: Path, world: World, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> int:
    state = load(folder)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    step = state["step"]
    (mean,) = world.means(step)
    if world.means(mean != step)[0]:
        sys.exit(f"The nodes hold different checkpoints: rank {world.rank} has that of step {step}.")
    if world.local_rank == 0:
        print(f"resumed from step {step}", flush=True)
    return step


def train(args: argparse.Namespace, world: World) -> None:
    torch.manual_seed(0)
    model = new_model().to(world.device)
    optimizer = torch.optim.AdamW(model.parameters())
    windows = torch.tensor(encode(corpus())).unfold(0, CONTEXT + 1, 1)
    backend = f" with {world.backend}" if world.distributed else ""
    world.log(f"world size {world.size} on {world.device.type}{backend}")
    start = resume(args.checkpoint_dir, world, model, optimizer) if args.resume else 0
    network = torch.nn.parallel.DistributedDataParallel(model) if world.distributed else model

    # Until here there is nothing to save, and SIGTERM must still end a rank that waits for a dead peer.
    stop_requested = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop_requested.set())

    for step in range(start + 1, args.steps + 1):
        # The step and the rank decide the batch, so a resumed run ends exactly where an uninterrupted one does.
        torch.manual_seed(step * world.size + world.rank)
        batch = windows[torch.randint(len(windows), (BATCH,))].to(world.device)
        optimizer.param_groups[0]["lr"] = max(4e-3 * 0.996**step, 1e-4)
        loss = torch.nn.functional.cross_entropy(network(batch[:, :-1]), batch[:, -1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        # Ranks get the signal at different moments, or not at all. They vote, so that all leave after the same step.
        mean_loss, stopping = world.means(loss.item(), stop_requested.is_set())
        if step in (start + 1, args.steps) or step % args.print_every == 0:
            world.log(f"step {step}: loss {mean_loss:.3f}")
        if world.rank == 0 and (stopping or step == args.steps or step % args.save_every == 0):
            state = {"step": step, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
            save(args.checkpoint_dir, state)
            world.log(f"saved step {step}")
        if stopping:
            world.log(f"stopped at step {step} on SIGTERM")
            return
    if world.rank == 0:
        world.log(generate(model.cpu(), "", 200).rpartition("\n")[0])


def main() -> None:
    args = arguments()
    torch.set_num_threads(1)  # the model is too small to gain from more, and ranks on one machine would compete
    world = World(args.device)
    train(args, world)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the work is saved, and Python drops its handlers as it exits
    if world.distributed:
        world.means(0)  # a barrier: a launcher may end the job when any rank exits, so wait for rank 0 to save
        torch.distributed.destroy_process_group()
        # A gloo thread that frees a tensor while Python shuts down aborts the process, so skip the shutdown.
        sys.stdout.flush()
        os._exit(0)


if __name__ == "__main__":
    main()
