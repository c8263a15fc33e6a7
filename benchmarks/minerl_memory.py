"""The peak memory of an epoch of MineRL's transitions, workers included, over 10 recordings and over 100."""

import multiprocessing
import os
import shutil
import sys
from pathlib import Path

import psutil
from contest import megabytes
from minerl_transitions import epoch

from episodepipes.testing.made_research import write_minerl


def peak(folder: Path, executor: str) -> float:
    """This process's own share of the pages that the child inherits is included."""
    options = {"workers": 2, "executor": executor, "batch_size": 256}
    child = multiprocessing.get_context("fork").Process(target=epoch, args=(folder,), kwargs=options)
    child.start()
    most = 0.0
    while child.exitcode is None:
        most = max(most, megabytes(psutil.Process()))
        child.join(0.2)
    if child.exitcode:
        sys.exit("The epoch failed.")
    return most


def run(folder: Path) -> None:
    write_minerl(folder / "one", [2000])
    for count in (10, 100):
        for number in range(count):
            shutil.copytree(folder / "one", folder / str(count) / str(number), copy_function=os.link)
    idle = megabytes(psutil.Process())
    print(f"  before the epoch: {idle:,.0f} MB")
    for executor in ("processes", "threads"):
        few, many = (peak(folder / str(count), executor) for count in (10, 100))
        added = f"what the epoch adds, {(many - idle) / (few - idle):.2f}x"
        print(f"  {executor:<10}{few:,.0f} MB, then {many:,.0f} MB: {many / few:.2f}x; {added}")
