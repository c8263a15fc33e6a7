"""The caches as one batch sees them. Every column that is read while it is made goes through them."""

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial

from episodepipes.base.meter import MISSES
from episodepipes.base.per_process import PerProcess
from episodepipes.base.session import count
from episodepipes.core.arrays import Array, Ints
from episodepipes.core.blocks.cache import Cache, MemoryCache, copy_if_held
from episodepipes.core.blocks.shared import SharedCache

_MOST_COMPUTED = 16 * 2**20  # bytes, so that going through a long episode in parts still bounds memory


@dataclass(eq=False)
class BatchCache:
    """Chooses the backing for each block, and notes what the batch had to decode."""

    memory: MemoryCache
    shared: SharedCache | None = None
    """In a worker process: where blocks go instead."""
    scattered: bool = True
    """Whether windows come from anywhere, so that the steps beside one are not wanted soon."""
    turn: Hashable = None
    """The same throughout one pass over the data."""
    decoded: list[Hashable] = field(default_factory=list)
    """The keys of the blocks that were costly to make."""
    passed: set[Hashable] = field(default_factory=set)
    """The keys of the pages of frames of which only the wanted rows were decoded."""
    latest_key: Hashable = None
    latest: Array | None = None
    """The block that was made last. It is held whatever the cache's size, so that a batch decodes no block twice."""
    computed: dict[Hashable, Array] = field(default_factory=dict)
    """What functions of single steps gave for this batch, since several keys may be made from one of them."""
    computed_bytes: int = 0
    keeps_frames: bool = True

    def backing(self, like: Array, length: int) -> Cache[Hashable]:
        """The cache for a block of `length` rows like these."""
        if self.shared is None or not (like.dtype.kind in "biufc" or (like.dtype == object and like.ndim == 1)):
            return self.memory
        return self.shared if 0 < length * like[:1].nbytes <= self.shared.capacity // 2 else self.memory

    def find(self, key: Hashable) -> Array | None:
        """A block that this process holds, which must not be changed."""
        return self.latest if key == self.latest_key else self.memory.find(key)

    def get(self, key: Hashable, rows: Ints, out: Array, backing: Cache[Hashable]) -> bool:
        """`backing.get`, but this process's own blocks are tried first."""
        return copy_if_held(self.find(key), rows, out) or (backing is not self.memory and backing.get(key, rows, out))

    def note_decoded(self, key: Hashable, block: Array, cheap_below: float) -> None:
        count(MISSES)
        if block.nbytes > cheap_below:
            self.decoded.append(key)

    def hold(self, key: Hashable, block: Array) -> None:
        """Make a block the `latest`."""
        self.latest_key, self.latest = key, block

    def get_whole(self, key: Hashable, length: int, make: Callable[[], Array], cheap_below: float) -> Array:
        """A block whose layout only making it shows. It goes into this process's memory, and must not be changed."""
        with self.memory.claim(key, wait=True):
            if (block := self.find(key)) is None or len(block) < length:
                self.memory.put(key, block := make())
                self.note_decoded(key, block, cheap_below)
                self.hold(key, block)
        return block

    def get_steps(self, key: Hashable, make: Callable[[], Array]) -> Array:
        """Some steps, which are made once for this batch as far as there is room. They must not be changed."""
        if (steps := self.computed.get(key)) is None:
            steps = make()
            if self.computed_bytes + steps.nbytes <= _MOST_COMPUTED:
                self.computed[key] = steps.copy()  # a function may reuse its output
                self.computed_bytes += steps.nbytes
        return steps

    def __enter__(self) -> None:
        """Serve every column that this thread reads meanwhile."""
        self._outer = _active.set(self)

    def __exit__(self, *_: object) -> None:
        _active.reset(self._outer)


_active: ContextVar[BatchCache | None] = ContextVar("cache", default=None)
_outside = PerProcess(partial(MemoryCache, 256 * 2**20))  # serves the columns that a user indexes outside any batch


def current_cache() -> BatchCache:
    return _active.get() or BatchCache(_outside.get())
