"""A fault, and where it is."""

from typing import NamedTuple


class Finding(NamedTuple):
    """One fault. It covers the steps from `step` up to `stop`, or has neither if it is of a whole key or episode."""

    kind: str
    location: str
    key: str | None
    step: int | None
    message: str
    stop: int | None = None

    @property
    def text(self) -> str:
        """The message without the episode's location."""
        return self.message.removeprefix(f"{self.location}: ")


def make_finding(kind: str, location: str, key: str | None, steps: range | None, text: str) -> Finding:
    """A finding whose message starts with its place."""
    where = f'{location}: "{key}"' if key else location
    if steps is None:
        return Finding(kind, location, key, None, f"{where}: {text}")
    where += f", step {steps[0]}" if len(steps) == 1 else f", steps {steps[0]} to {steps[-1]}"
    return Finding(kind, location, key, steps.start, f"{where}: {text}", steps.stop)


def mention_more(count: int) -> str:
    """The end of a message about the first of `count` like faults."""
    return f", and {count - 1:,} more like it." if count > 1 else "."
