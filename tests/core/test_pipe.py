import copy
import itertools
import pickle
import weakref

import pytest
import torch

import episodepipes as ep
from support import episodes, plain, write_npz


def shuffled():
    return ep.source(range(20)) | ep.shuffle()


def epoch(number):
    pipe = shuffled()
    pipe.set_epoch(number)
    return list(pipe)


def test_chaining_leaves_the_old_pipe_as_it_was():
    base = shuffled()
    derived = base | ep.take(3)
    assert list(derived) == epoch(0)[:3] and (base.epoch, derived.epoch) == (0, 1) and list(base) == epoch(0)


def test_an_epoch_ends_on_exhaustion_even_if_empty():
    pipe = ep.source([])
    assert list(pipe) == [] and pipe.epoch == 1


def test_a_new_iterator_starts_a_new_epoch_only_if_the_old_one_has_yielded():
    pipe = shuffled()
    unused, used = iter(pipe), iter(pipe)
    assert next(used) == epoch(0)[0]
    assert list(pipe) == epoch(1)
    for replaced in (unused, used):
        with pytest.raises(RuntimeError, match="replaced"):
            next(replaced)


def test_set_epoch_keeps_a_loaded_position_for_the_same_epoch_only():
    pipe = shuffled()
    state = {**pipe.state_dict(), "epoch": 4, "position": 15}
    for number, expected in [(4, epoch(4)[15:]), (5, epoch(5))]:
        pipe.load_state_dict(state)
        pipe.set_epoch(number)
        assert list(pipe) == expected


def test_set_epoch_after_a_break_starts_that_epoch_again():
    pipe = shuffled()
    next(iter(pipe))
    pipe.set_epoch(0)
    assert list(pipe) == epoch(0)


def test_peek_len_and_state_move_nothing():
    pipe = shuffled()
    items = iter(pipe)
    first = next(items)
    assert (pipe.peek(), len(pipe), pipe.state_dict()["position"]) == (epoch(1)[0], 20, 1)
    assert [first, *items] == epoch(0)


def test_streams_and_endless_pipes_have_no_length_but_are_true():
    for pipe, why in [
        (shuffled() | ep.shuffle_buffer(2), "after shuffle_buffer"),
        (shuffled() | ep.repeat(), "endless"),
    ]:
        assert pipe
        with pytest.raises(TypeError, match=why):
            len(pipe)


@pytest.mark.parametrize(
    ("chain", "message"),
    [
        (lambda: shuffled() | ep.shuffle_buffer(2) | ep.shuffle(), "after shuffle_buffer .* only reads forwards"),
        (lambda: shuffled() | ep.prefetch() | ep.shuffle(), "after prefetch"),
        (lambda: episodes(3) | ep.segment(1) | ep.filter(bool) | ep.shuffle(), "after filter"),
        (lambda: ep.source(iter([])) | ep.sample(2), "sample needs a pipe that can seek"),
        (lambda: shuffled() | ep.repeat() | ep.shuffle(), "needs a pipe that ends"),
        (lambda: shuffled() | ep.repeat() | ep.repeat(), "endless already"),
        (lambda: episodes(3) | ep.shuffle(lanes=2), "put it after segment"),
        (lambda: shuffled() | ep.shard() | ep.filter(bool), "out of step"),
        (lambda: episodes(3) | ep.shard() | ep.segment(2), "out of step"),
        (lambda: episodes(3) | ep.shard("pad"), "put it after segment"),
        (
            lambda: shuffled() | ep.map(str, workers=2, executor="processes") | ep.map(str, workers=1),
            r"prefetch\(\) between",
        ),
        (lambda: shuffled() | ep.shuffle, r"call it, as in shuffle\(\)"),
        (lambda: shuffled() | str.upper, r"goes in map\(\)"),
        (lambda: shuffled() | ep.shard() | ep.batch(2) | ep.shard(), "sharded already"),
        (lambda: [1, 2] | ep.batch(2), r"use source\(\)"),
    ],
)
def test_a_wrong_chain_fails_where_it_is_written(chain, message):
    with pytest.raises(TypeError, match=message):
        chain()


@pytest.mark.parametrize(
    "make",
    [
        lambda: ep.batch(0),
        lambda: ep.batch(2.5),
        lambda: ep.batch(None),
        lambda: ep.segment(0),
        lambda: ep.segment(2, pad="left"),
        lambda: ep.segment(2, min_steps=3),
        lambda: ep.segment(2, pad="end", margin=(0, 1)),
        lambda: ep.shuffle(span=3),
        lambda: ep.shuffle(None),
        lambda: ep.shuffle(False),
        lambda: ep.shuffle_buffer(0),
        lambda: ep.shard(rank=1),
        lambda: ep.shard(rank=2, world_size=2),
        lambda: ep.take(5, 2),
        lambda: ep.take(-1),
        lambda: ep.repeat(0),
        lambda: ep.prefetch(depth=0),
        lambda: ep.sample(2, "rows"),
        lambda: ep.collate("image"),
        lambda: ep.Field("x", []),
        lambda: ep.Field("x", 0.5),
        lambda: ep.Field("x", stack=True),
        lambda: ep.Field("x", dtype="nonsense"),
        lambda: ep.read_npz(keys="image"),
        lambda: shuffled() | ep.collate(workers=-1),
        lambda: shuffled() | ep.collate(executor="gpu"),
        lambda: ep.source("a/path"),
        lambda: ep.source({1, 2}),
    ],
)
def test_a_bad_argument_is_refused_at_once(make):
    with pytest.raises((TypeError, ValueError)):
        make()


def test_an_index_is_built_once_for_all_epochs_and_derived_pipes():
    calls = []
    windows = episodes(4, 4) | ep.map(lambda episode: calls.append(episode.id) or episode) | ep.segment(2)
    for pipe in (windows | ep.shuffle(), windows | ep.batch(2)):
        assert len(pipe) == len(list(pipe)) == len(list(pipe))
    assert calls == ["0", "1"]


def test_an_index_on_random_items_is_built_anew():
    class Crop(ep.Map):
        def apply(self, item, context):
            return ep.Episode.from_arrays({"x": range(1 + context.rng.integers(1000))})

    pipe = episodes(1) | Crop() | ep.segment(1)
    assert len({len(list(pipe)) for _ in range(3)}) > 1
    sizes = [window.start for window in pipe | ep.repeat(3)]
    assert sizes.count(0) == 3


def test_an_error_is_never_followed_by_a_quiet_end(workers):
    pipe = ep.source(range(6)) | ep.map(lambda n: 1 // (n - 3) and n, **workers) | ep.prefetch()
    items = iter(pipe)
    assert [next(items) for _ in range(3)] == [0, 1, 2]
    with pytest.raises(ZeroDivisionError):
        next(items)
    with pytest.raises(RuntimeError, match="raised an error"):
        next(items)
    assert pipe.state_dict()["position"] == 3


def test_stop_iteration_from_a_function_is_an_error(workers):
    for stage in (ep.map(lambda _: next(iter([])), **workers), ep.filter(lambda _: next(iter([])))):
        with pytest.raises(RuntimeError, match="StopIteration"):
            list(ep.source(range(3)) | stage | ep.map(str, **workers))


def test_stop_iteration_while_picking_is_an_error(workers):
    class Stops(ep.Expand):
        def count(self, item):
            return 1

        def pick(self, item, k):
            raise StopIteration

    with pytest.raises(RuntimeError, match="StopIteration"):
        list(ep.source(range(3)) | Stops() | ep.map(str, **workers))


def test_a_used_pipe_pickles_with_its_cursor(tmp_path):
    pipe = write_npz(tmp_path, 4, 4) | ep.read_npz() | ep.segment(2) | ep.shuffle() | ep.batch(2) | ep.collate()
    list(pipe)
    assert plain(pickle.loads(pickle.dumps(pipe))) == plain(pipe)


def test_a_star_import_hides_no_builtin():
    names = {}
    exec("from episodepipes import *", names)
    assert "collate" in names and not {"map", "filter"} & names.keys()


def test_a_copy_has_a_cursor_of_its_own():
    pipe = shuffled()
    assert list(copy.copy(pipe)) == list(pipe)


def test_expanding_batches_holds_no_more_of_them_than_it_must():
    class Rows(ep.Expand):
        def count(self, item):
            return len(item)

        def pick(self, item, k):
            return item[k]

    made = []
    assert (ep.source(range(99)) | ep.batch(3) | ep.map(lambda rows: made.append(rows) or rows) | Rows()).peek() == 0
    assert made == [[0, 1, 2]]


def test_a_stream_may_end_an_endless_pipe_so_it_promises_no_length():
    class Three(ep.Stream):
        def run(self, items, context):
            return itertools.islice(items, 3)

    pipe = shuffled() | ep.repeat() | Three() | ep.take(10)
    assert len(list(pipe)) == 3
    with pytest.raises(TypeError, match="no length"):
        len(pipe)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ep.read_npz(["rew"], optional="reward"), "optional is a list"),
        (lambda: ep.rename("a"), "a mapping"),
        (lambda: ep.derive("x", "reward", sum), "must be a function"),
        (lambda: ep.map("x"), "must be a function"),
        (lambda: ep.filter("x"), "must be a function"),
        (lambda: ep.normalize({"a": 1}), "Stats.load"),
    ],
)
def test_an_argument_of_the_wrong_kind_is_named(make, message):
    with pytest.raises(TypeError, match=message):
        make()


def test_an_iterator_lets_go_of_an_item_before_it_makes_the_next(no_gc):
    made = weakref.WeakSet()

    def make(_):
        item = torch.tensor(len(made))
        made.add(item)
        return item

    assert list(map(int, ep.source(range(4)) | ep.map(make, workers=0))) == [0, 0, 0, 0]
