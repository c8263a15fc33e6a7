"""Write small datasets, run each recipe on them, and save pictures of the batches."""

import shlex
import tempfile
import time
from pathlib import Path
from typing import Any

import episodepipes as ep
from episodepipes.cli.demo_data import write_diamond, write_genrl, write_gr1, write_minerl
from episodepipes.cli.result import Result, table
from episodepipes.core.episode import flattened
from episodepipes.recipes import diamond, dreamer, genrl, gr1, minerl

Batch = dict[str, Any]


def _run(name: str, batches: ep.Pipe[Batch], picture: Path) -> dict[str, Any]:
    """Go through one epoch, and draw its first batch."""
    time_first, began = name.startswith("dreamer"), time.perf_counter()
    count = sum(next(flattened(batch))[1].shape[time_first] for batch in batches)
    rate, first = count / (time.perf_counter() - began), batches.peek()
    ep.draw(first, time_first=time_first).save(picture)
    entries = {key: [str(value.dtype).removeprefix("torch."), list(value.shape)] for key, value in flattened(first)}
    return {"windows": count, "per_second": rate, "picture": str(picture), "entries": entries}


def _replayed(folder: Path) -> ep.Pipe[Batch]:
    replay = dreamer.ReplayBuffer(1000, (3, 64, 64), 2, seq_len=10, batch_size=10)
    for episode in ep.list_files(folder, "*.npz") | ep.read_npz() | ep.take(2):
        frames, actions = episode["observation"][:], episode["action"][:]
        for t in range(1, len(episode)):
            replay.add(frames[t - 1], actions[t], frames[t], 0.0, False)
    return replay.batches


def _yaw(tick: dict[str, Any]) -> Any:
    return tick["custom_action"]["cameraYaw"]


def demo(folder: Path) -> Result:
    """Run each recipe on made-up data, and save a picture of a batch of each."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (kept := folder / "episodes").exists():  # to try the other commands on
        write_genrl(kept, [141] * 8)
    with tempfile.TemporaryDirectory() as scratch:
        calvin, buffer, csgo, navigate = (Path(scratch, name) for name in ("calvin", "buffer", "csgo", "navigate"))
        write_gr1(calvin, [34, 16, 65, 12] * 3)
        write_genrl(buffer, [141] * 8)
        write_diamond(csgo, [40] * 4)
        write_minerl(navigate, [200] * 4)
        recipes = {
            "gr1.windows": gr1.windows(calvin, batch_size=19),
            "genrl.sequences": genrl.sequences(buffer, batch_size=48, length=10) | ep.take(200),
            "diamond.sample": diamond.sample(csgo / "low_res", batch_size=16, seq_length=10, full_res=csgo / "full_res")
            | ep.take(9),
            "minerl.sequences": minerl.sequences(
                navigate, batch_size=8, max_sequence_len=10, actionables={"yaw": _yaw}
            ),
            "dreamer.ReplayBuffer": _replayed(buffer) | ep.take(50),
        }
        runs = {name: _run(name, pipe, folder / f"{name.partition('.')[0]}.png") for name, pipe in recipes.items()}
        report = genrl.add_embeddings(buffer, ep.transforms.causal_windows(lambda clips: clips[:, -1, :, 0, 0]))
    lines = []
    for name, run in runs.items():
        lines.append(f"{name}: {run['windows']:,} windows, {run['per_second']:,.0f} a second; see {run['picture']}")
        lines += table(("", key, dtype, str(shape)) for key, (dtype, shape) in run["entries"].items())
    lines += [f"genrl.add_embeddings: {report}", f"Now try: episodepipes inspect {shlex.quote(str(kept))}"]
    return Result({"recipes": runs, "embedded": len(report.written), "episodes": str(kept)}, "\n".join(lines))
