"""PyTorch Lightning with DDP: rank 0 saves one file after each epoch, and every worker loads it to resume."""

import argparse
import os

import lightning
import muster
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FEATURES, CLASSES = 32, 10


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(FEATURES, 64), nn.GELU(), nn.Linear(64, CLASSES))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)

    def training_step(self, batch):
        points, labels = batch
        loss = nn.functional.cross_entropy(self.layers(points), labels)
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def on_train_epoch_end(self):
        loss = self.trainer.callback_metrics["loss"]
        muster.log(f"epoch {self.current_epoch}: loss {loss:.3f}")
        muster.log_metrics({"loss": loss}, step=self.global_step)


def dataset():
    """Load your data here. This makes up a cloud of points for each class."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(CLASSES, (8192,), generator=generator)
    centres = torch.randn(CLASSES, FEATURES, generator=generator)
    return TensorDataset(centres[labels] + 2 * torch.randn(len(labels), FEATURES, generator=generator), labels)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=64, help="for each worker")
    parser.add_argument("--resume-from", help="a .ckpt file")
    args = parser.parse_args()

    lightning.seed_everything(0)
    on_gpus = muster.device().type == "cuda"
    # The launcher has already started the workers. Lightning must be told the same numbers.
    workers_per_node = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    trainer = lightning.Trainer(
        accelerator="cuda" if on_gpus else "cpu",
        strategy="ddp",
        devices=workers_per_node,
        num_nodes=muster.world_size() // workers_per_node,
        precision="bf16-mixed" if on_gpus else "32-true",
        max_epochs=args.epochs,
        # Keep the newest two. By default Lightning deletes the older one before the newer can be copied off the node.
        callbacks=[ModelCheckpoint(monitor="step", mode="max", save_top_k=2)],
        enable_progress_bar=False,
    )
    muster.log(f"world size {trainer.num_nodes * trainer.num_devices} on {trainer.strategy.root_device.type}")
    loader = DataLoader(dataset(), args.batch_size, shuffle=True, pin_memory=on_gpus)  # Lightning adds the sampler
    trainer.fit(Classifier(), loader, ckpt_path=args.resume_from)


if __name__ == "__main__":
    main()
    torch.distributed.destroy_process_group()
