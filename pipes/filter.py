"""Stages that leave items out."""

from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from episodepipes.base.errors import DataError, functions
from episodepipes.base.names import digest
from episodepipes.chain.link import Place, Traits
from episodepipes.chain.stage import Passthrough
from episodepipes.chain.view import View
from episodepipes.core.arrays import Ints

Skip = Callable[[DataError], None]


class Sieve(Passthrough):
    """Goes through files and episodes up front, so that the pipe can still seek, and through all else as a stream."""

    @abstractmethod
    def _kept(self, items: Iterator[Any], skip: Skip) -> Iterator[tuple[int, Any]]:
        """The items that stay, with their positions. `skip` reports one that goes because it is damaged."""

    def _traits_(self, upstream: Traits, depth: int) -> Traits:
        upstream.check_reordering(self._name_)
        traits = self._recounted_(upstream)
        if upstream.indexable and upstream.catalogue:
            return replace(traits, workers=upstream.workers)
        return traits.as_stream(self._name_)

    def _view_(self, upstream: View, place: Place) -> View:
        def stream() -> Generator[Any, None, None]:
            with closing(place.values(upstream)) as items:
                yield from (item for _, item in self._kept(items, place.run.skip))

        def index() -> tuple[Ints, str, list[DataError]]:
            errors: list[DataError] = []
            with closing(place.values(upstream)) as items:
                kept = np.array([position for position, _ in self._kept(items, errors.append)], np.int64)
            return kept, f"{self._name_} keeping {len(kept)}, {digest(kept)}", errors

        if not place.link.traits.indexable:
            return upstream.streamed(self._name_, stream())
        kept, mark, errors = place.once(index)
        for error in errors:
            place.run.skip(error)
        return upstream.renumbered(mark, lambda positions: upstream.get(kept[positions]), len(kept))


@dataclass(eq=False)
class filter(Sieve):
    """Keep the items for which `predicate` is true.

    Files and episodes are tested up front, and the pipe can still seek. After `segment` or `batch` it is a stream.

    >>> import episodepipes as ep
    >>> odd = ep.source(range(6)) | ep.filter(lambda n: n % 2)
    >>> len(odd), list(odd)
    (3, [1, 3, 5])
    """

    predicate: Callable[[Any], object]

    def __post_init__(self) -> None:
        functions(predicate=self.predicate)

    def _kept(self, items: Iterator[Any], skip: Skip) -> Iterator[tuple[int, Any]]:
        return ((position, item) for position, item in enumerate(items) if self.predicate(item))


@dataclass(eq=False)
class SkipDamaged(Sieve):
    """Follows a reader that gives a `DataError` in place of each episode that it could not open."""

    max_errors: int

    _name_ = "max_errors"
    _helper_ = True

    def _kept(self, items: Iterator[Any], skip: Skip) -> Iterator[tuple[int, Any]]:
        errors, position = [], -1
        for position, item in enumerate(items):
            if not isinstance(item, DataError):
                yield position, item
                continue
            errors.append(item)
            if len(errors) > self.max_errors:
                raise DataError(
                    f"More than max_errors={self.max_errors} files cannot be opened. The last: {item}"
                ) from item
            skip(item)
        if errors and len(errors) == position + 1:
            raise DataError(f"None of the {len(errors)} files can be opened. The first: {errors[0]}") from errors[0]
