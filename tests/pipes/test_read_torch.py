import os
import pickle
import zipfile
from collections import Counter

import fsspec
import numpy as np
import pytest
import torch

import episodepipes as ep
from support import contents, count_bytes, opened

LARGE = torch.arange(300 * 8 * 16 * 3, dtype=torch.int32).reshape(300, 8, 16, 3)
TENSORS = {
    "contiguous": LARGE,
    "channels last": LARGE.permute(0, 3, 1, 2),
    "time last": LARGE.permute(3, 1, 2, 0).contiguous().permute(3, 1, 2, 0),
    "part of a storage": LARGE[50:250:2, 1:],
    "expanded": torch.arange(3.0).expand(40, 3),
    "bool": LARGE[:9] % 2 == 0,
    "half": torch.rand(9, 2).half(),
    "uint16": LARGE.to(torch.int16).view(torch.uint16).repeat(2, 1, 1, 1),
    "conjugate": torch.rand(9, dtype=torch.complex64).conj(),
    "parameter": torch.nn.Parameter(torch.rand(9)),
    "no steps": torch.zeros(0, 3),
}


def saved(tmp_path, value, **options):
    torch.save(value, tmp_path / "e.pt", **options)
    return tmp_path / "e.pt"


@pytest.mark.parametrize("name", TENSORS)
@pytest.mark.parametrize("zipped", [True, False])
def test_tensors_are_those_that_were_saved(tmp_path, name, zipped):
    tensor = TENSORS[name]
    path = saved(tmp_path, {"x": tensor, "seed": torch.tensor(7)}, _use_new_zipfile_serialization=zipped)
    episode, expected = opened(path, ep.read_torch()), tensor.detach().resolve_conj().numpy()
    np.testing.assert_array_equal(episode["x"][:], expected, strict=True)
    steps = [step for step in (8, 0, 1, 2, 5) if step < len(expected)]
    np.testing.assert_array_equal(episode["x"][np.array(steps, int)], expected[steps])
    assert episode.meta["seed"] == 7


def test_devices_dtypes_and_tensors_with_attributes(tmp_path):
    (tensor := torch.arange(2)).note = "kept apart"
    path = saved(tmp_path, {"x": tensor, "device": torch.device("cuda", 1), "dtype": torch.float32})
    episode = opened(path, ep.read_torch())
    assert contents(episode) == {"x": [0, 1]} and dict(episode.meta) == {"device": "cuda:1", "dtype": "float32"}


def test_bfloat16_becomes_float32(tmp_path):
    tensor = torch.rand(5, 2).bfloat16()
    found = opened(saved(tmp_path, {"x": tensor}), ep.read_torch())["x"][:]
    np.testing.assert_array_equal(found, tensor.float().numpy(), strict=True)


@pytest.mark.parametrize("protocol", [2, 4])
def test_lists_arrays_and_nested_values(tmp_path, protocol, workers):
    value = {
        "obs": {"array": np.arange(6.0).reshape(3, 2), "tensors": [torch.full((2,), step) for step in range(3)]},
        "reward": [0, 0.5, 1],
        "text": ["a", "b", "c"],
        "infos": [{"lives": torch.tensor(step)} for step in range(3)],
        "info": {"final": torch.ones(3, 2), "counts": Counter({1: 2}), "name": "pong", "none": {}},
    }
    episodes = ep.source([saved(tmp_path, value, pickle_protocol=protocol)]) | ep.read_torch(meta=["info"])
    [batch] = episodes | ep.batch(1) | ep.collate(**workers)
    assert batch["obs/array"].tolist() == [[[0, 1], [2, 3], [4, 5]]]
    assert batch["obs/tensors"].tolist() == [[[0, 0], [1, 1], [2, 2]]]
    assert batch["reward"].tolist() == [[0, 0.5, 1]] and batch["text"] == [["a", "b", "c"]]
    assert batch["infos"] == [[{"lives": 0}, {"lives": 1}, {"lives": 2}]]
    meta = episodes.peek().meta
    assert (meta["info/final"].shape, meta["info/counts/1"], meta["info/name"]) == ((3, 2), 2, "pong")
    assert meta["info/none"] == {}


@pytest.mark.parametrize("name", ["contiguous", "channels last"])
def test_a_window_costs_its_own_bytes(tmp_path, monkeypatch, name):
    sizes = count_bytes(monkeypatch)
    episode = opened(saved(tmp_path, {"x": TENSORS[name]}), ep.read_torch())
    assert sum(sizes) < LARGE.nbytes / 20
    sizes.clear()
    episode["x"][100:109]
    assert sum(sizes) == LARGE[:9].nbytes


def rewritten(path, change, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as old:
        members = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(path, "w", compression) as new:
        for name, data in members.items():
            if (data := change(name, data)) is not None:
                new.writestr(name, data)
    return path


def test_tensors_saved_on_a_gpu_and_compressed_afterwards(tmp_path):
    def on_gpu(name, data):
        assert not name.endswith("data.pkl") or b"X\3\0\0\0cpu" in data
        return data.replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:3")

    path = rewritten(saved(tmp_path, {"x": LARGE}), on_gpu, zipfile.ZIP_DEFLATED)
    np.testing.assert_array_equal(opened(path, ep.read_torch())["x"][7:9], LARGE[7:9])


def test_through_fsspec_and_a_pickle(tmp_path):
    url = f"memory://{tmp_path.name}/e.pt"
    fsspec.filesystem("memory").pipe_file(url, saved(tmp_path, {"x": LARGE, "y": LARGE[:, 0, 0, 0] + 0}).read_bytes())
    episode = pickle.loads(pickle.dumps(opened(url, ep.read_torch())))
    np.testing.assert_array_equal(episode["x"][7:9], LARGE[7:9])
    assert episode["y"][1] == 384


@pytest.mark.parametrize("zipped", [True, False])
def test_no_code_is_run(tmp_path, zipped):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = saved(tmp_path, {"x": torch.zeros(3), "info": Payload()}, _use_new_zipfile_serialization=zipped)
    with pytest.raises(ep.DataError, match=r"e\.pt: the pickle names posix\.mkdir"):
        opened(path, ep.read_torch())
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("zipped", [True, False])
def test_a_cut_file_is_refused_when_opened(tmp_path, zipped):
    path = saved(tmp_path, {"x": LARGE}, _use_new_zipfile_serialization=zipped)
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(ep.DataError, match=r"e\.pt: the file is cut short"):
        opened(path, ep.read_torch())


def test_no_flipped_byte_gives_wrong_data(tmp_path):
    data = saved(tmp_path, {"x": torch.arange(6), "y": ["a"] * 6}).read_bytes()
    refused = 0
    for place in range(len(data)):
        (path := tmp_path / f"{place}.pt").write_bytes(data[:place] + bytes([data[place] ^ 0x11]) + data[place + 1 :])
        try:
            assert contents(opened(path, ep.read_torch())) == {"x": list(range(6)), "y": ["a"] * 6}
        except ep.DataError as error:
            assert path.name in str(error)
            refused += 1
    assert refused > 300


def test_the_checksum_of_a_large_tensor(tmp_path):
    data = bytearray(saved(tmp_path, {"x": LARGE}).read_bytes())
    data[len(data) // 2] ^= 1
    (tmp_path / "e.pt").write_bytes(data)
    for reader, steps in [(ep.read_torch(), slice(None)), (ep.read_torch(verify=True), 0)]:
        with pytest.raises(ep.DataError, match=r'e\.pt: "x": its checksum is wrong'):
            opened(tmp_path / "e.pt", reader)["x"][steps]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda name, data: data[:100] if "/data/" in name else data, "larger than its record"),
        (lambda name, data: None if "/data/" in name else data, 'lacks the record "data/0"'),
        (lambda name, data: b"big" if name.endswith("byteorder") else data, "big-endian"),
    ],
)
def test_archives_that_contradict_their_pickle(tmp_path, change, cause):
    with pytest.raises(ep.DataError, match=cause):
        opened(rewritten(saved(tmp_path, {"x": LARGE}), change), ep.read_torch())


def test_what_is_not_an_episode(tmp_path):
    loop = {}
    loop["again"] = loop
    for value, cause in [(torch.zeros(3), "a single tensor"), ([1], "a list"), (loop, "holds itself")]:
        with pytest.raises(ep.DataError, match=cause):
            opened(saved(tmp_path, value), ep.read_torch())
    (tmp_path / "e.pt").write_bytes(pickle.dumps({"x": [1]}))
    with pytest.raises(ep.DataError, match=r"not a file from torch\.save"):
        opened(tmp_path / "e.pt", ep.read_torch())
    with pytest.raises(ep.DataError, match="raise max_bytes="):
        opened(saved(tmp_path, {"x": LARGE}), ep.read_torch(max_bytes=1000))
