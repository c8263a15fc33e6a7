"""What metering costs: each workload's CPU time with the meter, over the same with a meter that does nothing."""

import statistics
import time
from contextlib import ExitStack, nullcontext
from pathlib import Path
from unittest import mock

import episodepipes as ep
from episodepipes.base import meter, session
from episodepipes.recipes import gr1
from episodepipes.testing.made_research import write_genrl, write_gr1


def unmetered() -> ExitStack:
    """The calls themselves remain, so this leaves out a little of the cost."""
    stack = ExitStack()
    stack.enter_context(mock.patch.object(meter.Meter, "add", lambda *_: None))
    stack.enter_context(mock.patch.object(meter.Meter, "timed", lambda _, __, call, *given: call(*given)))
    stack.callback(setattr, session.count, "__code__", session.count.__code__)
    session.count.__code__ = (lambda name, amount=1: None).__code__  # it is imported by name
    return stack


def cost(batches: ep.Pipe, metered: bool) -> float:
    batches.set_epoch(0)
    with nullcontext() if metered else unmetered():
        began = time.process_time()
        for _ in batches:
            pass
        return time.process_time() - began


def run(folder: Path) -> None:
    write_genrl(folder / "npz", [501] * 8)
    write_gr1(folder / "lmdb", [65] * 4)
    windows = ep.open_dataset(folder / "npz") | ep.segment(50, 1) | ep.shuffle()
    workloads = {
        "GR-1": gr1.windows(folder / "lmdb", batch_size=19, workers=0, cache_bytes=0),
        "cached npz windows": windows | ep.batch(32) | ep.collate(["observation", "action", "reward"], workers=0),
        "the same, actions only": windows | ep.batch(32) | ep.collate(["action"], workers=0),
    }
    for name, batches in workloads.items():
        cost(batches, True)
        rounds = [{side: cost(batches, side) for side in (turn % 2 == 0, turn % 2 == 1)} for turn in range(100)]
        low, median, high = statistics.quantiles(found[True] / found[False] - 1 for found in rounds)
        print(f"  {name:<28}{median:+.1%} (quartiles {low:+.1%} to {high:+.1%})")
