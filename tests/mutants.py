"""Failures that users of other loaders report, each with the test that guards against it, and a change that causes it.

`python tests/mutants.py [TEST...]` makes each change in a copy of the package, and requires its test to fail.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import episodepipes

PACKAGE, TESTS = Path(episodepipes.__file__).parent, Path(__file__).parent
MUTANTS = {
    "two_pipes_one_through_a_link_then_a_fork_then_a_spawn": (
        "formats/lmdb/handles.py", "(status.st_dev, status.st_ino),", "path,",
    ),
    "two_forked_children_read_different_members_at_once": (
        "storage/file.py", "with _Metered(self._path) as local:",
        "with nullcontext(vars(self).setdefault('shared', _Metered(self._path))) as local:",
    ),
    "a_reader_gets_the_old_episode_or_the_new_and_never_a_mixture": (
        "formats/npz/arrays.py", "if replace(member, offset=0) == replace(self.member, offset=0):", "if True:",
    ),
    "sixteen_steps_of_a_long_uncompressed_file_cost_about_their_bytes": (
        "formats/npz/arrays.py", "member.size > READ_WHOLE", "False",
    ),
    "any_order_gives_the_frames_of_decoding_from_the_start": (
        "formats/video/decoder.py", "int(video.firsts[group]) + len(dropped)", "int(video.firsts[group])",
    ),
    "fifty_episodes_in_one_video": ("formats/lerobot/cameras.py", "np.inf]) - self._near)", "np.inf]))"),
    "unequal_lengths_need_a_rule": ("reshaping/partners.py", 'if self.align == "exact" and ours', "if False and ours"),
    "a_reader_that_always_fails_is_an_error_not_an_empty_epoch": (
        "chain/opening.py", "if errors and not any_kept:", "if False:",
    ),
    "one_image_and_a_hundred_actions_decode_one_image": (
        "formats/lmdb/columns.py", "blocks=1 if series.codec.costly else 64", "blocks=64",
    ),
    "thousands_of_videos_under_a_low_limit_on_open_files": (
        "formats/video/pool.py", "        self._remove(decoder)\n        decoder.close()",
        "        self._remove(decoder)\n        vars(self).setdefault('kept', []).append(decoder)",
    ),
    "too_little_shared_memory_says_how_much_is_needed": (
        "runtime/regions.py", "except OSError", "except KeyError",
    ),
    "a_kill_leaves_the_old_or_the_new_and_the_next_run_finishes": (
        "storage/atomic.py", "        _remove(draft)\n        old =", "        old =",
    ),
    "unequal_and_damaged_episodes_keep_ranks_in_step": ("chain/grouping.py", '"pad": 1,', '"pad": rank + 1,'),
    "a_chain_of_resumes_gives_the_uninterrupted_sequence": (
        "chain/view.py", "self.reached(count + start),", "self.reached(count),",
    ),
    "many_breaks_leave_nothing_behind": (
        "chain/driver.py", "            items.close()\n    else:", "            _inherited.append(items)\n    else:",
    ),
    "no_window_crosses_unless_asked_and_every_start_occurs": (
        "replay/step_draws.py", "room >= 0", "room > 0",
    ),
    "nothing_leaks_across_a_time_limit": ("core/returns.py", "np.flatnonzero(ended)", "np.flatnonzero(terminal[:-1])"),
    "one_chosen_episode_keeps_its_number_and_its_ends": (
        "formats/lerobot/format.py", "ids, chosen), numbers)", "ids, chosen), range(len(chosen)))",
    ),
    "the_values_are_numpys": ("statistics/sketch.py", "(high - low) * (ranks % 1)", "0"),
    "a_bucket_that_the_parent_listed_is_read_in_a_fork": ("base/per_process.py", "pid = os.getpid()", "pid = 0"),
    "two_robots_of_which_one_lacks_a_camera": ("reading/conforming.py", "mask = np.zeros(", "mask = np.ones("),
}  # fmt: skip


def location(test):
    (path,) = (path for path in TESTS.rglob("test_*.py") if f"def test_{test}" in path.read_text())
    return path


def changed(file, old, new):
    before, after = (PACKAGE / file).read_text().split(old)
    return before + new + after


def is_caught(test):
    with tempfile.TemporaryDirectory() as folder:
        (shutil.copytree(PACKAGE, Path(folder, "episodepipes")) / MUTANTS[test][0]).write_text(changed(*MUTANTS[test]))
        command = [sys.executable, "-m", "pytest", "-xq", "--timeout=60", location(test), "-k", test]
        run = subprocess.run(command, env={**os.environ, "PYTHONPATH": folder}, capture_output=True, text=True)
    first_error = next((line[1:].strip() for line in run.stdout.splitlines() if line.startswith("E ")), "")
    print("caught" if run.returncode == 1 else "MISSED", test, first_error[:100], flush=True)
    return run.returncode == 1


if __name__ == "__main__":
    sys.exit(sum(not is_caught(test) for test in sys.argv[1:] or MUTANTS))
