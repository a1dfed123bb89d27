"""Hugging Face's Trainer, on a small language model. It takes every option of TrainingArguments."""

import sys

import muster
import torch
from transformers import (
    AutoModelForCausalLM,
    HfArgumentParser,
    LlamaConfig,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)


class ReportToMuster(TrainerCallback):
    """Shows what Trainer logs in `status` and in the record."""

    def on_log(self, args, state, control, logs, **_):
        numbers = {name: value for name, value in logs.items() if isinstance(value, int | float)}
        muster.log_metrics(numbers, step=state.global_step)


def sums():
    """Load your data here. These are lines such as `07+35=042`, with one token for each byte."""
    lines = [list(f"{a:02}+{b:02}={a + b:03}".encode()) for a in range(100) for b in range(100)]
    return [{"input_ids": line, "labels": line} for line in lines]


def main():
    parser = HfArgumentParser(TrainingArguments, description=__doc__)
    parser.add_argument("--resume", action="store_true", help="go on from the newest checkpoint in --output_dir")
    # Without --use_cpu, workers that have no GPU would each train alone.
    hardware = ["--bf16"] if muster.device().type == "cuda" else ["--use_cpu"]
    args, own = parser.parse_args_into_dataclasses([*hardware, *sys.argv[1:]])
    muster.log(f"world size {args.world_size} on {args.device.type}")

    set_seed(args.seed)
    shape = LlamaConfig(
        vocab_size=64, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4
    )
    model = AutoModelForCausalLM.from_config(shape)  # or from_pretrained(...)
    trainer = Trainer(model, args, train_dataset=sums(), callbacks=[ReportToMuster])
    trainer.train(resume_from_checkpoint=own.resume or args.resume_from_checkpoint)


if __name__ == "__main__":
    main()
    # Only now that the model is gone: were DDP the last to hold a gloo group, freeing it could deadlock.
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
