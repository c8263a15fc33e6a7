"""Write small datasets, run each recipe on them, and save a picture of the batches."""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torchvision.utils import save_image

import episodepipes as ep
from episodepipes.cli.demo_data import write_genrl, write_gr1
from episodepipes.recipes import genrl, gr1


def _show(title: str, batches: ep.Pipe[dict[str, Any]], images: str) -> torch.Tensor:
    """Run one epoch, print what it gave, and return four windows of its first batch at 64 by 64."""
    began = time.perf_counter()
    count = sum(len(batch[images]) for batch in batches)
    print(f"{title}: {count:,} windows, {count / (time.perf_counter() - began):,.0f} a second")
    first = batches.peek()
    for key, value in first.items():
        print(f"  {key:<14}{str(value.dtype).removeprefix('torch.'):<9}{list(value.shape)}")
    return torch.from_numpy(ep.transforms.resize(64, 64)(first[images][:4].flatten(0, 1).numpy()))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the picture is saved")
    folder = parser.parse_args(arguments).folder
    with tempfile.TemporaryDirectory() as scratch:
        calvin, buffer = Path(scratch, "calvin_lmdb"), Path(scratch, "buffer")
        write_gr1(calvin, [34, 16, 65, 12] * 3)
        write_genrl(buffer, [141] * 8)
        frames = [
            _show("gr1.windows", gr1.windows(calvin, batch_size=19), "rgb_static"),
            _show("genrl.sequences", genrl.sequences(buffer, batch_size=48, length=10) | ep.take(200), "observation"),
        ]
    folder.mkdir(parents=True, exist_ok=True)
    save_image(torch.cat(frames) / 255, folder / "batch.png", nrow=10, pad_value=1.0)
    print(f"{folder / 'batch.png'}: four windows of each, one a row; black frames are padding")


if __name__ == "__main__":
    main()
