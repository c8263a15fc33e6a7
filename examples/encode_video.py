"""Keep a latent for every four frames of some videos in a sidecar. Kill it and run it again: it goes on.

python encode_video.py VIDEOS SIDECAR, or with torchrun to share the work. train_on_latents.py reads the result.
"""

import os
import sys

import torch
from torch import nn

import episodepipes as ep

videos, side = sys.argv[1:]
rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"

torch.manual_seed(0)  # random weights stand in for a pretrained encoder's
model = nn.Sequential(nn.Conv3d(3, 16, 4, 4), nn.GELU(), nn.Conv3d(16, 4, (1, 2, 2), (1, 2, 2))).to(device)


def encode(frames: torch.Tensor) -> torch.Tensor:
    """uint8 [4n, 3, 32, 32] to bfloat16 [n, 4, 4, 4]."""
    return model(frames.transpose(0, 1) / 127.5 - 1).transpose(0, 1).bfloat16()


job = (
    ep.open_dataset(videos)
    | ep.shard(rank=rank, world_size=world_size)
    | ep.conform({"image": (3, 32, 32)})
    | ep.derive("latent", encode, "image", every=4, batch=64, device=device)
    | ep.sidecar(side, ["latent"], version="random-0")
)
print(job.run())
