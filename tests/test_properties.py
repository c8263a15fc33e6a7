"""Random chains, lengths, offsets, ranks and resume points, against a model made of lists."""

import json
import random
from itertools import islice

import numpy as np
import pytest

import episodepipes as ep
from support import hurry_to_processes, plain, resources, write_npz


def starts_of(steps, length, stride, pad, least, drop_last):
    if steps < (least if pad else length):
        return []
    first = least - length if pad in ("start", "both") else 0
    last = steps - (least if pad in ("end", "both") else length)
    if pad == "start":
        return list(range(last, first - 1, -stride))[::-1]
    return sorted({*range(first, last + 1, stride), *([] if pad or drop_last else [last])})


def row_of(stored, start, length, offsets, edge):
    """The values and the mask of one window over these values, as [T][O] lists."""
    steps = len(stored)
    cells = [[(t + o, 0 <= t < steps and 0 <= t + o < steps) for o in offsets] for t in range(start, start + length)]
    values = [[stored[min(max(t, 0), steps - 1)] if real or edge else 0 for t, real in at] for at in cells]
    return values, [[real for _, real in at] for at in cells]


class Backwards(ep.Reorder):
    constant = True

    def order(self, size, context):
        return range(size)[::-1]


class ShortestFirst(ep.TableStage):
    def transform(self, table):
        return table.take(table.lengths.argsort(kind="stable"))


class FirstTwice(ep.Reorder):
    constant = True

    def order(self, size, context):
        return [*range(size), 0]


def edited(rng, pipe, model):
    """One more stage on episodes. The model has each one's number, its first step and its values."""
    kind = rng.choice(["declare", "mask", "table", "reorder", "repeat"])
    if kind == "declare":
        return pipe | ep.declare("x", unit="m", fps=10), model
    if kind == "table":
        return pipe | ShortestFirst(), sorted(model, key=lambda episode: len(episode[2]))
    if kind == "reorder":
        return pipe | FirstTwice(), [*model, model[0]]
    if kind == "repeat":
        return pipe | ep.repeat(2), model * 2
    gap = rng.randrange(5)
    masked = [
        (number, first + (gap == 0), [value for t, value in enumerate(values) if t % 5 != gap])
        for number, first, values in model
    ]
    return pipe | ep.map(lambda episode: episode[np.arange(len(episode)) % 5 != gap]), masked


def reordered(rng, pipe, model):
    """One more stage. A shuffle's order is not modelled: it must be a permutation, and is then taken as it is."""
    kind = rng.choice(["take", "repeat", "filter", "shuffle", "buffer", "map", "own"])
    seeks = pipe._link.traits.indexable
    if kind == "take":
        start, stop = sorted([rng.randrange(len(model)), rng.randrange(len(model))])
        return pipe | ep.take(start, stop + 1), model[start : stop + 1]
    if kind == "own" and seeks:
        return pipe | Backwards(), model[::-1]
    if kind == "repeat" and "shuffle" not in str(pipe):
        return pipe | ep.repeat(2), model * 2
    if kind == "filter":
        kept = model[0][1] % 2
        return pipe | ep.filter(lambda window: window.start % 2 == kept), [row for row in model if row[1] % 2 == kept]
    if kind in ("shuffle", "buffer"):
        lanes = rng.choice([None, 1, 3]) if pipe._link.traits.windows else None
        pipe |= ep.shuffle(lanes=lanes) if kind == "shuffle" and seeks else ep.shuffle_buffer(rng.randint(1, 9))
        order = [(window.episode.number, window.start) for window in pipe]
        assert sorted(order) == sorted(model)
        return pipe, order
    return pipe | ep.map(lambda window: window), model


@pytest.mark.filterwarnings("ignore:.*episodes are left out")
@pytest.mark.parametrize("seed", range(200))
def test_a_random_chain_gives_what_the_model_does(seed, tmp_path):
    rng = random.Random(seed)
    length, stride, pad = rng.randint(1, 6), rng.randint(1, 4), rng.choice([None, "start", "end", "both"])
    least, lengths = rng.randint(1, length), [rng.randint(0, 14) for _ in range(rng.randint(0, 5))] + [14]
    rng.shuffle(lengths)
    files = write_npz(tmp_path, *lengths, save=rng.choice([np.savez, np.savez_compressed]))
    drop_last = pad is None and seed % 3 == 0
    episodes = files | ep.read_npz()
    listed = [(n, 0, [1000 * n + t for t in range(steps)]) for n, steps in enumerate(lengths)]
    for _ in range(rng.randint(0, 3)):
        episodes, listed = edited(rng, episodes, listed)
    stored = {n: (first, values) for n, first, values in listed}
    pipe = episodes | ep.segment(length, stride, pad=pad, min_steps=least, drop_last=drop_last)
    model = [
        (n, start) for n, _, values in listed for start in starts_of(len(values), length, stride, pad, least, drop_last)
    ]
    for _ in range(rng.randint(0, 4)):
        pipe, model = reordered(rng, pipe, model)

    offsets, edge, state = rng.sample(range(-5, 6), rng.randint(1, 3)), rng.random() < 0.5, None
    field = ep.Field("x", offsets, pad="edge" if edge else "zero", mask="real")
    while model:  # each turn is a job that is stopped, and goes on with other settings
        world, size, remainder = rng.randint(1, 4), rng.randint(1, 5), rng.choice(["pad", "drop"])
        rounds = len(model) // world if remainder == "drop" else -(-len(model) // world)
        count = rng.randint(0, -(-rounds // size))
        states = set()
        for rank in range(world):
            share = pipe | ep.shard(remainder, rank=rank, world_size=world) | ep.batch(size)
            with share | ep.collate([field], workers=rng.choice([0, 2])) as batches:
                if state is not None:
                    batches.load_state_dict(json.loads(state))
                found = list(islice(batches, count))
                states.add(json.dumps(batches.state_dict()))
            wanted = (model + [None] * world)[rank::world][: min(count * size, rounds)]
            assert [len(batch["x"]) for batch in found] == [len(wanted[n * size :][:size]) for n in range(count)]
            rows = [
                row for b in found for row in zip(*(b[k].tolist() for k in ("segment_id", "x", "real")), strict=True)
            ]
            for window, (place, *contents) in zip(wanted, rows, strict=True):
                if window is None:
                    assert place == [-1, -1] and not np.any(contents)
                else:
                    (number, start), (first, values) = window, stored[window[0]]
                    assert place == [number, first + start]
                    assert tuple(contents) == row_of(values, start, length, offsets, edge)
        (state,) = states
        model = model[count * size * world :]


@pytest.mark.filterwarnings("ignore:.*episodes are left out")
@pytest.mark.parametrize("seed", range(24))
def test_random_epochs_on_lasting_or_chosen_workers_are_those_made_inline(seed, tmp_path, monkeypatch, no_gc):
    rng, added = random.Random(seed), [0]
    hurry_to_processes(monkeypatch)
    lengths = [rng.randint(14, 30) for _ in range(rng.randint(1, 4))]
    episodes = write_npz(tmp_path, *lengths, save=rng.choice([np.savez, np.savez_compressed])) | ep.read_npz()
    listed = [(n, 0, [1000 * n + t for t in range(steps)]) for n, steps in enumerate(lengths)]
    for _ in range(rng.randint(0, 2)):
        episodes, listed = edited(rng, episodes, listed)
    windows = (episodes | ep.shuffle() if rng.random() < 0.3 else episodes) | ep.segment(2, 1, pad="both")
    model = [(window.episode.number, window.start) for window in windows]
    for _ in range(rng.randint(0, 2) if "shuffle" not in str(windows) else 0):
        windows, model = reordered(rng, windows, model)
    fields = ["x", ep.Field("x", transform=rng.choice([(), np.negative, np.negative, lambda x: x + added[0]]))]
    size, last = rng.randint(1, 3), rng.choice([ep.take(999), ep.prefetch(), ep.repeat(2)])
    tried, inline = (
        windows | ep.batch(size) | ep.collate(dict(zip("ab", fields, strict=True)), **workers) | last
        for workers in ({} if seed % 2 else {"workers": 2, "executor": "processes"}, {"workers": 0})
    )
    before = resources()
    for added[0] in range(4):
        count = rng.choice([None, None, None, rng.randint(1, 20)])
        assert plain(list(islice(tried, count))) == plain(list(islice(inline, count)))
        assert tried.state_dict() == inline.state_dict()
        if rng.random() < 0.3:
            for pipe in (tried, inline):
                pipe.load_state_dict(pipe.state_dict())
        if rng.random() < 0.2:
            tried.close()
    tried.close()
    assert resources() <= before
