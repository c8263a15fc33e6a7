import pickle

import lmdb
import numpy as np
import pytest
import torch
from torchvision.io import decode_jpeg

import episodepipes as ep
from episodepipes.recipes import gr1
from episodepipes.testing.made_robots import write_calvin
from support import contents, episodes, plain


def tokenize(text):
    return torch.tensor([list(text.encode().ljust(77, b"\0"))], dtype=torch.int32)


@pytest.fixture(scope="module")
def calvin(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calvin")
    write_calvin(folder / "training", [6, 4])
    write_calvin(folder / "validation", [5], seed=1)
    return folder


def test_an_episode_for_each_annotation(calvin):
    found = list(ep.open_dataset(calvin))
    assert [(e.id, e.number, len(e)) for e in found] == [
        ("training/0", 0, 6),
        ("training/1", 1, 4),
        ("validation/0", 2, 5),
    ]
    assert (found[1].meta["instruction"], found[1].meta["task"]) == ("follow ball 1", "follow")
    for step in range(4):
        with np.load(calvin / f"training/episode_{358_008 + step:07d}.npz") as stored:
            assert all(np.array_equal(found[1][key][step], stored[key]) for key in stored)


def test_a_missing_step_or_a_wrong_folder(tmp_path):
    write_calvin(tmp_path, [4])
    (tmp_path / "episode_0358003.npz").unlink()
    with pytest.raises(ep.StorageError, match=r"episode_0358003\.npz: cannot be read: no such file"):
        ep.open_dataset(tmp_path).peek()["actions"][:]
    with pytest.raises(ep.DataError, match=r"has no lang_annotations/auto_lang_ann\.npy"):
        (ep.source([tmp_path / "lang_annotations"]) | ep.read_calvin()).peek()


def test_calvin_from_a_store(calvin, cloud):
    rest = ep.segment(3) | ep.shuffle() | ep.batch(2) | ep.collate(["rgb_gripper", "actions", "instruction"])
    remote = ep.open_dataset(cloud.publish(calvin), storage_options=cloud.options)
    assert plain(remote | rest) == plain(ep.open_dataset(calvin) | rest)


def test_the_converted_database_is_the_one_that_gr1_reads(calvin, tmp_path):
    gr1.write(calvin, tmp_path, tokenize, lambda text: torch.ones(1, 512).half())
    with lmdb.open(str(tmp_path), readonly=True, lock=False) as database, database.begin() as reader:
        values = {key.decode(): pickle.loads(value) for key, value in reader.cursor()}
    assert len(values) == 1 + 8 * 15 + 3 * 3 and values["cur_step"] == 14 and values["inst_1"] == "follow ball 1"
    assert [values[f"cur_episode_{step}"] for step in range(15)] == [0] * 6 + [1] * 4 + [2] * 5
    assert [step for step in range(15) if values[f"done_{step}"] is True] == [5, 9, 14]
    assert torch.equal(values["inst_token_1"], tokenize("follow ball 1")[0]) and values["inst_emb_2"].shape == (512,)
    with np.load(calvin / "training/episode_0358008.npz") as stored:
        assert torch.equal(values["abs_action_6"], torch.tensor(stored["actions"]))
        frame = decode_jpeg(values["rgb_static_6"]).permute(1, 2, 0).numpy()
        assert np.abs(frame.astype(int) - stored["rgb_static"]).mean() < 5


def test_gr1_windows_need_no_conversion(calvin, tmp_path):
    gr1.write(calvin, tmp_path, tokenize)
    options = {"batch_size": 4, "sequence_length": 3, "chunk_size": 2, "workers": 0}
    pairs = list(zip(gr1.windows(calvin, tokenizer=tokenize, **options), gr1.windows(tmp_path, **options), strict=True))
    assert len(pairs) == 3
    for raw, converted in pairs:
        assert raw.keys() == converted.keys()
        for key, value in raw.items():
            assert (value.dtype, value.shape) == (converted[key].dtype, converted[key].shape)
            assert (value.double() - converted[key]).abs().mean() <= (6 if "rgb" in key else 0)


@pytest.mark.parametrize("codec", ["pickle", "tensor", "npy", "json"])
@pytest.mark.parametrize(
    ("template", "marker"),
    [
        ("{episode}/NAME/{step:03d}", {}),
        ("NAME_{step}", {"episode_key": "e{step}"}),
        ("NAME_{step}", {"done_key": "d{step}"}),
    ],
)
def test_what_is_written_is_read_back(tmp_path, codec, template, marker):
    keys = {name: template.replace("NAME", name) for name in ("x", "image")} | {"task": "task_{episode}"}
    options = {"codec": codec, "codecs": {"task": "text"}, **marker}
    (episodes(3, 1, 12) | ep.write_lmdb(tmp_path, keys, **options)).run()
    back = list(ep.source([tmp_path]) | ep.read_lmdb(keys, **options))
    assert [(contents(e), dict(e.meta)) for e in back] == [(contents(e), dict(e.meta)) for e in episodes(3, 1, 12)]


def test_a_database_appears_whole_or_not_at_all(tmp_path):
    keys = {"x": "{episode}/{step}"}
    (episodes(3) | ep.write_lmdb(tmp_path, keys)).run()
    with pytest.raises(ep.StorageError, match="overwrite=True"):
        (episodes(4) | ep.write_lmdb(tmp_path, keys)).run()
    with pytest.raises(ep.DataError, match="has no steps"):
        (episodes(4, 0) | ep.write_lmdb(tmp_path, keys, overwrite=True)).run()
    assert [path.name for path in tmp_path.iterdir()] == ["data.mdb"]
    assert [len(episode) for episode in ep.source([tmp_path]) | ep.read_lmdb(keys)] == [3]


def test_a_database_grows_as_needed(tmp_path):
    (episodes(40, 40, side=400) | ep.write_lmdb(tmp_path, keys := {"image": "{episode}/{step}"})).run()
    assert np.array_equal(
        list(ep.source([tmp_path]) | ep.read_lmdb(keys))[1]["image"][39],
        list(episodes(40, 40, side=400))[1]["image"][39],
    )


def test_episodes_that_could_not_be_told_apart(tmp_path):
    with pytest.raises(ValueError, match="Tell episodes apart"):
        (episodes(2, 2) | ep.write_lmdb(tmp_path, {"x": "{step}"})).run()
    with pytest.raises(ep.DataError, match='Two values would have the key "task"'):
        (episodes(2, 2) | ep.write_lmdb(tmp_path, {"x": "{episode}/{step}", "task": "task"})).run()


@pytest.mark.parametrize(("place", "marker"), [("{episode}/{step}", None), ("{step}", "done_{step}")])
def test_poses_names_and_units_outlast_an_lmdb(tmp_path, place, marker):
    hand = ep.Episode.from_arrays({"state": [[1.0, 2, 3, 0, 0, 1, 0]], "action": [[2.0, 2, 3, 0, 0, 1, 0]]})
    pose, names = ep.Pose(position=0, rotation=3, form="quat_xyzw"), tuple("abcdefg")
    hands = ep.source([hand]) | ep.declare(["state", "action"], poses=[pose], names=names, unit="m")
    (hands | ep.write_lmdb(tmp_path, {"state": f"{place}/s", "action": f"{place}/a"}, done_key=marker)).run()
    back = ep.source([tmp_path]) | ep.read_lmdb({"now": f"{place}/s", "goal": f"{place}/a"}, done_key=marker)
    assert (tuple(back.peek().meaning("now").names), back.peek().meaning("goal").unit) == (names, "m")
    batch = (back | ep.segment(None) | ep.batch(1) | ep.collate([ep.Field("goal", relative_to="now")])).peek()
    assert batch["goal"].tolist() == [[-1, 0, 0, 0, 0, 0, 1]]


def test_joints_in_two_orders_are_still_matched_by_name_after_an_lmdb(tmp_path):
    arm = ep.source([ep.Episode.from_arrays({"state": [[1.0, 20]], "action": [[23.0, 2]]})])
    arm |= ep.declare("state", names=["a", "b"])
    keys = {"state": "{episode}/{step}/s", "action": "{episode}/{step}/a"}
    (arm | ep.declare("action", names=["b", "a"]) | ep.write_lmdb(tmp_path, keys)).run()
    steps = ep.source([tmp_path]) | ep.read_lmdb(keys) | ep.segment(None) | ep.batch(1)
    assert (steps | ep.collate([ep.Field("action", relative_to="state")])).peek()["action"].tolist() == [[3, 1]]
