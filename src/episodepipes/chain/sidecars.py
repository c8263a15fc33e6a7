"""What a chain knows of its `sidecar` stages: that readers may ask them for an index, and that `run` fills them."""

from abc import abstractmethod
from collections.abc import Generator, Iterator
from contextlib import closing
from copy import copy
from typing import Any

from episodepipes.chain.link import Link, Operation
from episodepipes.chain.report import Outcome
from episodepipes.reading.filling import FillResult
from episodepipes.reading.keeping import keep_episodes
from episodepipes.reading.kept import Shelf


class Keeper(Operation):
    """A stage that has a sidecar."""

    _shelf_: Shelf

    @abstractmethod
    def _begin_job_(self, link: Link) -> list[Outcome] | None:
        """Write what comes before the columns. Give the outcomes, if that was all of its work."""


def list_keepers(link: Link) -> list[tuple[Keeper, Link]]:
    """The stages whose sidecars `run` fills."""
    return [(one.stage, one) for one in link.walk() if isinstance(one.stage, Keeper) and one.stage._shelf_.writes]


def share_all(link: Link) -> Link:
    """The chain with a `shard` that leaves no episode out. A job's ranks need not keep in step."""
    if link.upstream is None:
        raise TypeError('These pipes leave their last episodes out of the sidecar; give each shard("uneven").')
    if not link.incoming.balanced:
        (stage := copy(link.stage)).remainder = "uneven"  # type: ignore[attr-defined]
        return Link(stage, link.upstream)
    return Link(link.stage, share_all(link.upstream))


def keep_all(items: Iterator[Any]) -> Generator[Any, None, None]:
    with closing(keep_episodes(items)) as kept:
        yield from (Outcome(*item) if isinstance(item, FillResult) else item for item in kept)
