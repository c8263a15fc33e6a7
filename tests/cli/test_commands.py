import hashlib
import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from episodepipes.cli import apart
from episodepipes.cli.main import main
from episodepipes.formats.hdf5 import access as hdf5
from episodepipes.testing import made_research, made_robots
from episodepipes.testing.made_robots import write_robomimic
from robots import write_lerobot
from support import arrays, write_npz
from videos import packet_places, write_video


@pytest.fixture
def run(capsys):
    def command(*arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as exit:
            status = exit.code
        out, errors = capsys.readouterr()
        return status, json.loads(out) if "--json" in arguments and out else out, errors

    return command


def test_inspect(run, tmp_path):
    write_npz(tmp_path, 3, 20, 9)
    status, found, errors = run("inspect", tmp_path, "--json")
    assert (status, errors, found["layout"], found["episodes"], found["steps"]) == (0, "", "npz", 3, 32)
    assert found["lengths"] == {"min": 3, "median": 9, "max": 20}
    assert found["keys"]["image"]["layouts"] == [{"shape": [2, 2, 3], "dtype": "uint8"}]
    assert (found["keys"]["image"]["bytes"], found["keys"]["x"]["bytes"]) == (384, 256)
    assert "image  uint8 [2, 2, 3]  384 B" in run("inspect", tmp_path)[1]


def unlike(folder, lengths):
    write_npz(folder, *lengths)
    np.savez(folder / "9.npz", **arrays(9, 4, side=3), extra=np.zeros(4))


def with_absent_camera(folder, lengths):
    next(write_lerobot(folder, lengths, "v2.1").glob("videos/**/*1.mp4")).unlink()


@pytest.mark.parametrize(
    "write",
    [
        *(made_research.write_genrl, made_research.write_gr1, made_research.write_diamond, made_research.write_minerl),
        *(made_robots.write_lerobot, made_robots.write_calvin, unlike, with_absent_camera),
    ],
)
@pytest.mark.filterwarnings("ignore:.*left out. .full_res/")  # DIAMOND's, which only its recipe reads
def test_the_chain_runs_as_printed_and_all_commands_take_the_layout(run, tmp_path, write):
    write(folder := tmp_path / 'l\'été "[1]"', [5, 7])
    printed = run("inspect", folder)[1]
    exec(printed[printed.index("import episodepipes") :], names := {})
    assert names["batch"]["mask"].shape[1] == 5 and len(names["batch"]) > 2
    assert run("check", folder)[0] == (write in (unlike, with_absent_camera))
    assert run("view", folder, "-o", tmp_path / "sheet.png")[0] == 0
    assert run("bench", folder, "--seconds", 0.01, "--batch-size", 2)[0] == 0


@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_check_finds_each_fault_by_file_and_step_and_changes_nothing(run, tmp_path, executor):
    for number in range(9):
        values = {"x": np.zeros((9, 3)), "image": np.zeros((9, 200, 200), np.uint8)}
        values["x"][[4, 7]] = np.nan if number == 1 else 0
        values |= {2: {"x": np.zeros((6, 3))}, 3: {"x": np.zeros((9, 4))}, 4: {"extra": np.zeros(9)}}.get(number, {})
        np.savez(tmp_path / f"{number}.npz", **values)
    (tmp_path / "5.npz").write_bytes((sound := (tmp_path / "0.npz").read_bytes())[:1000])
    (tmp_path / "6.npz").write_bytes(sound[:99_000] + b"\1" + sound[99_001:])
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, found, errors = run("check", tmp_path, "--json", "--executor", executor)
    findings = sorted((one["location"][-5:], one["kind"], one["key"], one["step"]) for one in found["findings"])
    assert findings == [
        ("1.npz", "not finite", "x", 4),
        ("2.npz", "unopened", None, None),
        ("3.npz", "differs", "x", None),
        ("4.npz", "differs", "extra", None),
        ("5.npz", "unopened", None, None),
        ("6.npz", "unreadable", "image", 0),
    ]
    assert (status, errors) == (1, "") and before == {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert '"x" has 6 steps but "image" has 9' in run("check", tmp_path)[1]


def test_check_finds_the_step_at_which_a_video_is_damaged(run, tmp_path):
    data = bytearray((path := write_video(tmp_path / "0.mp4", 60, options={"g": "1"})).read_bytes())
    place, size = packet_places(path)[37]
    data[place : place + size] = bytes(size)
    path.write_bytes(data)
    assert [(one["kind"], one["step"]) for one in run("check", path, "--json")[1]["findings"]] == [("unreadable", 37)]


def test_check_of_nothing_but_damage(run, tmp_path):
    (tmp_path / "0.npz").touch()
    status, printed, _ = run("check", tmp_path)
    assert status == 1 and "the file is empty" in printed


def test_view_animates(run, tmp_path):
    made_research.write_genrl(tmp_path, [30])
    assert run("view", tmp_path, "-o", tmp_path / "a.gif", "--steps", 5, 17)[0] == 0
    with Image.open(tmp_path / "a.gif") as film:
        assert film.n_frames == 12


def test_bench(run, tmp_path):
    write_npz(tmp_path, 50, 50)
    status, found, _ = run("bench", tmp_path, "--seconds", 0.2, "--length", 5, "--json", "--executor", "processes")
    assert status == 0 and found["steps_per_second"] == pytest.approx(5 * found["windows_per_second"])
    assert found["profile"]["keys"].keys() == {"x", "image"} and found["profile"]["bytes_read"] > 0
    assert min(found["peak_bytes"], found["worker_peak_bytes"]) > 2**20


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "required: COMMAND"),
        ("inspect nowhere", "no such file or folder"),
        ("inspect . --layout matlab", "layout must be one of"),
        ("inspect . --layout hdf5", "no known layout"),
        ("inspect foo://bar", "foo"),
        ("check . --keys y", 'no key "y"'),
        ("check . --workers -1", "at least 0"),
        ("view . --episodes 5", "no episode 5"),
        ("view . --steps 9 12", "covers none"),
        ("view . --keys y", 'no key "y"'),
        ("view . -o sheet.txt", "suffix must be one of"),
        ("view . -o no/sheet.png", "cannot be written"),
        ("bench . --seconds x", "invalid float"),
        ("bench . --keys y", 'no key "y"'),
        ("bench . --length 0", "at least 1"),
        ("demo 0.npz", "exists"),
    ],
)
def test_a_mistake_gets_one_line(run, tmp_path, monkeypatch, arguments, cause):
    write_npz(tmp_path, 4)
    monkeypatch.chdir(tmp_path)
    status, printed, errors = run(*arguments.split())
    assert (status, printed, errors.count("\n")) == (2, "", 1) and cause in errors


def test_as_a_module_and_on_a_url(tmp_path, http):
    write_npz(tmp_path, 4)
    command = [sys.executable, "-m", "episodepipes", "inspect", http.publish(tmp_path), "--json"]
    assert json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["steps"] == 4


@pytest.mark.parametrize("command", ["inspect", "check", "bench"])
@pytest.mark.parametrize("damaged", [False, True])
def test_control_characters_in_keys_and_names_are_shown_as_text(run, tmp_path, command, damaged):
    odd = "a\nb\x1b[8m\u202e"
    np.savez(tmp_path / f"{odd}.npz", **{odd: np.r_[np.zeros(39), np.nan]})
    if damaged:
        (tmp_path / f"{odd}2.npz").write_bytes(b"PK")
    _, *shown = run(command, tmp_path, *["--seconds", "0.1"] * (command == "bench"))
    assert r"a\nb\x1b[8m\u202e" in "".join(shown) and all(line.isprintable() for line in "".join(shown).split("\n"))


@pytest.mark.parametrize(
    "fault", [lambda: os.kill(os.getpid(), signal.SIGBUS), lambda: hashlib.pbkdf2_hmac("sha512", b"", b"", 2**30)]
)
def test_check_survives_a_library_that_crashes_or_spins(run, tmp_path, monkeypatch, fault):
    for name in "abc":
        write_robomimic(tmp_path / f"{name}.hdf5", [3])
    real = hdf5.opened
    monkeypatch.setattr(hdf5, "opened", lambda file: (file.name == "b.hdf5" and fault()) or real(file))
    monkeypatch.setattr(apart, "_LONGEST_CALL", 1)
    status, found, _ = run("check", tmp_path, "--json")
    assert (status, found["episodes"]) == (1, 2)
    assert [(one["kind"], one["location"]) for one in found["findings"]] == [("crashes", str(tmp_path / "b.hdf5"))]


@pytest.mark.parametrize("name", ["1_0", "0.10", "a,b=c"])
def test_convert_takes_a_new_name_as_it_is_typed(tmp_path, name):
    np.savez(tmp_path / "e.npz", x=np.arange(3))
    assert (
        main(["convert", str(tmp_path / "e.npz"), str(tmp_path / "new"), "--to", "npz", "--rename", f"x={name}"]) == 0
    )
    with np.load(next((tmp_path / "new").glob("*.npz"))) as written:
        assert list(written) == [name]
