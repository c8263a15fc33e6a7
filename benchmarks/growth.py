"""Start-up, an epoch and memory at ten times the size, with a cache of 64 MiB; then a soak of a million windows."""

import multiprocessing
import pickle
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import av
import lmdb
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from contest import megabytes

import episodepipes as ep
from episodepipes.testing.made_research import write_genrl, write_mp4

CACHE = 64 * 2**20


def many_episodes(folder: Path, tenths: int) -> ep.Pipe:
    """Links to a few files, so that the disk need not hold them all."""
    for number in range(tenths * 10_000):
        if number % 10_000:
            (folder / f"{number}.npz").hardlink_to(folder / f"{number - 1}.npz")
        else:
            np.savez_compressed(folder / f"{number}.npz", state=np.ones((100, 16), np.float32), reward=np.ones(100))
    return ep.list_files(folder) | ep.read_npz()


def long_npz(folder: Path, tenths: int) -> ep.Pipe:
    steps = tenths * 100_000
    np.savez(folder / "0.npz", image=np.zeros((steps, 16, 16, 3), np.uint8), reward=np.ones(steps))
    return ep.list_files(folder) | ep.read_npz()


def long_video(folder: Path, tenths: int) -> ep.Pipe:
    """One group of frames, again and again, with a table beside it."""
    write_mp4(folder / "part.mov", np.zeros((250, 32, 32, 3), np.uint8))
    with av.open(str(folder / "part.mov")) as part, av.open(str(folder / "0.mp4"), "w") as whole:
        stream, span = whole.add_stream_from_template(part.streams.video[0]), part.streams.video[0].duration
        packets = [(bytes(p), p.pts, p.dts, p.is_keyframe, p.time_base) for p in part.demux() if p.size]
        for turn in range(tenths * 400):
            for data, pts, dts, is_keyframe, time_base in packets:
                packet = av.Packet(data)
                packet.pts, packet.dts, packet.duration = pts + turn * span, dts + turn * span, span // 250
                packet.stream, packet.is_keyframe, packet.time_base = stream, is_keyframe, time_base
                whole.mux(packet)
    pq.write_table(pa.table({"reward": np.ones(tenths * 100_000)}), folder / "0.parquet")
    return ep.list_files(folder, "*.mp4") | ep.read_video() | ep.join(".parquet", ep.read_table())


def long_lmdb(folder: Path, tenths: int) -> ep.Pipe:
    state = pickle.dumps(np.ones(16, np.float32))
    with lmdb.open(str(folder), map_size=2**31, lock=False) as database, database.begin(write=True) as writer:
        for step in range(tenths * 100_000):
            writer.put(b"state_%d" % step, state)
            writer.put(b"episode_%d" % step, pickle.dumps(step // 50))
    return ep.source([folder]) | ep.read_lmdb({"state": "state_{step}"}, episode_key="episode_{step}")


def costs(episodes: ep.Pipe) -> tuple[float, float, float]:
    windows = episodes | ep.segment(50) | ep.shuffle(lanes=16, span=250)
    batches = windows | ep.batch(32) | ep.collate(workers=2, cache_bytes=CACHE)
    own, began = psutil.Process(), time.perf_counter()
    most = idle = megabytes(own)
    count, started = len(batches), time.perf_counter()
    for number, _ in enumerate(batches):
        most = max(most, megabytes(own)) if number % (count // 10) == 0 else most
    return started - began, time.perf_counter() - started, most - idle


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(function, *arguments).result()


def soak(folder: Path, executor: str) -> None:
    """Over about 130 epochs. The cache holds half of the data, so blocks come and go."""
    windows = ep.open_dataset(folder) | ep.segment(4, 1) | ep.shuffle(lanes=4)
    batches = windows | ep.batch(64) | ep.collate(workers=2, executor=executor, cache_bytes=48 * 2**20)
    own, count, seen = psutil.Process(), 0, []
    while count < 1_000_000:
        for number, batch in enumerate(batches):
            count += len(batch["mask"])
            if number == 100:
                seen.append((megabytes(own), own.num_threads(), own.num_fds()))
    early, late = (np.median(part, 0).round() for part in (seen[5:25], seen[-20:]))
    pairs = zip(("MB", "threads", "descriptors"), early, late, strict=True)
    print(f"  soak on {executor}:", "; ".join(f"{a:.0f} to {b:.0f} {unit}" for unit, a, b in pairs), flush=True)


def run(folder: Path) -> None:
    for make in (many_episodes, long_npz, long_video, long_lmdb):
        found = []
        for tenths in (1, 10):
            (own := folder / f"{make.__name__}-{tenths}").mkdir()
            found.append(apart(costs, apart(make, own, tenths)))
        parts = zip(("start-up, s", "epoch, s", "MB added"), *found, strict=True)
        print(f"  {make.__name__:<15}", "; ".join(f"{n} {a:.2f} to {b:.2f} ({b / a:.1f}x)" for n, a, b in parts))
    write_genrl(folder / "soak", [501] * 16)
    for executor in ("threads", "processes"):
        apart(soak, folder / "soak", executor)
