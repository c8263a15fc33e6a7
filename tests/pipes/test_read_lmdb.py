import io
import os
import pickle
import threading
from contextlib import contextmanager

import lmdb
import numpy as np
import pytest
import torch
from PIL import Image

import episodepipes as ep
from episodepipes.formats.lmdb import codecs
from episodepipes.formats.lmdb.handles import get_values, transaction
from support import in_fork, plain, resources, run_script, write_lmdb

OWNERS = [0] * 12 + [1] + [2] * 3
STEPS = {"x": "x_{step}"}


def flat(folder):
    values = {"last": 15, **{f"name_{episode}": f"task {episode}" for episode in range(3)}}
    for step, episode in enumerate(OWNERS):
        values |= {f"x_{step}": torch.full((3,), step), f"ep_{step}": episode, f"done_{step}": step in (11, 12)}
    return write_lmdb(folder, values)


def firsts(pipe):
    return {episode.id: episode["x"][:, 0].tolist() for episode in pipe}


def picture(seed, height=24, width=32):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def jpeg(image, **options):
    file = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(file, "JPEG", **options)
    return file.getvalue()


def pillow(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


@pytest.mark.parametrize("marker", [{"episode_key": "ep_{step}"}, {"done_key": "done_{step}"}])
def test_episodes_are_found_by_number_or_by_flag(tmp_path, marker):
    pipe = flat(tmp_path) | ep.read_lmdb({**STEPS, "name": "name_{episode}"}, last_step_key="last", **marker)
    assert firsts(pipe) == {"0": list(range(12)), "1": [12], "2": [13, 14, 15]}
    assert [(episode.number, episode.meta["name"]) for episode in pipe] == [(n, f"task {n}") for n in range(3)]
    assert os.listdir(tmp_path) == ["data.mdb"]


def test_episodes_in_the_keys_come_in_natural_order(tmp_path):
    names = ["demo_10", "demo_2", "7", "007"]
    source = write_lmdb(
        tmp_path, {f"{name}/x/{step:03d}": [n, step] for n, name in enumerate(names) for step in (1, 2)}
    )
    found = firsts(source | ep.read_lmdb({"x": "{episode}/x/{step:03d}"}))
    assert list(found.items()) == [("007", [3, 3]), ("7", [2, 2]), ("demo_2", [1, 1]), ("demo_10", [0, 0])]


def test_several_databases_are_told_apart(tmp_path):
    flat(tmp_path / "a")
    flat(tmp_path / "b")
    pipe = ep.list_files(tmp_path, "*/data.mdb") | ep.read_lmdb(STEPS)
    assert [(episode.id, episode.number, len(episode)) for episode in pipe] == [("a/0", 0, 16), ("b/0", 2**32, 16)]
    shuffled = ep.source([tmp_path / "a", tmp_path / "b"]) | ep.shuffle() | ep.read_lmdb(STEPS) | ep.repeat(9)
    assert {(episode.number, "/b/" in episode.location) for episode in shuffled} == {(0, False), (2**32, True)}


def test_codecs(tmp_path):
    npy = io.BytesIO()
    np.save(npy, np.array([1, 2], ">i2"))
    stored = {"text": "größe".encode(), "json": b"[1.5, 2]", "npy": npy.getvalue(), "bytes": b"a\0", "raw": b"\1\2"}
    values = {f"{name}-{step:04d}": value for name, value in stored.items() for step in (1, 2)} | {"count": b"2"}
    codecs = {name: name for name in stored} | {"raw": lambda data: np.frombuffer(data, "u1"), "count": "text"}
    read = ep.read_lmdb({name: name + "-{step:04d}" for name in stored}, codecs=codecs, last_step_key="count")
    batch = (write_lmdb(tmp_path, values) | read | ep.batch(1) | ep.collate(mask=None, segment_id=None)).peek()
    wanted = {"text": "größe", "json": [1.5, 2], "npy": [1, 2], "bytes": b"a\0", "raw": [1, 2]}
    assert plain(batch) == {name: [[value] * 2] for name, value in wanted.items()}


def test_jpegs_of_every_common_kind_decode_as_pillow_decodes_them(tmp_path):
    kinds = [
        jpeg(picture(0)),
        jpeg(picture(1), progressive=True),
        jpeg(picture(2), subsampling=0),
        jpeg(picture(3)[..., 0]),
    ]
    source = write_lmdb(tmp_path, {f"x_{step}": data for step, data in enumerate(kinds)})
    np.testing.assert_array_equal((source | ep.read_lmdb(STEPS, codec="jpeg")).peek()["x"][:], [*map(pillow, kinds)])


@pytest.mark.parametrize("size", [(32, 24), (8, 8), (64, 64)], ids=["turned", "smaller", "larger"])
def test_images_of_different_sizes_read_alone_but_not_together(tmp_path, size):
    other = jpeg(picture(1, *size))
    episode = (write_lmdb(tmp_path, {"x_0": jpeg(picture(0)), "x_1": other}) | ep.read_lmdb(STEPS, codec="jpeg")).peek()
    np.testing.assert_array_equal(episode["x"][1], pillow(other))
    with pytest.raises(ep.DataError, match=rf'"x_1": it is uint8 \[{size[0]}, {size[1]}, 3\] where the first value is'):
        episode["x"][:]


@pytest.mark.parametrize("cache_bytes", [0, 2**24])
def test_one_image_and_a_hundred_actions_decode_one_image(tmp_path, monkeypatch, cache_bytes):
    values = {f"{key}_{step}": value for step in range(100) for key, value in [("x", jpeg(picture(step))), ("a", step)]}
    read = ep.read_lmdb({**STEPS, "action": "a_{step}"}, codecs={"x": "jpeg"})
    decode, calls = codecs.decode_jpeg, []
    monkeypatch.setattr(codecs, "decode_jpeg", lambda *given, **named: calls.append(1) or decode(*given, **named))
    stage = ep.collate(["x", ep.Field("action", range(100))], cache_bytes=cache_bytes)
    pipe = write_lmdb(tmp_path, values) | read | ep.segment(None) | ep.take(1) | ep.batch(1) | stage
    assert plain(pipe.peek()["action"]) == [list(range(100))] and len(calls) == 1
    np.testing.assert_array_equal(pipe.peek()["x"][0], pillow(values["x_0"]))
    assert len(calls) == (1 if cache_bytes else 2)


def test_partly_cached_runs_are_right(tmp_path, workers):
    windows = flat(tmp_path) | ep.read_lmdb(STEPS) | ep.segment(5, stride=1) | ep.shuffle() | ep.batch(1)
    for batch in windows | ep.collate(**workers):
        start = int(batch["segment_id"][0, 1])
        assert plain(batch["x"][0, :, 0]) == list(range(start, start + 5))


def test_two_pipes_one_through_a_link_then_a_fork_then_a_spawn(tmp_path):
    flat(tmp_path / "data")
    (tmp_path / "link").symlink_to(tmp_path / "data")
    stages = ep.read_lmdb(STEPS) | ep.segment(4) | ep.batch(1) | ep.collate(workers=2)
    train, validation = (iter(ep.source([tmp_path / name]) | stages) for name in ("data", "link"))
    assert plain(next(train)) == plain(next(validation))
    episode = (ep.source([tmp_path / "data"]) | ep.read_lmdb(STEPS)).peek()
    assert in_fork(lambda: episode["x"][9].tolist()) == episode["x"][9].tolist() == [9, 9, 9]
    assert plain(list(train)) == plain(list(validation)) != []
    (tmp_path / "episode.pickle").write_bytes(pickle.dumps(episode))
    code = "import pickle; print(pickle.load(open('episode.pickle', 'rb'))['x'][9])"
    assert run_script(tmp_path, code)[0] == "[9 9 9]\n"


@contextmanager
def repeated_on_two_threads(read):
    stop = threading.Event()

    def repeat():
        while not stop.is_set():
            read()

    threads = [threading.Thread(target=repeat) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def test_forking_while_other_threads_read(tmp_path):
    episode = (flat(tmp_path) | ep.read_lmdb(STEPS)).peek()
    with repeated_on_two_threads(lambda: episode["x"][:]):
        assert [in_fork(lambda: int(episode["x"][9][0])) for _ in range(40)] == [9] * 40


def test_reads_that_always_overlap_do_not_keep_a_fork_waiting(tmp_path):
    flat(tmp_path)
    file, begun, turn = ep.list_files(tmp_path, "data.mdb").peek(), [], threading.Condition()

    def read():
        with transaction(file), turn:
            begun.append(mine := object())
            turn.notify_all()
            turn.wait_for(lambda: begun[-1] is not mine, 0.5)  # until the other has begun its next

    with repeated_on_two_threads(read):
        with turn:
            turn.wait_for(lambda: len(begun) > 1)
        assert in_fork(lambda: get_values(file, [b"last"])) == [pickle.dumps(15)]


def test_many_databases_do_not_use_up_descriptors(tmp_path):
    for number in range(150):
        write_lmdb(tmp_path / str(number), {"x_0": number})
    batches = ep.list_files(tmp_path, "*/data.mdb") | ep.read_lmdb(STEPS) | ep.batch(1) | ep.collate(workers=0)
    before = resources()
    found = [(int(batch["x"]), (resources(["file"]) - before).total()) for batch in batches]
    assert [value for value, _ in found] == list(range(150)) and found[-1][1] == found[70][1] <= 64


@pytest.mark.skipif(int(lmdb.__version__.split(".")[0]) < 3, reason="older releases allow this second open")
def test_the_database_is_free_again_after_an_epoch(tmp_path):
    pipe = flat(tmp_path) | ep.read_lmdb(STEPS) | ep.batch(1) | ep.collate()
    assert len(list(pipe)) == 1
    with lmdb.open(str(tmp_path), readonly=True, lock=False), pytest.raises(ep.StorageError, match="already open"):
        list(ep.source([tmp_path]) | ep.read_lmdb(STEPS))


def test_a_truncated_file_is_an_error_not_a_bus_error(tmp_path):
    write_lmdb(tmp_path, {f"x_{step}": np.zeros(2000) for step in range(40)})
    out, _ = run_script(
        tmp_path,
        """
        import os, episodepipes as ep
        def attempt(action):
            try:
                action()
            except ep.PipeError as error:
                print(type(error).__name__, error)
        def batches():
            stages = ep.read_lmdb({"x": "x_{step}"}) | ep.segment(1) | ep.batch(1)
            return iter(ep.source(["."]) | stages | ep.collate(workers=0, cache_bytes=0))
        started = batches()
        next(started)
        os.truncate("data.mdb", 200_000)
        attempt(lambda: list(started))
        for size in (200_000, 8192, 5000, 4096, 100, 0):
            os.truncate("data.mdb", size)
            attempt(lambda: list(batches()))
        """,
    )
    lines = out.splitlines()
    assert len(lines) == 7 and all("data.mdb: " in line for line in lines)
    assert lines[0].startswith("ChangedError")
    assert all(line.startswith("DataError") for line in lines[1:])
    assert all("truncated" in line for line in lines[1:-1]) and "empty" in lines[-1]


def test_a_database_that_is_rewritten_is_noticed(tmp_path):
    episode = (flat(tmp_path) | ep.read_lmdb(STEPS)).peek()
    write_lmdb(tmp_path, {"x_0": torch.ones(3), "more": bytes(99_999)})
    with pytest.raises(ep.StorageError, match=r"data\.mdb: the file changed"):
        episode["x"][0]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"x_7": None}, {}, '"x_7" is missing, though later steps exist'),
        (
            {"x_7": None},
            {"episode_key": "ep_{step}"},
            'no key "x_7"; it has keys such as "done_0", "ep_0", "last", "name_0", "x_0"',
        ),
        ({"x_15": None}, {"last_step_key": "last"}, '"last" says the last step is 15, but the keys end at 14'),
        ({"ep_15": None}, {"episode_key": "ep_{step}"}, r'"x_15" exists, but there is no "ep_\{step\}"'),
        ({"x_7": b"torn"}, {}, '"x_7": not a whole pickle'),
        ({"x_7": b""}, {}, '"x_7": not a whole pickle'),
        ({"x_7": pickle.dumps(os.getcwd)}, {}, r'"x_7": the pickle names \w+.getcwd'),
        (
            {"x_7": pickle.dumps(torch.full((3,), 0.5, dtype=torch.double))},
            {},
            r'"x_7": it is float64 \[3\] where .* int64',
        ),
        ({"x_7": pickle.dumps(torch.tensor([1]))}, {}, r'"x_7": it is int64 \[1\] where'),
        ({}, {"codec": "jpeg"}, '"x_0": not a JPEG'),
        ({}, {"codec": lambda data: 1 / 0}, '"x_0": its codec raised ZeroDivisionError'),
        ({}, {"episode_key": "episode_{step}"}, r'no key fits "episode_\{step\}"; it has keys such as "done_0"'),
        ({}, {"episode_key": "x_{step}"}, '"x_0" holds 3 values where one is needed'),
    ],
)
def test_bad_content_names_the_file_and_key(tmp_path, change, options, message):
    source = flat(tmp_path)
    with lmdb.open(str(tmp_path), lock=False) as database, database.begin(write=True) as writer:
        for key, value in change.items():
            writer.delete(key.encode()) if value is None else writer.put(key.encode(), value)
    with pytest.raises(ep.DataError, match=f"{tmp_path}/data.mdb: {message}"):
        list(source | ep.read_lmdb(STEPS, **options) | ep.batch(9) | ep.collate())


def test_a_cut_jpeg_is_an_error(tmp_path):
    source = write_lmdb(tmp_path, {"x_0": jpeg(picture(0))[:-200]})
    with pytest.raises(ep.DataError, match='"x_0": the JPEG is damaged'):
        (source | ep.read_lmdb(STEPS, codec="jpeg")).peek()["x"][:]


@pytest.mark.parametrize(
    ("bad", "message"),
    [(jpeg(picture(0))[:-200], "the JPEG is damaged"), (jpeg(picture(0, 8, 8)), "it is uint8")],
    ids=["cut", "small"],
)
def test_a_bad_jpeg_among_pickled_ones_is_named(tmp_path, bad, message):
    stored = [jpeg(picture(0))] * 3 + [bad]
    source = write_lmdb(
        tmp_path, {f"x_{n}": torch.tensor(list(data), dtype=torch.uint8) for n, data in enumerate(stored)}
    )
    column = (source | ep.read_lmdb(STEPS, codec=("pickle", "jpeg"))).peek()["x"]
    np.testing.assert_array_equal(column[:3], [pillow(stored[0])] * 3)
    with pytest.raises(ep.DataError, match=f'"x_3": {message}'):
        column[:]


def test_a_wrong_path_creates_nothing(tmp_path):
    for path in (tmp_path, tmp_path / "typo"):
        with pytest.raises(ep.StorageError, match="no such file"):
            list(ep.source([path]) | ep.read_lmdb(STEPS))
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    ("keys", "options"),
    [({"x": "x_{frame}"}, {}), ({"x": "x"}, {}), (STEPS, {"codec": "png"}), (STEPS, {"codecs": {"y": "jpeg"}}),
     (STEPS, {"episode_key": "e_{step}", "done_key": "d_{step}"}), ({**STEPS, "y": "{episode}/{step}"}, {}),
     (STEPS, {"done_key": "done"})],
)  # fmt: skip
def test_a_schema_that_makes_no_sense_is_refused(keys, options):
    with pytest.raises(ValueError):
        ep.read_lmdb(keys, **options)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([], '"b/act/0" is missing, though "b/obs/0" exists'),
        ([1, 2], '"b/act/0" is missing'),
        ([0], '"act" has 1 steps'),
    ],
)
def test_columns_that_disagree_lose_nothing_silently(tmp_path, order, steps, message):
    values = {f"{path}/{step}": step for path in ("a/obs", "a/act", "b/obs") for step in range(3)}
    source = write_lmdb(tmp_path, values | {f"b/act/{step}": step for step in steps})
    with pytest.raises(ep.DataError, match=message):
        list(source | ep.read_lmdb({name: f"{{episode}}/{name}/{{step}}" for name in ["act", "obs"][::order]}))


def test_a_final_observation_is_reached_by_offset(tmp_path):
    source = write_lmdb(tmp_path, {"x_0": [[5]], "x_1": [[6]], "a_0": 0})
    episodes = source | ep.read_lmdb({**STEPS, "a": "a_{step}"}, length_from="a")
    assert plain((episodes | ep.batch(1) | ep.collate([ep.Field("x", [0, 1])])).peek()["x"]) == [[[[[5]], [[6]]]]]
