"""Local files as Windows shows them, through a stand-in for `os` over the real disk."""

import ntpath
import os
import sys
from types import SimpleNamespace

import pytest
from PIL import Image

import episodepipes as ep
from episodepipes.cli.main import main
from episodepipes.formats.common import picture_files
from episodepipes.storage import file, listing
from episodepipes.testing import made_formats, made_robots
from support import contents, write_npz


def on_windows(path):
    return "C:" + str(path).replace("/", "\\")


def on_disk(path):
    return os.fspath(path).removeprefix("C:").replace("\\", "/")


class Altered:
    """A module with some of its names replaced."""

    def __init__(self, module, **replaced):
        vars(self).update(vars(module), **replaced)


def scandir(folder):
    for entry in os.scandir(on_disk(folder)):
        yield SimpleNamespace(name=entry.name, path=ntpath.join(folder, entry.name), is_dir=entry.is_dir)


def become_windows(monkeypatch):
    path = Altered(ntpath, isfile=lambda name: os.path.isfile(on_disk(name)))
    windows = Altered(os, sep="\\", path=path, stat=lambda name: os.stat(on_disk(name)), scandir=scandir)
    for module in (file, listing, picture_files):
        monkeypatch.setattr(module, "os", windows)
    metered = file._Metered
    monkeypatch.setattr(file, "_Metered", lambda name: metered(on_disk(name)))


@pytest.mark.parametrize(
    "write", [made_robots.write_lerobot, made_robots.write_calvin, made_formats.write_zarr, made_formats.write_rlds]
)
def test_a_layout_is_recognised_with_the_same_ids(tmp_path, monkeypatch, write):
    write(tmp_path / "sets" / "one", [3, 2])
    expected = [(episode.id, contents(episode)) for episode in ep.open_dataset(tmp_path)]
    become_windows(monkeypatch)
    assert [(episode.id, contents(episode)) for episode in ep.open_dataset(on_windows(tmp_path))] == expected


def test_globs_and_several_places(tmp_path, monkeypatch):
    for name in "ab":
        (tmp_path / name).mkdir()
        write_npz(tmp_path / name, 2)
    become_windows(monkeypatch)
    for places in (on_windows(tmp_path / "*" / "*.npz"), [on_windows(tmp_path / name) for name in "ab"]):
        assert [episode.id for episode in ep.open_dataset(places)] == ["a/0.npz", "b/0.npz"]
    listed = ep.list_files(on_windows(tmp_path), "a\\*.npz").peek()
    assert (listed.url, os.fspath(listed)) == (f"C:{tmp_path}/a/0.npz", on_windows(tmp_path / "a" / "0.npz"))


def test_a_drive_does_not_lead_out_of_a_logs_folder(tmp_path, monkeypatch):
    (tmp_path / "log").mkdir()
    for folder, shade in ((tmp_path, 1), (tmp_path / "log", 2)):
        Image.new("L", (2, 2), shade).save(folder / "a.png")
    (tmp_path / "log/log.csv").write_text(f"frame\n{on_windows(tmp_path / 'a.png')}\n")
    become_windows(monkeypatch)
    logs = ep.list_files(on_windows(tmp_path / "log"), "*.csv") | ep.read_table()
    assert (logs | ep.load_pictures(["frame"])).peek()["frame"][0, 0, 0, 0] == 2


def test_bench_without_the_module_resource(tmp_path, monkeypatch, capsys):
    write_npz(tmp_path, 20)
    monkeypatch.setitem(sys.modules, "resource", None)
    assert main(["bench", str(tmp_path), "--seconds", "0.01", "--workers", "0"]) == 0
    assert "peak memory: not known" in capsys.readouterr().out
