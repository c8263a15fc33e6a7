"""Reading shuffled 16-step windows of latents from a sidecar; and the job that encodes video into one."""

import itertools
from functools import partial
from pathlib import Path

import av
import numpy as np
import torch
from measure import on_two_threads, rates, report

import episodepipes as ep
from episodepipes.testing.made_research import write_mp4

EPISODES, STEPS, LENGTH, BATCH = 64, 256, 16, 32
VIDEOS, FRAMES, CALL = 4, 640, 32


def reading(folder: Path, shape: tuple[int, ...], rounds: int) -> None:
    (data := folder / "data").mkdir(parents=True)
    latents = np.random.default_rng(0).random((STEPS, *shape), np.float32).astype(np.float16)
    for number in range(EPISODES):
        np.savez(data / f"{number}.npz", action=np.zeros(STEPS))
        np.save(folder / f"{number}.npy", latents)
    derived = ep.open_dataset(data) | ep.derive("latent", lambda _: latents, "action")
    (derived | ep.sidecar(folder / "side", ["latent"], version="1")).run()
    windows = ep.open_dataset(data, sidecar=folder / "side") | ep.segment(LENGTH, 2) | ep.shuffle() | ep.batch(BATCH)
    places = [[(window.episode.number, window.start) for window in batch] for batch in windows]
    maps = [np.load(folder / f"{number}.npy", mmap_mode="r") for number in range(EPISODES)]

    def mapped() -> int:
        stacks = (np.stack([maps[number][start : start + LENGTH] for number, start in batch]) for batch in places)
        return sum(len(torch.from_numpy(stack)) for stack in stacks)

    def ours(**options):
        batches = windows | ep.collate(["latent"], **options)
        return lambda: sum(len(batch["latent"]) for batch in batches)

    sides = {
        "np.load(mmap_mode='r')": mapped,
        "ours": ours(),
        "ours, if they do not fit the cache": ours(cache_bytes=EPISODES * latents.nbytes),
    }
    rates(sides, 1)
    print(f"Windows of float16 {list(shape)}")
    report(rates(sides, rounds), "np.load(mmap_mode='r')")


def encoding(folder: Path, rounds: int) -> None:
    (videos := folder / "videos").mkdir()
    scene = np.random.default_rng(0).integers(0, 256, (60, 80 + FRAMES, 3), np.uint8).repeat(4, 0).repeat(4, 1)
    write_mp4(videos / "0.mp4", frames := np.stack([scene[:, t : t + 320] for t in range(FRAMES)]))
    for number in range(1, VIDEOS):
        (videos / f"{number}.mp4").write_bytes((videos / "0.mp4").read_bytes())
    torch.set_num_threads(1)  # as a model on a GPU would leave a core to the decoder
    names = map(str, itertools.count())

    def decode(thread: int) -> None:
        for number in range(thread, VIDEOS, 2):
            with av.open(videos / f"{number}.mp4") as video:
                video.streams.video[0].thread_count = 1
                pictures = (frame.to_ndarray(format="rgb24") for frame in video.decode(video=0))
                while some := list(itertools.islice(pictures, CALL)):
                    np.stack(some)

    def encode(model, stride: int, some: torch.Tensor) -> torch.Tensor:
        return model(some[:, ::stride, ::stride].permute(0, 3, 1, 2).float())

    @torch.no_grad()
    def call(function) -> int:
        return sum(len(function(some)) for _ in range(VIDEOS) for some in torch.from_numpy(frames).split(CALL))

    def job(function) -> int:
        latents = ep.open_dataset(videos) | ep.derive("latent", function, "image", batch=CALL, device="cpu")
        return FRAMES * len((latents | ep.sidecar(folder / next(names), ["latent"], version="1")).run().written)

    layers = torch.nn.Conv2d(3, 32, 4, 4), torch.nn.Conv2d(32, 32, 3), torch.nn.Conv2d(32, 4, 2, 2)
    for title, function, slower in [
        ("light", partial(encode, torch.nn.Conv2d(3, 4, 2, 2), 16), "bare decoding, on two threads"),
        ("heavy", partial(encode, torch.nn.Sequential(*layers), 1), "the bare model"),
    ]:
        sides = {
            "bare decoding, on two threads": lambda: on_two_threads(decode) or VIDEOS * FRAMES,
            "the bare model": partial(call, function),
            "the job": partial(job, function),
        }
        print(f"Frames of 240x320 H.264, with a {title} model")
        report(rates(sides, rounds), slower)


def run(folder: Path, rounds: int = 5) -> None:
    reading(folder / "large", (4, 32, 32), rounds)
    reading(folder / "small", (512,), rounds)
    encoding(folder, rounds)
