"""Worker processes and their cache outlast an epoch, and never give what is out of date."""

import os
import select
import signal
from itertools import islice

import numpy as np
import pytest

import episodepipes as ep
from episodepipes.core.table import EpisodeTable
from episodepipes.runtime.orders import KnownObjects, SentObjects
from support import episodes, plain, resources, write_npz

PROCESSES = {"workers": 2, "executor": "processes"}


def children():
    return {pid for _, pid in resources(["process"])}


def batches_of(episodes, *fields, **options):
    return episodes | ep.segment(4) | ep.shuffle() | ep.batch(2) | ep.collate(*fields, **PROCESSES | options)


@pytest.fixture
def stored(tmp_path, no_gc):
    return write_npz(tmp_path, 20, 24, 16) | ep.read_npz()


@pytest.mark.parametrize("last", [ep.take(99), ep.prefetch(), ep.prefetch() | ep.take(2)], ids=str)
@pytest.mark.parametrize("ending", ["close", "drop", "break"])
def test_workers_last_from_epoch_to_epoch_and_no_longer_than_the_pipe(stored, last, ending):
    before, others = resources(), children()
    chosen = stored | ep.map(lambda episode: episode[1:]) | ep.filter(lambda episode: len(episode) > 9)
    pipe, inline, seen = batches_of(chosen) | last, batches_of(chosen, workers=0) | last, []
    for _ in range(3):
        assert plain(pipe) == plain(inline)
        seen.append(children() - others)
    assert len(seen[0]) == 2 and seen[0] == seen[1] == seen[2]
    if ending == "close":
        pipe.close()
    elif ending == "drop":
        del pipe
    else:
        next(iter(pipe)), next(iter(inline))
    assert resources() <= before
    assert ending == "drop" or plain(pipe) == plain(inline)


def test_a_loop_that_asks_for_just_the_length_keeps_its_workers(stored):
    with batches_of(stored) as pipe:
        list(islice(pipe, len(pipe)))
        first = children()
        list(islice(pipe, len(pipe)))
        assert first and children() == first


@pytest.mark.parametrize("change", ["nothing", "a new table", "a transform"])
def test_blocks_are_decoded_once_for_all_epochs(stored, change):
    field = ep.Field("image", transform=(lambda images: images) if change == "a transform" else ())
    with batches_of(stored | ep.shuffle() if change == "a new table" else stored, [field]) as pipe:
        list(pipe)
        misses, held = pipe.profile().cache_misses, len(resources())
        for _ in range(3):
            list(pipe)
        assert pipe.profile().cache_misses == misses and len(resources()) == held


def test_a_column_of_the_users_keeps_its_blocks_and_not_its_workers():
    class Ones(ep.EncodedColumn):
        def decode(self, block, rows, out, session):
            out[...] = 1

    others = children()
    with batches_of(ep.source([ep.Episode.from_arrays({"x": Ones(40, (), "u1", identity="ones", blocks=8)})])) as pipe:
        assert sum(int(batch["x"].sum()) for _ in range(3) for batch in pipe) == 120
        assert pipe.profile().cache_misses == 5 and children() <= others


@pytest.mark.parametrize("new_tables", [False, True])
def test_a_key_that_fits_is_resident_once_for_all_workers(new_tables):
    class Steps(ep.EncodedColumn):
        def decode(self, block, rows, out, session):
            out[...] = self.identity[-1] + rows

    made = [Steps(40, (), "i8", identity=1000 * number, unit="step", blocks=8) for number in range(4)]
    chosen = ep.source([ep.Episode.from_arrays({"x": column}) for column in made])
    chosen = chosen | ep.shuffle() if new_tables else chosen
    with batches_of(chosen, workers=3) as pipe, batches_of(chosen, workers=0) as inline:
        for _ in range(3):
            assert plain(pipe) == plain(inline)
        assert pipe.profile().cache_misses <= 20 * (3 if new_tables else 1)


@pytest.mark.parametrize("where", ["transform", "map", "derive", "derive on workers", "array", "array under a stage"])
def test_what_a_user_changes_between_epochs_is_seen(stored, where):
    now = np.zeros(8, np.int64)
    in_memory = ep.source([ep.Episode.from_arrays({"x": now, "done": np.zeros(8, bool)})])
    derived = stored | ep.derive("y", lambda x: x * 0 + now[0], "x")
    pipe = {
        "transform": lambda: batches_of(stored, [ep.Field("x", transform=lambda x: x * 0 + now[0])]),
        "map": lambda: batches_of(stored) | ep.map(lambda batch: {"x": now[:1]}),
        "derive": lambda: batches_of(derived, {"x": "y"}),
        "derive on workers": lambda: derived | ep.batch(1) | ep.collate({"x": "y"}, **PROCESSES),
        "array": lambda: batches_of(in_memory),
        "array under a stage": lambda: batches_of(in_memory | ep.n_step(1, 1.0, reward="x", offset=0, terminal="done")),
    }[where]()
    for now[:] in (1, 2, 3):
        assert {value for batch in pipe for value in batch["x"].ravel().tolist()} == {now[0]}


def test_a_changed_attribute_of_a_built_in_stage_is_seen(stored):
    crop = ep.augment(ep.transforms.random_crop(2, 2), ["image"], channels="last")
    with batches_of(stored) | crop as pipe:
        assert {batch["image"].shape[2] for batch in pipe} == {2} and children()
        crop.transform = ep.transforms.random_crop(1, 1)
        assert {batch["image"].shape[2] for batch in pipe} == {1}


def test_a_function_that_no_earlier_epoch_reached_is_not_run_as_it_was_then(stored):
    class Alternate(ep.Reorder):
        def order(self, size, context):
            return [places[context.epoch]]

    now, each = [1], batches_of(stored)
    mixed = ep.mix([each, each | ep.map(lambda _: now[0])], per=2) | ep.take(2)
    with mixed:
        places = [list(map(type, mixed)).index(kind) for kind in (dict, int)]
    with mixed | Alternate() as pipe:
        assert [type(item) for item in pipe] == [dict] and children()
        now[0] = 2
        assert list(pipe) == [2]


def test_a_worker_that_dies_between_epochs_is_replaced(stored):
    others = children()
    with batches_of(stored) as pipe:
        list(pipe)
        os.kill(victim := min(children() - others), signal.SIGKILL)
        os.waitid(os.P_PID, victim, os.WEXITED | os.WNOWAIT)
        assert len(list(pipe)) == len(pipe)


def test_waiting_workers_do_not_hold_what_the_program_had_open(stored):
    reading, writing = os.pipe()
    with batches_of(stored) as pipe:
        list(pipe)
        os.close(writing)
        assert children() and select.select([reading], [], [], 0)[0] and os.read(reading, 1) == b""
    os.close(reading)


def test_a_worker_forgets_a_table_when_the_consumer_has():
    sent, objects = SentObjects(KnownObjects([])), {}
    for _ in range(5):
        sent.order([EpisodeTable.of(list(episodes(3)))]).unpack(objects)
        assert len(objects) == 2
