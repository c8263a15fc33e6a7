"""A column that is made step by step from another."""

from collections.abc import Hashable

from episodepipes.core.column import Column, Needs


class Mapped(Column):
    """`token` names, in a cache, what is done to the steps."""

    def __init__(self, column: Column, token: Hashable) -> None:
        self._column, self._length_, self._key_ = column, len(column), (token, column._key_)
        self._stable_ = column._stable_

    def _needs_(self, start: int, stop: int) -> Needs:
        return self._column._needs_(start, stop)

    def _block_of_(self, step: int) -> range:
        return self._column._block_of_(step)
