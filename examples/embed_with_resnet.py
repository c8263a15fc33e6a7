"""Add a clip embedding to each npz episode of a folder, with a pretrained ResNet. Needs `pip install timm`.

python examples/embed_with_resnet.py FOLDER
"""

import argparse
import sys

import numpy as np
import timm
import torch
from torch.nn import functional

from episodepipes.recipes import genrl
from episodepipes.transforms import causal_windows

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder")
parser.add_argument("--model", default="timm/resnet18.a1_in1k")
parser.add_argument("--size", type=int, default=224, help="to which frames are resized")
parser.add_argument("--overwrite", action="store_true", help="replace embeddings that are there already")
arguments = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
model = timm.create_model(f"hf_hub:{arguments.model}", pretrained=True, num_classes=0).to(device).eval()
mean, deviation = (torch.tensor(model.pretrained_cfg[name], device=device)[:, None, None] for name in ("mean", "std"))


def features(frames: np.ndarray) -> torch.Tensor:
    """uint8 [N, 3, H, W] to [N, 512]."""
    images = functional.interpolate(torch.tensor(frames, device=device) / 255, arguments.size, mode="bilinear")
    return model((images - mean) / deviation).cpu()


def encode(frames: np.ndarray) -> np.ndarray:
    """An image model sees each frame once, and its features are pooled. A video model would take the windows."""
    each = torch.cat([features(frames[first : first + 64]) for first in range(0, len(frames), 64)])
    return causal_windows(lambda clips: functional.normalize(torch.tensor(clips).mean(1)))(each.numpy())


report = genrl.add_embeddings(arguments.folder, encode, overwrite=arguments.overwrite)
print(report)
sys.exit(bool(report.failed or report.busy))
