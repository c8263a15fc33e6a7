"""Train with Lightning, whose checkpoints hold the pipe's state. It leaves a pipe as it is, so only shard() shards.

torchrun --nproc-per-node 2 examples/train_lightning.py EPISODES FOLDER
"""

import os
import sys
from pathlib import Path

import lightning
import torch

import episodepipes as ep


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch):
        return (self.layer(batch["action"]) - batch["reward"]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


url, folder = sys.argv[1:]
windows = ep.list_files(url, "**/*.npz") | ep.read_npz() | ep.segment(5) | ep.shuffle()
batches = windows | ep.shard() | ep.batch(4) | ep.collate(["action", "reward"])

saving = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step:06}", every_n_train_steps=3)
trainer = lightning.Trainer(
    max_epochs=2, devices=int(os.environ.get("LOCAL_WORLD_SIZE", "1")), callbacks=[saving], logger=False
)
trainer.fit(Model(), batches, ckpt_path=max(Path(folder).glob("*.ckpt"), default=None))
