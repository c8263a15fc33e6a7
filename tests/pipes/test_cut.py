"""Files that hold many episodes. `x` counts the file's steps."""

import csv
import itertools
import re

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import episodepipes as ep
from episodepipes.extending import cut_up
from episodepipes.testing import check_column
from support import Counted, check_resumes, plain

pytestmark = pytest.mark.filterwarnings("ignore:.*episodes are left out")
LENGTHS = [4, 1, 7, 3]
X, ENDS = np.arange(15), np.cumsum(LENGTHS)
LAST, FIRST = np.isin(X, ENDS - 1), np.isin(X, [0, *ENDS])
PIECES = [part.tolist() for part in np.split(X, ENDS[:-1])]


def flat(meta=None, **arrays):
    return ep.source([ep.Episode.from_arrays({"x": X, **arrays}, id="log", meta=meta, length_from="x")])


def steps(episodes, key="x"):
    return [episode[key][:].tolist() for episode in episodes]


@pytest.mark.parametrize(
    "rule",
    [
        {"ends": "last"},
        {"ends": ["early", "late"]},
        {"starts": "first"},
        {"by": "number"},
        {"by": "name"},
        {"indices": "cuts"},
        {"indices": ENDS},
        {"indices": [0, 4, 5, 12]},
        {"lengths": LENGTHS},
        {"lasts": ENDS - 1},
        {"within": "name"},
    ],
)
def test_every_rule_gives_the_same_episodes(rule):
    number = np.repeat([7, 2, 9, 0], LENGTHS)
    arrays = {"last": LAST[:, None] * 1.0, "early": LAST & (X < 5), "late": X == 11, "first": FIRST, "number": number}
    episodes = flat({"cuts": ENDS[:-1], "seed": 3}, name=number.astype(str), **arrays) | ep.cut(**rule)
    assert steps(episodes) == PIECES and plain(episodes) == [f"log/{k}" for k in range(4)]
    assert [(episode.number, episode.meta["seed"]) for episode in episodes] == [(k, 3) for k in range(4)]
    check_resumes(lambda: episodes | ep.segment(2, pad="end") | ep.shuffle())


def test_only_the_flags_are_read_and_no_offset_crosses():
    image = Counted(np.arange(16))
    episodes = flat(done=LAST, image=image) | ep.cut(ends="done")
    assert len(episodes) == 4 and not image.seen
    batch = (episodes | ep.segment(None) | ep.batch(15) | ep.collate([ep.Field("image", 1)])).peek()
    assert batch["image"].tolist() == np.where(LAST & (X < 14), 0, X + 1).tolist()  # only the last has a final row


def test_arrays_with_a_row_for_each_episode():
    meta = {"obs": np.arange(19), "returns": [1.0, 2.0, 3.0, 4.0]}
    episodes = flat(meta) | ep.cut(lengths=LENGTHS, final=["obs"], each=["returns"])
    assert steps(episodes, "obs") == [[0, 1, 2, 3, 4], [5, 6], list(range(7, 15)), [15, 16, 17, 18]]
    assert [dict(episode.meta) for episode in episodes] == [{"returns": value} for value in meta["returns"]]
    with pytest.raises(ep.DataError, match='"obs" has 19 rows, where 2 episodes with 15 steps need 17'):
        list(flat(meta) | ep.cut(indices=[3], final=["obs"]))


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"lengths": [4, 4]}, "add up to 8"),
        ({"indices": [9, 4]}, "must rise"),
        ({"indices": [16]}, "must rise"),
        ({"indices": [1.5]}, "whole numbers"),
        ({"ends": "x"}, "one flag a step"),
        ({"starts": "absent"}, "no key"),
    ],
)
def test_a_rule_that_does_not_fit(rule, message):
    with pytest.raises(ep.DataError, match=message):
        list(flat() | ep.cut(**rule))


def test_one_rule_is_needed():
    for rule in [{}, {"ends": "a", "by": "b"}, {"by": "a", "merge_runs": True}, {"lengths": [1], "within": "a"}]:
        with pytest.raises(TypeError):
            ep.cut(**rule)


def test_a_number_that_comes_back():
    assert steps(flat(env=X % 2) | ep.cut(by="env")) == [X[::2].tolist(), X[1::2].tolist()]
    again = flat(number=np.repeat([0, 1, 0, 1], LENGTHS))
    with pytest.raises(ep.DataError, match=r'cut\(within="number"\).*reused=True'):
        list(again | ep.cut(by="number"))
    assert steps(again | ep.cut(by="number", reused=True)) == PIECES
    assert steps(again | ep.cut(within="number")) == [PIECES[0] + PIECES[2], PIECES[1] + PIECES[3]]


def save_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


def save_csv(path, arrays):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([arrays, *zip(*(array.tolist() for array in arrays.values()), strict=True)])


SAVE = {
    "hdf5": save_hdf5,
    "npz": lambda path, arrays: np.savez_compressed(path, **arrays),
    "pt": lambda path, arrays: torch.save({key: torch.as_tensor(array) for key, array in arrays.items()}, path),
    "csv": save_csv,
    "parquet": lambda path, arrays: pq.write_table(pa.table(arrays), path),
}


def saved(folder, suffix="hdf5", name="data", **arrays):
    SAVE[suffix](path := folder / f"{name}.{suffix}", {"x": X, "actions": -X, **arrays})
    return path


@pytest.mark.parametrize("suffix", SAVE)
@pytest.mark.parametrize(
    "told",
    [
        {"terminals": LAST & (X < 5), "timeouts": LAST & (X > 5)},
        {"terminals": np.zeros(15), "timeouts": LAST * 1.0},
        {"done": LAST & (X < 14)},
        {"episode_starts": FIRST},
        {"episode_index": FIRST.cumsum(), "done": X == 2},
    ],
)
def test_a_flat_file_opens_as_its_episodes(tmp_path, suffix, told, workers):
    episodes = ep.open_dataset(saved(tmp_path, suffix, **told))
    assert steps(episodes) == PIECES
    batch = (episodes | ep.segment(7, pad="end") | ep.batch(4) | ep.collate(["x"], **workers)).peek()
    assert batch["x"].tolist() == [piece + [0] * (7 - len(piece)) for piece in PIECES]


@pytest.mark.parametrize("suffix", ["hdf5", "npz", "pt"])
@pytest.mark.parametrize("told", [{"indices": ENDS[:-1]}, {"episode_ends": ENDS}, {"episode_lengths": LENGTHS}])
def test_listed_boundaries_and_final_observations(tmp_path, suffix, told):
    more = {"obs": np.arange(19), "terminal": [True, False, True, True], "metadata/weights": np.zeros((4, 2))}
    episodes = ep.open_dataset(saved(tmp_path, suffix, **told, **more))
    assert steps(episodes) == PIECES and steps(episodes, "obs")[1:3] == [[5, 6], list(range(7, 15))]
    assert [(e.meta["terminal"], e.meta["metadata/weights"].shape) for e in episodes] == [
        (t, (4, 2)) for t in more["terminal"]
    ]


def each_advice(path, cause, **options):
    """The steps that each line of the refusal gives."""
    with pytest.raises(ep.DataError, match=cause) as refusal:
        ep.open_dataset(path, **options)
    lines = re.findall(r", use (.*?\))\.(?: If|$)", str(refusal.value))
    return [steps(eval(line, vars(ep) | {"url": path})) for line in lines]


def test_a_flag_that_stays_true(tmp_path):
    success = np.isin(X, [1, 2, 3, 8, 9, 10, 11])
    assert steps(ep.open_dataset(saved(tmp_path, terminals=success, timeouts=LAST))) == PIECES
    assert list(map(len, ep.open_dataset(saved(tmp_path, terminals=success, timeouts=X % 5 == 4)))) == [5, 5, 5]
    assert len(ep.open_dataset(saved(tmp_path, terminals=X > 9))) == 1
    runs, each, whole = each_advice(saved(tmp_path, terminals=success), '"terminals" stays true')
    assert (list(map(len, runs)), len(each), len(whole)) == ([4, 8, 3], 8, 1)
    *_, by_timeouts = each_advice(saved(tmp_path, terminals=success, timeouts=X == 5), '"terminals" stays true')
    assert list(map(len, by_timeouts)) == [6, 9]
    assert len(each_advice(saved(tmp_path, done=X >= 0), '"done" stays true')[1]) == 15


def test_resets_that_no_end_flag_marks(tmp_path):
    assert len(ep.open_dataset(saved(tmp_path, terminals=X < 0, obs=X, next_obs=X + 1))) == 1
    assert steps(ep.open_dataset(saved(tmp_path, terminals=X < 0, obs=X, next_obs=X + 1 + LAST))) == PIECES
    assert each_advice(saved(tmp_path, not_done=~LAST), "not_done") == [PIECES, [X.tolist()]]
    np.savez(tmp_path / "long.npz", x=np.zeros(100_001, bool), terminals=np.zeros(100_001, bool))
    assert list(map(len, each_advice(tmp_path / "long.npz", "never true"))) == [101, 1]
    with pytest.raises(ep.DataError, match="one flag a step"):
        list(ep.open_dataset(saved(tmp_path, done=LAST * 2)))


@pytest.mark.parametrize(
    ("suffix", "told"),
    [
        ("csv", {"Episode ID": FIRST.cumsum()}),
        ("csv", {"Done": np.where(LAST, "Yes", "No")}),
        ("parquet", {"episode-id": FIRST.cumsum().astype(str)}),
        ("parquet", {"next.done": LAST}),
        ("npz", {"EpisodeID": FIRST.cumsum()}),
        ("npz", {"episode_ends": ENDS - 1}),
        ("hdf5", {"Episode Lengths": LENGTHS}),
        ("hdf5", {"Terminal": LAST}),
        ("pt", {"is_done": LAST}),
        ("pt", {"IsFirst": FIRST}),
    ],
)
def test_names_in_any_spelling(tmp_path, suffix, told):
    assert steps(ep.open_dataset(saved(tmp_path, suffix, **told))) == PIECES


def lengths(url, **options):
    return [len(episode) for episode in ep.open_dataset(url, **options)]


def transitions(ends, noise=0.0, envs=()):
    """Observations that jump after each of `ends`."""
    rng = np.random.default_rng(0)
    path = rng.normal(size=(len(ends) + 1, *envs, 3))
    following = path[1:] + ends[..., None] + noise * rng.normal(size=path[1:].shape)
    return {"obs": path[:-1], "next_obs": following}


@pytest.mark.parametrize("noise", [0, 1e-4])
def test_time_limits_that_only_the_observations_show(tmp_path, noise):
    assert steps(ep.open_dataset(saved(tmp_path, terminals=X == 4, **transitions(LAST, noise)))) == PIECES
    assert lengths(saved(tmp_path, terminals=X == 4, **transitions(X < 0, noise))) == [5, 10]
    assert lengths(saved(tmp_path, terminals=X == 4, **transitions(LAST, 1.0))) == [5, 10]
    saved(tmp_path, name="more", terminals=X < 0, **transitions(X == 6, noise))
    saved(tmp_path, terminals=X == 4, **transitions(LAST, noise))
    assert lengths(tmp_path) == [*LENGTHS, 7, 8]


def test_a_late_time_limit_is_found_in_a_part_of_a_large_file(tmp_path):
    t = np.arange(600)
    observations = (t[:, None] + np.zeros(2**13)).astype(np.float32)
    arrays = {"obs": observations, "next_obs": observations + 1 + (t == 549)[:, None]}
    np.savez(tmp_path / "a.npz", action=t, terminals=(t % 20 == 19) & (t < 500), **arrays)
    assert lengths(tmp_path) == [20] * 25 + [50, 50]


def test_resets_show_what_a_doubtful_flag_means(tmp_path):
    flag = np.isin(X, [1, 2, 3, 8, 9, 10, 11])
    assert len(lengths(saved(tmp_path, done=flag, **transitions(flag)))) == 8
    assert lengths(saved(tmp_path, done=flag, **transitions(np.isin(X, [3, 11])))) == [4, 8, 3]
    assert lengths(saved(tmp_path, done=flag, step=np.r_[:4, :8, :3])) == [4, 8, 3]


STEP = X - np.repeat(ENDS - LENGTHS, LENGTHS)


@pytest.mark.parametrize(
    ("suffix", "told"),
    [
        ("npz", {"episode_ends": LAST}),
        ("hdf5", {"done_flag": LAST}),
        ("csv", {"episode": 0 * X, "done": LAST}),
        ("csv", {"episode": np.repeat([0, 1, 0, 0], LENGTHS), "done": LAST}),
        ("csv", {"episode": np.repeat([0, 1, 0, 0], LENGTHS), "seed": np.repeat([1, 1, 2, 3], LENGTHS)}),
        ("csv", {"episode": np.repeat([0, 1, 0, 1], LENGTHS), "step": STEP, "done": X == 4}),
        ("csv", {"step": np.r_[:4, :1, :7, :3] + 1, "done": X == 4}),
        ("csv", {"step": X % 3, "done": LAST & (X != 11), "timeout": X == 11, "seed": X, "rank": X // 2 % 7 % 4}),
        ("csv", {"episode": FIRST.cumsum(), "agent_id": np.where(STEP // 2 == 1, "human", "policy"), "done": LAST}),
        ("npz", {"agent_id": STEP // 2 == 1, "step": STEP, "done": LAST}),
    ],
)
def test_other_signs_of_an_end(tmp_path, suffix, told):
    assert steps(ep.open_dataset(saved(tmp_path, suffix, **told))) == PIECES


def test_agents_in_games(tmp_path):
    turns = {"agent_id": STEP % 2, "done": LAST}
    each = [[0, 2], [1, 3], [4], [5, 7, 9, 11], [6, 8, 10], [12, 14], [13]]
    for told in {}, {"game": FIRST.cumsum()}, {"episode": FIRST.cumsum()}:
        assert steps(ep.open_dataset(saved(tmp_path, **turns, **told))) == each
    own, taken_over = each_advice(saved(tmp_path, agent_id=X // 3 % 2, done=LAST), '"agent_id" changes')
    assert (own[0], taken_over) == ([0, 1, 2, 6, 7, 8, 12, 13, 14], PIECES)


def test_a_file_of_one_episode_is_not_cut_to_pieces(tmp_path):
    assert lengths(saved(tmp_path, done=X == 13)) == [15]
    for places in [10, 12, 13], [3, 4, 7, 13, 14]:
        assert each_advice(saved(tmp_path, done=np.isin(X, places)), '"done" flickers')[-1] == [X.tolist()]
    saved(tmp_path, name="a", done=X > 9, filler=np.zeros((15, 99)))
    assert lengths(tmp_path) == [15, 15]


@pytest.mark.parametrize("suffix", ["npz", "hdf5", "csv"])
@pytest.mark.parametrize(("key", "one", "several"), [("done", X < 0, LAST), ("episode", 0 * X + 9, FIRST.cumsum())])
def test_a_later_file_has_the_inner_ends(tmp_path, suffix, key, one, several):
    for name in range(3):
        saved(tmp_path, suffix, name, x=X + 100 * (name == 0), **{key: several if name == 1 else one})
    assert lengths(tmp_path) == [15, *LENGTHS, 15]


def test_inner_ends_in_a_file_that_was_not_looked_at_are_refused(tmp_path):
    for name in range(20):
        saved(tmp_path, "npz", name, done=LAST if name == 1 else X == 14, filler=np.zeros((15, 99 * (name == 0))))
    with pytest.raises(ep.DataError, match=r'1\.npz: holds several.*layout="npz"\) \| cut\(ends=\["done"\]\)'):
        lengths(tmp_path, max_errors=1)
    assert len(lengths([tmp_path / "1.npz", tmp_path])) == 23


def test_a_flattened_buffer_of_several_environments(tmp_path):
    ends = np.isin(np.arange(40).reshape(10, 4), [8, 21])
    arrays = {key: array.reshape(40, 3) for key, array in transitions(ends, envs=[4]).items()}
    path = saved(tmp_path, x=np.arange(40), actions=np.arange(40), done=np.arange(40) == 8, **arrays)
    assert [episode[:2] for episode in steps(ep.open_dataset(path))] == [[n, n + 4] for n in (0, 1, 2, 3, 12, 25)]
    of_three_steps = each_advice(saved(tmp_path, obs=X, next_obs=X + 3, done=X == 14), "3 rows on")
    assert list(map(len, of_three_steps)) == [3, 1]


@pytest.mark.parametrize("counts", [{"size": 15, "ptr": 15}, {"size": 40, "pos": 15}, {}])
def test_the_spare_rows_of_a_buffer(tmp_path, counts):
    arrays = {"x": X, "actions": -X, "obs": np.ones((15, 2)), "done": LAST & (X < 14)}
    spare = {key: np.concatenate([array, 0 * array, 0 * array[:10]]) for key, array in arrays.items()}
    path = saved(tmp_path, "npz", **spare, **counts)
    assert (steps(ep.open_dataset(path)) if counts else each_advice(path, "zeros from row 15")[0]) == PIECES


@pytest.mark.parametrize("key", ["seq_len", "ep_lens", "attention_mask", "n_real", "is_pad"])
def test_padding_under_other_names(tmp_path, key):
    real = np.arange(7) < np.array(LENGTHS)[:, None]
    told = {"attention_mask": real * 1, "is_pad": ~real}.get(key, np.array(LENGTHS))
    assert lengths(saved(tmp_path, x=real * 2.0, actions=real * 3.0, rewards=real * 1.0, **{key: told})) == LENGTHS


def test_flags_in_the_group_of_the_actions(tmp_path):
    save_hdf5(tmp_path / "a.h5", {"data/action": X, "data/done": LAST})
    assert steps(ep.open_dataset(tmp_path), "data/action") == PIECES


IN_TURN = [[0, 2, 4], [1, 3, 5, 7, 9], [6, 8, 10, 12, 14], [11, 13]]


@pytest.mark.parametrize(
    ("suffix", "told"),
    [
        ("csv", {"episode": np.array([0, 1, 0, 1, 0, 1, 2, 1, 2, 1, 2, 3, 2, 3, 2])}),
        ("parquet", {"Env ID": X % 2, "episode": np.array([0, 0, 0, 0, 0, 0, 1, 0, 1, 0, 1, 1, 1, 1, 1])}),
        ("csv", {"rank": X % 2, "done": np.isin(X, [4, 9])}),
        ("npz", {"env": X % 2, "done": np.isin(X, [4, 9])}),
        ("hdf5", {"env_idx": X % 2, "is_first": np.isin(X, [0, 1, 6, 11])}),
    ],
)
def test_environments_that_take_turns(tmp_path, suffix, told, workers):
    episodes = ep.open_dataset(saved(tmp_path, suffix, **told))
    assert steps(episodes) == IN_TURN
    batch = (episodes | ep.segment(5, pad="end") | ep.batch(4) | ep.collate(["x"], **workers)).peek()
    assert batch["x"].tolist() == [piece + [0] * (5 - len(piece)) for piece in IN_TURN]


def test_flags_show_whether_a_number_that_comes_back_is_a_new_episode(tmp_path):
    number, joined = np.repeat([0, 1, 0, 1], LENGTHS), [PIECES[0] + PIECES[2], PIECES[1] + PIECES[3]]
    assert steps(ep.open_dataset(saved(tmp_path, episode=number, done=LAST))) == PIECES
    assert steps(ep.open_dataset(saved(tmp_path, episode=number, done=LAST & (X > 5)))) == joined
    assert each_advice(saved(tmp_path, episode=number), '"episode" come back') == [joined, PIECES]


GRID = np.arange(14).reshape(2, 7).T + 1  # [T, environments]
GRID_ENDS = np.isin(GRID, [3, 12, 13])
GRID_PIECES = [[1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11, 12], [13], [14]]


@pytest.mark.parametrize("time_first", [True, False])
@pytest.mark.parametrize(
    ("suffix", "told"),
    [
        ("npz", {"dones": GRID_ENDS | (GRID % 7 == 0)}),
        ("pt", {"episode_starts": np.isin(GRID, [1, 4, 8, 13, 14])[..., None]}),
        ("hdf5", {"dones": GRID_ENDS, "obs": GRID, "next_obs": GRID + 1}),
        ("npz", {"dones": GRID_ENDS, "obs": np.zeros((8, 2, 3))}),
    ],
)
def test_environments_on_an_axis(tmp_path, suffix, told, time_first):
    arrays = {
        key: array if time_first else array.swapaxes(0, 1)
        for key, array in {"x": GRID, "actions": GRID, **told}.items()
    }
    episodes = ep.open_dataset(saved(tmp_path, suffix, **arrays))
    assert steps(episodes) == GRID_PIECES
    check_column(episodes.peek()["x"])


def test_an_axis_that_nothing_shows_is_asked_for(tmp_path):
    by_column, by_row, whole = each_advice(saved(tmp_path, x=GRID, actions=GRID, dones=GRID_ENDS), "either axis")
    assert (by_column, by_row[0], whole) == (GRID_PIECES, [1, 8], [GRID.tolist()])
    assert each_advice(saved(tmp_path, x=GRID, actions=GRID, rewards=GRID), "either axis")[1] == GRID.tolist()
    assert steps(ep.open_dataset(saved(tmp_path, x=GRID, actions=GRID, rewards=GRID, episode=X[:7]))) == GRID.tolist()


def test_agents_stay_together(tmp_path):
    both = np.stack([X, -X], 1)
    team = saved(tmp_path, "npz", actions=both, reward=X, done=np.stack([LAST, LAST], 1))
    assert steps(ep.open_dataset(team)) == PIECES
    numbered = saved(tmp_path, "npz", actions=both, reward=both, episode=FIRST.cumsum())
    assert steps(ep.open_dataset(numbered)) == PIECES
    for name in ("data", "more"):
        saved(tmp_path, "npz", name, actions=both, reward=both, done=np.stack([X > 8, X > 13], 1))
    assert steps(ep.open_dataset(tmp_path)) == [X.tolist()] * 2


@pytest.mark.parametrize("time_first", [True, False])
@pytest.mark.parametrize("sign", ["done", "done from then on", "mask", "lengths"])
def test_padding_is_left_out(tmp_path, sign, time_first):
    place, lengths = np.arange(7), np.array([[4], [2], [7]])
    rows = (np.arange(21).reshape(3, 7) + 1) * (place < lengths)
    told = {
        "done": {"done": place == lengths - 1},
        "done from then on": {"done": place >= lengths - 1},
        "mask": {"mask": (place < lengths) * 1.0},
        "lengths": {"lengths": lengths[:, 0]},
    }[sign]
    arrays = {
        key: array.T if time_first else array
        for key, array in {"x": rows, "actions": rows, "rewards": rows, **told}.items()
    }
    assert steps(ep.open_dataset(saved(tmp_path, **arrays))) == [[1, 2, 3, 4], [8, 9], list(range(15, 22))]


def test_a_folder_of_whole_episodes_is_as_it_was(tmp_path):
    for name, done in enumerate([X < 0, X == 14, X > 9]):
        saved(tmp_path, "npz", name, done=done)
    guessed, named = ep.open_dataset(tmp_path), ep.open_dataset(tmp_path, layout="npz")
    assert guessed.state_dict() == named.state_dict() and plain(guessed) == ["0.npz", "1.npz", "2.npz"]


def test_a_state_from_before_the_cut_is_refused_with_the_cure(tmp_path):
    saved(tmp_path, done=LAST)
    uncut, cut = (ep.open_dataset(tmp_path, layout=layout) | ep.segment(1) for layout in ("hdf5", "flat"))
    list(itertools.islice(uncut, 5))
    with pytest.raises(ep.StateError, match='layout="npz", "torch", "hdf5"'):
        cut.load_state_dict(uncut.state_dict())
        list(cut)
    (cured := ep.open_dataset(tmp_path, layout="hdf5") | ep.segment(1)).load_state_dict(uncut.state_dict())
    assert cured.peek().start == 5


def test_a_damaged_flat_file_is_skipped_and_numbers_stay_apart(tmp_path):
    for name in range(3):
        saved(tmp_path, "npz", name, done=LAST if name != 1 else LAST * 2, filler=np.zeros((15, 99 * (name == 0))))
    with pytest.warns(ep.DataWarning, match="1.npz"):
        episodes = list(ep.open_dataset(tmp_path, max_errors=1))
    assert len(episodes) == len({episode.number for episode in episodes}) == 8
    twice = ep.source(episodes) | ep.cut(by="x")
    assert len({episode.number for episode in twice}) == 30


@pytest.mark.parametrize("suffix", ["hdf5", "npz", "pt"])
def test_padded_episodes(tmp_path, suffix, workers):
    rows = np.arange(28).reshape(4, 7)
    more = {"obs": np.arange(64).reshape(4, 8, 2), "lengths": np.array(LENGTHS), "goal": np.eye(4)}
    SAVE[suffix](tmp_path / f"a.{suffix}", {"x": rows, "actions": -rows, **more})
    episodes = ep.open_dataset(tmp_path)
    assert steps(episodes) == [row[:length] for row, length in zip(rows.tolist(), LENGTHS, strict=True)]
    assert [e["obs"].shape for e in episodes] == [(n + 1, 2) for n in LENGTHS]
    batch = (episodes | ep.segment(3) | ep.batch(9) | ep.collate(["x", "goal"], **workers)).peek()
    assert batch["x"][:, 0].tolist() == [0, 1, 14, 17, 18, 21]
    assert batch["goal"].argmax(1).tolist() == [0, 0, 2, 2, 2, 3]


def test_unstacking_by_a_mask():
    def rows(mask):
        return ep.source([ep.Episode.from_arrays({"x": [[1, 2], [3, 4]], "mask": np.array(mask, bool)})])

    assert steps(rows([[1, 0], [1, 1]]) | ep.unstack("mask")) == [[1], [3, 4]]
    with pytest.raises(ep.DataError, match="real step after padding"):
        list(rows([[0, 1], [1, 1]]) | ep.unstack("mask"))


@pytest.mark.parametrize("given", [lambda table: table, list])
def test_the_pieces_of_a_users_format_are_named_after_their_file(tmp_path, given):
    class Tokens(ep.Format):
        many = True

        def open(self, file):
            return given(cut_up(ep.Episode.from_arrays({"x": X}), np.array([0, 4, 15])))

    for name in "ab":
        (tmp_path / name).touch()
    episodes = list(ep.open_dataset(tmp_path, layout=Tokens()))
    assert plain(episodes) == ["a/0", "a/1", "b/0", "b/1"]
    assert (episodes[3].location, episodes[3].file.name) == (f"{tmp_path / 'b'}, episode 1", "b")
