import json
import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import episodepipes as ep
import servers
from episodepipes.chain import indexing
from episodepipes.cli.main import main
from episodepipes.reading import mapped, provenance, sidecar_writer
from episodepipes.testing import check_column, made_formats, write_lerobot
from support import plain, resources

LENGTHS = (9, 14, 7)


def save(path, number, length, **more):
    values = np.arange(length) + 30 * number
    np.savez(path, image=np.uint8(values)[:, None, None, None] + np.zeros((8, 8, 3), "u1"), action=values, **more)


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    os.mkdir("data")
    for number, length in enumerate(LENGTHS):
        save(f"data/{number}.npz", number, length)


class Encoder:
    """Gives each frame's value, and notes the values of each call."""

    def __init__(self, every=1):
        self.calls, self.every = [], every

    def __call__(self, frames):
        self.calls.append(frames[:, 0, 0, 0].tolist())
        return frames[:: self.every, 0, 0, :2].astype("f4")

    def take_episodes(self):
        calls, self.calls = self.calls, []
        return sorted({call[0] // 30 for call in calls})


def job(function, episodes=None, side="side", version="1", **options):
    derived = (episodes or ep.open_dataset("data")) | ep.derive("latent", function, "image", **options)
    return derived | ep.sidecar(side, ["latent"], version=version)


def latents(episodes=None):
    return [one["latent"][:, 0].tolist() for one in episodes or ep.open_dataset("data", sidecar="side")]


def actions(episodes=None):
    return [one["action"][:].tolist() for one in episodes or ep.open_dataset("data")]


def packs(tmp_path, pattern="*.npy"):
    return sorted(tmp_path.glob(f"side/*/*/{pattern}"))


def test_latents_are_computed_once_and_serve_a_pipe_with_no_encoder(workers):
    before, pipe = resources(), job(encoder := Encoder())
    assert len(pipe.run().written) == 3 and encoder.take_episodes() == [0, 1, 2] and resources() <= before
    assert len(job(encoder).run().skipped) == 3 and latents(pipe) == latents() == actions() and not encoder.calls
    windows = ep.open_dataset("data", sidecar="side") | ep.segment(3, 1) | ep.shuffle() | ep.batch(5)
    for cache_bytes in (0, 10**6):
        with windows | ep.collate(["latent", "action"], cache_bytes=cache_bytes, **workers) as batches:
            assert all(batch["latent"][..., 1].equal(batch["action"].float()) for batch in batches)
    check_column(pipe.peek()["latent"])


def test_a_new_or_replaced_episode_costs_only_itself():
    job(encoder := Encoder()).run()
    encoder.take_episodes()
    status = os.stat("data/1.npz")
    save("data/1.npz", 4, 14)
    os.utime("data/1.npz", ns=(status.st_atime_ns, status.st_mtime_ns))
    save("data/3.npz", 3, 5)
    assert os.stat("data/1.npz").st_size == status.st_size
    first, replaced, _, new = ep.open_dataset("data", sidecar="side")
    assert first["latent"][8, 0] == 8 and replaced["action"][0] == 120
    with pytest.raises(ep.DataError, match=r"1\.npz: .* from other data"):
        replaced["latent"][0]
    with pytest.raises(ep.DataError, match=r"3\.npz: .* has nothing of this episode"):
        new["latent"][0]
    assert latents(job(encoder)) == actions() and encoder.take_episodes() == [3, 4]
    assert len(job(encoder).run().written) == 2 and encoder.take_episodes() == [3, 4] and latents() == actions()


def test_a_copy_is_read_once_to_check_it_and_no_more_after_a_job(tmp_path, monkeypatch):
    job(encoder := Encoder()).run()
    shutil.copytree(tmp_path, there := tmp_path.with_name(f"{tmp_path.name} copy"), copy_function=shutil.copy)
    monkeypatch.chdir(there)
    assert latents() == actions()
    assert len((ep.open_dataset("data") | ep.sidecar("side", ["latent"])).run().skipped) == 3
    monkeypatch.setattr(provenance, "_digest_file", None)
    assert latents() == latents(job(encoder)) == actions() and len(encoder.calls) == 3


def test_readers_get_the_version_that_was_run_last_unless_they_name_one():
    def negative(frames):
        return -Encoder()(frames)

    job(encoder := Encoder()).run()
    assert job(negative, version="2").peek()["latent"][5, 0] == -5 and latents()[0][5] == 5
    (job(negative, version="2") | ep.take(1)).run()
    stored = ep.open_dataset("data", sidecar="side")
    assert latents(stored[:1])[0][5] == -5
    with pytest.raises(ep.DataError, match=r'1\.npz: "latent" of version "2"'):
        latents(stored)
    for episodes in (ep.open_dataset("data"), stored):
        assert latents(episodes | ep.sidecar("side", ["latent"], version="1")) == actions()
        with pytest.raises(ep.DataError, match='as version "3"; its keys and versions are'):
            latents(episodes | ep.sidecar("side", ["latent"], version="3"))
    assert len(job(encoder).run().skipped) == 3 and latents() == actions()
    with pytest.raises(ValueError, match="version="):
        job(encoder, version=None).run()
    with pytest.raises(ValueError, match="version="):
        (ep.open_dataset("data") | ep.conform({"action": (2,)}) | ep.sidecar("side", ["action"])).run()
    with pytest.raises(ep.StorageError, match="is no sidecar"):
        ep.open_dataset("data", sidecar="absent").peek()


def test_other_inputs_under_one_version_are_computed_again():
    for key in ("image", "action", "image"):
        sums = ep.derive("latent", lambda x: x.reshape(len(x), -1).sum(1, keepdims=True), key)
        (ep.open_dataset("data") | sums | ep.sidecar("side", ["latent"], version="1")).run()
        assert latents()[0][1] == (192 if key == "image" else 1)


def test_a_trial_with_another_input_is_not_mixed_with_the_rows_before_it():
    job(Encoder()).run()
    trial = ep.open_dataset("data") | ep.take(1) | ep.derive("latent", lambda x: -np.float32([x, x]).T, "action")
    (trial | ep.sidecar("side", ["latent"], version="1")).run()
    with pytest.raises(ep.DataError, match=r"1\.npz: .* has nothing of this episode"):
        latents()
    assert len(job(Encoder()).run().skipped) == 3 and latents() == actions()


def test_merged_datasets_whose_inputs_have_other_names_are_served_together():
    os.mkdir("more")
    np.savez("more/0.npz", top=np.full((LENGTHS[0], 8, 8, 3), 7, "u1"), action=np.full(LENGTHS[0], 7))
    merged = ep.merge({"a": ep.open_dataset("data"), "b": ep.open_dataset("more") | ep.rename({"top": "image"})})
    for _ in range(2):
        job(Encoder(), merged).run()
        assert latents(merged | ep.sidecar("side", ["latent"])) == actions(merged)


@pytest.mark.parametrize("options", [{}, {"batch": 4, "every": 2}], ids=["whole", "batched"])
def test_a_changed_file_of_many_episodes_costs_only_those_that_differ(options):
    def write_demo(number, first):
        with h5py.File("demos.hdf5", "a") as file:
            file.pop(f"data/demo_{number}", None)
            values = np.uint8([30 * number + step for step in range(5)] + [30 * number + first] * 4)
            file[f"data/demo_{number}/image"] = values[:, None, None, None] + np.zeros((8, 8, 3), "u1")
            file[f"data/demo_{number}/actions"] = values

    def run():
        return len(job(encoder, ep.open_dataset("demos.hdf5"), **options).run().written), encoder.take_episodes()

    encoder = Encoder(every := options.get("every", 1))
    write_demo(0, 0), write_demo(1, 0)
    assert run() == (2, [0, 1])
    write_demo(1, 9), write_demo(2, 0)
    assert run() == (2, [1, 2]) and run() == (0, [])
    stored = ep.open_dataset("demos.hdf5", sidecar="side")
    assert [own[::every] for own in latents(stored)] == [one["actions"][::every].tolist() for one in stored]


CAMERA = "observation.images.top"


def keep_camera(url, function, **options):
    episodes = ep.open_dataset(url, **options) | ep.rename({CAMERA: "image"})
    return job(function, episodes).run(), latents(episodes | ep.derive("latent", Encoder(), "image"))


def test_latents_serve_without_their_videos_but_not_beside_other_videos_or_actions():
    write_lerobot(Path("robot"), [5, 6])
    write_lerobot(Path("other"), [5, 6], seed=1)
    _, wanted = keep_camera("robot", Encoder())
    shutil.copytree("robot", "copy", ignore=shutil.ignore_patterns("videos"))
    for url in ("robot", "copy"):
        for options in ({}, {"keys": ["observation.state"]}):
            assert latents(ep.open_dataset(url, sidecar="side", **options)) == wanted
        assert len((ep.open_dataset(url) | ep.select("action") | ep.sidecar("side", ["latent"])).run().skipped) == 2
    shutil.copytree("other/videos", "robot/videos", dirs_exist_ok=True)
    shutil.rmtree("other/videos")
    for url in ("robot", "other"):
        with pytest.raises(ep.DataError, match="from other data"):
            latents(ep.open_dataset(url, sidecar="side", keys=["action"]))
    _, newer = keep_camera("robot", Encoder())
    assert latents(ep.open_dataset("copy", sidecar="side")) == newer != wanted
    packs(Path())[-1].unlink()
    with pytest.raises(ep.DataError, match="is damaged"):
        latents(ep.open_dataset("copy", sidecar="side"))


@pytest.mark.integration
def test_a_lerobot_dataset_that_grows_keeps_its_latents():
    write_lerobot(Path("all"), [5, 6, 7, 8])
    for count in (2, 3):
        lossless = ep.write_lerobot("robot", overwrite=True, codec="h264", options={"crf": "0"})
        (ep.open_dataset("all") | ep.take(count) | lossless).run()
        report, wanted = keep_camera("robot", Encoder())
    assert len(report.skipped) == 2 and latents(ep.open_dataset("robot", sidecar="side")) == wanted


def test_a_task_that_was_reworded_is_another_source():
    write_lerobot(Path("robot"), [5])
    sizes = ep.derive("latent", lambda texts: [[len(text)] for text in texts], "task")
    (ep.open_dataset("robot") | sizes | ep.sidecar("side", ["latent"], version="1")).run()
    assert latents(ep.open_dataset("robot", sidecar="side")) == latents(ep.open_dataset("robot") | sizes)
    table = pq.read_table(path := "robot/meta/tasks.parquet")
    (place,) = (place for place, field in enumerate(table.schema) if field.name != "task_index")
    texts = pa.array([f"{text}!" for text in table[place].to_pylist()], table.schema[place].type)
    pq.write_table(table.set_column(place, table.schema[place], texts), path)
    with pytest.raises(ep.DataError, match="from other data"):
        latents(ep.open_dataset("robot", sidecar="side"))


def test_cameras_that_change_places_are_other_sources_and_absent_ones_are_not():
    def difference():
        derived = ep.open_dataset("lab") | ep.derive("latent", lambda a, b: (a - b)[:, 0, 0], ["front", "wrist"])
        return derived | ep.sidecar("side", ["latent"], version="1")

    for camera, value in (("front", 9), ("wrist", 2)):
        os.makedirs(f"lab/a/{camera}")
        for step in range(6):
            Image.new("RGB", (8, 8), (value,) * 3).save(f"lab/a/{camera}/{step}.png")
    np.savez("lab/a/states.npz", action=np.zeros((6, 2)))
    difference().run()
    with pytest.raises(ep.DataError, match='keep "front", "wrist" until after the sidecar'):
        latents(ep.open_dataset("lab") | ep.select("action") | ep.sidecar("side", ["latent"]))
    shutil.copytree("lab", "copy", ignore=shutil.ignore_patterns("*.png"))
    assert latents(ep.open_dataset("copy", layout="folder", episodes="*", sidecar="side")) == [[7] * 6]
    for old, new in (("front", "spare"), ("wrist", "front"), ("spare", "wrist")):
        os.rename(f"lab/a/{old}", f"lab/a/{new}")
    with pytest.raises(ep.DataError, match="from other data"):
        latents(ep.open_dataset("lab", sidecar="side"))
    assert latents(difference()) == [[249] * 6]


@pytest.mark.parametrize("pattern", ["*.npy", "*.pieces", "index.safetensors"])
@pytest.mark.parametrize("damage", ["flip", "cut", "remove"])
def test_damage_is_never_served_and_a_job_mends_it(tmp_path, pattern, damage):
    job(encoder := Encoder()).run()
    for path in packs(tmp_path, pattern):
        whole = path.read_bytes()
        path.write_bytes(whole[:140] if damage == "cut" else whole[:140] + bytes([whole[140] ^ 1]) + whole[141:])
        if damage == "remove":
            path.unlink()
    if pattern != "index.safetensors":
        with pytest.raises(ep.DataError, match=r'\.npz: "latent"'):
            latents()
    assert latents(job(encoder)) == actions()
    job(encoder).run()
    assert latents() == actions()


@pytest.mark.filterwarnings("ignore:The same episodes are being decoded")
@pytest.mark.parametrize("every", [1, 4])
def test_rows_that_are_taken_from_mapped_packs_are_checked_and_padded(every, tmp_path, monkeypatch):
    def read(episodes):
        windows = episodes | trim(1, 14) | ep.segment(5, 1, pad="both") | ep.shuffle() | ep.batch(7)
        return plain(windows | ep.collate(["latent"], cache_bytes=4000, workers=0))

    def widen(frames):
        return Encoder(every)(frames).repeat(50, 1)

    monkeypatch.setattr(sidecar_writer, "_MOST_PIECES", 2)
    monkeypatch.setattr(mapped, "_STRETCH", 1200)
    wanted, taken, take = read(pipe := job(widen, every=every, batch=4)), [], mapped.Mapped.take_rows
    monkeypatch.setattr(mapped.Mapped, "take_rows", lambda *arguments: taken.append(take(*arguments)))
    pipe.run()
    assert read(ep.open_dataset("data", sidecar="side")) == wanted and len(taken) >= 1
    for path in packs(tmp_path):
        path.write_bytes((whole := path.read_bytes())[:140] + bytes([whole[140] ^ 1]) + whole[141:])
    assert read(job(widen, every=every, batch=4)) == wanted
    with pytest.raises(ep.DataError, match="is damaged at step"):
        read(ep.open_dataset("data", sidecar="side"))


def test_a_damaged_or_newer_manifest_is_refused(tmp_path):
    job(Encoder()).run()
    (path,) = packs(tmp_path, "manifest.json")
    path.write_text(path.read_text().replace('"every": 1', '"every": 3'))
    with pytest.raises(ep.DataError, match=r"manifest\.json: is damaged"):
        latents()
    (tmp_path / "side/manifest.json").write_text('{"episodepipes_sidecar": 2}')
    with pytest.raises(ep.DataError, match="upgrade episodepipes"):
        latents()


def trim(start, stop):
    return ep.map(lambda episode: episode[start:stop])


def test_trimmed_episodes_get_their_own_rows():
    job(encoder := Encoder(), ep.open_dataset("data") | trim(2, 7)).run()
    for start, stop in [(2, 7), (3, 5)]:
        wanted = actions(ep.open_dataset("data") | trim(start, stop))
        assert latents(ep.open_dataset("data", sidecar="side") | trim(start, stop)) == wanted
        assert latents(ep.open_dataset("data") | trim(start, stop) | ep.sidecar("side", ["latent"])) == wanted
    with pytest.raises(ep.DataError, match=r"0\.npz: .* is missing at step 0"):
        latents()
    assert len(job(encoder, ep.open_dataset("data") | trim(1, 6)).run().written) == 3


@pytest.mark.parametrize(
    "stage", [ep.subsample(2, offset=0), ep.map(lambda one: one[np.arange(len(one)) != 2])], ids=["rate", "mask"]
)
@pytest.mark.parametrize("late", [False, True])
def test_rows_of_some_steps_never_pass_for_those_of_the_first(stage, late):
    derive, episodes = ep.derive("latent", Encoder(), "image"), ep.open_dataset("data") | ep.select("image")
    (episodes | (derive | stage if late else stage | derive) | ep.sidecar("side", ["latent"], version="1")).run()
    served = episodes | stage | ep.sidecar("side", ["latent"])
    assert latents(served) == [one["image"][:, 0, 0, 0].tolist() for one in served]
    with pytest.raises(ep.DataError, match="other steps"):
        latents(episodes | trim(0, len(served.peek())) | ep.sidecar("side", ["latent"]))


def test_merged_datasets_with_equal_names_and_sizes_stay_apart():
    os.mkdir("more")
    save("more/0.npz", 5, LENGTHS[0])
    merged = ep.merge({"a": ep.open_dataset("data"), "b": ep.open_dataset("more")})
    job(Encoder(), merged).run()
    assert latents(merged | ep.sidecar("side", ["latent"])) == actions(merged)
    assert latents(ep.open_dataset("more", sidecar="side")) == actions(ep.open_dataset("more"))


def test_episodes_in_memory_and_their_meta_are_known_by_their_values():
    def scaled(x, gain):
        episode = ep.Episode.from_arrays({"x": np.float32([[x], [2]])}, meta={"gain": gain})
        derived = ep.source([episode]) | ep.derive("latent", np.multiply, ["x", "gain"])
        return derived | ep.sidecar("side", ["latent"], version="1")

    for x, gain in [(1, 2), (3, 2), (1, 5)]:
        assert scaled(x, gain).run().written and scaled(x, gain).run().skipped
        assert latents(scaled(x, gain)) == [[x * gain, 2 * gain]]


def test_an_empty_episode_and_a_final_row_come_back():
    arrays = [{"seen": np.arange(length + 1), "action": np.arange(length)} for length in (0, 4)]
    episodes = ep.source([ep.Episode.from_arrays(one, length_from="action") for one in arrays])
    derived = episodes | ep.derive("a", np.negative, "action") | ep.derive("s", lambda x: x[::2], "seen", every=2)
    (derived | ep.sidecar("side", ["a", "s"], version="1")).run()
    found = [(one["a"][:].tolist(), one["s"][:].tolist()) for one in episodes | ep.sidecar("side", ["a", "s"])]
    assert found == [([], [0]), ([0, -1, -2, -3], [0, 0, 2, 2, 4])]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("batch", [None, 5, 9])
def test_a_row_for_every_four_steps_stands_at_the_first_or_causally_at_the_last(batch, causal, tmp_path):
    pipe = job(encoder := Encoder(4), every=4, batch=batch, causal=causal)
    wanted = [[own[step - step % 4] for step in range(len(own))] for own in actions()]
    assert latents(pipe) == wanted and pipe.run().written and latents() == wanted
    assert all(len(call) % 4 == causal and len(call) <= (batch or 16) for call in encoder.calls)
    assert sum(len(np.load(path)) for path in packs(tmp_path)) == 3 + 4 + 2
    late = ep.open_dataset("data") | trim(3, 7) | ep.sidecar("side", ["latent"])
    assert latents(late) == [own[3:7] for own in wanted]


def test_a_function_that_gives_other_rows_fails_only_its_episodes():
    with pytest.raises(ep.JobError, match=r"every=k") as caught:
        job(lambda frames: Encoder(1 + (len(frames) == 14))(frames)).run()
    assert len(caught.value.report.written) == 2 and latents(ep.open_dataset("data", sidecar="side")[2:])


def test_a_device_gets_tensors_and_a_reused_output_is_copied():
    room, weight = torch.zeros(4, 1), torch.ones(1, requires_grad=True)

    def encode(frames):
        assert not torch.is_grad_enabled()
        return torch.mul(frames[:, 0, 0, :1], weight, out=room[: len(frames)])

    job(encode, batch=4, device="cpu").run()
    assert latents() == actions()


def test_bfloat16_comes_back(tmp_path):
    pytest.importorskip("ml_dtypes")
    job(lambda frames: torch.from_numpy(Encoder()(frames)).bfloat16()).run()
    assert np.load(packs(tmp_path)[0]).itemsize == 2
    stored = ep.open_dataset("data", sidecar="side")
    for compress in (True, False):
        (stored | ep.write_npz(f"{compress}", compress=compress)).run()
        assert len((stored | ep.write_npz(f"{compress}")).run().skipped) == 3
    (ep.open_dataset("True") | ep.write_npz("again")).run()
    assert np.load("again/1.npz")["latent"][:, 0].tolist() == actions()[1]
    for episodes in (stored, stored | ep.cache(["latent"]), *map(ep.open_dataset, ("False", "again"))):
        workers = {"workers": 1, "executor": "processes"} if episodes is stored else {}
        with episodes | ep.segment(4) | ep.batch(9) | ep.collate(["latent", "action"], **workers) as batches:
            (batch,) = batches
        assert batch["latent"].dtype == torch.bfloat16 and batch["latent"][..., 0].long().equal(batch["action"])
    (stored | ep.select("latent", "action") | ep.write_lerobot("lerobot", fps=10, task="go")).run()
    assert latents(ep.open_dataset("lerobot")) == actions()
    assert np.allclose(ep.stats(stored, ["latent"])["latent"].mean, np.concatenate(actions()).mean())


@pytest.mark.parametrize("codec", [None, "jpeg", "zstd"])
def test_small_frames_take_the_place_of_the_large_ones(codec, tmp_path):
    def small(side):
        resized = ep.open_dataset("data") | ep.conform({"image": (3, side, side)})
        return resized | ep.sidecar("side", ["image"], codec=codec)

    for side in (6, 4):
        wanted = [one["image"][:] for one in small(side)]
        assert len(small(side).run().written) == 3
        for one, frames in zip(ep.open_dataset("data", sidecar="side"), wanted, strict=True):
            assert np.array_equal(one["image"][:], frames) and one.meaning("image").channels == "first"
    if codec:
        pack = pytest.importorskip("safetensors.numpy").load_file(packs(tmp_path, "0*.safetensors")[0])
        assert pack["bounds"][-1] == len(pack["data"])


def test_a_key_that_is_made_from_a_kept_one_goes_with_its_version():
    for version, sign in (("1", 1), ("2", -1)):
        job(lambda frames, sign=sign: sign * Encoder(4)(frames), version=version, every=4).run()
        twice = ep.open_dataset("data", sidecar="side") | ep.derive("twice", lambda x: 2 * x, "latent")
        assert (twice | ep.sidecar("side", ["twice"], version="1")).run().written
        assert ep.open_dataset("data", sidecar="side").peek()["twice"][5, 0] == 8 * sign


def test_a_kept_index_keeps_its_texts():
    write_lerobot(Path("robot"), [5])
    (ep.open_dataset("robot") | ep.sidecar("side", ["task_index"])).run()
    texts = ep.open_dataset("robot", sidecar="side").peek().meaning("task_index").texts
    assert texts and texts == ep.open_dataset("robot").peek().meaning("task_index").texts


def test_stale_steps_stay_stale():
    times = np.arange(9) * 10**8
    streams = [
        ep.extending.Timed("a", times, {"action": ep.Episode.from_arrays({"x": np.arange(9.0)})["x"]}),
        ep.extending.Timed("b", times[3:], {"image": ep.open_dataset("data").peek()[3:]["image"]}),
    ]
    episodes = ep.source([ep.extending.timed_episode(streams, "a", location="bag")])
    job(Encoder(), episodes, batch=2).run()
    assert (episodes | ep.sidecar("side", ["latent"])).peek().fresh("latent").tolist() == [False] * 3 + [True] * 6


@pytest.mark.parametrize("first", [False, True])
def test_ranks_share_a_job_and_leave_no_episode_out(first):
    def run(rank):
        share, episodes = ep.shard(rank=rank, world_size=2), ep.open_dataset("data")
        return (job(encoder, episodes | share) if first else job(encoder) | share).run()

    encoder = Encoder()
    with ThreadPoolExecutor() as threads:
        assert [len(report.written) for report in threads.map(run, range(2))] == [2, 1]
    assert len(encoder.calls) == 3 and latents() == actions()


def test_jobs_that_race_for_the_same_episodes_all_end_well():
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda batch: job(Encoder(), batch=batch).run(), (2, 3, 5, None)))
    assert latents() == actions() and len(job(Encoder()).run().skipped) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.parametrize("renames", range(9))
def test_a_kill_before_any_rename_leaves_what_the_next_job_goes_on_from(renames, tmp_path, monkeypatch):
    monkeypatch.setattr(sidecar_writer, "_MOST_PIECES", 1)
    if not (child := os.fork()):
        left, replace = iter(range(renames, -1, -1)), os.replace
        os.replace = lambda *names: (
            replace(*names) if "side" not in names[1].split(os.sep) or next(left) else os.kill(os.getpid(), 9)
        )
        try:
            job(Encoder(), batch=5).run()
        finally:
            os._exit(0)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    job(encoder := Encoder(), batch=5).run()
    assert latents() == actions() and len(encoder.calls) == 7 - max(renames - 3, 0) // 2
    assert not packs(tmp_path, ".*.tmp")


def test_a_read_only_sidecar_serves_and_refuses_only_new_work(tmp_path, monkeypatch):
    job(encoder := Encoder()).run()
    os.utime("data/0.npz", (1, 1))

    def refuse(path):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr("episodepipes.storage.writing.replacing", refuse)
    assert len(job(encoder).run().skipped) == 3 and latents() == actions()
    save("data/3.npz", 3, 5)
    assert latents(job(encoder)) == actions()
    with pytest.raises(ep.StorageError, match="cannot be written: Permission denied"):
        job(encoder).run()


def test_many_episodes_make_few_files_that_open_without_the_library(tmp_path, monkeypatch):
    load_file = pytest.importorskip("safetensors.numpy").load_file
    monkeypatch.setattr(sidecar_writer, "_LEAST_WAIT", 99)
    many = [ep.Episode.from_arrays({"image": np.full((2, 1, 1, 3), n)}, id=str(n)) for n in range(200)]
    job(Encoder(), ep.source(many)).run()
    (table,) = packs(tmp_path, "*.pieces")
    pieces = list(map(json.loads, load_file(table)["pieces.data"].tobytes().split(b"\0")[:-1]))
    assert len(pieces) == 200 and len(packs(tmp_path, "*")) == 4
    assert all(np.load(table.parent / one["pack"])[one["at"], 0] == int(one["episode"]) for one in pieces)


@pytest.mark.integration
def test_data_and_sidecar_on_s3_and_a_download_of_both(s3, tmp_path):
    url = s3.publish(tmp_path / "data")
    side, options = f"{url.rstrip('/')}-side", {"storage_options": s3.options}
    (remote := fsspec.filesystem("s3", **servers.s3_options(s3.server))).makedirs(side, exist_ok=True)
    derived = ep.open_dataset(url, **options) | ep.derive("latent", encoder := Encoder(), "image")
    kept = derived | ep.sidecar(side, ["latent"], version="1", **options)
    assert len(kept.run().written) == len(kept.run().skipped) == len(encoder.calls) == 3
    windows = ep.open_dataset(url, sidecar=side, **options) | ep.segment(3) | ep.batch(4) | ep.collate(cache_bytes=0)
    assert all(batch["latent"][..., 0].equal(batch["action"].float()) for batch in windows)
    remote.invalidate_cache()
    remote.get(f"{side}/", "side", recursive=True)
    assert latents() == actions()
    save("data/1.npz", 4, 14)
    s3.replace(url, tmp_path / "data/1.npz")
    with pytest.raises(ep.DataError, match=r"1\.npz: .* from other data"):
        latents(ep.open_dataset(url, sidecar=side, **options))


def write_demos(path, number):
    with h5py.File(path, "w") as file:
        for demo in range(2):
            file[f"data/demo_{demo}/actions"] = np.full((3 + demo, 2), number, "f4")


WRITERS = {
    "npz": lambda number: save(f"many/{number}.npz", 0, 3 + number % 3),
    "hdf5": lambda number: write_demos(f"many/{number}.hdf5", number),
    "tar": lambda number: made_formats.write_tar(Path(f"many/{number}.tar"), [3, 2 + number % 3], size=16),
}


@pytest.mark.integration
@pytest.mark.parametrize("kind", WRITERS)
def test_the_index_spares_another_machine_the_files_that_it_does_not_read(kind, tmp_path, monkeypatch, capsys):
    def find_opened(work):
        monkeypatch.setenv("EPISODEPIPES_CACHE", str(tmp_path / f"cache {len(os.listdir())}"))
        opened.clear()
        return work(), set(opened)

    def list_windows(**options):
        windows = ep.open_dataset("many", **options) | ep.segment(2) | ep.shuffle()
        return windows.state_dict(), plain((windows | ep.batch(1) | ep.collate()).peek())

    os.mkdir("many")
    for number in range(6):
        WRITERS[kind](number)
    assert main(["index", "many", "side"]) == 0 and "written" in capsys.readouterr().out
    opened, open_named = [], indexing.open_named
    monkeypatch.setattr(indexing, "open_named", lambda how, file: opened.append(file.id) or open_named(how, file))
    shutil.move("many", "old")
    shutil.copytree("old", "many", copy_function=shutil.copy)
    found, files = find_opened(lambda: list_windows(sidecar="side"))
    assert found == list_windows() and len(files) <= 2
    assert (ep.open_dataset("many") | ep.sidecar("side")).run().written
    os.remove(f"many/3.{kind}")
    WRITERS[kind](20)
    report, files = find_opened((ep.open_dataset("many") | ep.sidecar("side")).run)
    assert report.written and files == {f"20.{kind}"} and list_windows(sidecar="side") == list_windows()
    assert (ep.open_dataset("many") | ep.sidecar("side")).run().skipped


def test_an_index_never_gives_the_length_of_a_file_that_was_replaced_by_one_of_its_size():
    def write(length):
        np.savez("many/0.npz", action=np.zeros((length, 12 // length)))

    os.mkdir("many")
    write(3)
    np.savez("many/1.npz", action=np.zeros((2, 6)))
    (ep.open_dataset("many") | ep.sidecar("side")).run()
    write(2)
    assert len(ep.open_dataset("many", sidecar="side") | ep.segment(1)) == 4
    shutil.copytree("many", "copy")
    with pytest.raises(ep.StorageError, match=r"0\.npz: is not as .* lists it"):
        list(ep.open_dataset("copy", sidecar="side") | ep.segment(1))
    (ep.open_dataset("copy") | ep.sidecar("side")).run()
    assert len(list(ep.open_dataset("copy", sidecar="side") | ep.segment(1))) == 4
