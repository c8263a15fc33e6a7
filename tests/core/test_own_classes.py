"""What a user's columns and stages may do without getting wrong batches."""

import dataclasses
import json

import numpy as np
import pytest

import episodepipes as ep
from episodepipes.testing import check_stage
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
    def __init__(self, size, skip=(), **more):
        self._size, self.skip, self.calls = size, skip, 0
        vars(self).update(more)

    def run(self, items, context):
        self.calls += 1
        for episode in items:
            yield from (ep.Segment(episode, start, self._size) for start in range(0, len(episode), self._size))


@dataclasses.dataclass(slots=True)
class Turned(ep.Expand):
    by: int = 0

    def count(self, item):
        return len(item)

    def pick(self, item, k):
        return ep.Segment(item, (k + self.by) % len(item), 1)


def with_class_attribute(size):
    return type("Chunks", (Chunks,), {"size": size})(4)


@pytest.mark.parametrize(
    ("saved", "other", "message"),
    [
        (Chunks(4), Chunks(2), "_size=4.*\n.*_size=2"),
        (Chunks(4), Chunks(4, skip={"b", "a"}), r"skip=\[\].*\n.*skip=\['a', 'b'\]"),
        (Chunks(4, np.arange(99)), Chunks(4, np.arange(1, 100)), "skip='<digest"),
        (Chunks(4, tokens=8), Chunks(4, tokens=9), "tokens=9"),
        (Turned(), Turned(3), r"Turned\(seed=0, by=3\)"),
        (with_class_attribute(1), with_class_attribute(2), " size=2"),
    ],
)
@pytest.mark.parametrize("around", [lambda pipe: pipe, lambda pipe: ep.mix([pipe], [1], until="never")])
def test_a_state_from_a_stage_with_other_attributes_is_refused(saved, other, message, around):
    state = json.loads(json.dumps(around(episodes(8) | saved).state_dict()))
    with pytest.raises(ep.StateError, match=message):
        around(episodes(8) | other).load_state_dict(state)


def test_what_decides_no_order_may_change_and_no_secret_is_saved():
    pipe = episodes(8) | Chunks(4, token="hush", root="/here", url="s3://me:hush@a", function=min)
    resumed = episodes(8) | Chunks(4, token="new", root="/there", url="s3://b", function=max, workers=3)
    next(iter(pipe))
    resumed.load_state_dict(state := pipe.state_dict())
    assert plain(resumed) == [(0, 4)] and "hush" not in json.dumps(state)


class Scaled(ep.Map):
    def __init__(self, factor):
        self.factor = factor

    def apply(self, item, context):
        return item * self.factor


def test_a_maps_attributes_are_free_like_any_function():
    pipe, resumed = (ep.source([1, 2]) | Scaled(factor) for factor in (1, 10))
    next(iter(pipe))
    resumed.load_state_dict(pipe.state_dict())
    assert list(resumed) == [20]


class Cropped(ep.Map):
    constant = True

    def __init__(self, start):
        self.start = start

    def apply(self, item, context):
        return item[int(self.start(context)) :]


def test_a_constant_map_that_draws_is_refused():
    with pytest.raises(TypeError, match="set constant = False"):
        list(episodes(8) | Cropped(lambda context: context.rng.integers(4)) | ep.segment(2))


@pytest.mark.parametrize("start", [lambda context: context.epoch % 2, lambda context: context.position % 2])
def test_check_stage_names_a_constant_map_that_goes_by_its_context(start):
    with pytest.raises(AssertionError, match="Cropped sets constant = True"):
        check_stage(Cropped(start))


@pytest.mark.parametrize("module", ["mine", "episodepipes.formats.mine"])
def test_a_decoder_may_return_its_own_scratch_array_in_any_module(module):
    scratch = np.zeros(2, np.int64)

    class Reusing(ep.EncodedColumn):
        __module__ = module

        def decode(self, block, rows, out, session):
            scratch[:] = rows
            return scratch

    episode = ep.Episode("", 4, {"x": Reusing(4, (), np.int64, identity=module, blocks=2)})
    pipe = ep.source([episode]) | ep.segment(None) | ep.repeat(2) | ep.batch(1) | ep.collate(workers=0)
    assert [batch["x"].item() for batch in pipe] == [0, 1, 2, 3] * 2
