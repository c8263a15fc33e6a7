"""Where bytes are read."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from episodepipes.base.errors import at_least, one_of
from episodepipes.chain.bases import Executor, Map
from episodepipes.chain.collating import Collator
from episodepipes.chain.context import Context, Site
from episodepipes.chain.link import Place
from episodepipes.chain.traits import Traits
from episodepipes.chain.view import View
from episodepipes.core.episode import Episode, Segment
from episodepipes.core.field import Field
from episodepipes.core.windows import Windows
from episodepipes.reading.maker import Batch, BatchMaker, BatchOptions
from episodepipes.replay.source import note_ids
from episodepipes.tensors.values import import_torch


@dataclass(eq=False)
class collate(Map[Sequence[Segment | Episode], Batch]):
    """Read each list of segments, or of whole episodes, into a dict of `[B, T, ...]` tensors. Text stays a list.

    It reads only the keys and steps that are asked for, each once a batch. Batches are the same on any workers.

    - `fields` is a list of keys or `Field`s, or a mapping from output names to them; by default, every per-step key.
    - `mask` names the entry that is true on real steps, and `segment_id` the `[B, 2]` entry with each row's episode
      number and start. After a `mix`, `source` names the `[B]` entry with each row's pipe. None leaves any out.
      A step is not real if a field with no mask of its own is stale there.
    - `output="numpy"` gives arrays, text too, and imports no torch. `segment_id` then fits JAX's 32 bits: where the
      episodes' numbers do not, as among files of many episodes, a third column has their higher bits.
    - `time_first` gives `[T, B, ...]`, and `nested` turns "obs/image" into `batch["obs"]["image"]`.
    - `workers` counts the "threads" or "processes" of `executor`; 0 runs inline. With neither given, the pipe chooses.
      `executor` may also be any `concurrent.futures.Executor`, such as a Dask cluster's. `workers` alone means
      threads, and `executor` alone up to 8. A `map` beside it shares them, unless `prefetch` is between. Processes are
      forked on Linux unless you set "spawn", and seed the global generators from `torch.initial_seed()` and the job.
    - `cache_bytes` bounds the decoded blocks that are kept. Processes share three quarters, and split the rest.
    - Up to `max_errors` rows an epoch may fail on damaged data. They are masked, warned of and in `pipe.skipped`.

    >>> import episodepipes as ep
    >>> episodes = ep.source([ep.Episode.from_arrays({"x": [1, 2, 3]})])
    >>> batch = (episodes | ep.segment(2, pad="end") | ep.batch(2) | ep.collate(["x"])).peek()
    >>> {key: value.tolist() for key, value in batch.items()}
    {'x': [[1, 2], [3, 0]], 'mask': [[True, True], [True, False]], 'segment_id': [[0, 0], [0, 2]]}
    """

    fields: Sequence[str | Field] | Mapping[str, str | Field] | None = None
    _: KW_ONLY
    mask: str | None = "mask"
    segment_id: str | None = "segment_id"
    source: str | None = "source"
    time_first: bool = False
    nested: bool = False
    workers: int | None = None
    executor: Executor | None = None
    cache_bytes: int = 2 * 2**30
    max_errors: int = 0
    output: Literal["torch", "numpy"] = "torch"

    def __post_init__(self) -> None:
        at_least(0, cache_bytes=self.cache_bytes, max_errors=self.max_errors)
        one_of(("torch", "numpy"), output=self.output)
        if tensors := self.output == "torch":
            import_torch()
        options = BatchOptions(
            self.mask,
            self.segment_id,
            self.source,
            self.time_first,
            self.nested,
            self.cache_bytes,
            self.max_errors,
            tensors,
        )
        self._collator = Collator(BatchMaker(self.fields, options))

    def apply(self, item: Sequence[Segment | Episode] | Windows, context: Context) -> Batch:
        return self._collator.make_one(item, Site.of(context), self.workers == 0)

    def _traits_(self, upstream: Traits) -> Traits:
        return self._collator.check_traits(upstream, super()._traits_(upstream))

    def _open_(self, place: Place, start: int) -> View:
        batches = self._collator.open(self, place, start, takes_windows=type(self).apply is collate.apply)
        if (live := place.link.incoming.live) is not None and self.segment_id is not None:
            return note_ids(live.ring, batches, place, self.segment_id)
        return batches
