"""Lightning with its default checkpoints: one file after each epoch, in a new version_N folder at each start.

An epoch is one save interval, because Lightning does not restore a DataLoader's position within an epoch.
"""

import lightning
import torch
from common import BATCH_SIZE, WORLD_SIZE, Model, argument_parser, examples, print_weights
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self, step_seconds):
        super().__init__()
        self.model = Model(step_seconds)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.model.head.parameters(), lr=1e-3)

    def training_step(self, batch):
        loss = self.model(*batch)["loss"]
        self.log("loss", loss)
        return loss

    def on_train_start(self):
        print(f"starting after {self.global_step} steps")

    def on_train_batch_end(self, outputs, batch, batch_idx):
        print(f"step {self.global_step}: loss {outputs['loss']:.4f}")


def main():
    parser = argument_parser()
    parser.add_argument("--ckpt-path")
    args = parser.parse_args()
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy="ddp",
        num_nodes=WORLD_SIZE,
        max_epochs=args.steps // args.save_every,
        default_root_dir="out",
        log_every_n_steps=1,
        enable_progress_bar=False,
    )
    dataset = TensorDataset(*examples(args.save_every * BATCH_SIZE * WORLD_SIZE))
    model = Classifier(args.step_seconds)
    trainer.fit(model, DataLoader(dataset, BATCH_SIZE, shuffle=True), ckpt_path=args.ckpt_path)
    print_weights(model)


if __name__ == "__main__":
    main()
    torch.distributed.destroy_process_group()
