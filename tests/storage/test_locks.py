import fcntl
import multiprocessing
import os
import runpy
import sys
import types

from episodepipes.storage import locks
from episodepipes.storage.locks import lock


def count_up(path, times):
    for _ in range(times):
        with lock(f"{path}.lck", wait=True):
            path.write_text(str(int(path.read_text()) + 1))


def test_no_two_processes_hold_it_although_its_file_comes_and_goes(tmp_path):
    (path := tmp_path / "count").write_text("0")
    children = [
        multiprocessing.get_context("fork").Process(target=count_up, args=(path, 150), daemon=True) for _ in range(4)
    ]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert path.read_text() == "600" and os.listdir(tmp_path) == ["count"]


def test_a_lock_on_a_file_that_was_deleted_meanwhile_does_not_count(tmp_path, monkeypatch):
    path, real, rivals = str(tmp_path / "a.lck"), locks._take, []

    def late(descriptor):
        if not rivals:  # between this one's open and its flock, the holder leaves and a newcomer locks a new file
            os.unlink(path)
            rivals.append(os.open(path, os.O_CREAT | os.O_RDWR))
            fcntl.flock(rivals[0], fcntl.LOCK_EX)
        return real(descriptor)

    monkeypatch.setattr(locks, "_take", late)
    with lock(path) as mine:
        assert not mine
    os.close(rivals[0])


def test_the_windows_path_against_a_stand_in(tmp_path, monkeypatch):
    def locking(descriptor, mode, size):
        try:
            fcntl.flock(descriptor, mode)
        except BlockingIOError:
            raise PermissionError from None

    stand_in = types.SimpleNamespace(locking=locking, LK_NBLCK=fcntl.LOCK_EX | fcntl.LOCK_NB, LK_UNLCK=fcntl.LOCK_UN)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "msvcrt", stand_in)
        patch.setattr(sys, "platform", "win32")
        windows_lock = runpy.run_path(locks.__file__)["lock"]
    with windows_lock(str(tmp_path / "a.lck")) as first, windows_lock(str(tmp_path / "a.lck")) as second:
        assert (first, second) == (True, False)
    assert not os.listdir(tmp_path)
