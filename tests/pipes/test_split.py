import numpy as np
import pytest

import episodepipes as ep
from support import episodes, plain, write_npz


def test_the_parts_share_out_every_episode_and_keep_it_as_others_come():
    shares = {"train": 0.7, "valid": 0.2, "test": 0.1}
    few, many = ({part: plain(episodes(*[1] * n) | ep.split(shares, part=part)) for part in shares} for n in (50, 2000))
    assert sorted(id for ids in many.values() for id in ids) == sorted(map(str, range(2000)))
    for part, share in shares.items():
        assert many[part][: len(few[part])] == few[part] and abs(len(many[part]) / 2000 - share) < 0.03
    assert plain(episodes(*[1] * 50) | ep.split(dict(reversed(shares.items())), part="test")) == few["test"]


def test_the_parts_are_pinned_and_depend_on_the_seed():
    pinned = ["0", "5", "14", "16", "23", "25"]
    assert plain(episodes(*[1] * 30) | ep.split(0.2, part="valid")) == pinned
    assert plain(episodes(*[1] * 30) | ep.split(0.2, part="valid", seed=1)) != pinned


def test_files_fall_as_their_episodes_do_under_any_root(tmp_path):
    held = ep.split(0.5, part="valid")
    one, other = write_npz(tmp_path / "a", *[2] * 9), write_npz(tmp_path / "b", *[2] * 9)
    assert plain(one | held | ep.read_npz()) == plain(other | ep.read_npz() | held)


def test_an_empty_part_is_an_error():
    with pytest.raises(ep.DataError, match='None of the 2 episodes falls in "valid"'):
        list(episodes(1, 1) | ep.split(0.001, part="valid"))


def test_what_cannot_be_split_is_refused():
    with pytest.raises(ep.DataError, match="has none"):
        list(ep.source([ep.Episode.from_arrays({"x": [1]})]) | ep.split(part="train"))
    with pytest.raises(TypeError, match="before segment"):
        list(episodes(4) | ep.segment(2) | ep.split(part="train"))
    for shares, part in [(0, "train"), ({"a": 0.5, "b": 0.6}, "a"), (0.1, "val")]:
        with pytest.raises(ValueError, match="must be"):
            ep.split(shares, part=part)


def pieces(*ids):
    arrays = {"reward": np.ones(1000), "done": np.arange(1000) % 10 == 9}
    flat = ep.source([ep.Episode.from_arrays(arrays, id=id) for id in ids])
    return flat | ep.n_step(1, 0.99, offset=0, terminal="done")


def test_the_pieces_of_one_file_are_split():
    train, valid = ({e.first_step for e in pieces("flat") | ep.split(0.2, part=part)} for part in ("train", "valid"))
    assert 10 < len(valid) < 30 and sorted([*train, *valid]) == list(range(0, 1000, 10))


def test_the_episodes_of_a_flat_file_keep_their_sides_when_files_are_added():
    def valid(episodes, **options):
        return [(e.id, e.first_step) for e in episodes | ep.split(0.5, part="valid", **options)]

    alone, among = valid(pieces("c")), valid(pieces(*"abcdef"))
    assert alone == [name for name in among if name[0] == "c"] and among == valid(pieces(*"abcdef"), pieces=True)
    together = valid(pieces(*"abcdef"), pieces=False)
    assert len(together) == 100 * len({id for id, _ in together})


def test_the_pieces_of_one_episode_stay_together():
    def held(pipe):
        return {episode.id for episode in pipe | ep.split(0.5, part="valid")}

    whole = episodes(*[9] * 20) | ep.derive("done", lambda x: x % 1000 > 5, "x")
    halves = ep.source([half for episode in whole for half in (episode[:4], episode[4:])])
    tails = whole | ep.n_step(1, 0.9, offset=0, terminal="done", reward="x")
    assert len(tails) == 60 and held(whole) == held(halves) == held(tails)


def test_episodes_that_nothing_tells_apart_are_refused():
    same = ep.source([ep.Episode.from_arrays({"x": [n]}, id="run") for n in range(9)])
    with pytest.raises(ep.DataError, match=r"pieces=True.*an id of its own"):
        len(same | ep.split(0.001, part="train"))
