"""Learn to predict the next latent from the last two. It has no encoder, and decodes no video.

python train_on_latents.py VIDEOS SIDECAR [STEPS], after encode_video.py
"""

import sys

import torch
from torch import nn

import episodepipes as ep

videos, side, steps = sys.argv[1], sys.argv[2], int(sys.argv[3]) if sys.argv[3:] else 500
starts = ep.open_dataset(videos, sidecar=side) | ep.segment(None, 4, margin=(0, 8))
fields = {"past": ep.Field("latent", [0, 4]), "next": ep.Field("latent", 8)}
batches = starts | ep.shuffle() | ep.repeat() | ep.batch(16) | ep.collate(fields) | ep.take(steps)

torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(8, 32, 3, padding=1), nn.GELU(), nn.Conv2d(32, 4, 3, padding=1))
optimizer, losses = torch.optim.Adam(model.parameters(), 3e-3), []
for batch in batches:
    loss = (model(batch["past"].flatten(1, 2).float()) - batch["next"]).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(f"The loss went from {losses[0]:.5f} to {losses[-1]:.5f}.")
