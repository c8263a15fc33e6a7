"""Write small datasets, run each recipe on them, and save a picture of the batches."""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torchvision.utils import save_image

import episodepipes as ep
from episodepipes.cli.demo_data import write_diamond, write_genrl, write_gr1, write_minerl
from episodepipes.recipes import diamond, dreamer, genrl, gr1, minerl

Batch = dict[str, Any]


def _show(title: str, batches: ep.Pipe[Batch], images: Callable[[Batch], torch.Tensor]) -> torch.Tensor:
    """Run one epoch, print what it gave, and return the bytes of four windows of its first batch at 64 by 64."""
    began = time.perf_counter()
    count = sum(len(next(_entries(batch))[1]) for batch in batches)
    print(f"{title}: {count:,} windows, {count / (time.perf_counter() - began):,.0f} a second")
    first = batches.peek()
    for key, value in _entries(first):
        print(f"  {key:<17}{str(value.dtype).removeprefix('torch.'):<9}{list(value.shape)}")
    return torch.from_numpy(ep.transforms.resize(64, 64)(images(first)[:4].flatten(0, 1).numpy()))


def _entries(batch: Batch, prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    for key, value in batch.items():
        yield from _entries(value, f"{key}/") if isinstance(value, dict) else [(prefix + key, value)]


def _replayed(folder: Path) -> ep.Pipe[Batch]:
    replay = dreamer.ReplayBuffer(1000, (3, 64, 64), 2, seq_len=10, batch_size=10)
    for episode in ep.list_files(folder, "*.npz") | ep.read_npz() | ep.take(2):
        frames, actions = episode["observation"][:], episode["action"][:]
        for t in range(1, len(episode)):
            replay.add(frames[t - 1], actions[t], frames[t], 0.0, False)
    return replay.batches


def _yaw(tick: dict[str, Any]) -> Any:
    return tick["custom_action"]["cameraYaw"]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the picture is saved")
    folder = parser.parse_args(arguments).folder
    with tempfile.TemporaryDirectory() as scratch:
        calvin, buffer, csgo, navigate = (Path(scratch, name) for name in ("calvin", "buffer", "csgo", "navigate"))
        write_gr1(calvin, [34, 16, 65, 12] * 3)
        write_genrl(buffer, [141] * 8)
        write_diamond(csgo, [40] * 4)
        write_minerl(navigate, [200] * 4)
        frames = [
            _show("gr1.windows", gr1.windows(calvin, batch_size=19), lambda batch: batch["rgb_static"]),
            _show(
                "genrl.sequences",
                genrl.sequences(buffer, batch_size=48, length=10) | ep.take(200),
                lambda batch: batch["observation"],
            ),
            _show(
                "diamond.sample",
                diamond.sample(csgo / "low_res", batch_size=16, seq_length=10, full_res=csgo / "full_res") | ep.take(9),
                lambda batch: ((batch["full_res"] + 1) * 127.5).round().byte(),
            ),
            _show(
                "minerl.sequences",
                minerl.sequences(navigate, batch_size=8, max_sequence_len=10, actionables={"yaw": _yaw}),
                lambda batch: batch["observation"]["pov"].movedim(-1, 2),
            ),
            _show("dreamer.ReplayBuffer", _replayed(buffer) | ep.take(50), lambda batch: batch["obs"].transpose(0, 1)),
        ]
        report = genrl.add_embeddings(buffer, ep.transforms.causal_windows(lambda clips: clips[:, -1, :, 0, 0]))
        print(f"genrl.add_embeddings: {report}")
    folder.mkdir(parents=True, exist_ok=True)
    save_image(torch.cat(frames) / 255, folder / "batch.png", nrow=10, pad_value=1.0)
    print(f"{folder / 'batch.png'}: four windows of each, one a row; plain black or grey frames are padding")


if __name__ == "__main__":
    main()
