"""What the package imports, and when."""

import subprocess
import sys
import textwrap
import threading
import types

import pytest

import episodepipes as ep
from episodepipes import libraries
from episodepipes.testing import write_rlds
from episodepipes.testing.made_robots import write_lerobot, write_robomimic
from support import write_npz


def modules_after(code, cwd=None):
    script = f"{textwrap.dedent(code)}\nimport sys; print('', *sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=cwd)
    assert done.returncode == 0, done.stderr
    return set(done.stdout.splitlines()[-1].split())


def test_importing_the_package_imports_no_library():
    assert not {"torch", "numpy"} & modules_after("import episodepipes")


@pytest.mark.parametrize("arguments", [["--help"], ["inspect", "--help"], ["inspekt"]])
def test_help_and_a_mistyped_command_import_no_library(arguments):
    code = f"""
        import contextlib
        from episodepipes.cli.main import main
        with contextlib.suppress(SystemExit):
            main({arguments})
    """
    assert not {"torch", "numpy"} & modules_after(code)


def test_the_exports_behave_as_plain_names():
    modules_after("""
        import pickle
        from episodepipes import *
        import episodepipes as ep
        assert shuffle is ep.shuffle and map is not ep.map and transforms is ep.transforms
        assert {*ep.__all__, "map", "filter"} <= set(dir(ep))
        assert pickle.loads(pickle.dumps(ep.Field)) is ep.Field and ep.extending.File is ep.File
        assert not hasattr(ep, "shufle") and not hasattr(ep, "a.b") and not hasattr(ep, "")
    """)


def test_no_stage_or_command_imports_torch_by_being_imported():
    code = """
        import episodepipes.exports, episodepipes.extending
        from episodepipes.cli import bench, check, convert, inspect, view
    """
    assert "torch" not in modules_after(code)


def test_only_what_makes_tensors_imports_torch(tmp_path):
    write_npz(tmp_path, 9)
    code = """
        import sys
        import episodepipes as ep
        from episodepipes.cli.main import main

        episodes = ep.open_dataset(".") | ep.derive("twice", lambda x: 2 * x, ["x"])
        episodes |= ep.normalize(ep.stats(episodes, ["x"]))
        windows = episodes | ep.segment(2) | ep.shuffle() | ep.shard() | ep.batch(2)
        assert list(windows | ep.map(lambda rows: rows[0]["twice"], workers=2) | ep.prefetch())
        windows.load_state_dict(windows.state_dict())
        assert main(["inspect", "."]) == main(["check", "."]) == 0
        assert "torch" not in sys.modules
        (windows | ep.collate(["x"])).peek()
    """
    assert {"torch", "torchvision", "torchdata"} & modules_after(code, tmp_path) == {"torch"}


@pytest.mark.skipif(sys.platform != "linux", reason="workers are spawned")
def test_a_worker_is_not_forked_while_another_thread_imports_a_library(tmp_path, monkeypatch):
    began = threading.Event()
    monkeypatch.setitem(sys.modules, "signals", types.SimpleNamespace(began=began))
    (tmp_path / "slow_library.py").write_text("import signals, time; signals.began.set(); time.sleep(0.5); VALUE = 7")
    monkeypatch.syspath_prepend(tmp_path)
    library = libraries._Library("slow_library", "slow", "A test")
    pipe = ep.source([0]) | ep.map(lambda _: sys.modules["slow_library"].VALUE, workers=1, executor="processes")
    (importer := threading.Thread(target=lambda: library.VALUE)).start()
    began.wait()
    assert list(pipe) == [7]
    importer.join()
    del sys.modules["slow_library"]


@pytest.mark.integration
def test_batches_of_arrays_never_import_torch(tmp_path):
    write_npz(tmp_path / "npz", 40, side=128)
    write_robomimic(tmp_path / "lift.hdf5", [12])
    write_lerobot(tmp_path / "parquet_and_video", [12])
    write_rlds(tmp_path / "rlds", [12])
    code = """
        import os, numpy as np, episodepipes as ep
        for name in os.listdir("."):
            episodes = ep.open_dataset(name)
            key = next(key for key in ("x", "actions", "action") if key in episodes.peek())
            scaled = ep.normalize(ep.stats(episodes, {key: ep.Field(key)}))
            for workers in ({}, {"workers": 2, "executor": "processes"}):
                rows = episodes | ep.segment(4) | ep.shuffle() | ep.shard() | ep.batch(2, pad=True)
                for batch in rows | ep.collate(output="numpy", **workers) | scaled | ep.prefetch():
                    assert type(scaled.inverse(key, batch[key])) is np.ndarray
    """
    assert not {"torch", "jax"} & modules_after(code, tmp_path)
