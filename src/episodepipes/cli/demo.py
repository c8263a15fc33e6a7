"""Write small datasets, run each recipe on them, and save pictures of the batches."""

import shlex
import tempfile
import time
from pathlib import Path
from typing import Any

import episodepipes as ep
from episodepipes.cli.result import Result, table
from episodepipes.core.nesting import flattened
from episodepipes.recipes import diamond, dreamer, genrl, gr1, minerl
from episodepipes.testing.made_research import write_diamond, write_genrl, write_gr1, write_minerl

Batch = dict[str, Any]


def _run_epoch(name: str, batches: ep.Pipe[Batch], picture: Path) -> dict[str, Any]:
    """Go through one epoch, and draw its first batch."""
    time_first, began, count = name.startswith("dreamer"), time.perf_counter(), 0
    for batch in batches:
        _, entry = next(flattened(batch))
        count += entry.shape[1 if time_first else 0]
    rate, first = count / (time.perf_counter() - began), batches.peek()
    ep.draw(first, time_first=time_first).save(picture)
    entries = {key: [str(value.dtype).removeprefix("torch."), list(value.shape)] for key, value in flattened(first)}
    return {"windows": count, "per_second": rate, "picture": str(picture), "entries": entries}


def _make_dreamer(folder: Path) -> ep.Pipe[Batch]:
    write_genrl(folder, [141] * 2)
    replay = dreamer.ReplayBuffer(1000, (3, 64, 64), 2, seq_len=10, batch_size=10)
    for episode in ep.list_files(folder, "*.npz") | ep.read_npz():
        frames, actions = episode["observation"][:], episode["action"][:]
        for t in range(1, len(episode)):
            replay.add(frames[t - 1], actions[t], frames[t], 0.0, False)
    return replay.batches | ep.take(50)


def _read_yaw(tick: dict[str, Any]) -> Any:
    return tick["custom_action"]["cameraYaw"]


def _make_gr1(folder: Path) -> ep.Pipe[Batch]:
    write_gr1(folder, [34, 16, 65, 12] * 3)
    return gr1.windows(folder, batch_size=19)


def _make_genrl(folder: Path) -> ep.Pipe[Batch]:
    write_genrl(folder, [141] * 8)
    return genrl.sequences(folder, batch_size=48, length=10) | ep.take(200)


def _make_diamond(folder: Path) -> ep.Pipe[Batch]:
    write_diamond(folder, [40] * 4)
    return diamond.sample(folder / "low_res", batch_size=16, seq_length=10, full_res=folder / "full_res") | ep.take(9)


def _make_minerl(folder: Path) -> ep.Pipe[Batch]:
    write_minerl(folder, [200] * 4)
    return minerl.sequences(folder, batch_size=8, max_sequence_len=10, actionables={"yaw": _read_yaw})


_RECIPES = {
    "gr1.windows": _make_gr1,
    "genrl.sequences": _make_genrl,
    "diamond.sample": _make_diamond,
    "minerl.sequences": _make_minerl,
    "dreamer.ReplayBuffer": _make_dreamer,
}


def demo(folder: Path) -> Result:
    """Run each recipe on made-up data, and save a picture of a batch of each."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (kept := folder / "episodes").exists():  # to try the other commands on
        write_genrl(draft := folder / ".episodes.unfinished", [141] * 8)
        draft.rename(kept)
    runs, not_run = {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, made_up in _RECIPES.items():
            short = name.partition(".")[0]
            try:
                runs[name] = _run_epoch(name, made_up(Path(scratch, short)), folder / f"{short}.png")
            except ep.CodecError as error:
                not_run[name] = str(error)
        encoder = ep.transforms.causal_windows(lambda clips: clips[:, -1, :, 0, 0])
        report = genrl.add_embeddings(Path(scratch, "genrl"), encoder)
    lines = []
    for name, run in runs.items():
        lines.append(f"{name}: {run['windows']:,} windows, {run['per_second']:,.0f} a second; see {run['picture']}")
        lines += table(("", key, dtype, str(shape)) for key, (dtype, shape) in run["entries"].items())
    lines += [f"{name}: not run. {cause}" for name, cause in not_run.items()]
    lines += [f"genrl.add_embeddings: {report}", f"Now try: episodepipes inspect {shlex.quote(str(kept))}"]
    return Result({"recipes": runs, "not_run": not_run, "embedded": len(report.written), "episodes": str(kept)}, lines)
