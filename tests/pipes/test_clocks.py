"""Keys with clocks of their own. Each value is its own time of capture, in milliseconds."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from clocked import EPOCH, FORCES, FRAMES, JOINTS, LIVE, camera, latest, recording, steps_of, stream

import episodepipes as ep
from episodepipes.cli.streams import describe_streams, measure_streams
from episodepipes.core.clocks import find_gaps, find_rate
from episodepipes.core.timing import at_steps
from episodepipes.extending import ArrayColumn, timed_episode
from episodepipes.recipes import openpi


def marked(times, live):
    return np.where(live, times, np.nan)


def test_a_step_has_the_latest_value_and_a_stale_one_reads_as_nan():
    episode = recording()
    assert (len(episode), episode.meta["fps"], episode.meaning("joints").clock) == (60, 20, "joints")
    np.testing.assert_array_equal(episode["joints"][:, 0], marked(latest(JOINTS, FRAMES), LIVE))
    np.testing.assert_array_equal(episode["force"][:, 0], marked(FRAMES, FRAMES > 260))
    np.testing.assert_array_equal(episode["timestamp"][:], FRAMES / 1000)
    assert np.isnan([episode["joints"][25], *episode["joints"][[25, 0]], list(episode[20:]["joints"])[5]]).all()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(episode)).fresh("joints"), LIVE)


def test_the_clock_is_the_slowest_camera_or_a_stream_or_a_rate():
    assert len(recording(None, camera("slow", FRAMES[::2]), camera("map", FRAMES[:1]))) == 30
    assert len(recording(None, camera("wrist", FRAMES[:-1] * 102 // 100))) == 60  # as good as equally slow
    assert len(recording("/joints")) == len(JOINTS)
    even = recording(100)
    assert (len(even), even.meta["fps"], even["force"][30, 0]) == (296, 100, 300)
    with pytest.raises(ep.DataError, match=r'no camera.*clock=.*"joints" \(200 Hz\), "force" \(1000 Hz\)'):
        timed_episode([stream("joints", JOINTS), stream("force", FORCES)])
    with pytest.raises(ep.DataError, match=r'no stream "arm".*"front" \(20 Hz\)'):
        recording("arm")
    with pytest.raises(ValueError, match="rate above 0"):
        recording(0)


def test_streams_may_be_out_of_order_or_empty():
    mixed = np.random.default_rng(0).permutation
    episode = timed_episode([camera("front", mixed(FRAMES)), stream("joints", mixed(JOINTS)), stream("x", FRAMES[:0])])
    np.testing.assert_array_equal(episode["joints"][:], recording()["joints"][:])
    assert episode["front"][:, 0, 0, 0].tolist() == list(range(1, 61))
    assert np.isnan(episode["x"][:]).all() and not episode.fresh("x").any()


def test_opening_and_reading_the_clocks_own_keys_need_only_log_times():
    def refuse():
        raise AssertionError("The times were read.")

    frames = replace(camera("front", FRAMES), times=refuse, logged=FRAMES * 10**6)
    episodes = ep.source([timed_episode([frames, replace(stream("joints", JOINTS), times=refuse)])])
    assert steps_of(episodes | ep.cut(lengths=[20, 40]), front="front")["front"][:, 0, 0, 0].tolist() == [*range(1, 61)]


def test_the_rate_and_gaps_of_a_stream_that_comes_in_bursts_or_is_mostly_silent():
    bursts = (np.arange(1000) // 10 * 100 + np.arange(1000) % 10) * 10**6
    assert round(find_rate(bursts)) in (100, 101) and not len(find_gaps(bursts))
    silent = np.r_[0:100:10, 9000:9100:10] * 10**6
    assert find_rate(silent) == 100 and find_gaps(silent).tolist() == [9]


def test_declare_aligns_anew_also_after_trimming():
    def read(*stages):
        episodes = ep.source([recording()[10:]])
        for stage in stages:
            episodes |= stage
        return episodes.peek()["joints"][:, 0]

    at, live = FRAMES[10:], LIVE[10:]
    np.testing.assert_array_equal(read(ep.declare("joints", on_change=True)), latest(JOINTS, at))
    np.testing.assert_array_equal(read(ep.declare("joints", stale_after=0.2))[13:15], [997, np.nan])
    assert read(ep.declare("joints", align="nearest"))[[0, 10, 20]].tolist() == [502, 997, 1502]
    linear = marked(np.where(at == 1000, 997, at), live)  # no line is drawn across the dropout
    np.testing.assert_array_equal(read(ep.declare("joints", align="linear")), linear)
    np.testing.assert_allclose(read(ep.declare("joints", align="linear"), ep.declare("joints", stale_after=1)), at)
    with pytest.raises(ep.DataError, match="straight after the reader"):
        read(ep.derive("joints", np.negative, "joints"), ep.declare("joints", on_change=True))


def test_rows_that_stand_at_some_steps():
    column = at_steps(ArrayColumn(np.array([1.0, 2.0])), np.array([1, 4]), 7)
    np.testing.assert_array_equal(column[:], [np.nan, 1, 1, 1, 2, 2, 2])


def test_cut_keeps_the_fresh_stretches():
    pieces = list(ep.source([recording()]) | ep.cut(fresh=True))
    assert [piece["force"][[0, -1], 0].tolist() for piece in pieces] == [[300, 1000], [1550, 2950]]
    assert [len(piece) for piece in ep.source([recording()]) | ep.cut(fresh="force")] == [54]
    with pytest.raises(ep.DataError, match='"x" is fresh at no step'):
        list(ep.source([recording(None, stream("x", FRAMES[:0]))]) | ep.cut(fresh=True))


def test_inspect_shows_rates_gaps_and_delays():
    late = replace(camera("wrist", FRAMES + 7), logged=EPOCH + (FRAMES + 47) * 10**6)
    streams = measure_streams([recording(None, late, stream("command", np.array([100, 110, 2000]), on_change=True))])
    assert [one["rate"] for one in streams.values()] == [20, 200, 1000, 20, 100]
    assert [one["gaps"] for one in streams.values()] == [0, 1, 0, 0, 0]
    assert (streams["joints"]["longest_gap"], streams["wrist"]["delay"]) == (0.505, 0.04)
    assert describe_streams(streams)[3].split() == ["joints", "200", "Hz", "1,", "up", "to", "0.505", "s", "-", "18.3%"]


def test_view_hatches_a_dropout_where_it_lies_among_the_steps():
    strip = np.asarray(ep.draw((ep.source([recording()[10:50]]) | ep.select("joints")).peek()).image)[-30, 8:-8]
    (red,) = np.nonzero(strip[:, 0] > strip[:, 2])
    assert abs(red[0] - 269) < 10 and abs(red[-1] - 513) < 10  # 1,012 to 1,502 ms, of 475 to 2,475 in 1,000 pixels


def test_a_dropout_of_the_steps_own_camera_is_cut_at_or_refused(tmp_path):
    frames = np.setdiff1d(FRAMES, [100, *range(1000, 1500)])  # one lost frame is bridged
    episodes = ep.source([timed_episode([camera("front", frames), stream("action", np.arange(3000))])])
    episodes |= ep.declare(task="go")
    for stage in ep.select("front"), ep.resample(20), ep.subsample(2, offset=0):
        assert len(episodes | stage | ep.cut(fresh=True)) == 2
    pieces = episodes | ep.cut(fresh=True)
    assert [piece["action"][[0, -1], 0].tolist() for piece in pieces] == [[0, 950], [1500, 2950]]
    for use in (episodes | ep.write_lerobot(tmp_path)).run, lambda: openpi.dataset(episodes, 2, ["action"]):
        with pytest.raises(ep.DataError, match=r"drops out.*cut\(fresh=True\)"):
            use()
    assert len(openpi.dataset(pieces, 2, ["action"])) == len(frames)


def test_cut_refuses_to_leave_nothing():
    with pytest.raises(ep.DataError, match=r'"task" is fresh at no step at which all others are.*on_change'):
        list(ep.source([recording(None, stream("task", FRAMES[:1]))]) | ep.cut(fresh=True))
