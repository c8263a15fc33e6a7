import io
import json

import numpy as np
import pytest
from PIL import Image

from episodepipes.formats.common import jpeg
from support import run_script, write_npz
from videos import painted, write_video


@pytest.mark.parametrize("failure", ["ModuleNotFoundError", "ValueError"])
@pytest.mark.integration
def test_a_missing_or_broken_library_stops_only_its_format(tmp_path, failure):
    write_npz(tmp_path / "npz", 3)
    write_video(tmp_path / "video/a.mp4")
    for name in ("av", "h5py", "lmdb", "pyarrow"):
        (tmp_path / f"{name}.py").write_text(f"raise {failure}('built for another NumPy')")
    code = """
        import episodepipes as ep
        from episodepipes.cli.main import main

        print(len(ep.open_dataset("npz").peek()))
        try:
            (ep.list_files("video") | ep.read_video(max_errors=9)).peek()
        except ep.CodecError as error:
            print(error)
        main(["demo", "out", "--json"])
    """
    steps, error, demo = run_script(tmp_path, code)[0].split("\n", 2)
    assert steps == "3" and "built for another NumPy" in error and "pip install --upgrade av" in error
    assert list(json.loads(demo)["recipes"]) == ["genrl.sequences", "dreamer.ReplayBuffer"]
    assert "pip install --upgrade lmdb" in json.loads(demo)["not_run"]["gr1.windows"]


def test_importing_loads_no_library_of_a_format(tmp_path):
    code = "import sys, episodepipes; print(*{'av', 'h5py', 'lmdb', 'pyarrow', 'simplejpeg'} & sys.modules.keys())"
    assert run_script(tmp_path, code)[0].split() == []


@pytest.mark.parametrize("options", [{"subsampling": 0}, {"subsampling": 2}, {"progressive": True}])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_pillow_stands_in_for_simplejpeg_with_the_same_pixels(monkeypatch, mode, options):
    simplejpeg = pytest.importorskip("simplejpeg")
    monkeypatch.setattr(jpeg, "_WITH_PILLOW", True)
    Image.fromarray(painted(1, 37, 51)[0]).convert(mode).save(file := io.BytesIO(), "JPEG", **options)
    out = np.empty((37, 51, 3), np.uint8)
    assert jpeg.decode_jpeg(file.getvalue(), out) is out and jpeg.is_grey(file.getvalue()) == (mode == "L")
    np.testing.assert_array_equal(out, simplejpeg.decode_jpeg(file.getvalue()))
