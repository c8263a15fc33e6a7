"""Train with Accelerate, whose checkpoints hold the pipe's state. It leaves a pipe as it is, so only shard() shards.

torchrun --nproc-per-node 2 examples/train_accelerate.py EPISODES FOLDER
"""

import os
import sys

import torch
from accelerate import Accelerator

import episodepipes as ep

url, folder = sys.argv[1:]
accelerator = Accelerator(cpu=not torch.cuda.is_available())

windows = ep.list_files(url, "**/*.npz") | ep.read_npz() | ep.segment(5) | ep.shuffle()
batches = windows | ep.shard() | ep.batch(4) | ep.collate(["action", "reward"]) | ep.prefetch(accelerator.device)

model = torch.nn.Linear(2, 1)
model, optimizer, batches = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), batches)
accelerator.register_for_checkpointing(batches)
if os.path.exists(folder):
    accelerator.load_state(folder, map_location="cpu")  # skip_first_batches is not needed

while batches.epoch < 2:
    for step, batch in enumerate(batches, 1):
        optimizer.zero_grad()
        accelerator.backward((model(batch["action"]) - batch["reward"]).square().mean())
        optimizer.step()
        if step % 3 == 0:
            accelerator.save_state(folder)
accelerator.end_training()
