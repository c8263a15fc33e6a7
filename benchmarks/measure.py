"""Ratios taken in one run."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def rates(sides: dict[str, Callable[[], int]], rounds: int) -> dict[str, list[float]]:
    """Each side's count a second, in rounds that alternate them, so that all meet the same machine."""
    found: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, work in sides.items():
            began = time.perf_counter()
            found[name].append(work() / (time.perf_counter() - began))
    return found


def report(found: dict[str, list[float]], baseline: str) -> None:
    for name, values in found.items():
        ratios = [value / base for value, base in zip(values, found[baseline], strict=True)]
        spread = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"  {name:<44}{statistics.median(values):>9,.0f} a second  {spread}")


def on_two_threads(work: Callable[[int], object]) -> None:
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(work, (0, 1)))


def on_two_processes(work: Callable[[int], object]) -> None:
    workers = [multiprocessing.get_context("fork").Process(target=work, args=(number,)) for number in (0, 1)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
        assert worker.exitcode == 0


def rows(batches: Iterable[Any], key: str) -> Callable[[], int]:
    """A round that is one epoch."""
    return lambda: sum(len(batch[key]) for batch in batches)
