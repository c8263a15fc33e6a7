"""One workload on several loaders, each in a process of its own, in rounds that alternate them.

A workload is a module with `write(folder)` and `SIDES`: by label, functions that take the folder, do their set-up, and
give a function that does one round and returns its count. The first side is the limit, and `OURS` the default here.
"""

import importlib
import json
import os
import re
import select
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from types import ModuleType

import psutil

OURS, INLINE = "episodepipes", "episodepipes, inline"
BUILD = Path(__file__).parents[1] / "build"
PEERS, RESULTS = BUILD / "peers", BUILD / "bench"
LEROBOT = BUILD / "lerobot"  # an environment of its own
_FROM_PEERS = ("Grain", "Granular", "TFDS", "TorchRL")


def megabytes(process: psutil.Process) -> float:
    """Its own and its workers' memory, with shared pages counted once, and without mapped files. Needs Linux."""
    total = 0
    for member in (process, *process.children(recursive=True)):
        with suppress(OSError):  # it has ended
            text = Path(f"/proc/{member.pid}/smaps_rollup").read_text()
            total += sum(map(int, re.findall(r"^Pss_(?:Anon|Shmem): +(\d+)", text, re.MULTILINE)))
    return total * 1024 / 1e6


class Side:
    def __init__(self, workload: str, label: str, folder: Path) -> None:
        self.log = folder / f".{label}.log"
        python = LEROBOT / "bin/python" if label.startswith("LeRobot") and LEROBOT.exists() else sys.executable
        with self.log.open("w") as log:
            self._child = psutil.Popen(
                [python, __file__, workload, label, folder],
                env={**os.environ, "HF_HOME": str(folder / ".hf"), "HF_HUB_OFFLINE": "1"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
            )

    def _cpu(self) -> float:
        return sum(sum(member.cpu_times()[:4]) for member in (self._child, *self._child.children(recursive=True)))

    def peak(self) -> float | None:
        """Of the set-up and a first round, which is not timed. None if the side fails."""
        self._child.stdin.write(b"\n")
        most = 0.0
        while not select.select([self._child.stdout], [], [], 0.1)[0]:
            most = max(most, megabytes(self._child))
        return max(most, megabytes(self._child)) if self._child.stdout.readline() else None

    def round(self) -> tuple[float, float]:
        """The rate, and the CPU seconds for each item."""
        used = self._cpu()
        self._child.stdin.write(b"\n")
        count, seconds = json.loads(self._child.stdout.readline())
        return count / seconds, (self._cpu() - used) / count

    def gil_share(self, spy: str) -> float:
        """Of the samples that py-spy takes during rounds, the share in which the GIL is held."""
        command = [spy, "record", "--nonblocking", "-f", "raw", "-r", "200", "-d", "8", "-p", str(self._child.pid)]
        files = {option: self.log.with_suffix(f".{option}") for option in ("--gil", "--threads")}
        spies = [subprocess.Popen([*command, o, "-o", file], stdout=subprocess.DEVNULL) for o, file in files.items()]
        while any(each.poll() is None for each in spies):
            self.round()
        counts = re.compile(rb" (\d+)$", re.MULTILINE)  # without blocking, a stack's names may be any bytes
        held, active = (sum(map(int, counts.findall(file.read_bytes()))) for file in files.values())
        return held / active

    def close(self) -> None:
        self._child.communicate()


def compete(workload: ModuleType, folder: Path, rounds: int = int(os.environ.get("ROUNDS", "7"))) -> None:
    workload.write(folder)
    limit, sides, peaks = next(iter(workload.SIDES)), {}, {}
    with ExitStack() as stack:
        for label in workload.SIDES:
            stack.callback((side := Side(workload.__name__, label, folder)).close)
            if (peak := side.peak()) is not None:
                sides[label], peaks[label] = side, peak
            elif label.startswith((*_FROM_PEERS, "LeRobot")):
                print(f"  {label}: absent: {side.log.read_text().strip().splitlines()[-1]}")
            else:
                sys.exit(side.log.read_text())
        found = [{label: side.round() for label, side in sides.items()} for _ in range(rounds)]
        spy = shutil.which("py-spy", path=PEERS / "bin")
        gil = sides[INLINE].gil_share(spy) if spy else None
    results = {}
    print(f"  {'':<38}{'a second':>9}{'CPU ms':>8}{'peak MB':>9}  share of the limit")
    for label in sides:
        rate, cpu = (statistics.median(each[label][part] for each in found) for part in (0, 1))
        shares = [each[label][0] / each[limit][0] for each in found]
        results[label] = statistics.median(shares)
        spread = f"{results[label]:.2f} ({min(shares):.2f} to {max(shares):.2f})"
        print(f"  {label:<38}{rate:>9,.0f}{cpu * 1e3:>8.3f}{peaks[label]:>9,.0f}  {spread}")
    print(f"  the GIL is held for {gil:.0%} of the inline time" if gil else "  the GIL's share needs py-spy")
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"{workload.__name__}.json").write_text(json.dumps(results))


def _serve(workload: str, label: str, folder: str) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # what a peer prints is no answer
    if label.startswith(_FROM_PEERS):
        sys.path.append(str(PEERS))
    sys.path.append(str(BUILD.parent / "tests"))  # for the writers of data
    work = importlib.import_module(workload).SIDES[label](Path(folder))
    for _ in sys.stdin:
        began = time.perf_counter()
        print(json.dumps([work(), time.perf_counter() - began]), file=answers)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
