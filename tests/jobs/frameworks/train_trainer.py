"""Hugging Face's Trainer. It has dropout, so the final weights also depend on each rank's rng_state file."""

import torch
from common import BATCH_SIZE, Model, argument_parser, examples, print_weights
from transformers import Trainer, TrainerCallback, TrainingArguments


class PrintSteps(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        print(f"starting after {state.global_step} steps")

    def on_step_end(self, args, state, control, **_):
        print(f"step {state.global_step}")


def main():
    parser = argument_parser()
    parser.add_argument("--resume", action="store_true")
    args = parser.parse_args()
    settings = TrainingArguments(
        output_dir="out",
        max_steps=args.steps,
        save_steps=args.save_every,
        save_total_limit=2,
        logging_steps=5,
        learning_rate=1e-3,
        per_device_train_batch_size=BATCH_SIZE,
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
        use_cpu=True,
    )
    model = Model(args.step_seconds, dropout=0.1)
    dataset = [{"tokens": token, "labels": label} for token, label in zip(*examples(8192), strict=True)]
    Trainer(model, settings, train_dataset=dataset, callbacks=[PrintSteps]).train(resume_from_checkpoint=args.resume)
    print_weights(model)


if __name__ == "__main__":
    main()
    torch.distributed.destroy_process_group()
