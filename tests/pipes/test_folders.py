"""Episodes that are put together from parts, in small copies of the layouts that labs publish."""

import json
import os
import pickle
import re
import subprocess
import sys
from contextlib import nullcontext

import h5py
import numpy as np
import pytest
from PIL import Image

import episodepipes as ep
from episodepipes.cli.main import main
from episodepipes.formats.folder.format import Folders
from episodepipes.testing.made_research import write_mp4
from support import plain

EPOCH = 1_700_000_000


def write(root, files):
    """Write each file as its suffix says. A picture is given as its grey, and a video as its number of frames."""
    for name, value in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(value, str):
            path.write_bytes(value.encode())
        elif path.suffix == ".mp4":
            write_mp4(path, np.arange(value, dtype=np.uint8)[:, None, None, None] * np.full((16, 16, 3), 8, np.uint8))
        elif path.suffix in (".png", ".jpg"):
            Image.fromarray(np.full((8, 8, 3), value, np.uint8)).save(path)
        elif path.suffix == ".h5":
            with h5py.File(path, "w") as file:
                file.update(value)
        elif path.suffix == ".npz":
            np.savez(path, **value)
        elif path.suffix == ".npy":
            np.save(path, value)
        elif path.suffix == ".pkl":
            path.write_bytes(pickle.dumps(value))
        else:
            path.write_text(json.dumps(value, default=np.ndarray.tolist))
    return root


def each(make, **lengths):
    return {name: value for id, n in lengths.items() for name, value in make(id.lstrip("_"), n).items()}


def pictures(template, numbers):
    return {template.format(number): place for place, number in enumerate(numbers)}


def rows(n, width=2):
    return np.arange(n, dtype=float)[:, None].repeat(width, 1)


def csv(header, *columns, sep=","):
    return "\n".join([header, *(sep.join(map(str, row)) for row in zip(*columns, strict=True))]) + "\n"


def firsts(column):
    """The first number of each step."""
    return column[:].reshape(len(column), -1)[:, 0].tolist()


def droid(id, n):
    return {
        f"lab/success/{id}/metadata_{id}.json": {"success": True, "wrist_cam_extrinsics": [0.5] * 6},
        f"lab/success/{id}/trajectory.h5": {"action/joints": rows(n), "observation/joints": rows(n)},
        f"lab/success/{id}/recordings/MP4/1111.mp4": n,
        f"lab/success/{id}/recordings/MP4/2222.mp4": n,
    }


def bridge(id, n):
    return {
        f"raw/traj_group0/{id}/obs_dict.pkl": {"state": rows(n + 1), "time_stamp": EPOCH + np.arange(n + 1) / 5},
        f"raw/traj_group0/{id}/policy_out.pkl": [{"actions": row, "policy_type": "VR"} for row in rows(n)],
        f"raw/traj_group0/{id}/lang.txt": "open the drawer\n",
        **pictures(f"raw/traj_group0/{id}/images0/im_{{}}.jpg", range(n + 1)),
    }


def agibot(id, n):
    return {
        f"observations/327/{id}/videos/head_color.mp4": n,
        **pictures(f"observations/327/{id}/depth/head_depth_{{:06d}}.png", range(n)),
        f"parameters/327/{id}/camera/head_intrinsic_params.json": {"intrinsic": {"fx": 1.5}},
        f"proprio_stats/327/{id}/proprio_stats.h5": {"action/joint": rows(n), "state/force": np.zeros(0)},
    }


def irasim(id, n):
    log = {"texts": ["wave"], "videos": [{"video_path": "rgb.mp4"}], "action": rows(n), "state": rows(n + 1)}
    return {f"{split}/{id}{name}": value for kind in ("train", "val") for split, name, value in
            [(f"videos/{kind}", "/rgb.mp4", n + 1), (f"annotation/{kind}", ".json", log)]}  # fmt: skip


def by_step(id, n):
    logs = {f"{id}/measurements/{step:04d}.json": {"speed": step, "command": "left"} for step in range(n)}
    return logs | pictures(f"{id}/rgb/{{:04d}}.png", range(n))


def side_by_side(*templates, log="{id}.npz"):
    def make(id, n):
        frames = {name: grey for one in templates for name, grey in pictures(one.format(id=id), range(n)).items()}
        return frames | {log.format(id=id): {"action": rows(n)}}

    return make


LAYOUTS = {
    "droid": (
        each(droid, Fri_Jul__7=4, Mon_Jul_10=6),
        ["lab/success/Fri_Jul__7", "lab/success/Mon_Jul_10"],
        "recordings/MP4/1111 recordings/MP4/2222 action/joints observation/joints",
    ),
    "bridge": (
        each(bridge, traj2=4, traj10=6),
        ["raw/traj_group0/traj2", "raw/traj_group0/traj10"],
        "images0 state time_stamp actions policy_type",
    ),
    "agibot": (
        each(agibot, _648=4, _650=6),
        ["327/648", "327/650"],
        "observations/depth/head_depth observations/videos/head_color action/joint",
    ),
    "irasim": (each(irasim, _0=4, _7=6), ["train/0", "train/7", "val/0", "val/7"], "videos/rgb action state"),
    "a file a step": (each(by_step, route_a=4, route_b=6), ["route_a", "route_b"], "rgb speed command"),
    "splits above kinds": (
        each(lambda id, n: {f"train/front/{id}.mp4": n, f"train/actions/{id}.npy": rows(n)}, a=4, b=6),
        ["train/a", "train/b"],
        "front actions",
    ),
    "streams after the name": (
        each(lambda id, n: {f"{id}_front.mp4": n, f"{id}_wrist.mp4": n, f"{id}.npz": {"x": rows(n)}}, e1=4, e2=6),
        ["e1", "e2"],
        "front wrist x",
    ),
    "streams before the number": (
        each(lambda id, n: {f"videos/video_{id}.mp4": n, f"actions/action_{id}.npy": rows(n)}, _1=4, _2=6),
        ["1", "2"],
        "videos/video actions/action",
    ),
    "one name": (
        each(lambda id, n: {f"{id}.mp4": n, f"{id}.h5": {"x": rows(n)}}, _0=4, _1=6),
        ["0.mp4", "1.mp4"],
        "image x",
    ),
    "a folder for each camera": (
        each(
            lambda id, n: {f"{id}/{c}/{name}": value for c in ("zed", "kinect") for name, value in
                           {"color.mp4": n, "pose.npy": rows(n), "K.npy": np.eye(3)}.items()}
            | {f"{id}/states.npz": {"x": rows(n)}},
            a=7, b=8,
        ),
        ["a", "b"],
        "kinect/color zed/color kinect/pose x zed/pose",
    ),
    "cameras": (each(lambda id, n: {f"{id}/top.mp4": n, f"{id}/wrist.mp4": n}, a=4, b=6), ["a", "b"], "top wrist"),
    "pictures": (each(lambda id, n: pictures(f"{id}/{{}}.png", range(0, 5 * n, 5)), a=4, b=6), ["a", "b"], "image"),
    "arrays": (each(lambda id, n: {f"{id}/x.npy": rows(n), f"{id}/y.npy": rows(n)}, a=4, b=6), ["a", "b"], "x y"),
    "a file a step and no picture": (
        each(lambda id, n: {f"{id}/step_{step}.npz": {"x": rows(n)[step]} for step in range(n)}, a=4, b=6),
        ["a", "b"],
        "x",
    ),
    "two arms": (
        each(lambda id, n: {f"{id}/{arm}.npz": {"q": rows(n)} for arm in ("left", "right")}, ep1=4, ep2=6),
        ["ep1", "ep2"],
        "left/q right/q",
    ),
    "dates in names": (
        each(lambda id, n: {f"{id}/top_2024030{n}_101100.mp4": n, f"{id}/x.npy": rows(n)}, a=4, b=6),
        ["a", "b"],
        "top x",
    ),
    "one folder for all": (each(side_by_side("{id}_frame{{}}.png"), ep1=4, ep2=6), ["ep1", "ep2"], "image action"),
    "one folder and two cameras": (
        each(side_by_side("{id}_top_{{}}.png", "{id}_zed_{{:03d}}.png"), episode_1=4, episode_10=6),
        ["episode_1", "episode_10"],
        "top zed action",
    ),
    "one folder and cameras first": (
        each(side_by_side("top_{id}_{{}}.png", "zed_{id}_{{}}.png"), ep1=4, ep2=6), ["ep1", "ep2"], "top zed action"
    ),
    "one folder and steps first": (
        each(side_by_side("step{{}}_{id}.png"), ep1=4, ep2=6), ["ep1", "ep2"], "image action"
    ),
    "one folder and any names": (each(side_by_side("{id}_{{}}.png"), mon=4, tue=6), ["mon", "tue"], "image action"),
    "one folder and numbers": (each(side_by_side("{id}_{{}}.png"), _0=4, _1=6), ["0", "1"], "image action"),
    "one folder for each kind": (
        each(side_by_side("images/{id}_{{}}.png", log="logs/{id}.npz"), ep1=4, ep2=6), ["ep1", "ep2"], "images action"
    ),
    "one folder and no logs": (
        each(lambda id, n: pictures(f"{id}_{{}}.png", range(n)), pick_ep1=4, place_ep1=6),
        ["pick_ep1", "place_ep1"],
        "image",
    ),
    "one folder and a file a step": (
        each(lambda id, n: pictures(f"{id}_{{}}.png", range(n)) | {f"{id}_{k}.json": {"x": k} for k in range(n)},
             ep1=4, ep2=6),
        ["ep1", "ep2"],
        "image x",
    ),
    "the folder's name in each picture's": (
        each(side_by_side("{id}/{id}_frame{{}}.png", log="{id}/{id}.npz"), ep1=4, ep2=6), ["ep1", "ep2"], "image action"
    ),
    "numbered cameras in one folder": (
        each(side_by_side("{id}/zed1_{{}}.png", "{id}/zed2_{{}}.png", log="{id}/log.npz"), a=4, b=6),
        ["a", "b"],
        "zed1 zed2 action",
    ),
    "tables": (
        each(lambda id, n: {f"{id}/arm.csv": csv("q", range(n)), f"{id}/wrench.csv": csv("f", range(n))}, a=4, b=6),
        ["a", "b"],
        "q f",
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_parts_of_each_layout_make_its_episodes(tmp_path, name):
    files, ids, keys = LAYOUTS[name]
    episodes = list(ep.open_dataset(write(tmp_path, files)))
    assert plain(episodes) == ids and [len(one) for one in episodes[:2]] in ([4, 6], [7, 8])
    for episode in episodes:
        assert list(episode) == keys.split()
        for key, column in episode.columns.items():
            if column.dtype.kind != "O" and key != "time_stamp":
                steps = np.divide(firsts(column), 8 if column.step_shape == (16, 16, 3) else 1)
                assert steps.round().tolist() == list(range(len(column))), key


def test_notes_become_meta_and_one_episode_opens_alone(tmp_path):
    write(tmp_path, droid("a", 6) | bridge("traj0", 3))
    meta = ep.open_dataset(tmp_path / "lab/success/a").peek().meta
    assert meta["success"] and meta["wrist_cam_extrinsics"].shape == (6,)
    episode = ep.open_dataset(tmp_path / "raw/traj_group0/traj0").peek()
    assert (episode.id, len(episode["images0"]), episode.meta["lang"]) == ("traj0", 4, "open the drawer")


def tum(id, n):
    colour, poses = [f"{EPOCH + step / 10:.6f}" for step in range(n)], np.arange(10 * n) / 100 + EPOCH - 0.005
    return {
        **pictures(f"{id}/rgb/{{}}.png", colour),
        **pictures(f"{id}/depth/{{:.6f}}.png", np.arange(2 * n) / 20 + EPOCH - 0.001),
        f"{id}/rgb.txt": csv(
            "# color images\n# timestamp filename", colour, [f"rgb/{one}.png" for one in colour], sep=" "
        ),
        f"{id}/groundtruth.txt": csv("# ground truth\n# timestamp x", poses, range(10 * n), sep=" "),
    }


def euroc(id, n):
    frames, imu = (EPOCH * 10**9 + np.arange(count) * wait for count, wait in ((n, 10**8), (10 * n, 10**7)))
    return {
        **pictures(f"{id}/mav0/cam0/data/{{}}.png", frames),
        f"{id}/mav0/cam0/data.csv": csv("#timestamp [ns],filename", frames, [f"{time}.png" for time in frames]),
        f"{id}/mav0/imu0/data.csv": csv("#timestamp [ns],x", imu, range(10 * n)),
    }


def rh20t(id, n):
    frames = [EPOCH * 1000 + 100 * step for step in range(n)]
    return {
        **{f"{id}/cam_{serial}/color.mp4": n for serial in (104, 750)},
        **{f"{id}/cam_{serial}/timestamps.npy": {"color": np.add(frames, serial // 700)} for serial in (104, 750)},
        f"{id}/transformed/force.npy": [{"timestamp": frames[0] + 10 * row, "x": row} for row in range(10 * n)],
        f"{id}/transformed/gripper.npy": {"104": {time: {"width": 0.5} for time in frames}},
    }


def video_and_log(id, n):
    return {f"{id}/cam.mp4": n, f"{id}/joints.csv": csv("t,x", np.arange(10 * n) / 200, range(10 * n))}


@pytest.mark.parametrize("layout", [tum, euroc, rh20t, video_and_log])
def test_streams_with_times_follow_the_slowest_camera(tmp_path, layout):
    episodes = list(ep.open_dataset(write(tmp_path, each(layout, a=4, b=6))))
    assert [firsts(episode["x"]) for episode in episodes] == [list(range(0, 10 * n, 10)) for n in (4, 6)]
    assert firsts(ep.open_dataset(tmp_path, clock="x").peek()["x"]) == list(range(40))


STAMPS = {
    "a counter first": lambda k: f"frame_{k}_{EPOCH * 1000 + 125 * k}",
    "a counter last": lambda k: f"{EPOCH * 1000 + 125 * k}_{k:04d}",
    "a device": lambda k: f"cam0_{EPOCH + k / 8}",
    "nanoseconds": lambda k: f"{EPOCH + k // 8}_{k % 8 * 125_000_000}",
    "nanoseconds after a point": lambda k: f"{EPOCH + k // 8}.{k % 8 * 125_000_000 + 9}",
    "a date": lambda k: f"2023-11-14_22-13-{20 + k // 8}-{k % 8 * 125:03d}",
    "a date of digits": lambda k: f"202311142213{20 + k // 8}{k % 8 * 125_000:06d}",
}


@pytest.mark.parametrize("name", STAMPS)
def test_times_in_the_names_of_pictures(tmp_path, name):
    dates = np.datetime64(EPOCH, "s") + np.arange(400) * np.timedelta64(5, "ms")
    log = {"a/joints.csv": csv("time,x", [f"{date + np.timedelta64(1, 'h')}+01:00" for date in dates], range(400))}
    episode = ep.open_dataset(write(tmp_path, log | pictures("a/top/{}.png", map(STAMPS[name], range(12))))).peek()
    assert firsts(episode["top/cam0" if name == "a device" else "top"]) == list(range(12))
    assert firsts(episode["x"]) == list(range(0, 300, 25))


@pytest.mark.parametrize(
    "template",
    ["1700000000_{k:03d}", "cam1.{k:04d}", "take2.{k}", "20240301_10110{s}_{k:06d}", "frame_{k}_170000000{s}"],
)
def test_a_counter_is_not_taken_for_a_fraction_of_a_second(tmp_path, template):
    names = [template.format(k=k, s=k // 6) for k in range(12)]
    episode = ep.open_dataset(write(tmp_path, pictures("a/{}.png", names))).peek()
    assert [firsts(column) for column in episode.columns.values()] == [list(range(12))]


@pytest.mark.parametrize("first", [0, EPOCH * 1000])
def test_a_serial_number_is_not_taken_for_a_time(tmp_path, first):
    for serial in 128422270679, 128422271347:
        write(tmp_path, pictures(f"a/{serial}_{{}}.png", range(first, first + 400, 100)))
    episode = ep.open_dataset(tmp_path).peek()
    assert firsts(episode["128422270679"]) == firsts(episode["128422271347"]) == [0, 1, 2, 3]


def test_a_file_for_each_step_may_be_named_by_its_time(tmp_path):
    logs = {f"a/state/{EPOCH + (k + 1.5) / 8}.json": {"x": k} for k in range(8)}
    episode = ep.open_dataset(write(tmp_path, logs | pictures("a/rgb/{}.png", EPOCH + np.arange(8) / 8))).peek()
    assert firsts(episode["x"])[2:] == [0, 1, 2, 3, 4, 5] and not episode.fresh("x")[:2].any()


def test_pictures_in_no_order_are_refused(tmp_path):
    names = [f"{letter}1x" for letter in "abcdefghij"]
    with pytest.raises(ep.DataError, match="show no order of frames"):
        ep.open_dataset(write(tmp_path, pictures("ep1/top/{}.png", names) | {"ep1/x.npy": rows(10)})).peek()


def stamped(offset, dtype=float, start=EPOCH):
    """Pictures at 10 Hz, and as many rows that are `offset` seconds later."""
    times = {"a/top_times.npy": start * 1000 + 100 * np.arange(20), "a/top.mp4": 20}
    return times | {"a/arm.npz": {"t": (start + offset + np.arange(20) / 10).astype(dtype), "x": np.arange(20)}}


@pytest.mark.parametrize(("dtype", "start"), [(float, EPOCH), (np.float32, 0)])
def test_a_float_that_misses_its_time_by_rounding_costs_no_row(tmp_path, dtype, start):
    episode = ep.open_dataset(write(tmp_path, stamped(-0.5, dtype, start))).peek()
    assert firsts(episode["x"])[:15] == list(range(5, 20))
    assert {episode.meaning(key).clock for key in ("top", "top_times")} == {"top"}


def test_rows_that_one_loop_wrote_stay_together(tmp_path):
    episode = ep.open_dataset(write(tmp_path, stamped(0.002))).peek()
    assert firsts(episode["x"]) == list(range(20)) and episode.meta["fps"] == 10
    assert firsts(ep.open_dataset(write(tmp_path, {"a/y.npy": rows(20)})).peek()["y"]) == list(range(20))
    with pytest.raises(ep.DataError, match=r'different times, and for "y" there are no times'):
        ep.open_dataset(write(tmp_path, stamped(-0.5))).peek()


def test_one_file_may_have_the_times_of_all_streams(tmp_path):
    clocks = {"top": 5 + np.arange(20) / 10, "side": 4.8 + np.arange(20) / 10, "x": 5 + np.arange(200) / 100}
    write(tmp_path, {"a/top.mp4": 20, "a/side.mp4": 20, "a/x.npy": rows(200), "a/timestamps.json": clocks})
    episode = ep.open_dataset(tmp_path, clock="top").peek()
    assert firsts(episode["x"])[:3] == [0, 10, 20] and round(firsts(episode["side"])[0] / 8) == 2
    write(tmp_path, {"a/timestamps.json": dict(zip(("u", "v", "x"), clocks.values(), strict=True))})
    with pytest.raises(ep.DataError, match='for "side", "top" there are no times'):
        ep.open_dataset(tmp_path).peek()


def test_a_video_may_be_said_to_start_with_a_faster_log(tmp_path):
    write(tmp_path, {"a/cam.mp4": 4, "a/joints.csv": csv("t,x", EPOCH + np.arange(50) / 200, range(50))})
    with pytest.raises(ep.DataError, match='If the videos start or end with the rest, pass align="start"'):
        ep.open_dataset(tmp_path).peek()
    found = [firsts(ep.open_dataset(tmp_path, align=end).peek()["x"]) for end in ("start", "end")]
    assert found == [[0, 10, 20, 30], [19, 29, 39, 49]]


@pytest.mark.parametrize(
    ("other", "said"),
    [
        (pictures("a/wrist/{}.png", range(3, 7)), 'number 0 of "front" would go with 3 of "wrist"'),
        (pictures("a/wrist/{}.png", [0, 1, 3, 4]), 'number 2 of "front" would go with 3 of "wrist"'),
        ({"a/log.csv": csv("frame,q", [0, 2, 1, 3], range(4))}, '"frame" lists the frames out of order'),
    ],
)
def test_rows_that_name_other_frames_are_refused(tmp_path, other, said):
    write(tmp_path, pictures("a/front/{}.png", range(4)) | pictures("a/depth/{}.png", range(1, 5)) | other)
    with pytest.raises(ep.DataError, match=said):
        ep.open_dataset(tmp_path, gaps=True).peek()
    assert len(ep.open_dataset(tmp_path, gaps=True, align="start").peek()) == 4


@pytest.mark.parametrize("logs", [True, False])
@pytest.mark.parametrize(("count", "length"), [(1, 3), (2, 2), (3, 3), (30, 2)])
@pytest.mark.parametrize("folder", ["", "frames/"])
def test_equally_long_episodes_in_one_folder_stay_apart(tmp_path, logs, count, length, folder):
    for k in range(count):
        write(tmp_path, {f"{folder}ep{k}_frame{step}.png": 3 * k + step for step in range(length)})
        write(tmp_path, {f"{folder}ep{k}.npz": {"action": 3 * k + rows(length)}} if logs else {})
    episodes = list(ep.open_dataset(tmp_path))
    assert len(episodes) == count
    for k, episode in enumerate(episodes):
        assert list(map(firsts, episode.columns.values())) == [list(range(3 * k, 3 * k + length))] * (1 + logs)


@pytest.mark.parametrize(
    "picture", ["ep{}_frame{}.png", "ep{:02d}_frame{}.png", "front/ep{}_{}.png", "take{}_frame{}.png"]
)
@pytest.mark.parametrize("log", ["ep{}.npz", "episode_{}.npz", "{}.h5", "ep{}_actions.npz", "actions_ep{}.npz"])
def test_pictures_in_one_folder_find_the_log_with_their_number(tmp_path, picture, log):
    for k in range(3):
        write(tmp_path, {picture.format(k, step): 3 * k + step for step in range(3)})
        write(tmp_path, {log.format(k): {"action": 3 * k + rows(3)}})
    found = [list(map(firsts, one.columns.values())) for one in ep.open_dataset(tmp_path)]
    assert found == [[list(range(3 * k, 3 * k + 3))] * 2 for k in range(3)]


@pytest.mark.parametrize(
    ("picture", "log"),
    [
        *[(name, None) for name in ("take{}_{}.png", "a/{}_{}.png", "e{}f{}.png", "img_{}_{}.png")],
        *[(name, "{}.npz") for name in ("{}_{}.png", "img_{}_{}.png", "images/{}_{}.png")],
        ("seen/{}_{}.png", "done/{}.npz"),
    ],
)
def test_pictures_that_may_be_of_several_episodes_are_refused_with_the_line_that_opens_them(tmp_path, picture, log):
    for k in range(4):
        write(tmp_path, {picture.format(k, step): 3 * k + step for step in range(3)})
        write(tmp_path, {log.format(k): {"action": rows(3)}} if log else {})
    with pytest.raises(ep.DataError, match="may stand for episodes") as caught:
        ep.open_dataset(tmp_path)
    patterns = json.loads(re.search(r"episodes=(.*)\. If", str(caught.value))[1])
    episodes = list(ep.open_dataset(tmp_path, layout="folder", episodes=patterns))
    assert [firsts(one[next(iter(one))]) for one in episodes] == np.arange(12).reshape(4, 3).tolist()
    assert all(len(list(one)) == 1 + bool(log) for one in episodes)


def record(root, numbers, usual, odd="b"):
    """Five episodes of four actions, whose pictures have the `usual` numbers, but for those of the `odd` one."""
    for id in "abcde":
        write(root, pictures(f"{id}/top/{{}}.png", numbers if id == odd else usual))
        write(root, {f"{id}/log.npz": {"action": rows(4)}})
    return root


@pytest.mark.parametrize("odd", "abe")
@pytest.mark.parametrize(
    ("numbers", "usual", "options", "said"),
    [
        ([1, 2, 3, 4], range(5), {}, '"top" start at number 1, and in other episodes at 0. So its first seems'),
        ([20, 30, 40, 50], range(10, 60, 10), {}, "start at number 20, and in other episodes at 10"),
        ([1, 2, 3], range(4), {}, "start at number 1, and in other episodes at 0"),
        ([0, 1, 3, 4], range(5), {"gaps": True}, '"top" lacks the final row that other episodes have'),
        ([101, 102, 103, 104], range(5), {}, "lacks the final row"),
        (EPOCH + np.array([0, 1, 3, 4]) / 8, EPOCH + np.arange(5) / 8, {}, "lacks the final row"),
    ],
)
def test_a_lost_picture_does_not_hide_behind_the_final_row(tmp_path, odd, numbers, usual, options, said):
    record(tmp_path, numbers, odd=odd, usual=usual)
    with pytest.raises(ep.DataError, match=f"/{odd}: .*{said}"):
        list(ep.open_dataset(tmp_path, **options))
    with pytest.warns(ep.DataWarning, match=said):
        assert plain(ep.open_dataset(tmp_path, max_errors=1, **options)) == sorted({*"abcde"} - {odd})
    assert len(ep.open_dataset(tmp_path, align="start", **options) | ep.segment(1)) == 16 + min(len(numbers), 4)


@pytest.mark.parametrize(
    ("numbers", "usual"),
    [(range(4), range(5)), (range(5), range(4)), (range(1, 5), range(4)), (range(7, 12), range(5)), [range(1, 5)] * 2],
)
def test_pictures_whose_numbers_show_no_loss_open(tmp_path, numbers, usual):
    assert [firsts(one["top"])[:4] for one in ep.open_dataset(record(tmp_path, numbers, usual=usual))] == [
        [0, 1, 2, 3]
    ] * 5


@pytest.mark.parametrize(("usual", "odd", "said"), [(5, 4, "lacks the final row"), (4, 5, "has a final row")])
def test_videos_must_agree_on_the_final_row_unless_an_array_bears_them_out(tmp_path, usual, odd, said):
    write(
        tmp_path,
        each(lambda id, n: {f"{id}/top.mp4": n, f"{id}/log.npz": {"action": rows(4)}}, a=usual, b=odd, c=usual),
    )
    with pytest.raises(ep.DataError, match=f'b: "top" {said}'):
        list(ep.open_dataset(tmp_path))
    write(tmp_path, each(lambda id, n: {f"{id}/state.npy": rows(n)}, a=usual, b=odd, c=usual))
    assert [len(one["top"]) for one in ep.open_dataset(tmp_path)] == [usual, odd, usual]


@pytest.mark.parametrize("start", [0, EPOCH])
def test_only_times_of_one_clock_show_that_no_picture_is_lost(tmp_path, start):
    for id, frames in {"a": 9, "b": 8, "c": 9}.items():
        write(tmp_path, pictures(f"{id}/top/{{}}.png", EPOCH + np.arange(frames) / 8))
        write(tmp_path, {f"{id}/log.npz": {"action": rows(8), "t": start + 0.01 + np.arange(8) / 8}})
    with nullcontext() if start else pytest.raises(ep.DataError, match='b: "top" lacks the final row'):
        assert [len(one["top"]) for one in ep.open_dataset(tmp_path)] == [9, 8, 9]


@pytest.mark.parametrize("other", ["a/wrist/{}.png", "a/state/{}.npy"])
def test_a_lone_episode_shows_a_lost_picture_by_its_other_files(tmp_path, other):
    write(tmp_path, pictures("a/top/{}.png", range(1, 5)) | pictures(other, range(5)) | {"a/action.npy": rows(4)})
    with pytest.raises(ep.DataError, match=r'"top" start at number 1, and those of "\w+" at 0'):
        ep.open_dataset(tmp_path).peek()


@pytest.mark.parametrize("lost", [["b/top/0.png", "b/wrist/4.png"], ["b/action/0.npy"]])
def test_streams_that_lost_different_files_are_refused(tmp_path, lost):
    for name in ("top/{}.png", "wrist/{}.png", *(["action/{}.npy"] if len(lost) == 1 else [])):
        write(tmp_path, each(lambda id, n, name=name: pictures(f"{id}/{name}", range(n)), a=5, b=5))
    for name in lost:
        (tmp_path / name).unlink()
    with pytest.raises(ep.DataError, match=r'b: the files of "\w+" start at number 1, and in other episodes at 0'):
        list(ep.open_dataset(tmp_path))


def test_a_backup_is_left_out_and_named(tmp_path):
    write(tmp_path, each(lambda id, n: {f"{id}/top.mp4": n, f"{id}/log.npz": {"x": rows(n)}}, a=3, b=4))
    write(tmp_path, {"a/log_backup.npz": {"x": rows(3)}, "b/backup/top.mp4": 2, "b/backup/log.npz": {"x": rows(2)}})
    with pytest.warns(ep.DataWarning, match=r'3 files are left out: "a/log_backup.*exclude=\.$'):
        found = [(one.id, len(one), list(one)) for one in ep.open_dataset(tmp_path)]
    assert found == [("a", 3, ["top", "x"]), ("b", 4, ["top", "x"])]


def test_a_damaged_text_file_of_numbers_is_no_note(tmp_path):
    write(tmp_path, {"a/cam.mp4": 3, "a/x.npy": rows(3), "a/calib.txt": "1 0\n0 1\n5", "a/notes.txt": "# none"})
    assert dict(ep.open_dataset(tmp_path).peek().meta) == {"calib": "1 0\n0 1\n5", "notes": "# none"}
    with pytest.raises(ep.DataError, match=r"actions\.txt: its numbers are no table"):
        ep.open_dataset(write(tmp_path, {"a/cam.mp4": 3, "a/actions.txt": "0 5\n1 5\n2"})).peek()


def test_a_video_and_its_table_go_row_by_row_and_take_the_tables_arguments(tmp_path):
    late = np.arange(4) / 20 + 0.01
    write(tmp_path, {"0.mp4": 4, "0.csv": csv("t,arm_time,arm_x,y", late - 0.01, late, range(4), range(4))})
    episode = ep.open_dataset(tmp_path).peek()
    assert list(episode) == ["image", "t", "arm_time", "arm_x", "y"] and firsts(episode["arm_x"]) == [0, 1, 2, 3]
    episode = ep.open_dataset(tmp_path, layout="video", columns={"q": ["arm_x", "y"]}).peek()
    assert list(episode) == ["image", "q"] and episode.meaning("q").names == ("arm_x", "y")


@pytest.mark.parametrize(
    "text",
    ["0 5\n1 5\n2 5\n", "0 5\r1 5\r2 5", "\ufeff0,5\r\n1,5\r\n2,5", "x y\n0 5\n1 5\n2 5\n", "x;y\r\n0;5\r\n1;5\r\n2;5"],
)
def test_numbers_in_a_text_file(tmp_path, text):
    episode = ep.open_dataset(write(tmp_path, {"a/cam.mp4": 3, "a/actions.txt": text})).peek()
    assert firsts(episode["x" if "x" in text else "actions"]) == [0, 1, 2]


def test_the_advice_for_a_json_log_with_a_final_row_opens_it(tmp_path):
    write(tmp_path, {"0.json": {"action": rows(4), "state": rows(5)}})
    with pytest.raises(ep.DataError, match=r'layout="folder", episodes="\*"'):
        ep.open_dataset(tmp_path).peek()
    assert ep.open_dataset(tmp_path, layout="folder", episodes="*").peek()["state"].shape == (5, 2)


@pytest.mark.integration
def test_folders_are_read_from_a_store(tmp_path, cloud):
    def batches(episodes, **options):
        return plain(episodes | ep.segment(2) | ep.shuffle() | ep.batch(3) | ep.collate(**options))

    write(tmp_path, each(agibot, _1=3, _2=4))
    remote = ep.open_dataset(cloud.publish(tmp_path), storage_options=cloud.options)
    assert batches(remote) == batches(ep.open_dataset(tmp_path), workers=2, executor="processes")


def test_times_of_other_clocks_are_refused(tmp_path):
    log = {"a/joints.csv": csv("t,x", np.arange(40) / 100, range(40))}
    with pytest.raises(ep.DataError, match="different clocks"):
        ep.open_dataset(write(tmp_path, log | pictures("a/rgb/{}.png", range(EPOCH, EPOCH + 4)))).peek()


def test_streams_of_unequal_length_with_no_times_need_a_choice(tmp_path):
    write(tmp_path, {"a/front.mp4": 8, "a/joints.csv": csv("t,q", range(10), range(10))})
    with pytest.raises(ep.DataError, match=r'"front" has 8, "q" has 10 rows.* align="start" or "end"'):
        ep.open_dataset(tmp_path).peek()
    assert [firsts(ep.open_dataset(tmp_path, align=end).peek()["q"])[0] for end in ("start", "end")] == [0, 2]
    assert len(ep.open_dataset(tmp_path, keys=["q"]).peek()) == 10
    assert ep.open_dataset(tmp_path, meta=["q"]).peek().meta["q"].shape == (10,)
    write(tmp_path, {"a/front.mp4": 3})
    with pytest.raises(ep.DataError, match=r"line them up by\. Name"):
        ep.open_dataset(tmp_path, align="start").peek()


def test_a_gap_in_the_numbers_is_refused(tmp_path):
    write(tmp_path, pictures("a/front/{}.png", [0, 1, 3, 4]) | {"a/states.npy": rows(4)})
    with pytest.raises(ep.DataError, match=r'"front" go from number 1 to 3.* gaps=True'):
        ep.open_dataset(tmp_path).peek()
    assert len(ep.open_dataset(tmp_path, gaps=True).peek()) == 4


def test_an_episode_may_lack_a_camera_but_not_its_log(tmp_path):
    write(
        tmp_path, each(lambda id, n: {f"{id}/top.mp4": n, f"{id}/side.mp4": n, f"{id}/q.npy": rows(n)}, a=3, b=3, c=3)
    )
    for name in ("a/top.mp4", "b/top.mp4", "b/side.mp4"):
        (tmp_path / name).unlink()
    assert list(map(list, ep.open_dataset(tmp_path))) == [["side", "q"], ["q"], ["side", "top", "q"]]
    (tmp_path / "c/q.npy").unlink()
    with pytest.raises(ep.DataError, match=r'c: has only "side\.mp4", "top\.mp4"'):
        list(ep.open_dataset(tmp_path))


def test_a_part_that_cannot_be_read_can_be_excluded(tmp_path):
    write(tmp_path, bridge("traj0", 3) | {"raw/traj_group0/traj0/agent_data.pkl": {"camera": print}})
    with pytest.raises(ep.DataError, match=r'could run code.* exclude=\["agent_data\.pkl"\]'):
        ep.open_dataset(tmp_path).peek()
    assert len(ep.open_dataset(tmp_path, exclude=["agent_data.pkl"]).peek()) == 3


def test_patterns_say_where_the_episodes_are(tmp_path):
    write(tmp_path, each(lambda id, n: {f"x/seen{id}.mp4": n, f"y/done00{id}.npz": {"q": rows(n)}}, _1=3, _2=4))
    with pytest.raises(ep.DataError, match=r'layout="folder" and episodes='):
        ep.open_dataset(tmp_path)
    episodes = ep.open_dataset(tmp_path, layout="folder", episodes=["x/seen*", "y/done*"])
    assert [(one.id, len(one), list(one)) for one in episodes] == [("1", 3, ["x/seen", "q"]), ("2", 4, ["x/seen", "q"])]


@pytest.mark.parametrize(
    "names",
    [
        ["walk/expert.npz", "walk/medium.npz", "run/expert.npz", "run/medium.npz"],
        ["robot_walk.npz", "robot_run.npz"],
        ["front/0.npz", "front/1.npz", "side/0.npz", "side/1.npz"],
        ["videos/video_0.mp4", "videos/video_1.mp4"],
        ["cats/a.mp4", "cats/b.mp4", "dogs/a.mp4", "dogs/b.mp4"],
        ["train/0.mp4", "train/1.mp4", "val/0.mp4", "val/1.mp4"],
    ],
)
def test_files_that_are_alike_stay_episodes(tmp_path, names):
    write(tmp_path, {name: 3 if name.endswith("mp4") else {"x": rows(3)} for name in names})
    assert sorted(plain(ep.open_dataset(tmp_path))) == sorted(names)


def test_clips_with_a_table_of_labels_stay_episodes(tmp_path):
    write(tmp_path, {"videos/0.mp4": 4, "videos/1.mp4": 4, "labels.csv": csv("name", "ab")})
    with pytest.warns(ep.DataWarning, match=r'left out: "labels\.csv"'):
        assert plain(ep.open_dataset(tmp_path)) == ["videos/0.mp4", "videos/1.mp4"]


def test_npy_files_of_steps_of_a_dict_and_of_one_array(tmp_path):
    steps, fields = [{"action": row, "state": np.ones(5)} for row in rows(3)], np.zeros(4, [("action", "f4", 2)])
    write(tmp_path, {"0.npy": steps, "1.npy": {"action": rows(2)}, "2.npy": fields, "3.npy": rows(5)})
    assert [one[next(iter(one))].shape for one in ep.open_dataset(tmp_path)] == [(3, 2), (2, 2), (4, 2), (5, 2)]


def test_a_flat_dataset_with_a_file_for_each_key_is_cut(tmp_path):
    write(tmp_path, {"observations.npy": rows(5), "actions.npy": rows(5), "terminals.npy": np.arange(5) % 3 == 1})
    assert list(map(len, ep.open_dataset(tmp_path))) == [2, 3]


def test_files_that_are_left_out_are_named(tmp_path, capsys):
    write(tmp_path, {"README.md": "", ".DS_Store": "", "0/run.npz": {"x": rows(3)}, "1/run.npz": {"x": rows(3)}})
    assert len(ep.open_dataset(tmp_path)) == 2
    write(
        tmp_path, {"0/sound.wav": "", "1/sound.wav": "", "labels.csv": "a\n1\n", **pictures("plots/{}.png", range(5))}
    )
    said = '"plots/0.png" and 4 like it', '"0/sound.wav" and 1 like it', '"labels.csv"'
    with pytest.warns(ep.DataWarning, match=f"8 files are left out: {', '.join(said)}\\. "):
        assert len(ep.open_dataset(tmp_path)) == 2
    assert len(ep.open_dataset(tmp_path, exclude=["*.wav", "plots", "labels.csv"])) == 2
    assert main(["inspect", str(tmp_path)]) == 0
    assert "\n  ".join(["left out:", *said, '"README.md"']) in capsys.readouterr().out


def test_a_second_run_opens_only_the_episodes_that_changed(tmp_path, monkeypatch):
    write(tmp_path, {f"{id}/{key}.npy": rows(2) for id in range(256) for key in ("state", "action")})
    assert len(ep.open_dataset(tmp_path, layout="folder") | ep.segment(1)) == 512
    opened, original = [], Folders.open
    monkeypatch.setattr(Folders, "open", lambda self, files: opened.append(files.id) or original(self, files))
    assert len(ep.open_dataset(tmp_path, layout="folder") | ep.segment(1)) == 512 and len(opened) < 3
    write(tmp_path, {"200/state.npy": rows(3), "200/action.npy": rows(3)})
    assert len(ep.open_dataset(tmp_path, layout="folder") | ep.segment(1)) == 513 and len(opened) < 256


@pytest.mark.integration
def test_all_ranks_sample_the_same_parts_whatever_their_hash_seed(tmp_path):
    for folder, suffix in ("cam", "png"), ("a", "npy"), ("b", "json"):
        (tmp_path / "e0" / folder).mkdir(parents=True)
        for step in range(3):
            (tmp_path / "e0" / folder / f"{step}.{suffix}").write_text("0")
    script = (
        "import sys, episodepipes as ep; from episodepipes.formats.folder.listing import Parts; "
        "print(*Parts(list(ep.list_files(sys.argv[1])), []).list_sample())"
    )
    for seed in "3456":
        environment = os.environ | {"PYTHONHASHSEED": seed}
        found = subprocess.check_output([sys.executable, "-c", script, tmp_path], env=environment, text=True)
        assert found.split() == ["e0/cam/*", "e0/b/*.json", "e0/a/*.npy"]
