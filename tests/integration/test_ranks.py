"""The examples under a real torchrun, reading from a store."""

import json
import os
import shutil
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import episodepipes as ep
from episodepipes.testing.made_research import write_genrl

pytestmark = [pytest.mark.integration, pytest.mark.timeout(400)]
EXAMPLES = Path(__file__).parents[2] / "examples"

OBSERVED = """
    import json, os, runpy, signal, sys
    import torch.distributed as dist
    from episodepipes.chain.driver import Driver

    log, fatal, *sys.argv = sys.argv[1:]
    deliver, count = Driver.__next__, 0

    def observed(self):
        global count
        if (count := count + 1) == int(fatal):
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        batch = deliver(self)
        with open(f"{log}/{os.environ['RANK']}", "a") as file:
            print(json.dumps([self._cursor.epoch, batch["segment_id"].tolist()]), file=file)
        return batch

    Driver.__next__ = observed
    kept = runpy.run_path(sys.argv[0], run_name="__main__")  # until the end, as a script's tensors are
"""


def torchrun(folder, ranks, code, *arguments, **environment):
    (script := folder / "script.py").write_text(textwrap.dedent(code))
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *place, script, *arguments]
    environment |= {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(
        list(map(str, command)), cwd=folder, env=os.environ | environment, capture_output=True, text=True
    )


def observe(folder, ranks, example, *arguments, fatal=0, **environment):
    """Each rank's batches as (epoch, rows), and what was printed. All ranks are killed on asking for batch `fatal`."""
    shutil.rmtree(log := folder / "log", ignore_errors=True)
    log.mkdir()
    done = torchrun(folder, ranks, OBSERVED, log, fatal, EXAMPLES / example, *arguments, **environment)
    assert ("SIGKILL" in done.stderr) if fatal else done.returncode == 0, done.stderr[-3000:]
    seen = [list(map(json.loads, (log / str(rank)).read_text().splitlines())) for rank in range(ranks)]
    assert len(set(map(len, seen))) == 1
    return seen, done.stdout


def in_order(seen):
    """The ranks' rows as one stream of (epoch, episode, start)."""
    each = [[(epoch, *row) for epoch, rows in batches for row in rows] for batches in seen]
    return [row for rows in zip(*each, strict=True) for row in rows]


def uninterrupted(episodes):
    windows = episodes | ep.segment(5) | ep.shuffle()
    return [(epoch, window.episode.number, window.start) for epoch in range(2) for window in windows]


@pytest.fixture
def data(tmp_path):
    write_genrl(tmp_path / "data", [35] * 12)
    return tmp_path / "data"


def test_a_run_killed_on_two_ranks_goes_on_on_one_and_on_three(s3, data, tmp_path):
    url, store = s3.publish(data), {"AWS_ENDPOINT_URL": s3.proxy.url}
    episodes = ep.list_files(data) | ep.read_npz()
    expected = uninterrupted(episodes | ep.split(0.25, part="train"))
    held_out = [(0, w.episode.number, w.start) for w in episodes | ep.split(0.25, part="valid") | ep.segment(5)]
    before, _ = observe(tmp_path, 2, "train_ddp.py", url, "saved.pt", fatal=6, **store)
    assert in_order(before) == expected[:40]
    for ranks in (1, 3):
        shutil.copy(tmp_path / "saved.pt", tmp_path / "copy.pt")
        after, printed = observe(tmp_path, ranks, "train_ddp.py", url, "copy.pt", **store)
        rest, second = expected[24 : len(expected) // 2], expected[len(expected) // 2 :]
        trained = [row for rows in (rest, second) for row in rows[: len(rows) // ranks * ranks]]
        assert in_order(after) == trained + held_out + [(0, -1, -1)] * (-len(held_out) % ranks)
        assert f"on {5 * len(held_out)} steps" in printed
    assert len(held_out) % 3 and s3.proxy.downloaded() == sum(path.stat().st_size for path in data.iterdir())


@pytest.mark.parametrize("example", ["train_lightning.py", "train_accelerate.py"])
def test_a_trainer_shards_once_and_resumes_mid_epoch(data, tmp_path, example):
    expected = uninterrupted(ep.list_files(data) | ep.read_npz())
    assert in_order(observe(tmp_path, 2, example, data, "saved", fatal=6)[0]) == expected[:40]
    assert in_order(observe(tmp_path, 2, example, data, "saved")[0]) == expected[24:]


@pytest.mark.parametrize("saving", [{}, {"every_n_train_steps": 4}], ids=["after the epoch", "at its last batch"])
@pytest.mark.filterwarnings("ignore")
def test_lightning_loses_no_epoch_to_a_checkpoint_at_the_end_of_one(tmp_path, saving):
    import lightning
    import torch

    seen = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            seen.append((self.current_epoch, batch))
            return self.weight * 1

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    for epochs in (1, 3):
        callbacks = [lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, **saving)]
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, callbacks=callbacks, logger=False)
        trainer.fit(Model(), ep.source(range(4)) | ep.shuffle(), ckpt_path=next(tmp_path.glob("*.ckpt"), None))
    fresh = ep.source(range(4)) | ep.shuffle()
    assert seen == [(epoch, item) for epoch in range(3) for item in fresh]


@pytest.mark.parametrize("ranks", [2, 4])
def test_unequal_and_damaged_episodes_keep_ranks_in_step_and_an_unsharded_pipe_warns(tmp_path, ranks):
    for folder in ("sound", "damaged"):
        (tmp_path / folder).mkdir()
        for number, length in enumerate([5, 50, 500, 50]):
            np.savez_compressed(tmp_path / folder / f"{number}.npz", x=np.random.default_rng(0).random((length, 40)))
    (tmp_path / "damaged/1.npz").write_bytes(b"PK")
    body = bytearray((tmp_path / "damaged/3.npz").read_bytes())
    body[9000] ^= 1
    (tmp_path / "damaged/3.npz").write_bytes(body)
    code = """
        import json, torch, torch.distributed as dist, episodepipes as ep
        dist.init_process_group("gloo")
        found, kept = {}, []  # torch 2.7 hangs or aborts at the end if gloo's thread is the last to hold a tensor
        for folder in ("sound", "damaged"):
            windows = ep.list_files(folder) | ep.read_npz(max_errors=1) | ep.segment(5) | ep.shuffle()
            found[folder] = []
            for batch in windows | ep.shard("pad") | ep.batch(5) | ep.collate(max_errors=10):
                own = batch["segment_id"]
                dist.all_gather(rows := [torch.empty_like(own) for _ in range(dist.get_world_size())], own)
                kept += [own, *rows]
                found[folder] += [row for row in torch.cat(rows).tolist() if row[0] >= 0]
        own = windows | ep.shard(rank=0, world_size=1)
        for name, pipe in {"whole": windows, "node": windows.node(), "own": own}.items():
            try:
                next(iter(pipe))
                found[name] = 0
            except TypeError as error:
                found[name] = int("no shard()" in str(error))
        if dist.get_rank() == 0:
            print(json.dumps(found))
        dist.destroy_process_group()
    """
    done = torchrun(tmp_path, ranks, code)
    assert done.returncode == 0, done.stderr[-3000:]
    found = json.loads(done.stdout.splitlines()[-1])
    windows = [[number, start] for number, length in enumerate([5, 50, 500, 50]) for start in range(0, length, 5)]
    assert sorted(found["sound"]) == windows
    assert sorted(found["damaged"]) == [window for window in windows if window[0] in (0, 2)]
    assert (found["whole"], found["node"], found["own"]) == (1, 1, 0) and "no shard()" not in done.stderr
