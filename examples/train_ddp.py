"""Train on any number of ranks, and go on from the last checkpoint on any other number.

torchrun --nproc-per-node 2 examples/train_ddp.py EPISODES CHECKPOINT
"""

import os
import sys

import torch
import torch.distributed as dist

import episodepipes as ep

url, checkpoint = sys.argv[1:]
dist.init_process_group("gloo")

episodes = ep.list_files(url, "**/*.npz") | ep.read_npz()
tensors = ep.batch(4) | ep.collate(["action", "reward"])
train = episodes | ep.split(0.25, part="train") | ep.segment(5) | ep.shuffle() | ep.shard() | tensors
valid = episodes | ep.split(0.25, part="valid") | ep.segment(5, pad="end") | ep.shard("pad") | tensors

model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
parts = {"model": model, "optimizer": optimizer, "data": train}
if os.path.exists(checkpoint):
    for name, state in torch.load(checkpoint).items():
        parts[name].load_state_dict(state)

while train.epoch < 2:
    for step, batch in enumerate(train, 1):
        optimizer.zero_grad()
        (model(batch["action"]) - batch["reward"]).square().mean().backward()
        optimizer.step()
        if step % 3 == 0 and dist.get_rank() == 0:  # the pipe's state is the same on all ranks
            torch.save({name: part.state_dict() for name, part in parts.items()}, f"{checkpoint}.tmp")
            os.replace(f"{checkpoint}.tmp", checkpoint)

totals = torch.zeros(2)
with torch.no_grad():
    for batch in valid:
        errors = (model(batch["action"]) - batch["reward"])[batch["mask"]]  # without the rows that only fill
        totals += torch.tensor([errors.square().sum(), len(errors)])
dist.all_reduce(totals)
if dist.get_rank() == 0:
    print(f"validation loss {totals[0] / totals[1]:.4f} on {totals[1]:.0f} steps")
dist.destroy_process_group()
