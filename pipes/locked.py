"""Working on a file while holding its lock."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from episodepipes.base.errors import at_least
from episodepipes.chain.bases import Executor, Map
from episodepipes.chain.context import Context
from episodepipes.chain.locking import Busy, BusyLast, LockedWork
from episodepipes.chain.pipe import Pipe
from episodepipes.chain.report import Outcome
from episodepipes.chain.stage import Stage
from episodepipes.pipes.write_npz import write_npz
from episodepipes.storage.file import File, Location


@dataclass(eq=False)
class locked(Map[File | Location, Outcome]):
    """Run `stage` on each file while holding the lock `<file>.lck`, and give its `status`, `file` and `error`.

    The file is opened inside the lock, so the stage sees what the last holder wrote. `workers` files are in hand at
    once, so that reading, computing and writing overlap.

    - A file whose lock is taken comes after all others, and then waits for the holder. It is "busy" if it has waited
      `wait` seconds, or if the holder is this very process.
    - A file on which the stage raises is "failed", and the rest go on. If more than `max_errors` fail, `run()` ends
      with a `JobError`.

    S3 has no locks. There `<file>.lck` only spares others the work, and the second try goes ahead despite it;
    `write_npz` replaces only the version that it read, and a file on which it loses that race is done anew.

    >>> import numpy as np, episodepipes as ep
    >>> np.savez(folder / "0.npz", reward=np.ones(3))
    >>> add = ep.read_npz() | ep.derive("total", np.cumsum, "reward", overwrite=False) | ep.write_npz()
    >>> job = ep.list_files(folder, "*.npz") | ep.locked(add)
    >>> print(job.run(), job.run(), sep="\\n")
    1 written, 0 skipped, 0 busy, 0 failed
    0 written, 1 skipped, 0 busy, 0 failed
    """

    stage: Stage[File, Any]
    _: KW_ONLY
    workers: int | None = 3
    executor: Executor = "threads"
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
    max_errors: int = 0
    wait: float = math.inf

    def __post_init__(self) -> None:
        if not isinstance(self.stage, Stage):
            raise TypeError(f"locked takes a stage, such as read_npz() | ... | write_npz(), not {self.stage!r}.")
        at_least(0, max_errors=self.max_errors)
        if not self.wait >= 0:
            raise ValueError(f"wait is 0 or more seconds, not {self.wait}.")
        self.workers = 0 if (self.workers, self.executor) == (1, "threads") else self.workers  # one needs no thread
        self._work = LockedWork(self.stage, self.storage_options, self.wait, write_npz)

    def __ror__(self, pipe: Pipe[File | Location]) -> Pipe[Outcome]:
        return super().__ror__(pipe) | BusyLast(self.max_errors, self._work.attempt)

    def apply(self, item: File | Location, context: Context) -> Outcome:
        outcome = self._work.attempt(item, context)
        return Busy(item, context) if outcome.status == "busy" else outcome  # type: ignore[return-value]  # for BusyLast
