"""Stale values through every stage. Each value is its own time of capture, in milliseconds."""

import operator
import random

import numpy as np
import pytest
from clocked import FRAMES, JOINTS, LIVE, camera, latest, recording, steps_of, stream

import episodepipes as ep

JOINT = latest(JOINTS, FRAMES)
MASKED = ep.Field("joints", mask="ok")


def source(*more):
    return ep.source([recording(None, *more)])


def test_a_stale_cell_is_zeros_behind_the_fields_mask_or_else_the_batchs():
    got = steps_of(source(), joints=MASKED, front="front")
    assert got["joints"][:, 0].tolist() == (JOINT * LIVE).tolist()
    assert got["ok"].tolist() == LIVE.tolist() and got["mask"].all()
    got = steps_of(source(), joints=ep.Field("joints", [0, 1], pad="edge"))
    assert got["mask"].tolist() == (LIVE & np.append(LIVE[1:], True)).tolist()
    with pytest.raises(ValueError, match=r'"joints" has no fresh value.*mask="fresh"'):
        steps_of(source(), {"mask": None}, joints="joints")
    assert not steps_of(source(stream("x", FRAMES[:0])), x="x")["mask"].any()


@pytest.mark.parametrize("time_first", [False, True])
@pytest.mark.parametrize("pad", ["zero", "edge"])
def test_seconds_are_read_at_the_keys_own_rate_and_within_the_episode(pad, time_first):
    later = np.array([-100, -4, 0, 3, 60])
    force = ep.Field("force", seconds=later / 1000, mask="ok", pad=pad, transform=np.negative)
    windows = ep.source([recording()[4:20]]) | ep.segment(4) | ep.batch(4)
    batch = (windows | ep.collate([force], time_first=time_first)).peek()
    got, ok = (np.asarray(batch[key].swapaxes(0, int(time_first))).reshape(16, 5) for key in ("force", "ok"))
    at = FRAMES[4:20, None] + later
    inside = (at > 175) & (at <= 975)
    at = np.where(inside, at, at.clip(200, 950) * (pad == "edge"))
    assert (-got).tolist() == (at * (at >= 260)).tolist() and ok.tolist() == (inside & (at >= 260)).tolist()


def test_seconds_of_pictures_and_of_padding_alone():
    wrist = camera("wrist", np.arange(0, 3000, 25))
    got = steps_of(source(wrist), wrist=ep.Field("wrist", seconds=[-0.02, 0]), far=ep.Field("force", seconds=9))
    assert got["wrist"][5, :, 0, 0, 0].tolist() == [5, 6] and not got["far"].any()


def double(values):
    return values * 2


STAGES = {
    "trimmed": (ep.map(lambda episode: episode[7:40]), slice(7, 40), 1),
    "chosen": (ep.map(lambda episode: episode[np.arange(60) % 3 > 0]), np.arange(60) % 3 > 0, 1),
    "cut": (ep.cut(lengths=[25, 35]), slice(None), 1),
    "subsample": (ep.subsample(3, offset=0), slice(0, None, 3), 1),
    "resample": (ep.resample(40), np.arange(119) // 2, 1),
    "conform": (ep.conform({"joints": (3,), "force": (2,)}), slice(None), 1),
    "derive": (ep.derive("joints", double, "joints", per_step=True), slice(None), 2),
    "derive whole": (ep.derive("joints", double, "joints"), slice(None), 2),
    "cache": (ep.cache(), slice(None), 1),
    "concat": (ep.concat(), slice(None), 1),
}


@pytest.mark.parametrize("name", STAGES)
def test_the_mask_and_the_own_rate_survive(name):
    stage, steps, factor = STAGES[name]
    got = steps_of(source() | stage, joints=MASKED)
    assert got["ok"].tolist() == LIVE[steps].tolist()
    assert got["joints"][:, 0].tolist() == (JOINT * LIVE * factor)[steps].tolist()
    if name != "concat":  # which has no rate
        key, at = ("joints", FRAMES - 5) if name == "derive" else ("force", FRAMES - 1)
        wanted = latest(JOINTS, at) * 2 * LIVE if name == "derive" else at * (at >= 260)
        got = steps_of(source() | stage, x=ep.Field(key, seconds=(at[0]) / 1000))
        assert got["x"][:, 0].tolist() == wanted[steps].tolist()


def test_what_is_computed_from_a_stale_value_is_stale():
    rewards = source(stream("reward", JOINTS, np.ones(len(JOINTS), int)))
    changes = (rewards | ep.derive("change", lambda x: np.diff(x, axis=0, prepend=0), "joints")).peek()
    assert changes.fresh("change").tolist() == (LIVE & np.append(True, LIVE[:-1])).tolist()
    assert (rewards | ep.subsample(4, offset=0)).peek().fresh("reward").tolist() == LIVE.reshape(-1, 4).all(1).tolist()
    returns = steps_of(rewards | ep.n_step(3, 1, offset=0, terminal=None), total="n_step/return")
    assert returns["mask"].tolist() == [LIVE[step : min(step + 3, 59)].all() for step in range(59)]
    between = (rewards | ep.resample(40, interpolate=["joints"])).peek().fresh("joints")
    assert between[1::2].tolist() == (LIVE[1:] & LIVE[:-1]).tolist()


@pytest.mark.parametrize("stage", [ep.select("joints", "force"), ep.conform({"joints": (3,), "force": (2,)})], ids=str)
def test_a_relative_field_is_stale_where_its_anchor_is(stage):
    got = steps_of(source() | stage, force=ep.Field("force", relative_to="joints", mask="ok"))
    live = LIVE & (FRAMES > 260)
    assert got["ok"].tolist() == live.tolist() and got["force"][:, 0].tolist() == (3 * live).tolist()


@pytest.mark.parametrize("stage", [ep.select("joints", "fps"), ep.conform({"joints": (3,)})], ids=str)
def test_statistics_leave_stale_values_out(stage):
    episodes = source() | stage
    fields = {"joints": "joints", "edge": ep.Field("joints", pad="edge"), "early": ep.Field("joints", seconds=-0.005)}
    found = ep.stats(episodes, fields)
    means = [found[name].mean[0] for name in fields]
    assert means == pytest.approx(JOINT[LIVE].mean() - np.array([0, 0, 5]))
    got = steps_of(episodes | ep.normalize(ep.stats(episodes, ["joints"])), joints=MASKED, early=fields["early"])
    assert abs(got["joints"][LIVE, 0].mean()) < 1e-5 and not got["joints"][~LIVE].any()
    assert got["early"][LIVE, 0] == pytest.approx(got["joints"][LIVE, 0] - 5 / found["joints"].std[0], abs=1e-5)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_clock_shows_among_episodes_without_one_and_in_worker_processes(workers):
    plain = ep.Episode.from_arrays({"joints": np.float32(FRAMES[:, None])}, meta={"fps": 20})
    episodes = ep.merge([ep.source([plain]), source()]) | ep.cache(["joints"])
    fields = {"joints": MASKED, "early": ep.Field("joints", seconds=-0.005)}
    with episodes | ep.segment(None) | ep.batch(40) | ep.collate(fields, workers=workers, executor="processes") as pipe:
        got = {key: np.concatenate([batch[key] for batch in pipe]) for key in ("joints", "early", "ok")}
    assert got["ok"].tolist() == [True] * 60 + LIVE.tolist()
    assert got["joints"][:, 0].tolist() == [*FRAMES, *JOINT * LIVE]
    assert got["early"][:, 0].tolist() == [*FRAMES, *(JOINT - 5) * LIVE]


@pytest.mark.parametrize("options", [{}, {"transform": np.abs}], ids=str)
def test_a_mix_with_a_buffer(options):
    buffer = ep.ReplayBuffer(100)
    buffer.extend([ep.Episode.from_arrays({"joints": np.ones((9, 1), np.float32)})])
    windows = ep.mix([source() | ep.segment(None), buffer | ep.sample(None)], [1, 1])
    batch = (windows | ep.batch(60) | ep.collate([ep.Field("joints", **options)])).peek()
    own = np.asarray(batch["source"] == 0)
    assert batch["mask"][own].tolist() == LIVE[: own.sum()].tolist() and batch["mask"][~own].all() and own.sum() > 21


def copy_through(name, episodes, folder):
    if name == "buffer":
        (buffer := ep.ReplayBuffer(100)).extend(episodes)
        return list(buffer.episodes())
    if name == "lmdb":
        keys = {key: f"{{episode}}/{key}/{{step}}" for key in episodes.peek()}
        (episodes | ep.write_lmdb(folder, keys, workers=0)).run()
        return list(ep.source([folder]) | ep.read_lmdb(keys))
    (episodes | (ep.write_npz(folder) if name == "npz" else ep.write_lerobot(folder, task="wave", workers=0))).run()
    return list(ep.open_dataset(folder))


@pytest.mark.parametrize("name", ["npz", "lmdb", "lerobot", "buffer"])
def test_no_copy_passes_a_stale_value_for_a_fresh_one(name, tmp_path):
    episodes = source() | ep.select("joints", "timestamp", "fps")
    with pytest.raises(ep.DataError, match=r'"joints" has no fresh value at 11 of 60 steps.*cut\(fresh=True\)'):
        copy_through(name, episodes, tmp_path / "refused")
    pieces = copy_through(name, episodes | ep.cut(fresh=True), tmp_path / "cut")
    assert np.concatenate([piece["joints"][:].ravel() for piece in pieces]).tolist() == JOINT[LIVE].tolist()
    (whole,) = copy_through(name, episodes | ep.conform({"joints": (1,)}), tmp_path / "masked")
    assert whole["joints"][:].ravel().tolist() == (JOINT * LIVE).tolist()
    assert whole["joints_mask"][:].ravel().tolist() == LIVE.tolist()


@pytest.mark.parametrize("seed", range(40))
def test_a_random_chain_gives_each_cell_the_value_of_its_time(seed):
    """The model is the time of each step, and the factor of its values."""
    rng, episodes, at, factor, rate = random.Random(seed), source(), FRAMES, 1, 20
    for kind in rng.sample(["trim", "subsample", "resample", "derive", "cache", "conform", "merge"], 4):
        if kind == "trim":
            steps = slice(rng.randrange(5), -rng.randrange(1, 5))
            episodes, at = episodes | ep.map(operator.itemgetter(steps)), at[steps]
        elif kind == "subsample":
            episodes, at, rate = episodes | ep.subsample(2, offset=0), at[::2], rate / 2
        elif kind == "resample":
            episodes, at, rate = episodes | ep.resample(rate * 2), at.repeat(2)[:-1], rate * 2
        elif kind == "derive":
            episodes, factor = episodes | ep.derive("joints", double, "joints", per_step=True), 2
        else:
            stage = ep.cache(["joints"]) if kind == "cache" else ep.conform({"joints": (2,)})
            episodes = ep.merge([episodes]) if kind == "merge" else episodes | stage
    later = np.array(rng.sample(range(-12, 13), 3))  # within half a step, so that no end is passed
    got = steps_of(episodes, joints=ep.Field("joints", seconds=later / 1000, mask="ok"))
    times = at[:, None] + later
    fresh = (times >= 2) & (times - latest(JOINTS, times) <= 15)
    assert got["ok"].tolist() == fresh.tolist()
    assert got["joints"][..., 0].tolist() == (latest(JOINTS, times) * fresh * factor).tolist()


@pytest.mark.parametrize("keep_bytes", [0, 2**20])
def test_what_scan_gives_is_stale_where_it_read_a_stale_value(keep_bytes):
    seen = [0.0]

    def add_up(record):
        seen[0] = record["joints"][0] + (seen[0] if record["timestamp"] > 0.05 else 0)
        return seen[0]

    def scanned(function):
        return source() | ep.scan({"x": function}, keep_bytes=keep_bytes)

    got = steps_of(scanned(lambda record: not record["joints"][0] < 0), x=ep.Field("x", mask="ok"))
    assert got["ok"].tolist() == got["x"].tolist() == LIVE.tolist()
    assert scanned(add_up).peek().fresh("x").tolist() == (LIVE & (FRAMES <= 1000)).tolist()
    assert scanned(lambda record: record["front"].max()).peek().fresh("x").all()


@pytest.mark.parametrize("stage", [ep.derive("x", double, "joints"), ep.scan({"x": lambda step: 2 * step["joints"]})])
def test_seconds_of_what_has_values_only_at_steps_never_look_ahead(stage):
    got = steps_of(source() | stage, x=ep.Field("x", seconds=[-0.01, 0.04, 0.049], mask="ok"))
    for place, shift in enumerate([-1, 0, 1]):
        assert got["x"][:-1, place, 0].tolist() == np.roll(np.append(2 * JOINT * LIVE, 0), -shift)[:59].tolist()
        assert got["ok"][:-1, place].tolist() == np.roll(np.append(LIVE, False), -shift)[:59].tolist()


@pytest.mark.parametrize(("options", "stride"), [({"batch": 2}, 1), ({"every": 2}, 2)])
def test_no_steps_of_a_key_that_is_derived_in_parts_have_no_flags(options, stride):
    episode = (source() | ep.derive("d", lambda joints: joints[::stride], "joints", **options)).peek()
    assert episode[2:2].fresh("d").tolist() == []
