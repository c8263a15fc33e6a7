"""Lists of episodes, TensorDicts, logs that name pictures, and what all layouts must do."""

import json
import pickle
import sys
import types

import numpy as np
import pytest
import torch

import episodepipes as ep
from episodepipes.cli.main import main
from episodepipes.testing import check_column, made_formats
from samples import write_maniskill, write_minari, write_stale_lerobot, write_tub, write_udacity, write_videos_with_npz
from support import contents, plain, write_npz

DEMOS = [{"obs": {"x": np.arange(n + 1.0)}, "actions": np.arange(n), "goal": np.zeros(9), "id": n} for n in (4, 2)]
SAVE = {
    "pkl": lambda path, value: path.write_bytes(pickle.dumps(value)),
    "pt": lambda path, value: torch.save(value, path),
    "npz": lambda path, value: np.savez(path, np.fromiter(value, object)),
}


@pytest.mark.parametrize("suffix", SAVE)
def test_a_list_of_episodes(tmp_path, suffix):
    SAVE[suffix](tmp_path / f"demos.{suffix}", DEMOS)
    for episode, demo in zip(ep.open_dataset(tmp_path), DEMOS, strict=True):
        assert contents(episode) == {"obs/x": demo["obs"]["x"].tolist(), "actions": demo["actions"].tolist()}
        assert (episode.meta["id"], episode.meta["goal"].shape) == (demo["id"], (9,))
    steps = [[{"obs": np.full(2, t), "action": np.full(2, -t), "reward": 1.0} for t in range(n)] for n in (3, 1)]
    SAVE[suffix](tmp_path / f"demos.{suffix}", steps)
    assert [episode["obs"].shape for episode in ep.open_dataset(tmp_path)] == [(3, 2), (1, 2)]


def test_tensors_in_a_list_stay_apart_and_a_list_of_steps_is_one_episode(tmp_path):
    rows = torch.arange(6).view(2, 3)
    torch.save([{"action": row} for row in rows], tmp_path / "a.pt")
    assert (ep.open_dataset(tmp_path) | ep.batch(2) | ep.collate()).peek()["action"].tolist() == rows.tolist()
    steps = [{"obs": np.zeros(2), "action": np.zeros(2), "done": t in (1, 4)} for t in range(5)]
    SAVE["pkl"](tmp_path / "b.pkl", steps)
    assert list(map(len, ep.open_dataset(tmp_path / "b.pkl"))) == [2, 3]
    SAVE["pkl"](tmp_path / "b.pkl", [(0, 1, 0.5)])
    with pytest.raises(ep.DataError, match="parts have no names"):
        list(ep.open_dataset(tmp_path / "b.pkl"))
    SAVE["pkl"](tmp_path / "b.pkl", [print])
    with pytest.raises(ep.DataError, match="could run code"):
        list(ep.open_dataset(tmp_path / "b.pkl"))


def test_a_backup_or_statistics_beside_a_dataset_change_nothing(tmp_path):
    write_npz(tmp_path, 2, 3)
    SAVE["pkl"](tmp_path / "stats.pkl", {})
    (tmp_path / "old.tar").touch()
    with pytest.warns(ep.DataWarning, match='left out: "old.tar", "stats.pkl"'):
        assert len(ep.open_dataset(tmp_path)) == 2


@pytest.fixture
def tensor_dict(monkeypatch):
    """A class that is pickled as tensordict's is."""
    module = types.ModuleType("tensordict")

    class TensorDict:
        def __init__(self, entries, *batch_size):
            self.state = {"_tensordict": entries, "_device": None, "_batch_size": torch.Size(batch_size)}

        def __reduce__(self):
            return _make_td, (TensorDict, self.state)

    def _make_td(): ...

    for one in (TensorDict, _make_td):
        one.__module__, one.__qualname__ = module.__name__, one.__name__
        setattr(module, one.__name__, one)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return TensorDict


@pytest.mark.parametrize("batch_size", [(8,), (2, 4)])
def test_a_tensor_dict_in_a_file_or_a_folder(tmp_path, tensor_dict, batch_size):
    x = torch.arange(8).view(batch_size)
    done = torch.isin(x, torch.tensor([0, 3, 5]))[..., None]
    torch.save(
        tensor_dict({"action": x, "next": tensor_dict({"done": done}, *batch_size)}, *batch_size), tmp_path / "a.pt"
    )
    for folder, key, values, more in [
        ("b", "action", x, {"next": {"type": "TensorDict"}}),
        ("b/next", "done", done, {}),
    ]:
        (tmp_path / folder).mkdir()
        values.numpy().tofile(tmp_path / folder / f"{key}.memmap")
        described = {key: {"shape": values.shape, "dtype": str(values.dtype)}, "shape": batch_size, **more}
        (tmp_path / folder / "meta.json").write_text(json.dumps(described))
    for name in ("a.pt", "b"):
        assert [e["action"][:].tolist() for e in ep.open_dataset(tmp_path / name)] == [[0], [1, 2, 3], [4, 5], [6, 7]]


@pytest.mark.parametrize("kind", ["arrow", "parquet"])
def test_minaris_arrow_as_its_own_library_reads_it(tmp_path, kind):
    dataset = write_minari(tmp_path, kind)
    for ours, theirs in zip(ep.open_dataset(tmp_path), dataset.iterate_episodes(), strict=True):
        expected = {f"observations/pair/{place}": part for place, part in enumerate(theirs.observations["pair"])}
        expected |= {"observations/image": theirs.observations["image"], "infos/depth": theirs.infos["depth"]}
        expected |= {key: getattr(theirs, key) for key in ("actions", "rewards", "terminations", "truncations")}
        assert contents(ours) == plain(expected) and len(ours) == len(theirs)


def test_a_tub_is_cut_where_steps_are_deleted_or_a_session_ends(tmp_path):
    write_tub(tmp_path)
    assert [(episode["cam"][:, 0, 0, 0] // 40).tolist() for episode in ep.open_dataset(tmp_path)] == [
        [0],
        [2, 3, 4],
        [5],
    ]


def test_a_log_finds_its_pictures_and_none_elsewhere(tmp_path):
    (run := tmp_path / "run").mkdir()
    write_udacity(run)
    assert ep.open_dataset(run).peek()["left"][:, 0, 0, 0].tolist() == [0, 40, 80]
    (run / "IMG/1.jpg").rename(tmp_path / "1.jpg")
    with pytest.raises(ep.DataError, match=r"1.jpg', which is not below"):
        ep.open_dataset(run).peek()["left"][:]
    (run / "driving_log.csv").write_text(f"a,b\n../1.jpg,{tmp_path}/1.jpg\n")
    assert contents(ep.open_dataset(run / "driving_log.csv").peek()) == {"a": ["../1.jpg"], "b": [f"{tmp_path}/1.jpg"]}


LAYOUTS = {
    "rlds": (lambda at: made_formats.write_rlds(at, [3, 1, 4], size=16), [3, 1, 4]),
    "zarr": (lambda at: made_formats.write_zarr(at / "a.zarr", [3, 6], size=16), [3, 6]),
    "tar": (lambda at: made_formats.write_tar(at / "0.tar", [3, 6], size=16), [3, 6]),
    "pickle": (lambda at: SAVE["pkl"](at / "a.pkl", DEMOS), [4, 2]),
    "flat": (lambda at: np.savez(at / "a.npz", acts=np.arange(5), obs=np.arange(7), indices=[2]), [2, 3]),
    "padded": (lambda at: np.savez(at / "a.npz", acts=np.eye(2, 3), obs=np.eye(2, 4), lengths=[3, 1]), [3, 1]),
    "minari": (write_minari, [3, 5]),
    "donkey": (write_tub, [1, 3, 1]),
    "udacity": (write_udacity, [3]),
    "maniskill": (write_maniskill, [3, 3]),
    "videos with npz": (write_videos_with_npz, [3, 3]),
    "stale lerobot": (write_stale_lerobot, [3, 4, 2]),
}


def batches(episodes, **options):
    return plain(episodes | ep.segment(2, pad="end") | ep.shuffle() | ep.batch(3) | ep.collate(**options))


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_is_sound_and_the_same_on_any_workers(tmp_path, name, capsys):
    LAYOUTS[name][0](tmp_path)
    episodes = list(ep.open_dataset(tmp_path))
    assert list(map(len, episodes)) == LAYOUTS[name][1] and len(set(plain(episodes))) == len(episodes)
    for column in episodes[-1].columns.values():
        check_column(column)
    expected = batches(ep.source(episodes), workers=0)
    assert batches(ep.open_dataset(tmp_path), workers=2, executor="processes") == expected
    assert batches(ep.source(pickle.loads(pickle.dumps(episodes))), cache_bytes=0) == expected
    assert main(["check", str(tmp_path)]) == main(["inspect", str(tmp_path)]) == 0, capsys.readouterr()


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.integration
def test_every_layout_from_a_store(tmp_path, cloud, name):
    LAYOUTS[name][0](tmp_path)
    remote = ep.open_dataset(cloud.publish(tmp_path), storage_options=cloud.options)
    assert batches(remote) == batches(ep.open_dataset(tmp_path))


def test_globs_and_lists_of_places(tmp_path):
    for name in ("run_1", "run_2", "other", "run_[1]"):
        (tmp_path / name).mkdir()
        write_npz(tmp_path / name, 2, 3)
    assert plain(ep.open_dataset(tmp_path / "run_?")) == [f"run_{n}/{k}.npz" for n in (1, 2) for k in (0, 1)]
    assert plain(ep.open_dataset(tmp_path / "*r/1.npz")) == ["other/1.npz"]
    assert plain(ep.open_dataset(tmp_path / "run_[1]")) == ["0.npz", "1.npz"]
    places = [tmp_path / "run_2", tmp_path / "run_1/0.npz", tmp_path / "run_2/1.npz"]
    assert plain(ep.open_dataset(places)) == ["run_2/0.npz", "run_2/1.npz", "run_1/0.npz"]
    with pytest.raises(ep.StorageError, match="no file matches"):
        ep.open_dataset(tmp_path / "walk*")


def test_a_readers_advice_can_be_followed_in_python_and_in_a_shell(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("0.5,1\n0.25,2\n")
    assert main(["check", str(tmp_path)]) == 1
    said = capsys.readouterr().out
    assert "--set header=" in said and "damaged" not in said
    assert main(["inspect", str(tmp_path), "--set", "header=['x', 'y']"]) == 0
    exec(capsys.readouterr().out.partition("\n\nimport")[2].join(["import", ""]), names := {})
    assert (
        names["batch"]["y"].tolist()
        == [[1, 2]]
        == [ep.open_dataset(tmp_path, header=["x", "y"]).peek()["y"][:].tolist()]
    )
    with pytest.raises(ValueError, match='read_table, which takes no "split"'):
        ep.open_dataset(tmp_path, split="val")
