"""The benchmarks are too slow to run here, but must keep up with the names that they import."""

import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
BENCHMARKS = TESTS.parent / "benchmarks"


@pytest.mark.integration
def test_every_benchmark_imports():
    pytest.importorskip("zarr")
    pytest.importorskip("rosbags")
    pytest.importorskip("imagecodecs")
    names = sorted(path.stem for path in BENCHMARKS.glob("*.py") if path.stem != "__main__")
    program = f"import sys; sys.path.append({str(TESTS)!r}); import {', '.join(names)}"
    done = subprocess.run([sys.executable, "-c", program], cwd=BENCHMARKS, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
