import itertools
from collections import Counter

import numpy as np
import pytest

import episodepipes as ep
from support import episodes, plain


def starts(steps, *arguments, **options):
    return [window.start for window in episodes(steps) | ep.segment(*arguments, **options)]


def test_starts_by_example():
    assert starts(7, 3) == [0, 3, 4]
    assert starts(7, 3, drop_last=True) == starts(6, 3) == [0, 3]
    assert starts(12, 3, 4, margin=(1, 2)) == [1, 5, 7]
    assert starts(7, 3, pad="end") == [0, 3, 6]
    assert starts(7, 3, pad="end", min_steps=2) == [0, 3]
    assert starts(7, 3, pad="start", min_steps=2) == [1, 4]
    assert starts(2, 3, 1, pad="both") == [-2, -1, 0, 1]
    assert starts(7, 2, 1, margin=(1, 3)) == [1, 2]
    assert starts(7, None, 3) == [0, 3, 6]
    assert starts(2, 1) == [0, 1]


@pytest.mark.parametrize("pad", [None, "start", "end", "both"])
def test_stride_one_gives_exactly_the_allowed_windows(pad):
    for steps, length, least in itertools.product(range(1, 7), range(1, 5), range(1, 5)):
        allowed = [
            start
            for start in range(-9, 9)
            if (start >= 0 or pad in ("start", "both"))
            and (start + length <= steps or pad in ("end", "both"))
            and min(start + length, steps) - max(start, 0) >= least
        ]
        if allowed:
            assert starts(steps, length, 1, pad=pad, min_steps=least) == allowed


@pytest.mark.parametrize("pad", ["start", "end", "both"])
def test_padding_leaves_no_step_unused(pad):
    for steps, length in itertools.product(range(1, 9), range(1, 5)):
        covered = [step for start in starts(steps, length, pad=pad) for step in range(start, start + length)]
        assert [step for step in covered if 0 <= step < steps] == list(range(steps))


@pytest.mark.parametrize("before", [ep.take(1), ep.shuffle_buffer(1)], ids=["seeking", "stream"])
def test_every_ending_comes_without_padding(before):
    for steps, length, stride in itertools.product(range(4, 10), range(1, 5), range(1, 6)):
        found = [window.start for window in episodes(steps) | before | ep.segment(length, stride)]
        assert found == sorted({*range(0, steps - length, stride), steps - length})


def test_the_last_window_can_be_chosen_and_read():
    windows = episodes(7) | ep.segment(3, where=lambda episode: np.arange(7) > 3)
    assert (windows | ep.batch(2) | ep.collate(["x"])).peek()["x"].tolist() == [[4, 5, 6]]
    with pytest.raises(ValueError, match="cannot go with pad="):
        ep.segment(3, pad="end", drop_last=True)


@pytest.mark.parametrize("stage", [ep.segment(5), ep.shuffle_buffer(1) | ep.segment(5), ep.sample(5) | ep.take(1)])
def test_short_episodes_are_never_left_out_silently(stage):
    with pytest.raises(ep.DataError, match=r"Every episode is shorter than the 5 steps.*the longest, 1, has 4"):
        list(episodes(3, 4, 0) | stage)
    with pytest.warns(ep.DataWarning, match="2 of 3 episodes are left out"):
        assert plain(episodes(3, 5, 0) | stage) == [(1, 0)]
    with pytest.raises(ep.DataError, match="No episode reached"):
        list(episodes(5) | ep.filter(lambda _: False) | stage)


def test_windows_of_something_else_say_what_is_missing():
    with pytest.raises(TypeError, match="segment takes episodes, not str: put it straight after a reader"):
        list(ep.source(["a.npz"]) | ep.segment(2))


@pytest.mark.parametrize(
    ("weights", "share"),
    [
        ("windows", 1 / 9),
        ("steps", 4 / 15),
        ("episodes", 1 / 2),
        ([3, 1], 3 / 4),
        ([0, 1], 0),
        (lambda n: 1 / n, 11 / 15),
    ],
)
def test_sample_follows_its_weights_and_reaches_every_start(weights, share):
    counts = Counter(plain(episodes(4, 11) | ep.sample(4, weights) | ep.take(20_000)))
    assert counts.pop((0, 0), 0) / 20_000 == pytest.approx(share, abs=0.015)
    assert set(counts) == {(1, start) for start in range(8)} and max(counts.values()) < 1.25 * min(counts.values())


def test_sample_takes_padding_margins_and_a_rule_of_ones_own():
    def drawn(**options):
        return {window.start for window in episodes(6) | ep.sample(3, **options) | ep.take(500)}

    assert drawn(pad="start") == set(range(-2, 4)) and drawn(margin=(1, 1)) == {1, 2}
    assert drawn(start=lambda lengths, below: below(lengths) - below(3)) == set(range(-2, 6))


@pytest.mark.parametrize("weights", [[1], [1, -1], [0, 0], [1, np.nan], [1, np.inf]])
def test_bad_weights_are_refused(weights):
    with pytest.raises(ValueError, match="weights"):
        (episodes(3, 3) | ep.sample(2, weights)).peek()
