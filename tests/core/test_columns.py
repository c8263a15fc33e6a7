"""Views and computed columns give the right steps, and cost no more decoding than the column below them."""

import pickle
from collections import Counter

import numpy as np
import pytest

import episodepipes as ep
from episodepipes.core.rows import INDEX
from episodepipes.extending import Computed, Rows, Slice, StepReader
from episodepipes.testing import check_column

SMALL = ep.Field("v", transform=[ep.transforms.channels_first, ep.transforms.resize(8, 8)])


class Frames(ep.EncodedColumn):
    """Every pixel of row r is r. It notes each row that it decodes."""

    def __init__(self, name, length=40, side=128, unit="prefix", blocks=10):
        super().__init__(length, (side, side, 3), "uint8", identity=str(name), blocks=blocks, unit=unit)
        self.decoded = Counter()

    def decode(self, block, rows, out, session):
        self.decoded.update(rows.tolist())
        out[:] = rows[:, None, None, None]


def numbers(length=12):
    return Computed([range(length)], np.negative, whole=True)


@pytest.mark.parametrize(
    "index",
    [
        range(2, 9),
        range(1, 12, 3),
        range(11, -1, -2),
        np.array([7, 7, 0, 11, 3]),
        Computed([range(0, 12, 2)], np.positive, layout=INDEX),
        Computed([range(12)], np.flip, whole=True),
    ],
)
def test_any_index_gives_its_rows(index):
    rows = np.asarray(index)
    check_column(view := Rows(numbers(), index), -rows)
    check_column(Rows(view, np.array([3, 1, 1])), -rows[[3, 1, 1]])
    assert list(view) == [view[step] for step in range(len(view))] == (-rows).tolist()


def test_an_index_with_a_second_axis_stacks_rows():
    vectors = ep.Episode.from_arrays({"x": np.arange(8).reshape(4, 2)})["x"]
    check_column(Rows(vectors, np.array([[0, 0], [0, 1], [3, 2]])), [[0, 1, 0, 1], [0, 1, 2, 3], [6, 7, 4, 5]])


def test_views_of_different_rows_are_not_taken_for_each_other():
    base = numbers()
    views = [Slice(base, 0, 3), *(Rows(base, index) for index in (range(0, 6, 2), np.array([0, 1, 6])))]
    totals = [Computed([view], np.cumsum, token="total", whole=True)[-1] for view in views]
    assert totals == [-3, -6, -7] and pickle.loads(pickle.dumps(views[2]))[:].tolist() == [0, -1, -6]


def test_steps_whose_layout_changes_are_refused():
    column = Computed([range(4)], lambda steps: steps if steps[0] < 2 else steps / 2, label="halves")
    with pytest.raises(ep.DataError, match="halves gave steps of float64"):
        column[2:]


@pytest.mark.parametrize(
    ("stage", "field"),
    [
        (ep.subsample(2, offset=0), SMALL),
        (ep.subsample(4, offset=1), SMALL),
        (ep.resample(7, source=10), SMALL),
        (ep.resample(25, source=10), SMALL),
        (ep.map(lambda episode: episode[np.arange(40) % 3 < 2]), SMALL),
        (ep.conform({"v": (8, 8, 3)}), "v"),
        (ep.conform({"v": (40, 40, 3)}) | ep.subsample(2, offset=0), SMALL),
        (ep.subsample(2, offset=0) | ep.conform({"v": (40, 40, 3)}), "v"),
    ],
)
def test_frames_that_fit_the_cache_once_resized_stay_there_behind_any_view(tmp_path, stage, field):
    columns = [Frames((tmp_path, k)) for k in range(8)]
    episodes = ep.source([ep.Episode(str(k), 40, {"v": column}) for k, column in enumerate(columns)]) | stage
    steps = episodes | ep.segment(None) | ep.shuffle() | ep.batch(16)
    batches = steps | ep.collate([field], workers=0, cache_bytes=2**22)
    for _ in range(3):
        found = {
            tuple(id.tolist()): int(v.max()) for b in batches for id, v in zip(b["segment_id"], b["v"], strict=True)
        }
    assert {count for column in columns for count in column.decoded.values()} == {1}
    expected = episodes.peek()["v"][:].max((1, 2, 3)).tolist()
    assert [found[3, step] for step in range(len(expected))] == expected


JOBS = {
    "stats": lambda episodes, folder: ep.stats(episodes, ["v"], workers=2),
    "stats of a field": lambda episodes, folder: ep.stats(episodes, [ep.Field("v", offsets=[0, 1])]),
    "extend": lambda episodes, folder: ep.ReplayBuffer(600).extend(episodes),
    "write_npz": lambda episodes, folder: (episodes | ep.write_npz(folder / "out", compress=False)).run(),
    "write_lmdb": lambda episodes, folder: (episodes | ep.write_lmdb(folder / "out", {"v": "{episode}/{step}"})).run(),
    "cache": lambda episodes, folder: (episodes | ep.cache(["v"])).run(),
}


@pytest.mark.parametrize("job", JOBS)
def test_a_job_decodes_an_array_of_many_episodes_once(tmp_path, job):
    column = Frames(tmp_path, 500, side=4, unit="block", blocks=500)
    episodes = [ep.Episode(str(k), 50, {"v": Slice(column, 50 * k, 50)}) for k in range(10)]
    JOBS[job](ep.source(episodes), tmp_path)
    assert set(column.decoded.values()) == {1}


def test_a_reader_keeps_only_what_the_next_episode_uses_until_episodes_come_back(tmp_path):
    reader, columns = StepReader(), [Frames((tmp_path, k), 400, unit="block", blocks=400) for k in range(2)]
    for k in (0, 0, 1, 1, 0, 1, 0, 1, 0, 1, 0):
        with reader.episode():
            columns[k][0]
    assert [column.decoded[0] for column in columns] == [2, 2]
