import json
import shutil

import fsspec
import numpy as np
import pytest

import episodepipes as ep
from episodepipes.recipes import minerl
from support import check_resumes
from videos import numbers, write_video

pytestmark = pytest.mark.filterwarnings("ignore:.*its last tick has a reward")

LENGTHS = [9, 14, 6]
LEAD = 4  # frames before the first tick


class Pick:
    def __init__(self, *path):
        self.path = path

    def from_universal(self, record):
        for key in self.path:
            record = record[key]
        return record


class Change:
    """Keeps state, as MineRL's dense reward does."""

    last = None

    def from_universal(self, record):
        last, self.last = self.last, record["uid"]
        return 0 if last is None else record["uid"] - last


def online(record):
    raise NotImplementedError


def write_univ(root):
    """A tick's `uid`, and the number in its frame, is 50 * recording + tick."""
    for number, length in enumerate(LENGTHS):
        write_video(root / f"g1_{number}/recording.mp4", length + LEAD, first=(50 * number - LEAD) % 256)
        ticks = {str(t): {"uid": 50 * number + t, "yaw": -t - 0.5, "reward": 2**t} for t in reversed(range(length))}
        (root / f"g1_{number}/univ.json").write_text(json.dumps({**ticks, "ticks": length}))
    return root


def write_released(root, mark="$"):
    for number, length in enumerate(LENGTHS):
        write_video(root / f"v3_{number}/recording.mp4", length + LEAD, first=(50 * number - LEAD) % 256)
        t = np.arange(length - 1)
        arrays = {
            "reward": np.float32(2.0**t),
            f"action{mark}yaw": np.float32(-t - 0.5),
            f"action{mark}craft": np.where(t % 2, "planks" * (number + 1), "none"),
            f"observation{mark}uid": 50 * number + np.arange(length),
            f"observation{mark}inventory$log": np.arange(length),
        }
        np.savez_compressed(root / f"v3_{number}/rendered.npz", **arrays)
        (root / f"v3_{number}/metadata.json").write_text('{"success": "True"}')
    return root


@pytest.fixture(scope="module")
def univ(tmp_path_factory):
    return write_univ(tmp_path_factory.mktemp("univ"))


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return write_released(tmp_path_factory.mktemp("released"))


HANDLERS = {"observables": {"uid": Pick("uid")}, "actionables": {"yaw": lambda tick: tick["yaw"]}}
ON_RELEASED = {"observables": {"uid": Pick("observation", "uid")}, "actionables": {"yaw": Pick("action", "yaw")}}


def checked_transitions(batches, stretches, original=False):
    """`stretches` are the first and last uid of each run of good ticks."""
    seen = []
    for batch in batches:
        uids = batch["observation"]["uid"].tolist()
        for row, uid in enumerate(uids):
            last, t = next(last for first, last in stretches if first <= uid <= last), uid % 50
            after = uid + 2 if original else min(uid + 3, last)
            rewards = 3 if original else after - uid
            assert batch["next_observation"]["uid"][row] == numbers(batch["next_observation"]["pov"][row]) == after
            assert batch["reward"][row] == sum(0.25**k * 2 ** (t + k) for k in range(rewards))
            assert original or batch["discount"][row] == 0.25**rewards
            assert batch["done"][row] == (after % 50 == LENGTHS[uid // 50] - 1)
            assert (batch["elapsed"][row], batch["action"]["yaw"][row]) == (t, -t - 0.5)
        assert numbers(batch["observation"]["pov"]) == uids
        seen += uids
    return seen


WHOLE = [(50 * number, 50 * number + length - 1) for number, length in enumerate(LENGTHS)]
OPTIONS = {"batch_size": 8, "nsteps": 3, "gamma": 0.25}


@pytest.mark.parametrize("original", [False, True])
def test_transitions(univ, workers, original):
    rewards = [Pick("reward"), lambda tick: np.zeros(1)]
    batches = minerl.transitions(univ, rewards=rewards, original_offsets=original, **OPTIONS, **HANDLERS, **workers)
    seen = checked_transitions(batches, WHOLE, original)
    assert seen != sorted(seen) == [uid for first, last in WHOLE for uid in range(first, last - original)]


@pytest.mark.parametrize("handlers", [{}, ON_RELEASED, {"rewards": [Pick("reward")]}], ids=["none", "some", "reward"])
def test_released_transitions(released, handlers):
    seen = checked_transitions(minerl.transitions(released, shuffle=False, **OPTIONS, **handlers), WHOLE)
    assert seen == [uid for first, last in WHOLE for uid in range(first, last)]


@pytest.mark.parametrize("mark", ["$", "_"])
def test_released_sequences_hold_what_is_stored(tmp_path, mark):
    [batch] = minerl.sequences(write_released(tmp_path, mark), batch_size=9, max_sequence_len=3, shuffle=False)
    starts = [0, 3, 50, 53, 56, 59, 100]
    assert numbers(batch["observation"]["pov"]) == [[start, start + 1, start + 2] for start in starts]
    assert batch["observation"]["inventory"]["log"][:, 0].tolist() == [start % 50 for start in starts]
    assert batch["action"]["craft"][2] == ["none", "planksplanks", "none"] and batch["mission"] == {}


def test_sequences_with_handlers_of_every_kind(univ):
    missions = {"change": Change(), "online": online, "held": lambda tick: {"half": tick["uid"] // 50 / 2 or 0}}
    observables = {"uid": Pick("uid"), "shown": lambda tick: numbers(tick["pov"])}
    options = {**HANDLERS, "observables": observables, "mission_handlers": missions}
    [batch] = minerl.sequences(univ, batch_size=9, max_sequence_len=4, **options)
    uids = batch["observation"]["uid"]
    assert sorted(uids[:, 0].tolist()) == [0, 4, 50, 54, 58, 100]
    assert numbers(batch["observation"]["pov"]) == batch["observation"]["shown"].tolist() == uids.tolist()
    assert batch["action"]["yaw"].tolist() == (-(uids % 50) - 0.5).tolist()  # not clipped at zero
    assert list(batch["mission"]) == ["change", "held"]
    assert batch["mission"]["change"].tolist() == (uids % 50 > 0).tolist()
    assert batch["mission"]["held"]["half"].tolist() == (uids // 50 / 2).tolist()


def test_the_last_ticks_reward_is_warned_of_or_shifted_in(univ, released):
    options = {"batch_size": 99, "nsteps": 1, "gamma": 1, "shuffle": False, "rewards": [Pick("reward")]}
    with pytest.warns(ep.DataWarning, match=r"g1_0/univ\.json: its last tick has a reward.*shift=True"):
        minerl.transitions(univ, **options)
    [batch] = minerl.transitions(univ, shift=True, **options, **HANDLERS)
    assert batch["reward"].tolist() == [2**t for length in LENGTHS for t in range(1, length)]
    assert batch["action"]["yaw"].tolist() == (-batch["elapsed"] - 1.5).tolist()
    with pytest.raises(ValueError, match="shifted already"):
        minerl.transitions(released, shift=True, **options)


def test_no_handlers(univ):
    batch = minerl.transitions(univ, **OPTIONS).peek()
    assert (list(batch["observation"]), batch["action"], batch["mission"]) == (["pov"], {}, {})
    assert not batch["reward"].any()


@pytest.mark.parametrize("processes", [False, True])
def test_no_transition_or_sequence_spans_a_tick_that_fails(univ, monkeypatch, processes):
    if processes:
        monkeypatch.setattr("episodepipes.recipes._minerl_recordings._WORTH_PROCESSES", 0)
    options = {**HANDLERS, "mission_handlers": {"risky": lambda tick: 1 / (tick["uid"] - 55)}}
    with pytest.warns(ep.DataWarning, match=r"g1_1/univ\.json: step 5: .*risky.*ZeroDivisionError"):
        batches = minerl.transitions(univ, rewards=[Pick("reward")], **OPTIONS, **options)
        stretches = [WHOLE[0], (50, 54), (56, 63), WHOLE[2]]
        assert sorted(checked_transitions(batches, stretches)) == [u for a, b in stretches for u in range(a, b)]
        [batch] = minerl.sequences(univ, batch_size=9, max_sequence_len=4, shuffle=False, **options)
    assert len(batches.skipped) == 1
    assert batch["observation"]["uid"][:, 0].tolist() == [0, 4, 50, 56, 60, 100]
    with pytest.raises(ep.DataError, match="max_errors=0"):
        minerl.sequences(univ, batch_size=9, max_sequence_len=4, max_errors=0, **options)


def test_reward_handlers_each_see_every_tick(univ):
    rewards = [lambda tick: 0 / (tick["uid"] - 3), Change(), online]
    with pytest.warns(ep.DataWarning) as caught:
        [batch] = minerl.transitions(univ, batch_size=99, nsteps=1, gamma=1, rewards=rewards, **HANDLERS)
    assert batch["reward"].tolist() == (batch["elapsed"] > 0).tolist()
    assert any("NotImplementedError, so it adds 0" in str(warning.message) for warning in caught)


def test_ranks_resuming_and_fsspec(univ, tmp_path):
    fsspec.filesystem("memory").put(f"{univ}/", url := f"memory://{tmp_path.name}", recursive=True)
    options = {**OPTIONS, **HANDLERS, "rewards": [Pick("reward")], "workers": 0}
    shares = [checked_transitions(minerl.transitions(url, rank=r, world_size=2, **options), WHOLE) for r in (0, 1)]
    assert len(shares[0]) == len(shares[1]) == 13 and len({*shares[0], *shares[1]}) == 26
    check_resumes(lambda: minerl.transitions(univ, **options) | ep.map(lambda batch: batch["observation"]["uid"]))


def test_recordings_that_are_not_whole(univ, released, tmp_path):
    def refused(source, change, cause):
        change(shutil.copytree(source, tmp_path / "copy"))
        with pytest.raises(ep.DataError, match=cause):
            minerl.sequences(tmp_path / "copy", batch_size=1, max_sequence_len=2)
        shutil.rmtree(tmp_path / "copy")

    refused(univ, lambda root: (root / "g1_1/recording.mp4").unlink(), r"g1_1/univ\.json has no partner")
    refused(univ, lambda root: (root / "g1_1/univ.json").unlink(), r"g1_1/recording\.mp4 has no partner")
    refused(univ, lambda root: (root / "g1_1/univ.json").write_text('{"0": {'), r"g1_1/univ\.json: malformed JSON")
    refused(univ, lambda root: write_video(root / "g1_1/recording.mp4", 13), r"14 steps but .*\.mp4 has 13")
    refused(released, lambda root: write_video(root / "v3_1/recording.mp4", 13), r"v3_1/recording\.mp4 has 13")


def test_the_stream_that_lost_its_actions_is_left_out(released, tmp_path):
    shutil.copytree(released / "v3_0", tmp_path / "v3_good")
    shutil.copytree(released / "v3_1", tmp_path / "v3_tempting_capers_shapeshifter-14_0-9")
    with pytest.warns(ep.DataWarning, match="actions were lost"):
        assert len(minerl.sequences(tmp_path, batch_size=1, max_sequence_len=1)) == 8
