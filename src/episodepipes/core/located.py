"""A buffer's kind of column."""

from abc import abstractmethod

from episodepipes.core.arrays import Array, Ints
from episodepipes.core.column import Column


class Located(Column):
    """A column whose steps are scattered over an array in memory."""

    @abstractmethod
    def locate(self, steps: Ints) -> tuple[Array, Ints]:
        """The array, and each step's row in it; or a further axis of rows, which together make the step."""
