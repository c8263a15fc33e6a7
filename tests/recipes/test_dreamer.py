import numpy as np
import pytest
import torch

import episodepipes as ep
from episodepipes.recipes import dreamer
from videos import packet_places, write_video


def filled(stack=1, size=40, lengths=(9, 14, 3, 20, 6), **options):
    """The reward is the step's number. The second episode ends without `done`, and the last is open."""
    rng, added = np.random.default_rng(0), []
    buffer = dreamer.ReplayBuffer(size, (2 * stack, 3, 3), 2, 4, 300, frame_stack=stack, **options)
    for number, length in enumerate(lengths):
        frames = rng.integers(0, 256, (length + 1, 2, 3, 3), np.uint8)
        stacks = [np.concatenate(frames[np.maximum(np.arange(t - stack, t) + 1, 0)]) for t in range(length + 1)]
        for t in range(length):
            done = t == length - 1 and number not in (1, len(lengths) - 1)
            added.append(
                (stacks[t], rng.random(2, np.float32), stacks[t + 1], np.float32(len(added)), np.float32(done))
            )
            buffer.add(*added[-1])
    return buffer, [np.stack(column) for column in zip(*added, strict=True)]


@pytest.mark.parametrize(("stack", "cross", "size"), [(1, True, 40), (3, True, 40), (1, False, 40), (3, False, 43)])
def test_windows_are_what_was_added(stack, cross, size):
    buffer, added = filled(stack, size, cross_episodes=cross)
    batches, starts = [buffer.sample() for _ in range(3)], set()
    for batch in batches:
        steps = batch[3][0].long().numpy() + np.arange(4)[:, None]
        for got, column in zip(batch, added, strict=True):
            np.testing.assert_array_equal(got.numpy(), column[steps], strict=True)
        starts |= set(steps[0].tolist())
    assert starts == {t for t in range(52 - size, 49) if cross or not {9, 23, 26, 46} & {t + 1, t + 2, t + 3}}


def test_an_episode_of_stacks_goes_on_after_a_state_is_loaded():
    (old, added), new = filled(3), dreamer.ReplayBuffer(40, (6, 3, 3), 2, 4, 300, frame_stack=3)
    new.buffer.load_state_dict(old.buffer.state_dict())
    latest = added[2][-1]
    new.add(latest, [0, 0], np.roll(latest, -2, 0), 0, False)
    assert len(list(new.buffer.episodes())[-1]) == 7


def test_the_oldest_stacks_are_true_or_not_drawn():
    buffer, added = filled(3, cross_episodes=False)
    obs, *_, reward, _ = buffer.sample()
    assert reward.min() == 14 and np.array_equal(obs, added[0][reward.long()])


def test_unrelated_transitions_are_taken():
    buffer = dreamer.ReplayBuffer(20, (1,), 1, 20, 1)
    for t in range(20):
        buffer.add([t], [0], [t + 100], 0, False)
    obs, _, next_obs, *_ = buffer.sample()
    assert obs.flatten().tolist() == (next_obs - 100).flatten().tolist() == list(range(20))


def test_whole_episodes_with_a_shift():
    buffer, added = filled(3)
    buffer._batch_size = 2
    earlier, later, mask = buffer.sample_episodes(shift=2, newest=True)
    assert mask.sum(0).tolist() == [1, 18] and earlier[3][0].tolist() == [23, 26]
    for batch, first in ((earlier, 26), (later, 28)):
        for got, column in zip(batch, added, strict=True):
            np.testing.assert_array_equal(got[:, 1].numpy(), column[first : first + 18])
    buffer._batch_size = 1
    assert {buffer.sample_episodes()[0][3][0].item() for _ in range(20)} == {23, 26}
    buffer._batch_size = 3
    with pytest.raises(ep.DataError, match="has 2 whole episodes"):
        buffer.sample_episodes()


def test_bad_steps_and_sampling_too_early():
    buffer, frame = dreamer.ReplayBuffer(9, (2, 1), 1, 2, 1, frame_stack=2), np.zeros((2, 1), np.uint8)
    buffer.add(frame, [0], frame, 0, False)
    with pytest.raises(ep.DataError, match="add 1 more"):
        buffer.sample()
    for step, cause in [
        ((frame, [0, 0], frame), r"action has shape \[2\]"),
        ((frame, [0], frame + 1), "not stacks"),
        (([[1], [2]], [0], [[2], [3]]), "not stacks"),
        ((frame + 0.5, [0], frame + 0.5), "cannot hold"),
    ]:
        with pytest.raises(ep.DataError, match=cause):
            buffer.add(*step, 0, False)
    buffer.add(frame, [0], frame, 1, False)
    assert len(buffer) == 2 and buffer.sample()[3].tolist() == [[0], [1]]


def test_preprocessing():
    pixels = torch.arange(256, dtype=torch.uint8).repeat(50)
    assert dreamer.preprocess_obs(pixels)[[0, 255]].tolist() == [-0.5, 0.5]
    noisy = dreamer.preprocess_obs_bits(pixels, generator=torch.Generator().manual_seed(0))
    within = (noisy + 0.5) * 32 - pixels // 8
    assert 0 <= within.min() < 0.01 and 0.99 < within.max() <= 1


def test_corrupt_videos(tmp_path):
    good = write_video(tmp_path / "good.mp4")
    data, (place, size) = bytearray(good.read_bytes()), packet_places(good)[38]
    (tmp_path / "new.mp4").write_bytes(data[:40] + data[40:].replace(b"avc1", b"zzzz").replace(b"avcC", b"zzzC"))
    data[place : place + size] = bytes(size)
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep/late.MP4").write_bytes(data)
    with pytest.raises(ep.CodecError, match=r"new\.mp4"):
        dreamer.corrupt_videos(tmp_path, delete=True)
    (tmp_path / "new.mp4").unlink()
    assert list(dreamer.corrupt_videos(tmp_path)) == [str(tmp_path / "deep/late.MP4")]
    assert len(dreamer.corrupt_videos(tmp_path, delete=True)) == 1
    assert [path.name for path in tmp_path.rglob("*.*")] == ["good.mp4"]
