"""An epoch of shuffled 50-step windows of compressed npz from a store that takes 30 ms a request, batch 32."""

import itertools
import multiprocessing
import os
import tempfile
from functools import partial
from pathlib import Path

import fsspec
import numpy as np
import torch
from measure import rates, report

import episodepipes as ep
import servers
from episodepipes.testing.made_research import write_genrl

KEYS = ["observation", "action", "reward"]
EPISODES, STEPS, LENGTH, BATCH, DELAY = 48, 501, 50, 32, 0.03


def write(folder: Path) -> None:
    """With grain on the frames, so that a file is 3.8 MB, near one of GenRL's own."""
    write_genrl(folder, [STEPS] * EPISODES)
    rng = np.random.default_rng(0)
    grain = rng.integers(0, 8, (STEPS, 3, 64, 64), np.uint8) * (rng.random((STEPS, 3, 64, 64)) < 0.4)
    for path in folder.iterdir():
        arrays = dict(np.load(path))
        np.savez_compressed(path, **arrays | {"observation": arrays["observation"] ^ grain})


def use_empty_cache() -> None:
    """A new folder, since deleting the last one is no part of an epoch."""
    os.environ["EPISODEPIPES_CACHE"] = tempfile.mkdtemp(dir=os.path.dirname(os.environ["EPISODEPIPES_CACHE"]))


def epoch(url, options, cold: bool, **rank) -> int:
    """From nothing in memory: listing and opening are included."""
    if cold:
        use_empty_cache()
    episodes = ep.list_files(url, "*.npz", storage_options=options) | ep.read_npz()
    windows = episodes | ep.segment(LENGTH, stride=1) | ep.shuffle(lanes=16) | ep.shard(**rank)
    return sum(len(batch["reward"]) for batch in windows | ep.batch(BATCH) | ep.collate(KEYS, workers=2))


class EachSample(torch.utils.data.Dataset):
    def __init__(self, urls, options):
        self.urls, self.options = urls, options

    def __len__(self):
        return len(self.urls) * (STEPS - LENGTH + 1)

    def __getitem__(self, index):
        start, number = divmod(index, len(self.urls))
        with fsspec.open(self.urls[number], **self.options) as file, np.load(file) as episode:
            return {key: episode[key][start : start + LENGTH] for key in KEYS}


def each_sample(urls, options, workers: int) -> int:
    loader = torch.utils.data.DataLoader(EachSample(urls, options), 8, shuffle=True, num_workers=workers)
    return sum(len(batch["reward"]) for batch in itertools.islice(loader, 3 * workers))


def two_ranks(url, options, cold: bool) -> None:
    if cold:
        use_empty_cache()
    start = partial(multiprocessing.get_context("fork").Process, target=epoch, args=(url, options, False))
    ranks = [start(kwargs={"rank": rank, "world_size": 2}) for rank in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
        assert rank.exitcode == 0


def run(folder: Path) -> None:
    write(data := folder / "data")
    np.savez((large := folder / "large.npz"), image=np.zeros((501, 157, 157, 3), np.uint8), reward=np.zeros(501))
    size = sum(path.stat().st_size for path in data.iterdir())
    print(f"  {EPISODES} files of {size / EPISODES / 1e6:.1f} MB")
    for kind, arguments in (("s3", ()), ("http", (folder,))):
        with servers.Server(kind, *arguments) as server, servers.Proxy(server) as proxy:
            root, options = (
                (servers.upload(server, folder), servers.s3_options(proxy)) if kind == "s3" else (proxy.url, {})
            )
            url, urls = f"{root}/data", [f"{root}/data/{path.name}" for path in data.iterdir()]
            proxy.set(delay=DELAY)
            sides = {
                "local": partial(epoch, data, {}, False),
                f"{kind}, cold": partial(epoch, url, options, True),
                f"{kind}, warm": partial(epoch, url, options, False),
            }
            found = rates(sides, rounds=5)
            report(found, "local")
            loaders = {f"DataLoader, {n} workers": partial(each_sample, urls, options, n) for n in (2, 8)}
            report(rates(loaders | {f"{kind}, cold": sides[f"{kind}, cold"]}, rounds=1), "DataLoader, 8 workers")
            for cold in (True, False):
                proxy.set(delay=DELAY)
                two_ranks(url, options, cold)
                share = proxy.downloaded() / size
                print(f"  two ranks, {'cold' if cold else 'warm'}: {share:.3f} of the dataset downloaded")
            windows = ep.source([f"{root}/large.npz"]) | ep.read_npz(storage_options=options) | ep.segment(16)
            list(windows | ep.take(9, 10) | ep.batch(1) | ep.collate())
            print(
                f"  16 steps of a {large.stat().st_size / 1e6:.0f} MB npz: {proxy.downloaded() / 1e6:.2f} MB downloaded"
            )
