from collections import Counter

import numpy as np
import pytest

import episodepipes as ep
from support import check_resumes, episodes, plain


def numbers(source, count):
    return ep.source([(source, n) for n in range(count)])


def of(items, source):
    return [n for owner, n in items if owner == source]


def test_without_weights_every_item_comes_once_in_its_pipes_order():
    mixed = ep.mix([numbers(0, 700), numbers(1, 1), numbers(2, 333)])
    items = list(mixed)
    assert len(mixed) == 1034 and [of(items, n) for n in range(3)] == [list(range(n)) for n in (700, 1, 333)]
    assert items != list(mixed) and 60 < len(of(items[:256], 2)) < 100


def test_the_order_is_pinned():
    mixed = ep.mix([numbers(0, 300), numbers(1, 300)], [0.7, 0.3], seed=3)
    assert "".join(str(owner) for owner, _ in mixed | ep.take(250, 270)) == "00000110000000010001"


@pytest.mark.parametrize(("until", "counts"), [("all", (400, 100)), ("first", (40, 11))])
def test_when_the_epoch_ends(until, counts):
    items = list(ep.mix([numbers(0, 40), numbers(1, 100)], [4, 1], until=until))
    assert len(of(items, 0)) in (counts[0], counts[0] - 4) and len(of(items, 1)) == counts[1]
    assert of(items, 0) == [n % 40 for n in range(len(of(items, 0)))]


def test_shares_hold_at_every_distance_and_far_positions_cost_nothing():
    mixed = ep.mix([numbers(n, 10) for n in range(3)], [0.799, 0.2, 0.001], until="never")
    for start in (0, 256 * 10**12):
        counts = Counter(owner for owner, _ in mixed | ep.take(start, start + 25_600))
        assert np.allclose([counts[n] for n in range(3)], [20454.4, 5120, 25.6], atol=2, rtol=0)


def test_each_pass_and_each_pipe_shuffles_anew():
    items = list(ep.mix([numbers(n, 20) | ep.shuffle(seed=0) for n in range(2)], until="never") | ep.take(256))
    passes = [tuple(of(items, n)[first : first + 20]) for n in range(2) for first in (0, 20)]
    assert len(set(passes)) == 4 and all(sorted(one) == list(range(20)) for one in passes)


@pytest.mark.parametrize("ranks", [2, 4, 256])
def test_every_rank_sees_every_source(ranks):
    mixed = ep.mix([numbers(0, 50 * ranks), numbers(1, 50 * ranks)])
    shares = [list(mixed | ep.shard(rank=rank, world_size=ranks)) for rank in range(0, ranks, max(ranks // 4, 1))]
    assert all(30 < len(of(share, 0)) < 70 for share in shares)
    assert shares[1] == list(mixed)[max(ranks // 4, 1) :: ranks]


def windows(*lengths):
    return episodes(*lengths) | ep.segment(2) | ep.shuffle()


@pytest.mark.parametrize(
    "make",
    [
        lambda: (
            ep.mix([windows(6, 4), windows(4)], [1, 1]) | ep.shard(rank=1, world_size=2) | ep.batch(2) | ep.collate()
        ),
        lambda: (
            ep.mix([windows(8) | ep.shuffle_buffer(2), episodes(5) | ep.sample(2)], [2, 1], until="never") | ep.take(9)
        ),
        lambda: ep.mix([ep.mix([numbers(0, 2), numbers(1, 3)]), numbers(2, 4)], until="first") | ep.repeat(2),
        lambda: ep.mix([windows(n) | ep.batch(2) | ep.collate() | ep.prefetch() for n in (4, 8)], [1, 1]),
    ],
)
def test_it_resumes_from_every_position(make):
    check_resumes(make)


def test_a_state_from_other_weights_or_data_is_refused():
    state = ep.mix([windows(6), windows(4)], [1, 1]).state_dict()
    ep.mix([windows(6), windows(4)], [0.5, 0.5]).load_state_dict(state)
    for other in (ep.mix([windows(6), windows(4)], [2, 1]), ep.mix([windows(6), windows(6)], [1, 1])):
        with pytest.raises(ep.StateError):
            other.load_state_dict(state)


@pytest.mark.parametrize("level", ["windows", "episodes"])
def test_a_batch_names_each_rows_source(workers, level):
    pipes = [ep.source([ep.Episode.from_arrays({"x": [value] * length})]) for value, length in enumerate((4, 6))]
    mixed = ep.mix([p | ep.segment(2) for p in pipes]) if level == "windows" else ep.mix(pipes) | ep.segment(2)
    (batch,) = mixed | ep.shard("pad", rank=1, world_size=2) | ep.batch(9) | ep.collate(**workers)
    assert batch["source"].tolist() == [*batch["x"][:2, 0].tolist(), -1]
    (whole,) = mixed | ep.batch(9) | ep.collate(source="robot", **workers)
    assert whole["robot"].tolist() == whole["x"][:, 0].tolist() and sorted(whole["robot"].tolist()) == [0, 0, 1, 1, 1]
    with pytest.raises(ValueError, match='two entries named "x"'):
        list(mixed | ep.batch(2) | ep.collate(source="x"))


def test_batches_of_unlike_keys_are_mixed(workers):
    pipes = [windows(4) | ep.batch(1) | ep.collate([key], **workers) for key in ("x", "image")]
    assert (
        sorted((batch["source"], next(iter(batch))) for batch in ep.mix(pipes)) == [(0, "x")] * 2 + [(1, "image")] * 2
    )


def test_a_buffer_is_mixed_with_files():
    buffer = ep.ReplayBuffer(10)
    mixed = ep.mix([episodes(4) | ep.segment(1), buffer | ep.sample(1)], [1, 1], until="never")
    buffer.add({"x": -5})
    batch = (mixed | ep.batch(256) | ep.collate(["x"])).peek()
    assert plain(batch["x"][:, 0] == -5) == plain(batch["source"] == 1) and batch["source"].sum() == 128


def test_what_cannot_work_is_refused():
    stream = numbers(0, 3) | ep.shuffle_buffer(2)
    for pipes, weights, message in [
        ([numbers(0, 1)], [0], "above 0"),
        ([numbers(0, 1)], [1, 1], "one weight"),
        ([stream], None, "give mix weights"),
        ([stream], [1], 'until="never"'),
        ([numbers(0, 2), numbers(0, 2) | ep.shard()], None, "one shard"),
        ([numbers(0, 2), numbers(0, 0)], [1, 1], "Pipe 1 of mix is empty"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            list(ep.mix(pipes, weights))


def test_every_item_comes_once_when_a_pipes_length_changes_from_pass_to_pass():
    lengths = 2, 4, 8, 16, 32, 64
    mixed = ep.mix([episodes(*lengths) | ep.shuffle() | ep.take(2) | ep.segment(1), episodes(9) | ep.segment(1)])
    sizes = set()
    for pipe in [mixed] * 6 + [mixed | ep.repeat(1), ep.mix([mixed])]:
        rows = sorted((row.episode.number, row.start) for row in pipe if len(row.episode) != 9)
        chosen = sorted({number for number, _ in rows})
        assert len(chosen) == 2 and rows == [(number, step) for number in chosen for step in range(lengths[number])]
        sizes.add(len(rows))
    assert len(sizes) > 2


@pytest.mark.parametrize("large", [0, 10, 20])
def test_tiny_weights_get_their_share_over_the_epochs(large):
    weights = [0.98 if n == large else 0.001 for n in range(21)]
    mixed = ep.mix([numbers(n, 5) for n in range(21)], weights, until="never") | ep.take(512)
    counts = Counter(owner for _ in range(100) for owner, _ in mixed)
    assert counts.total() == 51_200 and all(35 < counts[n] < 68 for n in range(21) if n != large)


def test_tiny_weights_resume():
    check_resumes(lambda: ep.mix([numbers(0, 3), numbers(1, 3)], [999, 1], until="never") | ep.take(6))


def test_a_pipe_that_never_comes_in_a_finite_mix_is_refused():
    with pytest.raises(ValueError, match="Pipe 0 of mix never comes"):
        len(ep.mix([numbers(0, 5), numbers(1, 5)], [1, 999], until="first"))
