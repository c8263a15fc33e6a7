"""Stages, and how `|` chains them."""

from abc import ABC
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Generic, TypeVar, overload

from episodepipes.chain.describe import call_of
from episodepipes.chain.link import Link, Place, Rows, Traits
from episodepipes.chain.pipe import Pipe
from episodepipes.chain.view import View

A = TypeVar("A", contravariant=True)
B = TypeVar("B", covariant=True)
C = TypeVar("C")
T = TypeVar("T")


class Stage(ABC, Generic[A, B]):
    """Turns a pipe of A into a pipe of B: `pipe | stage` is a new pipe, and `stage | stage` is a stage.

    To write one, subclass `Map`, `Expand` or `Stream`. A stage's random draws depend on its `seed`. The library's own
    attributes are named `_like_this_`, so a subclass may use any ordinary private name.

    >>> import episodepipes as ep
    >>> evens_in_pairs = ep.filter(lambda n: n % 2 == 0) | ep.batch(2)
    >>> list(ep.source(range(6)) | evens_in_pairs)
    [[0, 2], [4]]
    """

    seed: int = 0

    _paths_: Mapping[Any, int] = {}
    """For a source of bare paths: each one's place, which becomes the number of its episode."""

    _helper_: ClassVar[bool] = False
    """Whether it is only a part of a stage that users name."""
    _keeps_position_: ClassVar[bool] = False
    """Whether a saved position means the same after the stage as before it, as with `Map`, `shard` and `batch`."""

    _moves_only_: ClassVar[bool] = False
    """Whether it only picks and orders items, without a look at them."""
    _stepwise_: bool = False
    """Whether `sample` can draw through it from a live buffer, whose episodes are not complete."""

    def _attributes_(self) -> dict[str, str]:
        """For a user's stage that decides the order: what the fingerprint says of it."""
        return {}

    @property
    def _name_(self) -> str:
        return type(self).__name__

    def _described_(self) -> str:
        """Its line in a printed pipe."""
        return "" if self._helper_ else call_of(self._name_, self)

    def _sources_(self) -> Sequence[Link]:
        """The chains that it draws on beside its upstream."""
        return ()

    def _parts_(self) -> "tuple[Stage[Any, Any], ...]":
        return (self,)

    def _traits_(self, upstream: Traits, depth: int) -> Traits:
        """What the stage makes of a pipe. Raises if it cannot follow that pipe."""
        return upstream

    def _hides_(self, unseen: bool) -> bool:
        """Whether no user's code sees the items that it takes, given whether any sees those that it gives."""
        return unseen and self._moves_only_

    def _rows_(self, rows: Rows) -> Rows:
        """Where the items that it takes end up, given where those do that it gives."""
        return rows if self._keeps_position_ else Rows(upset_by=self._name_)

    def _release_(self) -> None:
        """Let go of what is kept between epochs only for speed."""

    def _open_(self, place: Place, start: int) -> View:
        if self._keeps_position_:
            return self._view_(place.upstream(start), place)
        return self._view_(place.upstream(), place).resumed(start)

    def _view_(self, upstream: View, place: Place) -> View:
        raise NotImplementedError(f"{self._name_} must subclass Map, Expand or Stream.")

    def _need_index_(self, upstream: Traits, otherwise: str = "") -> None:
        if upstream.endless:
            raise TypeError(f"{self._name_} needs a pipe that ends; move it earlier, or add take().")
        if not upstream.indexable:
            raise TypeError(
                f"{self._name_} needs a pipe that can seek, and after {upstream.forward_only} this one only reads "
                f"forwards; move {self._name_} earlier{otherwise}."
            )

    def _recounted_(self, upstream: Traits) -> Traits:
        """The traits after a stage whose count of items depends on what they are."""
        if upstream.balanced:
            raise TypeError(
                f"{self._name_} changes the number of items, so after shard() the ranks would fall out of step; "
                'move it before shard(), or pass remainder="uneven".'
            )
        return replace(upstream, endless=False, steady=upstream.fixed, windows=False, workers=None)

    def __ror__(self, pipe: Pipe[A]) -> Pipe[B]:
        if not isinstance(pipe, Pipe):
            raise TypeError(f"A chain starts with a pipe, not {type(pipe).__name__}: use source() or list_files().")
        link = pipe._link_
        for part in self._parts_():
            link = Link(part, link)
        return Pipe(link)

    @overload
    def __or__(self, other: "Passthrough") -> "Stage[A, B]": ...
    @overload
    def __or__(self, other: "Stage[B, C]") -> "Stage[A, C]": ...
    def __or__(self, other: "Stage[Any, Any]") -> "Stage[A, Any]":
        return Chain(*self._parts_(), *other._parts_()) if isinstance(other, Stage) else NotImplemented


class Passthrough(Stage[Any, Any]):
    """A stage whose items keep their type, whatever it is."""

    def __ror__(self, pipe: Pipe[T]) -> Pipe[T]:
        return super().__ror__(pipe)


class Chain(Stage[Any, Any]):
    def __init__(self, *parts: Stage[Any, Any]) -> None:
        self._stages = parts

    def _parts_(self) -> tuple[Stage[Any, Any], ...]:
        return self._stages

    def _described_(self) -> str:
        return " | ".join(filter(None, (stage._described_() for stage in self._stages)))

    def __repr__(self) -> str:
        return " | ".join(map(repr, self._stages))
