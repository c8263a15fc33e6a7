"""Damaged input for the parsers written here: `python tests/fuzz.py TARGET|all COUNT [SEED]`.

Each input must give data or a `PipeError` within the caps. Checksums are made right again, so that the damage gets
past them. An input that fails is printed as hex, to become a test.
"""

import copy
import faulthandler
import io
import json
import os
import pickle
import random
import resource
import shutil
import subprocess
import sys
import tempfile
import traceback
import warnings
import zipfile
from collections import Counter, OrderedDict, defaultdict
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import psutil
import torch

import episodepipes as ep
from episodepipes.base.texts import Texts
from episodepipes.formats.common import npy, pickles
from episodepipes.formats.rlds.records import checksum
from episodepipes.storage.saved_table import map_table, pack_table
from episodepipes.testing import episodes, made_formats

MEMORY, SECONDS = 2**30, 20
NUMBERS = [0, 1, -1, 255, 2**15, 2**31 - 1, 2**32 - 1, 2**40, 2**62, 2**63 - 1]
WORDS = [
    b"9" * 12,
    b"-1",
    b"0",
    b"()",
    b"(0, ",
    b"'|O'",
    b"'<U0'",
    b"'V9'",
    b"[('a','O')]",
    b"True",
    b"2",
    b"\x85",
    b"R",
]
VALUES = [None, True, "", "1", 0.5, float("nan"), [], {}, [[]], [0, 0], {"version": 1}, 10**30, *NUMBERS]
VALUES += [torch.zeros(0), torch.tensor(-1), torch.tensor(2**40), torch.ones(2, 2), torch.full((3,), float("nan"))]


def mutated(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        at, other, size = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1), rng.choice([1, 2, 4, 8])
        number = (rng.choice(NUMBERS) % 256**size).to_bytes(size, "little")
        new = rng.choice([rng.randbytes(1), number, rng.choice(WORDS), data[other : other + rng.randrange(40)], b""])
        data[at : at + rng.choice([len(new)] * 4 + [0, size])] = new
    return bytes(data[: rng.randrange(len(data) + 1)] if rng.random() < 0.03 else data)


def rezipped(rng, data):
    """Damage to the archive, or else to one member of a sound one."""
    if rng.random() < 0.4:
        return mutated(rng, data)
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(out := io.BytesIO(), "w") as new:
        chosen = rng.choice(old.namelist() + [name for name in old.namelist() if name.endswith(".pkl")] * 20)
        for entry in old.infolist():
            new.writestr(entry, mutated(rng, old.read(entry)) if entry.filename == chosen else old.read(entry))
    return out.getvalue()


def altered(rng, tree):
    """One entry of nested dicts and lists, replaced or gone."""
    if not (isinstance(tree, dict | list) and tree) or rng.random() < 0.05:
        return rng.choice(VALUES)
    tree, key = copy.copy(tree), rng.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
    if rng.random() < 0.15:
        del tree[key]
    else:
        tree[key] = altered(rng, tree[key])
    return tree


def saved(save, *arguments, **options):
    save(file := io.BytesIO(), *arguments, **options)
    return file.getvalue()


def read_whole(reader):
    def read(data):
        Path("input").write_bytes(data)
        episode = (ep.source(["input"]) | reader()).peek()
        return [episode[key][:] for key in episode], dict(episode.meta)

    return read


ARRAYS = {"a": np.arange(3.0), "f": np.ones((3, 2), ">i2", "F"), "o": np.array([{"x": 1}, None, "é"]), "m": 7}
TENSORS = {"a": torch.arange(6).view(2, 3).T, "b": torch.ones(3).bfloat16(), "l": [torch.ones(1)] * 3, "i": {"n": 1}}
PLAIN = [{1, 2}, OrderedDict(a=(1.5, b"x")), Counter("ab"), defaultdict(list), bytearray(2), np.float32(1), 1j]


def npz_files():
    seeds = [saved(np.savez, **ARRAYS), saved(np.savez_compressed, **ARRAYS)]
    return lambda rng: rezipped(rng, rng.choice(seeds)), read_whole(ep.read_npz)


def npy_values():
    seeds = [saved(np.save, array) for array in ARRAYS.values()]
    return lambda rng: mutated(rng, rng.choice(seeds)), npy.loads


def torch_files():
    new, old = (saved(lambda f, z=z: torch.save(TENSORS, f, _use_new_zipfile_serialization=z)) for z in (True, False))
    return lambda rng: rezipped(rng, new) if rng.random() < 0.7 else mutated(rng, old), read_whole(ep.read_torch)


def pickled_values():
    values = [*ARRAYS.values(), TENSORS, torch.arange(4.0), PLAIN]
    seeds = [pickle.dumps(value, protocol) for value in values for protocol in (0, 2, 4, 5)]
    return lambda rng: mutated(rng, rng.choice(seeds)), pickles.loads


def pipe_states():
    windows = ep.source(episodes(5, 9)) | ep.segment(2)
    pipes = [windows | ep.shuffle(lanes=2), windows | ep.shuffle_buffer(2), ep.mix([windows] * 2) | ep.repeat()]
    pipes = [pipe | ep.shard(rank=1, world_size=3) | ep.batch(2) for pipe in pipes]

    def load(given):
        pipes[given[0]].load_state_dict(given[1])
        return next(iter(pipes[given[0]]), None)

    states = [pipe.state_dict() for pipe in pipes]
    return lambda rng: (number := rng.randrange(3), altered(rng, states[number])), load


def buffer_states():
    buffer = ep.ReplayBuffer(8)
    buffer.priorities()
    for step in range(6):
        buffer.add({"obs": step, "reward": 1.0}, following={"obs": step + 1}, terminated=step == 2)

    def load(state):
        (restored := ep.ReplayBuffer(8)).load_state_dict(state)
        return (restored | ep.sample(1, restored._priorities or "windows") | ep.batch(2) | ep.collate()).peek()

    return lambda rng: altered(rng, buffer.state_dict()), load


def statistics():
    ep.stats(ep.source(episodes(5)), ["action"]).save("sound.json")
    text = Path("sound.json").read_bytes()

    def make(rng):
        plain = altered(rng, json.loads(text))
        return mutated(rng, text) if rng.random() < 0.3 else json.dumps(plain, default=torch.Tensor.tolist).encode()

    return make, lambda data: (Path("input").write_bytes(data), ep.Stats.load("input"))


def index_entries():
    table = {"lengths": np.arange(40), "places": np.arange(24).reshape(4, 6), "ids": Texts.of(["a", "bc"])}
    packed = b"".join(pack_table(table))

    def read(data):
        Path("input").write_bytes(data)
        with open("input", "rb") as file:
            found = map_table(file)
        if found is None:
            raise ep.DataError("The entry counts as absent.")
        assert all(np.array_equal(found[name], table[name]) for name in table)

    return lambda rng: mutated(rng, packed) if rng.random() < 0.8 else packed, read


def in_folder(write, damage):
    """One file of a sound dataset is damaged. `damage(rng, path, data)` gives its new bytes."""
    write(folder := Path("dataset"))
    sound = {path: path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}

    def make(rng):
        path = rng.choice(list(sound))
        if path.suffix in (".json", "") and sound[path][:1] == b"{" and rng.random() < 0.8:
            return path, json.dumps(altered(rng, json.loads(sound[path])), default=torch.Tensor.tolist).encode()
        return path, damage(rng, path, sound[path])

    def read(given):
        given[0].write_bytes(given[1])
        try:
            for episode in ep.open_dataset(folder):
                [episode[key][:64] for key in episode], dict(episode.meta)
        finally:
            given[0].write_bytes(sound[given[0]])

    return make, read


def rlds_datasets():
    def damage(rng, path, data):
        if path.suffix == ".json" or rng.random() < 0.2:
            return mutated(rng, data)
        length = len(body := mutated(rng, data[12:-4])).to_bytes(8, "little")
        return b"".join(part + checksum(part).to_bytes(4, "little") for part in (length, body))

    return in_folder(lambda folder: made_formats.write_rlds(folder, [3], size=8), damage)


def zarr_stores():
    def write(folder):
        made_formats.write_zarr(folder / "a.zarr", [2, 3], size=8)
        root = zarr.open_group(folder / "b.zarr", mode="w")
        root.create_array("x", data=np.arange(12).reshape(6, 2), chunks=(2, 1), shards=(4, 2))
        root.create_array("y", data=np.arange(6.0), compressors=zarr.codecs.BloscCodec())
        root.create_array("z", data=np.arange(18000).reshape(6, -1), compressors=zarr.codecs.BloscCodec(blocksize=9999))
        root.create_array("text", shape=6, dtype=str, compressors=None)[:] = list("abcdef")
        shutil.make_archive(folder / "c.zarr", "zip", folder / "a.zarr")

    import zarr

    return in_folder(write, lambda rng, path, data: (rezipped if path.suffix == ".zip" else mutated)(rng, data))


def tar_shards():
    def write(folder):
        folder.mkdir()
        made_formats.write_tar(folder / "0.tar", [3], size=16)

    return in_folder(write, lambda rng, path, data: mutated(rng, data.rstrip(b"\0")) + bytes(2048))


def episode_lists():
    def write(folder):
        folder.mkdir()
        listed = [{"obs": {"x": np.eye(3)}, "action": [1, 2], "id": 1}, [{"action": 0.5}]]
        (folder / "a.pkl").write_bytes(pickle.dumps(listed))

    return in_folder(write, lambda rng, path, data: mutated(rng, data))


def recordings():
    import bags

    os.environ["EPISODEPIPES_CACHE"] = os.path.abspath("cache")
    messages, unchecked = bags.robot(200)[::3] + [bags.camera(at) for at in (7, 9)], {"enable_crcs": False}
    video = [
        bags.as_protobuf("eye", "CompressedVideo", k, data=data, format="h264")
        for k, data in enumerate(bags.encode_frames("h264", 8))
    ]
    paths = [
        bags.write_mcap("a.mcap", messages, compression="none", **unchecked),
        bags.write_mcap("b.mcap", messages, compression="lz4", **unchecked),
        bags.write_mcap("c.mcap", messages, use_chunking=False, **unchecked),
        bags.write_raw("d.mcap", video, compression="none", **unchecked),
        bags.write_ros1(Path("e.bag"), messages),
        bags.write_ros2(Path("f"), messages, compression="MESSAGE") / "f.db3",
    ]
    seeds = [Path(path).read_bytes() for path in paths]

    def read(data):
        with tempfile.NamedTemporaryFile(suffix=".mcap", dir=".") as file:  # a new name, so no index is recalled
            Path(file.name).write_bytes(data)
            episode = ep.open_dataset(file.name, max_errors=len(data) % 2).peek()
            return [episode[key][:64] for key in episode]

    return lambda rng: mutated(rng, rng.choice(seeds)), read


def bag_messages():
    import bags

    pose = {"transforms": [{"child_frame_id": "hand"}] * 2}
    messages = [
        bags.joints(0),
        bags.stamped("", "sensor_msgs/msg/Image", 0, encoding="bgr8", height=2, width=2, step=6, data=bytes(12)),
        bags.Message("", 0, "lab/msg/Hand", {"fingers": [{"label": "a", "pads": [1]}, {}]}),
        bags.Message("", 0, "tf2_msgs/msg/TFMessage", pose),
    ]
    plain = {"name": ["a"], "position": [1], "at": [{"x": 1, "y": 2, "z": 3}], "stamp": {"sec": 1, "nsec": 2}}
    idl = b"module lab { module msg { struct A { sequence<octet> a; }; }; };"
    seeds = [*bags.as_records(messages), *bags.as_records(messages, ros1=True), bags.as_protobuf("", "State", 0, q=[1])]
    seeds += [("", 0, ("json", "", b""), json.dumps(plain).encode()), ("", 0, ("cdr", "lab/msg/A", idl), bytes(8))]
    os.environ["EPISODEPIPES_CACHE"] = os.path.abspath("cache")

    def make(rng):
        _, _, (encoding, name, definition), payload = rng.choice(seeds)
        if rng.random() < 0.3:
            return (encoding, name, mutated(rng, definition)), payload, payload
        if encoding == "json":
            return (
                (encoding, name, definition),
                payload,
                json.dumps(altered(rng, plain), default=torch.Tensor.tolist).encode(),
            )
        return (encoding, name, definition), payload, mutated(rng, payload)

    def read(given):
        kind, sound, damaged = given
        with tempfile.NamedTemporaryFile(suffix=".mcap", dir=".") as file:
            bags.write_raw(file.name, [("a", time, kind, data) for time, data in enumerate([sound, damaged, sound])])
            episode = ep.open_dataset(file.name, clock=1e9).peek()
            return [(episode[key][:], episode.meaning(key)) for key in episode]

    return make, read


def video_headers():
    import bags
    from episodepipes.formats.bags import video

    seeds = [(video.find_codec(format), bags.encode_frames(format, 14)) for format in bags.ENCODERS]

    def make(rng):
        codec, packets = rng.choice(seeds)
        kept = [packet for packet in packets if rng.random() < 0.9]
        damaged = [mutated(rng, data[:99]) + data[99:] if rng.random() < 0.3 else data for data in kept]
        return codec, damaged, [rng.choice([*NUMBERS[:7], *[50 * k] * 30]) for k in range(len(kept))]

    def read(given):
        reader, times = video._READERS[given[0]](), np.array(given[2])
        headers = [video._read_header(reader, memoryview(data)) for data in given[1]]
        if headers[0].is_key:
            assert video.find_stretches(headers, times, reader.may_skip, lambda: times // 50)[0] == 0
        reader = video._READERS[given[0]]()
        for data in given[1]:  # above, a header that is refused counted as a lost one
            reader.read(memoryview(data))

    return make, read


TARGETS = {
    target.__name__: target
    for target in (
        npz_files,
        npy_values,
        torch_files,
        pickled_values,
        pipe_states,
        buffer_states,
        statistics,
        index_entries,
        rlds_datasets,
        tar_shards,
        episode_lists,
        *([recordings, bag_messages, video_headers] if find_spec("rosbags") else []),
        *([zarr_stores] if find_spec("zarr") else []),
    )
}


def main(target, count, seed="0"):
    make, parse = TARGETS[target]()
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + MEMORY,) * 2)
    faulthandler.enable()
    outcomes, failures = Counter(), {}
    for number in range(int(count)):
        given = make(random.Random(f"{seed} {number}"))
        faulthandler.dump_traceback_later(SECONDS, exit=True)
        try:
            parse(given)
            outcomes["data"] += 1
        except Exception as error:
            outcomes["refused"] += 1
            if not isinstance(error, ep.PipeError) or "MemoryError" in str(error):
                frame = traceback.extract_tb(error.__traceback__)[-1]
                failures.setdefault(f"{type(error).__name__} at {frame.filename}:{frame.lineno}", (error, given))
    faulthandler.cancel_dump_traceback_later()
    for place, (error, given) in failures.items():
        print(f"{place}: {error}\n  {given.hex() if isinstance(given, bytes) else given}", file=sys.stderr)
    print(json.dumps(outcomes))
    return bool(failures)


if __name__ == "__main__":
    if sys.argv[1] == "all":
        sys.exit(sum(subprocess.call([sys.executable, __file__, name, *sys.argv[2:]]) != 0 for name in TARGETS))
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        sys.exit(main(*sys.argv[1:]))
