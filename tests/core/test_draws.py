import random
from collections import Counter

import numpy as np
import pytest
import torch

import episodepipes as ep
from episodepipes.core.draws import draw, permute
from support import episodes, plain


class Noise(ep.Map):
    def apply(self, item, context):
        return item, int(context.rng.bit_generator.random_raw()) % 1000


def noise(pipe):
    return dict(pipe)


@pytest.mark.parametrize("size", [0, 1, 2, 35, 36, 37, 1000, 65_537])
def test_permute_is_a_permutation(size):
    assert sorted(permute(np.arange(size), size, 7).tolist()) == list(range(size))


def test_all_orders_of_four_are_about_equally_likely():
    keys = draw(0, np.arange(24_000)).repeat(4)
    counts = Counter(map(tuple, permute(np.tile(np.arange(4), 24_000), 4, keys).reshape(-1, 4).tolist()))
    assert len(counts) == 24 and sum((count - 1000) ** 2 / 1000 for count in counts.values()) < 50  # chi-square, 0.1%


def test_neighbours_land_far_apart_in_a_huge_range():
    landed = permute(np.arange(20_000), 10**12, 1) / 10**12
    assert abs(landed.mean() - 0.5) < 0.01 and abs(np.corrcoef(landed[1:], landed[:-1])[0, 1]) < 0.03


def test_golden_orders():
    """Saved states count on these, so they may never change."""
    numbers = ep.source(range(8))
    assert plain(numbers | ep.shuffle(1) | ep.repeat(2)) == [0, 5, 4, 6, 1, 2, 7, 3, 5, 6, 1, 2, 7, 4, 3, 0]
    assert plain(ep.source(range(10**12)) | ep.shuffle() | ep.take(2)) == [388234498956, 351913872623]
    assert plain(numbers | ep.shuffle_buffer(3, seed=1)) == [2, 1, 0, 4, 3, 6, 7, 5]
    assert plain(episodes(4, 3) | ep.segment(1) | ep.shuffle(1, lanes=2, span=2)) == [
        (0, 2),
        (0, 1),
        (0, 3),
        (0, 0),
        (1, 1),
        (1, 2),
        (1, 0),
    ]
    assert plain(episodes(9, 30) | ep.sample(2, seed=1) | ep.take(4)) == [(1, 18), (1, 21), (1, 8), (1, 27)]
    assert plain(numbers | Noise() | ep.take(3)) == [(0, 812), (1, 384), (2, 955)]


def test_seed_epoch_and_occurrence_each_change_the_order():
    numbers = ep.source(range(50))
    pipe = numbers | ep.shuffle(0)
    first, second = plain(pipe), plain(pipe)
    twice = plain(numbers | ep.shuffle(0) | ep.shuffle(0))
    assert first != second and first != plain(numbers | ep.shuffle(1)) and twice != [first[i] for i in first]


def test_draws_do_not_depend_on_world_size_or_workers(workers):
    stage = Noise()
    vars(stage).update(workers)
    shares = {}
    for rank in range(3):
        shares |= noise(ep.source(range(12)) | ep.shuffle() | ep.shard(rank=rank, world_size=3) | stage)
    assert shares == noise(ep.source(range(12)) | ep.shuffle() | Noise()) and len(set(shares.values())) > 9


def test_each_pass_draws_anew_on_either_side_of_repeat():
    for pipe in (ep.source(range(6)) | Noise() | ep.repeat(2), ep.source(range(6)) | ep.repeat(2) | Noise()):
        drawn = plain(pipe)
        assert drawn[:6] != drawn[6:]


def test_ranks_draw_differently_after_a_stream():
    ranks = [ep.source(range(20)) | ep.shard(rank=r, world_size=2) | ep.shuffle_buffer(4) | Noise() for r in (0, 1)]
    assert [value for _, value in ranks[0]] != [value for _, value in ranks[1]]


def test_no_global_generator_is_touched():
    def states():
        return (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            np.random.get_state()[2],
            torch.get_rng_state().tolist(),
        )

    before = states()
    list(
        episodes(9, 9)
        | ep.shuffle()
        | ep.sample(2)
        | ep.take(9)
        | ep.shuffle_buffer(3)
        | ep.batch(2)
        | ep.collate()
        | Noise()
    )
    assert states() == before


def test_draws_after_a_repeated_shard_do_not_depend_on_world_size():
    def drawn(rank, world_size):
        return list(ep.source(range(4)) | ep.shard(rank=rank, world_size=world_size) | ep.repeat(3) | Noise())

    assert drawn(0, 2) == drawn(0, 1)[::2] and drawn(1, 2) == drawn(0, 1)[1::2]


def test_a_repeat_within_a_repeat_never_replays_a_shuffle():
    passes = list(ep.source(range(12)) | ep.shuffle() | ep.repeat() | ep.take(36) | ep.repeat(2) | ep.batch(12))
    assert len(set(map(tuple, passes))) == 6
