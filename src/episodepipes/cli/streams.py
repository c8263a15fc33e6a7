"""The rates, gaps and delays of the streams that have clocks of their own."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from episodepipes.cli.result import table
from episodepipes.core.clocks import SECOND, find_rate
from episodepipes.core.episode import Episode
from episodepipes.core.streams import SeenStream, list_streams

_SAMPLED = 4  # episodes, as a stream's times may cost a pass over its file


def measure_streams(episodes: Sequence[Episode]) -> dict[str, dict[str, Any]]:
    """What some of the episodes show of each stream. Times are in seconds, and what is not known is None."""
    seen: dict[str, list[SeenStream]] = {}
    for episode in episodes[:: -(-len(episodes) // _SAMPLED)]:
        for name, stream in list_streams(episode).items():
            seen.setdefault(name, []).append(stream)
    return {name: _measure(streams) for name, streams in seen.items()}


def _measure(streams: list[SeenStream]) -> dict[str, Any]:
    clocks = [stream.timing.own for stream in streams]
    rates = [rate for clock in clocks if (rate := find_rate(clock.ascending)) > 0]
    waits = [np.diff(stream.timing.own.ascending) for stream in streams]
    gaps = np.concatenate([own[own > stream.timing.tolerance] for own, stream in zip(waits, streams, strict=True)])
    both = [one for one in clocks if one.logged is not None and len(one.logged) == len(one.of_rows)]
    delays = np.concatenate([[], *(clock.logged - clock.of_rows for clock in both)])
    return {
        "episodes": len(streams),
        "rate": float(np.median(rates)) if rates else None,
        "gaps": len(gaps),
        "longest_gap": float(gaps.max(initial=0)) / SECOND,
        "delay": float(np.median(delays)) / SECOND if len(delays) else None,
        "stale": 1 - float(np.concatenate([stream.fresh for stream in streams]).mean()),
    }


def describe_streams(streams: dict[str, dict[str, Any]]) -> list[str]:
    """The lines of a table, after an empty one; or none."""
    if not streams:
        return []
    rows = [
        (
            name,
            "-" if one["rate"] is None else f"{one['rate']:.4g} Hz",
            f"{one['gaps']:,}, up to {one['longest_gap']:.3g} s" if one["gaps"] else "none",
            "-" if one["delay"] is None else f"{one['delay'] * 1000:,.1f} ms",
            f"{one['stale']:.1%}",
        )
        for name, one in streams.items()
    ]
    count = max(one["episodes"] for one in streams.values())
    return ["", *table([(f"stream, in {count} of the episodes", "rate", "gaps", "delay", "stale steps"), *rows])]
