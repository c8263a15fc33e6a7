"""The format that the manual builds has all that a built-in one has, and the built-in ones keep its contract."""

import ast
import inspect
import json
import pickle
import re
import shutil
import sys
import zlib
from collections import Counter
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

import episodepipes as ep
from episodepipes.extending import Places
from episodepipes.formats.known import FORMATS, recognise_dataset
from episodepipes.testing import check_column, check_format, made_formats, made_research, made_robots
from robots import write_aloha, write_lerobot
from samples import write_minari, write_tub
from support import Opening, arrays, hurry_to_processes, plain
from videos import painted

ROOT = Path(__file__).parents[2]


@pytest.fixture
def manual(tmp_path):
    """The manual's names, with three files. Each chunk that is decoded, by any process, adds a line to a log."""
    (code,) = (
        block
        for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
        if "class ChunkedFiles" in block
    )
    exec(code, names := {"ep": ep, "__name__": "manual"})
    decode, log = names["Chunks"].decode, tmp_path / "log"

    def noted(self, block, *others):
        with log.open("a") as file:
            file.write(f"{self.file.name} {self.places[block]}\n")
        decode(self, block, *others)

    names["Chunks"].decode = noted
    (tmp_path / "data").mkdir()
    for number in range(3):
        names["save"](tmp_path / f"data/{number}.chunks", arrays(number, 40))
    return names["ChunkedFiles"]()


def epoch(episodes, **options):
    batches = episodes | ep.segment(5, 1) | ep.shuffle() | ep.batch(8) | ep.collate(["x"], **options)
    return sorted(row for batch in batches for row in batch["x"].tolist())


WINDOWS = [list(range(first, first + 5)) for number in range(3) for first in range(1000 * number, 1000 * number + 36)]


def test_the_manuals_format_decodes_each_chunk_once(manual, tmp_path, workers):
    assert epoch(ep.open_dataset(tmp_path / "data", layout=manual), **workers) == WINDOWS
    assert list(Counter((tmp_path / "log").read_text().splitlines()).values()) == [1] * 9


def test_the_manuals_format_is_read_from_a_store(manual, tmp_path, cloud, workers):
    episodes = ep.open_dataset(cloud.publish(tmp_path / "data"), layout=manual, storage_options=cloud.options)
    assert epoch(episodes, **workers) == WINDOWS


def test_the_manuals_format_skips_and_names_damage(manual, tmp_path):
    (tmp_path / "data/3.chunks").write_bytes(b"\xff")
    with pytest.warns(ep.DataWarning, match="3.chunks: its header is damaged"):
        assert epoch(ep.open_dataset(tmp_path / "data", layout=manual, max_errors=1)) == WINDOWS
    path = tmp_path / "data/2.chunks"
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(ep.DataError, match=r'2.chunks: "image", steps 32 to 39'):
        list(ep.source([path]) | ep.read(manual) | ep.segment(8) | ep.batch(1) | ep.collate(workers=0))


def write_hdf5(folder):
    with h5py.File(folder / "0.h5", "w") as file:
        values = arrays(0, 12)
        file["plain"], file["flags"], file["text"] = values["x"], values["x"] > 4, [f"step {n}" for n in range(12)]
        file.create_dataset("chunked", data=values["image"], chunks=(5, 1, 2, 3), compression="gzip")


def write_tables(folder):
    (folder / "0.csv").write_text("a,b\n" + "".join(f"{n},word {n}\n" for n in range(6)))
    (folder / "1.jsonl").write_text("".join(f'{{"a": [{n}, 1]}}\n' for n in range(6)))


def write_tensordict(folder):
    np.arange(8).tofile(folder / "action.memmap")
    (folder / "meta.json").write_text(json.dumps({"action": {"shape": [8], "dtype": "torch.int64"}, "shape": [8]}))


def write_released_minerl(folder):
    made_research.write_mp4(folder / "recording.mp4", np.zeros((6, 16, 16, 3), np.uint8))
    np.savez(folder / "rendered.npz", reward=np.arange(4.0), compass=np.arange(5.0))


def write_videos(folder):
    made_research.write_mp4(folder / "0.mp4", painted(6))
    made_research.write_mp4(folder / "1.mkv", painted(4))


def write_folder(folder):
    (folder / "a/wrist").mkdir(parents=True)
    made_research.write_mp4(folder / "a/front.mp4", painted(6))
    (folder / "a/states.pkl").write_bytes(pickle.dumps([{"action": np.full(2, step)} for step in range(6)]))
    np.save(folder / "a/force.npy", np.arange(6.0))
    for step, picture in enumerate(painted(6)):
        Image.fromarray(picture).save(folder / f"a/wrist/{step}.png")


WRITERS = {
    "folder": write_folder,
    "npy": lambda folder: np.save(folder / "0.npy", np.eye(5, 2)),
    "npz": lambda folder: np.savez(folder / "0.npz", **arrays(0, 12)),
    "large npz": lambda folder: np.savez(folder / "0.npz", **arrays(0, 12, side=256)),
    "compressed npz": lambda folder: made_research.write_genrl(folder, [12]),
    "torch": lambda folder: torch.save({"x": torch.arange(9), "y": list(range(9))}, folder / "a.pt"),
    "diamond": lambda folder: made_research.write_diamond(folder, [6]),
    "lmdb": lambda folder: made_research.write_gr1(folder, [6]),
    "minerl": lambda folder: made_research.write_minerl(folder, [12]),
    "released minerl": write_released_minerl,
    "hdf5": write_hdf5,
    "aloha": lambda folder: write_aloha(folder / "0.hdf5", painted(6), compress=True),
    "robomimic": lambda folder: made_robots.write_robomimic(folder / "0.hdf5", [6]),
    "calvin": lambda folder: made_robots.write_calvin(folder, [6]),
    "lerobot": lambda folder: write_lerobot(folder, [7, 9]),
    "lerobot pictures": lambda folder: write_lerobot(folder, [7, 9], "v2.1", pictures=True),
    "text tables": write_tables,
    "parquet": lambda folder: pq.write_table(pa.table({"reward": [1.0, 2.0, 3.0]}), folder / "0.parquet"),
    "videos": write_videos,
    "rlds": lambda folder: made_formats.write_rlds(folder, [3, 1, 4], size=16),
    "zarr": lambda folder: made_formats.write_zarr(folder / "a.zarr", [3, 6], size=16),
    "tar": lambda folder: made_formats.write_tar(folder / "0.tar", [3, 6], size=16),
    "pickle": lambda folder: (folder / "a.pkl").write_bytes(pickle.dumps([{"action": np.eye(n, 2)} for n in (4, 3)])),
    **({"bag": lambda folder: import_module("bags").write_sample(folder)} if find_spec("rosbags") else {}),
    "minari": write_minari,
    "donkey": write_tub,
    "tensordict": write_tensordict,
}


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """For each writer, its folder and the format that `open_dataset` chooses there."""
    found = {}
    for name, write in WRITERS.items():
        write(folder := tmp_path_factory.mktemp("sample"))
        found[name] = folder, recognise_dataset(Places(folder), None, {}, 0).format
    return found


def test_there_is_a_sample_of_every_built_in_format(samples):
    pytest.importorskip("rosbags")
    assert {format for _, format in samples.values()} == set(FORMATS)


@pytest.mark.parametrize("name", WRITERS)
def test_every_built_in_format_keeps_the_contract(name, samples):
    """A format takes none of the others' files, except where their format says that they pass for it."""
    folder, format = samples[name]
    others = [at for at, other in samples.values() if format.layout not in (other.layout, *other.companions)]
    others = [] if name in ("folder", "npy") else others  # which are asked only where no layout of its own is
    check_format(format, folder, others=others, skip=["truncation"] if name == "text tables" else [])


@pytest.mark.filterwarnings("ignore:.*left out")
@pytest.mark.parametrize("name", WRITERS)
def test_a_sidecar_serves_a_copy_of_every_built_in_format_and_no_changed_one(name, samples, tmp_path, monkeypatch):
    def add_up(*arrays):
        return np.array([zlib.crc32(b"".join(one[t].tobytes() for one in arrays)) for t in range(len(first))])

    def read(folder):
        return ep.open_dataset(folder, sidecar=tmp_path / "side").peek()["sum"][:].tolist()

    monkeypatch.setattr("os.fsync", lambda _: None)
    episodes = ep.open_dataset(samples[name][0]) | ep.take(1)
    first = episodes.peek()
    keys = [key for key in first if not first[key].dtype.hasobject]
    rows = min(len(first[key]) for key in keys)
    sums = ep.derive("sum", lambda *arrays: np.resize(add_up(*arrays), rows), keys)
    (episodes | sums | ep.sidecar(tmp_path / "side", ["sum"], version="1")).run()
    stored = read(copy := shutil.copytree(samples[name][0], tmp_path / "copy", copy_function=shutil.copy))
    assert stored == (episodes | sums).peek()["sum"][:].tolist()
    for path in sorted(path for path in copy.rglob("*") if path.is_file() and path.stat().st_size)[-4:]:
        whole = path.read_bytes()
        path.write_bytes(whole[: (at := len(whole) // 2)] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        with suppress(ep.PipeError):
            assert read(copy) == (ep.open_dataset(copy) | sums).peek()["sum"][:].tolist()
        path.write_bytes(whole)


@pytest.mark.skipif(sys.platform != "linux", reason="processes are chosen only on Linux")
@pytest.mark.filterwarnings("ignore:.*left out. .full_res/")  # DIAMOND's, which only its recipe reads
@pytest.mark.parametrize("name", WRITERS)
def test_every_built_in_format_that_holds_no_arrays_may_go_to_chosen_processes(name, samples, monkeypatch):
    def contents(batches):
        return [[value.numpy().tobytes() if torch.is_tensor(value) else value for value in b.values()] for b in batches]

    hurry_to_processes(monkeypatch)
    steps = ep.open_dataset(samples[name][0]) | ep.take(1) | ep.segment(None) | ep.repeat() | ep.take(24)
    singly = steps | ep.shuffle_buffer(1) | ep.batch(1)  # the batches of a stream are not merged
    with singly | ep.collate() as chosen:
        assert contents(chosen) == contents(singly | ep.collate(workers=0))
        assert ("an array in memory" if name in ("pickle", "donkey") else "5 processes") in chosen.profile().workers


def test_the_manuals_format_keeps_the_contract(manual, tmp_path, samples):
    others = [folder for folder, _ in samples.values()]
    check_format(manual, tmp_path / "data", [arrays(number, 40) for number in range(3)], others=others)


@pytest.mark.parametrize("format", [one for one in FORMATS if one.reader], ids=lambda format: type(format).__name__)
def test_a_reader_has_its_formats_arguments_and_defaults(format):
    def defaults(function):
        named = inspect.signature(function).parameters.values()
        return {one.name: (one.kind, repr(one.default).replace("<factory>", "{}")) for one in named}

    ours = defaults(getattr(ep, format.reader))
    del ours["max_errors"], ours["storage_options"]
    assert ours == defaults(type(format))


@pytest.mark.parametrize(
    "stage",
    [
        ep.cache(),
        ep.conform({"image": (6, 6, 3), "absent": (2,)}, optional=["absent"]),
        ep.derive("y", np.cumsum, ["x"]),
        ep.derive("y", np.negative, ["x"], per_step=True),
        ep.derive("y", lambda x: x[::3], ["x"], every=3, batch=6),
        ep.subsample(2, offset=0),
        ep.concat({"before": ("x", -1)}),
    ],
    ids=lambda stage: stage._name_,
)
def test_so_does_every_column_that_a_stage_makes(stage, tmp_path):
    np.savez_compressed(tmp_path / "0.npz", **arrays(0, 12, side=8))
    for column in (ep.open_dataset(tmp_path) | stage).peek().columns.values():
        check_column(column)


def test_formats_use_none_of_the_librarys_own_attributes():
    """import-linter holds their imports to the public names, and this their attributes."""
    used = [
        f"{path.name}: {name}"
        for path in (ROOT / "src/episodepipes/formats").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(name := getattr(node, "attr", None) or getattr(node, "name", None), str)
        and re.fullmatch(r"_[a-z]\w*[a-z]_", name)
    ]
    assert not used


def test_a_dataset_opens_inside_a_data_loaders_worker(tmp_path):
    for number in range(2):
        np.savez(tmp_path / f"{number}.npz", **arrays(number, 3))
    assert plain(list(DataLoader(Opening(tmp_path), batch_size=None, num_workers=1))) == [[0, 1], [1000, 1001]]
