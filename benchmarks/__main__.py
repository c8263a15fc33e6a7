"""Run the benchmarks named, or all, each in a fresh process. Keep the machine otherwise idle."""

import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

NAMES = [
    "cached_npz",
    "billion_windows",
    "gr1_windows",
    "diamond_segments",
    "minerl_transitions",
    "minerl_memory",
    "replay_buffer",
    "lerobot_samples",
    "cloud_npz",
    "many_ranks",
    "profile_cost",
]

names = sys.argv[1:] or NAMES
if unknown := set(names) - set(NAMES):
    sys.exit(f"No benchmark is called {unknown.pop()}; there are {', '.join(NAMES)}.")
if len(names) > 1:
    for name in names:
        subprocess.run([sys.executable, str(Path(__file__).parent), name], check=True)
else:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))  # for the loopback servers
    benchmark = importlib.import_module(names[0])
    print(benchmark.__doc__, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["EPISODEPIPES_CACHE"] = os.path.join(folder, ".cache")
        benchmark.run(Path(folder))
