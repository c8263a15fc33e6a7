"""Learn to predict the next frame, on the CPU in about a minute. Kill it and run it again: the weights end the same.

episodepipes demo && python train_world_model.py demo/episodes model.pt [STEPS]
"""

import os
import sys

import torch
from torch import nn

from episodepipes.recipes import genrl

url, checkpoint, steps = sys.argv[1], sys.argv[2], int(sys.argv[3]) if sys.argv[3:] else 1500
batches = genrl.sequences(url, batch_size=16, length=3, keys=["observation"])

torch.manual_seed(0)
model = nn.Sequential(
    *(nn.Conv2d(6, 32, 4, 2, 1), nn.ReLU(), nn.Conv2d(32, 32, 5, padding=2), nn.ReLU()),
    nn.ConvTranspose2d(32, 3, 4, 2, 1),
)
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
parts, losses = {"model": model, "optimizer": optimizer, "data": batches}, []
if os.path.exists(checkpoint):
    saved = torch.load(checkpoint)
    losses = saved.pop("losses")
    for name, state in saved.items():
        parts[name].load_state_dict(state)

for step, batch in zip(range(len(losses) + 1, steps + 1), batches, strict=False):
    frames = batch["observation"] / 255 - 0.5
    predicted = frames[:, 1] + model(frames[:, :2].flatten(1, 2))
    loss = (predicted - frames[:, 2]).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
    if step % 50 == 0 or step == steps:
        torch.save({"losses": losses} | {name: part.state_dict() for name, part in parts.items()}, f"{checkpoint}.tmp")
        os.replace(f"{checkpoint}.tmp", checkpoint)
        print(f"step {step}: loss {torch.tensor(losses[-50:]).mean():.5f}", flush=True)
