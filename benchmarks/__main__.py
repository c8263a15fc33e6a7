"""Run the benchmarks named, or all, each in a fresh process. Keep the machine otherwise idle."""

import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import chart
from contest import compete

CHARTED = {
    "gr1_windows": "GR-1 windows",
    "cached_npz": "npz windows",
    "lerobot_samples": "LeRobot samples",
    "replay_buffer": "Replay",
    "diamond_segments": "DIAMOND segments",
    "minerl_transitions": "MineRL transitions",
}
CONTESTS = [*CHARTED, "robot_cameras", "robot_clips", "robot_pictures", "rlds_samples", "zarr_samples", "tar_clips"]
CONTESTS += ["lerobot_writing", "bag_samples"]
NAMES = [*CONTESTS, "growth", "billion_windows", "minerl_memory", "replay_growth", "cloud_npz", "many_ranks"]
NAMES += ["single_steps", "replay_vectors", "augmenting", "profile_cost", "million_episodes", "single_rows"]
NAMES += ["sidecar_latents"]

names = sys.argv[1:] or NAMES
if unknown := set(names) - set(NAMES):
    sys.exit(f"No benchmark is called {unknown.pop()}; there are {', '.join(NAMES)}.")
if len(names) > 1:
    for name in names:
        subprocess.run([sys.executable, str(Path(__file__).parent), name], check=True)
    if CHARTED.keys() <= set(names):
        chart.draw(CHARTED)
else:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))  # for the loopback servers
    benchmark = importlib.import_module(names[0])
    print(benchmark.__doc__, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["EPISODEPIPES_CACHE"] = os.path.join(folder, ".cache")
        compete(benchmark, Path(folder)) if names[0] in CONTESTS else benchmark.run(Path(folder))
