"""FSDP with torch.distributed.checkpoint. It resumes from the folder with the highest number, without checking it."""

from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from common import WORLD_SIZE, Model, argument_parser, batch, print_weights
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def main():
    parser = argument_parser()
    parser.add_argument("--async-save", action="store_true")
    args = parser.parse_args()
    model = Model(args.step_seconds)
    fully_shard(model.head, mesh=init_device_mesh("cpu", (WORLD_SIZE,)))
    optimizer = torch.optim.AdamW(model.head.parameters(), lr=1e-3)
    # async_save runs its collectives in a thread, so they need a group that training does not use.
    save_group = dist.new_group(backend="gloo")

    # This creates the optimizer's state with a step of learning rate 0, which Adam counts. A new run does the same as a
    # resumed one.
    state = state_of(model, optimizer)
    done = max((int(folder.name.removeprefix("step-")) for folder in Path("out").glob("step-*")), default=0)
    if done:
        dcp.load(state, checkpoint_id=f"out/step-{done}")
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    print(f"starting after {done} steps")

    pending = None
    for step in range(done + 1, args.steps + 1):
        loss = model(*batch(step))["loss"]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss:.4f}")
        if step % args.save_every == 0:
            if pending:
                pending.result()
            state, folder = state_of(model, optimizer), f"out/step-{step}"
            if args.async_save:
                pending = dcp.async_save(state, checkpoint_id=folder, process_group=save_group)
            else:
                dcp.save(state, checkpoint_id=folder)
    if pending:
        pending.result()
    print_weights(model)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.destroy_process_group()
