"""Stages, and how `|` chains them."""

from functools import reduce
from operator import or_
from typing import Any, Generic, Self, TypeVar, overload

from episodepipes.chain.link import Link, Operation
from episodepipes.chain.pipe import Pipe

A = TypeVar("A", contravariant=True)
B = TypeVar("B", covariant=True)
C = TypeVar("C")
T = TypeVar("T")


class Stage(Operation, Generic[A, B]):
    """Turns a pipe of A into a pipe of B: `pipe | stage` is a new pipe, and `stage | stage` is a stage.

    To write one, subclass `Map`, `Expand`, `Stream`, `Reorder`, `TableStage` or `EpisodeMap`. A stage's random draws
    depend on its `seed`. The library's own attributes are named `_like_this_`, so a subclass may use any ordinary
    private name.

    >>> import episodepipes as ep
    >>> evens_in_pairs = ep.filter(lambda n: n % 2 == 0) | ep.batch(2)
    >>> list(ep.source(range(6)) | evens_in_pairs)
    [[0, 2], [4]]
    """

    def __new__(cls, *positional: Any, **named: Any) -> Self:
        if (positional or named) and cls.__init__ is object.__init__:
            raise TypeError(f"{cls.__name__}() takes no arguments; give it an __init__, or set them in the class.")
        return super().__new__(cls)

    def __ror__(self, pipe: Pipe[A]) -> Pipe[B]:
        return Pipe(Link(self, _expect_pipe(pipe)._link_))

    @overload
    def __or__(self, other: "Passthrough") -> "Stage[A, B]": ...
    @overload
    def __or__(self, other: "Stage[B, C]") -> "Stage[A, C]": ...
    def __or__(self, other: "Stage[Any, Any]") -> "Stage[A, Any]":
        return Chain(self, other) if isinstance(other, Stage) else NotImplemented


def _expect_pipe(pipe: Pipe[T]) -> Pipe[T]:
    if not isinstance(pipe, Pipe):
        raise TypeError(f"A chain starts with a pipe, not {type(pipe).__name__}: use source() or list_files().")
    return pipe


class Passthrough(Stage[Any, Any]):
    """A stage whose items keep their type, whatever it is."""

    def __ror__(self, pipe: Pipe[T]) -> Pipe[T]:
        return super().__ror__(pipe)


class Chain(Stage[Any, Any]):
    """Several stages, joined by `|` before they have a pipe."""

    def __init__(self, *stages: Stage[Any, Any]) -> None:
        self.stages: list[Stage[Any, Any]] = []
        for stage in stages:
            if isinstance(stage, Chain):
                self.stages += stage.stages
            else:
                self.stages.append(stage)

    def __ror__(self, pipe: Pipe[Any]) -> Pipe[Any]:
        return reduce(or_, self.stages, _expect_pipe(pipe))

    def __str__(self) -> str:
        return " | ".join(map(str, self.stages))

    def __repr__(self) -> str:
        return " | ".join(map(repr, self.stages))
