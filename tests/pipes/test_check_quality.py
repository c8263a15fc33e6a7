"""A made-up arm in front of a noisy camera: what is natural gives no finding, and each fault gives its own."""

import json
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import episodepipes as ep
from episodepipes.cli.main import main
from episodepipes.extending import ArrayColumn, Timed, timed_episode

STEPS = 160
GRID = np.arange(32)


def wander(rng, steps, channels):
    """Smooth motion from 0 to 1, with pauses."""
    speed = np.stack([np.convolve(rng.normal(size=steps), np.hanning(15), "same") for _ in range(channels)], 1)
    pace = np.maximum(1 + np.convolve(rng.normal(size=steps), np.hanning(21), "same") / 3, 0)
    place = np.cumsum(speed * pace[:, None], 0)
    return (place - place.min(0)) / np.ptp(place, axis=0)


def film(rng, places, noise=2):
    x, y = (4 + 24 * places[:, axis, None, None] for axis in (0, 1))
    grey = 60 + GRID + 150 * np.exp(-((GRID - x) ** 2 + (GRID[:, None] - y) ** 2) / 30)
    return np.uint8((grey + rng.normal(0, noise, grey.shape))[..., None].repeat(3, -1).clip(0, 255))


def record(seed, lag=0, noise=2, steps=STEPS):
    rng = np.random.default_rng(seed)
    path = wander(rng, steps + 40, 2)
    gripper = (np.arange(steps) > steps // 2)[:, None] * float(seed % 5 == 0)  # which few episodes use
    unused = np.zeros((steps, 1))
    return {
        "image": film(rng, path[20 - lag :][:steps], noise),
        "state": np.hstack([path[20:][:steps] + rng.normal(0, 2e-4, (steps, 2)), gripper, unused]),
        "action": np.hstack([path[22:][:steps], gripper, unused]),
        "timestamp": np.arange(steps) / 30 + rng.normal(0, 0.003, steps),
    }


def pipe(arrays, tasks=None):
    tasks = tasks or ["reach"] * len(arrays)
    named = enumerate(zip(arrays, tasks, strict=True))
    return ep.source([ep.Episode.from_arrays(each, id=str(k), meta={"task": task}) for k, (each, task) in named])


def kinds(episodes):
    report = ep.check_quality(episodes if isinstance(episodes, ep.Pipe) else pipe(episodes))
    return {row.number: {finding.kind for finding in row.findings} for row in report if row.findings}


def dataset(seed=0, count=6, **options):
    return [record(100 * seed + k, **options) for k in range(count)]


@pytest.mark.parametrize("noise", [0, 2])
@pytest.mark.parametrize("seed", range(3))
def test_sound_recordings_have_no_finding_and_no_lag(seed, noise):
    report = ep.check_quality(pipe(dataset(seed, noise=noise)))
    assert (report.findings, report.lags) == ([], {"image": 0})
    assert all(0 <= row.idle < 0.6 for row in report)


def hold(key, first, stop, channels=slice(None)):
    def spoil(arrays):
        arrays[key][first:stop, ..., channels] = arrays[key][first, ..., channels]

    return spoil


def add(key, where, amount):
    def spoil(arrays):
        arrays[key][where] += amount

    return spoil


def blacken(where):
    return lambda arrays: arrays["image"].__setitem__(where, 16)


FAULTS = {
    "frozen for a while": (hold("image", 50, 110), "frozen", "image", 50),
    "frozen to the end": (hold("image", 80, STEPS), "frozen", "image", 80),
    "frozen throughout": (hold("image", 0, STEPS), "frozen", "image", 0),
    "black throughout": (blacken(np.s_[:]), "black", "image", 0),
    "one black frame": (blacken(np.s_[33]), "black", "image", 33),
    "dead state": (hold("state", 0, STEPS), "dead", "state", 0),
    "dead joint": (hold("state", 40, STEPS, 1), "dead", "state", 40),
    "dead action": (hold("action", 0, STEPS), "dead", "action", 0),
    "spike": (add("state", np.s_[70, 0], 2), "spike", "state", 70),
    "wide spike": (add("action", np.s_[70:72, 1], -3), "spike", "action", 70),
    "spike of an unused channel": (add("action", np.s_[9, 3], 1e4), "spike", "action", 9),
    "spike at the end": (add("action", np.s_[-1, 0], 50), "spike", "action", STEPS - 1),
    "jump": (add("state", np.s_[90:, 1], 1.5), "jump", "state", 90),
    "NaN": (add("state", np.s_[5, 1], np.nan), "not finite", "state", 5),
    "gap": (add("timestamp", np.s_[60:], 0.3), "gap", "timestamp", 60),
    "backward": (add("timestamp", np.s_[60:], -0.3), "backward", "timestamp", 60),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_found_at_its_step_and_only_there(name):
    spoil, kind, key, step = FAULTS[name]
    arrays = dataset(seed=len(name))
    spoil(arrays[2])
    (found,) = ep.check_quality(pipe(arrays)).findings
    assert (found.location, found.kind, found.key) == ("2", kind, key)
    assert step - (10 if kind == "frozen" else 0) <= found.step <= step < found.stop


def test_faults_of_whole_episodes():
    arrays = dataset(count=8)
    arrays[1] = record(77, steps=20)
    arrays[3] = {key: values[np.minimum(np.arange(STEPS), 12)] for key, values in arrays[3].items()}
    arrays[3]["timestamp"] = arrays[0]["timestamp"]
    arrays[4] = arrays[0] | {"image": arrays[0]["image"] + 1, "timestamp": arrays[0]["timestamp"] + 99}
    arrays[6] = arrays[0] | {"image": arrays[0]["image"] // 2}  # the same motion in other light
    found = kinds(pipe(arrays, ["reach"] * 7 + [" "]))
    assert found == {1: {"short"}, 3: {"idle"}, 4: {"copy"}, 7: {"no task"}}


def test_a_spike_in_every_episode_is_not_taken_for_nature():
    arrays = dataset()
    for each in arrays:
        each["state"][30, 0] = 65535
    assert kinds(arrays) == {k: {"spike"} for k in range(6)}


def rotations(angle):
    """A turn about a fixed axis, in three forms that each leap at half a turn."""
    axis, wrapped = np.array([0.6, 0, 0.8]), (angle[:, None] + np.pi) % (2 * np.pi) - np.pi
    return np.hstack([np.sin(wrapped / 2) * axis, np.cos(wrapped / 2)]), wrapped * axis, wrapped


def natural_keys(k, rng, arrays):
    """Each does something abrupt in episode 2 alone."""
    rare, steps, joints = k == 2, np.arange(STEPS), arrays["action"][:, :2]
    quaternion, vector, angle = rotations(2.5 * joints[:, 0] + 2 * rare)
    depth = np.float32(arrays["image"][..., :1] / 200)
    depth[:, :4] = np.nan
    return {
        "pose": np.hstack([joints, quaternion]),
        "turn": np.hstack([joints, vector]),
        "wheel": angle,
        "heading": np.degrees(angle),
        "jaw": (rare * (abs(steps - 80) < 30) + rng.normal(0, 0.002, STEPS))[:, None],
        "wrist_force": rng.normal(0, 0.01, (STEPS, 3)) + 40 * rare * (steps == 70)[:, None],
        "cube": joints[np.clip(steps, 70, 70 if rare else 110)],  # which a failed attempt never touches
        "goal": np.tile(rng.normal(size=3), (STEPS, 1)),
        "reward": 100.0 * rare * (steps == 99),
        "depth": depth,
        "corner_camera": film(rng, np.zeros((STEPS, 2)), noise=3),
        "slow_camera": arrays["image"][steps // 10 * 10 if k % 2 else steps // 3 * 3][:, ::-1],
        "spare_camera": np.zeros_like(arrays["image"]),
        "float_camera": np.float32(arrays["image"].transpose(0, 3, 1, 2) / 127.5 - 1),
    }


@pytest.mark.parametrize("count", [3, 8])
def test_what_is_abrupt_or_still_by_nature_is_no_fault(count):
    rng = np.random.default_rng(0)
    arrays = [each | natural_keys(k, rng, each) for k, each in enumerate(dataset(count=count))]
    report = ep.check_quality(pipe(arrays))
    assert [found.message for found in report.findings if (found.key, found.kind) != ("slow_camera", "lag")] == []
    assert [note.split('"')[1] for note in report.notes] == ["spare_camera", "goal"]


def test_a_wrist_camera_rests_with_its_own_arm():
    arrays = []
    for k in range(6):
        rng = np.random.default_rng(k)
        left, right = wander(rng, STEPS, 2), wander(rng, STEPS, 2)
        left = left[np.zeros(STEPS, int)] if k == 2 else left
        both = np.hstack([left, right])
        arrays.append({"left_camera": film(rng, left, noise=0), "state": both, "action": both + 0.01})
    assert kinds(arrays) == {}


def test_an_arm_that_leaves_the_picture_freezes_nothing():
    arrays = dataset(noise=0)
    path = np.stack([1.2 - 1.1 * np.cos(np.linspace(0, 2 * np.pi, STEPS)), np.linspace(0, 1, STEPS)], 1)
    arrays[2]["image"] = film(np.random.default_rng(0), path, noise=0)
    arrays[2]["state"][:, :2] = arrays[2]["action"][:, :2] = path
    assert kinds(arrays) == {}


def test_a_picture_that_changes_slowly_is_not_frozen():
    arrays = record(1)
    arrays["image"][:] = (40 + np.arange(STEPS))[:, None, None, None]
    assert kinds([arrays]) == {}


def test_random_actions_after_a_dummy_first_one_are_sound_in_a_single_episode():
    arrays = record(1)
    arrays["action"] = np.random.default_rng(0).uniform(-1, 1, (STEPS, 3))
    arrays["action/height"] = 5 + arrays["state"][:, 0]
    arrays["action"][0] = arrays["action/height"][0] = 0
    assert kinds([arrays]) == {}


def test_a_tables_columns_are_joints_times_and_counters():
    arrays = [record(k, lag=6 * (k == 1), noise=0) for k in range(6)]
    arrays[2]["state"][12:], arrays[2]["image"][12:] = arrays[2]["state"][12], arrays[2]["image"][12]
    arrays[3]["timestamp"][60:] += 0.3
    tables = [
        {"image": each["image"], "t": each["timestamp"], "frame": np.arange(STEPS, dtype=float)}
        | {f"j{joint}": each["state"][:, joint] for joint in range(2)}
        for each in arrays
    ]
    found = kinds(tables)
    assert found | {2: found[2] - {"dead"}} == {1: {"lag"}, 2: {"idle"}, 3: {"gap"}}
    assert ep.check_quality(pipe(tables)).episodes[1].lags == {"image": 6}


def test_a_force_is_dead_only_if_it_never_rests_otherwise():
    arrays = dataset()
    for k, each in enumerate(arrays):
        each["force"] = np.random.default_rng(k).normal(size=(STEPS, 3)) * (k != 2)
        each["contact"] = each["force"] * (abs(np.arange(STEPS) - 80) < 70)[:, None]
    assert [found[:3] for found in ep.check_quality(pipe(arrays)).findings] == [("dead", "2", "force")]


def test_a_frozen_picture_that_its_codec_goes_on_sharpening_is_found():
    arrays = dataset(noise=0)
    frames = arrays[2]["image"]
    stop = 60 + int(np.abs(np.diff(frames[60:110].astype(float), axis=0)).mean((1, 2, 3)).argmax())
    frames[stop:] = frames[stop]
    frames[stop + 1 :, :4, :4] += np.uint8(np.minimum(3 * np.arange(1, STEPS - stop), 15))[:, None, None, None]
    assert kinds(arrays) == {2: {"frozen"}}


def test_a_lag_of_two_is_no_fault_where_all_others_have_one():
    assert kinds([record(k, lag=1 + (k == 2), noise=0) for k in range(6)]) == {}


def test_padding_is_no_dead_channel():
    arrays = [
        {"state": each["state"][:, : 1 if k == 2 else 2], "image": each["image"]} for k, each in enumerate(dataset())
    ]
    assert kinds(pipe(arrays) | ep.conform({"state": 2})) == {}


@pytest.mark.parametrize("lag", [-12, -3, 2, 8, 20])
@pytest.mark.parametrize("late", [[2], range(6)], ids=["one", "all"])
def test_a_lag_is_found_and_undone(lag, late):
    episodes = pipe([record(k, lag * (k in late), noise=0) for k in range(6)])
    report = ep.check_quality(episodes)
    assert {row.number: row.lags["image"] for row in report if row.findings} == dict.fromkeys(late, lag)
    assert len(episodes | ep.filter(report.is_sound)) == 6 - len(late)
    mended = episodes | ep.filter(lambda episode: report.is_sound(episode, allow=["lag"])) | ep.map(report.undo_lag)
    truth, kept = record(2, noise=0), slice(max(-lag, 0), STEPS - max(lag, 0))
    for key in ("image", "state"):
        np.testing.assert_array_equal(mended[2][key][:], truth[key][kept])
    assert kinds(mended) == {}


def test_no_lag_is_given_for_a_regular_gait_or_an_unrelated_camera():
    arrays = dataset(count=8)
    for k, each in enumerate(arrays):
        each["other_camera"] = record(50 + k)["image"]
        swing = np.tile(0.5 + 0.4 * np.sin(np.arange(STEPS + 5) / 3 + k)[:, None] * (1 + k / 50), 2)
        each["image"], each["state"] = film(np.random.default_rng(k), swing[:-5]), swing[5:]
    report = ep.check_quality(pipe(arrays))
    assert (report.lags, [row.lags for row in report]) == ({}, [{}] * 8)


def test_each_frame_is_read_once_and_any_workers_agree():
    class Counted(ep.Column):
        def __init__(self, frames):
            super().__init__(len(frames), frames.shape[1:], frames.dtype)
            self.frames, self.reads = frames, np.zeros(len(frames), int)

        def read(self, steps, out):
            self.reads[steps] += 1
            out[:] = self.frames[steps]

    arrays = dataset(count=3, lag=5)
    report = ep.check_quality(pipe(arrays), workers=2, executor="processes")
    counted = [each | {"image": Counted(each["image"])} for each in arrays]
    assert ep.check_quality(pipe(counted)).episodes == report.episodes
    assert all((each["image"].reads == 1).all() for each in counted)


@pytest.mark.parametrize("steps", [0, 1, 2, 5, 6])
def test_tiny_episodes(steps):
    arrays = [{key: values[:steps] for key, values in each.items()} for each in dataset(count=2, steps=30)]
    assert kinds(arrays) == ({} if steps else {0: {"empty"}, 1: {"empty"}})


def test_mistakes():
    episodes = pipe(dataset(count=1, steps=30))
    with pytest.raises(ep.DataError, match="before any merge"):
        ep.check_quality(episodes).is_sound(ep.merge([episodes])[0])
    with pytest.raises(TypeError, match="episodes, not of Segment"):
        ep.check_quality(episodes | ep.segment(2))
    with pytest.raises(TypeError, match="that ends"):
        ep.check_quality(episodes | ep.repeat())


def test_the_command_on_compressed_video(tmp_path, capsys):
    arrays = [record(k, lag=6 * (k == 3)) for k in range(5)]
    hold("image", 50, 110)(arrays[1])
    for each in arrays:
        each["image"] = each["image"].repeat(2, 1).repeat(2, 2)
    (pipe(arrays) | ep.write_lerobot(tmp_path / "set", fps=30)).run(progress=False)
    assert main(["check", str(tmp_path / "set")]) == 0
    capsys.readouterr()
    assert main(["check", str(tmp_path / "set"), "--quality", "--json"]) == 1
    rows = json.loads(capsys.readouterr().out)["episodes"]
    assert [[found["kind"] for found in row["findings"]] for row in rows] == [[], ["frozen"], [], ["lag"], []]
    assert rows[3]["lags"] == {"image": 6}
    assert main(["view", str(tmp_path / "set"), "--quality", "--json", "-o", str(tmp_path / "sheet.png")]) == 0
    assert json.loads(capsys.readouterr().out)["episodes"] == ["1", "3"]


@pytest.mark.parametrize(
    ("key", "values"), [("timestamp", [0, 0.2, 0.1, 0.1] * 2), ("index", [0, 1, 2, 3, 6, 7, 8, 9])]
)
def test_plain_check_finds_the_bookkeeping_that_misleads_lerobot(tmp_path, capsys, key, values):
    (pipe([{"action": np.ones((4, 2))}] * 2) | ep.write_lerobot(tmp_path / "set", fps=10)).run(progress=False)
    (file,) = tmp_path.glob("set/data/*/*.parquet")
    table = pq.read_table(file)
    pq.write_table(table.set_column(table.column_names.index(key), key, pa.array(values, table[key].type)), file)
    assert main(["check", str(tmp_path / "set"), "--json"]) == 1
    found = [(one["key"], one["step"]) for one in json.loads(capsys.readouterr().out)["findings"]]
    assert found == ([(key, 2)] * 2 if key == "timestamp" else [(key, 0)])


def test_a_drawing_names_the_lines_and_marks_the_steps_of_a_finding():
    arrays = dataset(count=3)
    hold("image", 40, 120)(arrays[1])
    episodes = pipe(arrays)
    plain = np.asarray(ep.draw(episodes[1]).image)
    marked = np.asarray(ep.draw(episodes[1], quality=ep.check_quality(episodes)).image)
    red = (marked == (220, 40, 40)).all(-1)
    bar = (np.flatnonzero(red[red.sum(1).argmax()]) - 8) * STEPS / 1000
    assert (bar[0], bar[-1]) == pytest.approx((40, 120), abs=3)
    assert not (plain == (220, 40, 40)).all(-1).any()
    assert ep.draw((episodes | ep.rename({"timestamp": "front_times"}))[1]).image.height == len(plain)
    one, other = (ep.draw((episodes | ep.declare("state", names=list(names)))[1]).image for names in ("abcd", "abcx"))
    assert one.height > len(plain)
    assert one != other


def recording(k, joints=np.s_[:], frames=np.s_[:], back=0):
    """The joints at 30 Hz give the steps. The camera starts a little late, and commands come in bursts."""
    arrays, times = record(k), np.arange(STEPS) * 10**9 // 30
    stamps, told = times - back * (np.arange(STEPS) >= 100), np.r_[10:60, 120:150]
    streams = [
        Timed("joints", stamps[joints], {"state": ArrayColumn(arrays["state"][joints])}),
        Timed("camera", times[frames][4:], {"image": ArrayColumn(arrays["image"][frames][4:])}, camera=True),
        Timed("cmd_vel", times[told], {"cmd_vel": ArrayColumn(arrays["action"][told])}),
        Timed("tick", times + 1, {"tick": ArrayColumn(times)}),
    ]
    return replace(timed_episode(streams, "tick"), id=str(k))


def test_a_streams_gap_is_one_finding_and_its_stale_steps_are_no_others():
    hole = np.r_[:60, 90:STEPS]
    faults = {1: {"joints": hole}, 2: {"frames": hole}, 3: {"frames": np.s_[:100]}, 4: {"back": 5 * 10**9}}
    report = ep.check_quality(ep.source([recording(k, **faults.get(k, {})) for k in range(8)]))
    found = [[(one.kind, one.key, one.step, one.stop) for one in row.findings] for row in report]
    assert found[:3] == [[], [("gap", "state", 59, 90)], [("gap", "image", 59, 90)]]
    assert [one[:2] for one in found[3]] == [("gap", "image")]
    assert ("backward", "state") in [one[:2] for one in found[4]]
    assert found[5:] == [[]] * 3
