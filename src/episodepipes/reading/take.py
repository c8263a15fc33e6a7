"""The first route through `gather`: every cell is taken from one array, in one call of NumPy's."""

from functools import partial

from episodepipes.base.memory import SMALLEST
from episodepipes.base.session import Session
from episodepipes.base.thread_pool import ThreadPool
from episodepipes.core.arrays import Array, Ints, Layout
from episodepipes.core.column import blank
from episodepipes.reading.key import Request
from episodepipes.reading.plan import Cells
from episodepipes.tensors.ranks import default_workers

_PIECE = 2 * 2**20  # bytes that a thread copies in one turn
_A_THREAD = 4 * 2**20  # bytes that are worth waking one
_MOST_THREADS = 4


def take_cells(
    source: Array, places: Ints, cells: Cells, layout: Layout, request: Request, live: bool = False
) -> Array:
    """Fill each cell with its place in `source`. With a further axis, several places together make a step.

    A `live` pipe reads no batch ahead, so its large copies are shared out among threads.
    """
    if places.size * source.strides[0] < SMALLEST:
        out = source.take(places, 0)
        if places.ndim > cells.rows.ndim:
            out = out.reshape(cells.rows.shape + layout.shape)
    else:
        out = request.allocate(cells.rows.shape, layout)
        line = out.reshape(places.size, *source.shape[1:])
        if live and out.nbytes >= 2 * _A_THREAD:
            with Session.current() as session:
                _take_on_threads(source, places.ravel(), line, session)
        else:
            source.take(places.ravel(), 0, line, "clip")
    pad(out, cells)
    return out


def _take_on_threads(source: Array, places: Ints, out: Array, session: Session) -> None:
    length, threads = max(_PIECE // out[:1].nbytes, 1), min(default_workers(), _MOST_THREADS)
    firsts = iter(range(0, len(places), length))  # each thread takes the next

    def copy_pieces() -> None:
        for first in firsts:
            source.take(places[first : first + length], 0, out[first : first + length], "clip")

    helping = []
    for _ in range(min(threads, out.nbytes // _A_THREAD) - 1):
        helpers = session.keep("copiers", partial(ThreadPool, threads - 1, "episodepipes-copy"))
        helping.append(helpers.submit(copy_pieces))
    copy_pieces()
    for helper in helping:
        helper.result()


def pad(out: Array, cells: Cells) -> None:
    """Blank the cells that no row fills."""
    if cells.real is not None:
        out[cells.rows == 0] = blank(out.dtype)
