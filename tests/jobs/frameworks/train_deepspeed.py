"""DeepSpeed ZeRO-2. Each rank resumes from the save that the file `latest` names, or starts from zero without it."""

import deepspeed
import torch
from common import BATCH_SIZE, Model, argument_parser, batch, print_weights


def main():
    args = argument_parser().parse_args()
    deepspeed.ops.__compatible_ops__ = {}  # do not compile the shared-memory all-reduce
    deepspeed.init_distributed("gloo")
    model = Model(args.step_seconds)
    config = {
        "train_micro_batch_size_per_gpu": BATCH_SIZE,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "torch_adam": True}},
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 100_000},
    }
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.head.parameters(), config=config)
    engine.load_checkpoint("out")
    print(f"starting after {engine.global_steps} steps")

    for step in range(engine.global_steps + 1, args.steps + 1):
        loss = engine(*batch(step))["loss"]
        engine.backward(loss)
        engine.step()
        print(f"step {step}: loss {loss:.4f}")
        if step % args.save_every == 0:
            engine.save_checkpoint("out")
    print_weights(model)


if __name__ == "__main__":
    main()
    torch.distributed.destroy_process_group()
