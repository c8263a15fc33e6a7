"""What a user's columns and stages may do without getting wrong batches."""

import dataclasses
import json

import numpy as np
import pytest

import episodepipes as ep
from support import episodes, plain

PRIVATE = ["_key", "_length", "_layout", "_known_layout", "_take", "_needs", "_skew", "_name", "_view", "_traits"]


def collated(*columns, stage=None, **options):
    made = ep.source([ep.Episode.from_arrays({"x": column}, id=str(n)) for n, column in enumerate(columns)])
    return (made | (stage or ep.take(9)) | ep.segment(2) | ep.batch(9) | ep.collate(**options)).peek()


class Constant(ep.Column):
    def __init__(self, value):
        super().__init__(2, (), "int64")
        self.value = value
        vars(self).update(dict.fromkeys(PRIVATE, "mine"))

    def read(self, steps, out):
        out[:] = self.value


@pytest.mark.parametrize(
    ("stage", "key", "factor"), [(None, "x", 1), (ep.cache(), "x", 1), (ep.derive("y", np.negative, "x"), "y", -1)]
)
def test_a_columns_private_names_are_its_own(stage, key, factor):
    assert collated(Constant(1), Constant(2), stage=stage)[key].tolist() == [[factor] * 2, [2 * factor] * 2]


def test_a_stages_private_names_are_its_own(workers):
    class Double(ep.Map):
        def __init__(self):
            self.workers, self.executor = workers["workers"], workers.get("executor", "threads")
            vars(self).update(dict.fromkeys(PRIVATE, "mine"))

        def apply(self, item, context):
            return 2 * item

    assert list(ep.source([1, 2]) | Double()) == [2, 4]


class Returning(ep.Column):
    def __init__(self, rows):
        super().__init__(2, (2,), "float32")
        self.rows = rows

    def read(self, steps, out):
        return self.rows


def test_rows_that_read_returns_are_used():
    column = Returning([[1.0, 2], [3, 4]])
    assert column[:].tolist() == collated(column)["x"][0].tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("rows", "message"), [(None, "left `out` unwritten"), (np.ones(2), r"returned float64 \[2\], where float32")]
)
def test_a_read_that_gives_no_rows_is_refused(rows, message):
    for reading in (lambda: Returning(rows)[:], lambda: collated(Returning(rows))):
        with pytest.raises(ep.PipeError, match=f"Returning.* {message}"):
            reading()


class Chunks(ep.Stream):
    def __init__(self, size, skip=(), token=None, workers=0):
        self.size = size

    def run(self, items, context):
        for episode in items:
            yield from (ep.Segment(episode, start, self.size) for start in range(0, len(episode), self.size))


@dataclasses.dataclass
class Scaled(ep.Map):
    factor: float = 1

    def apply(self, item, context):
        return item


@pytest.mark.parametrize(
    ("saved", "other", "message"),
    [
        (Chunks(4), Chunks(2), "Chunks: size was 4, and is 2"),
        (Chunks(4), Chunks(4, skip={"b", "a"}), r"skip was \[\], and is \{'a', 'b'\}"),
        (Chunks(4, np.arange(99)), Chunks(4, np.arange(1, 100)), "skip was <digest"),
        (Scaled(), Scaled(factor=0.5), r"Scaled: factor was 1, and is 0\.5"),
    ],
)
@pytest.mark.parametrize("around", [lambda pipe: pipe, lambda pipe: ep.mix([pipe], [1], until="never")])
def test_a_state_from_other_arguments_warns(saved, other, message, around):
    state = json.loads(json.dumps(around(episodes(8) | saved).state_dict()))
    with pytest.warns(ep.DataWarning, match=message):
        around(episodes(8) | other).load_state_dict(state)


def test_the_same_arguments_resume_in_silence_and_no_secret_is_saved():
    pipe, resumed = episodes(8) | Chunks(4, token="hush"), episodes(8) | Chunks(size=4, token="hush", workers=3)
    next(iter(pipe))
    resumed.load_state_dict(state := pipe.state_dict())
    assert plain(resumed) == [(0, 4)] and "hush" not in json.dumps(state)
