"""The episodes of a file that holds many as one."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields

from episodepipes.base.errors import at_least, lists_of_names
from episodepipes.base.names import as_names
from episodepipes.chain.indexing import Divider
from episodepipes.core.episode import Episode
from episodepipes.core.table import EpisodeTable
from episodepipes.formats.common.known_format import write_recipe
from episodepipes.reshaping.cutting import CutRule, keep_fresh


@dataclass(eq=False)
class cut(Divider):
    """Cut each episode into those that lie end to end in it, each with an id of its own. It reads only what says where.

    Give one of these. Steps after the last end are an episode too.

    - `ends` names flags that are true on last steps; with several, any of them. With `merge_runs`, a flag that stays
      true for some steps ends the episode only at the last of them.
    - `starts` names flags that are true on first steps.
    - `by` names a column that changes between episodes, such as their number. If several episodes take turns row by
      row, each gets its own rows. A value that comes back in any other way is an error, unless `reused` says that it
      then stands for a new episode.
    - `indices` are the steps at which episodes start, `lasts` those with which they end, and `lengths` their lengths:
      numbers, or the key that has them.
    - `fresh` names keys with clocks of their own, or is True for all. It keeps the stretches where none is stale,
      and also cuts where the camera that the steps follow dropped out.

    `within` names a column, such as the environment's number, whose values tell apart logs with mixed rows. It may
    also be the number of logs whose rows take turns. Each log is cut on its own by `ends`, `starts`, `by` or `indices`;
    with none of them it is one episode.

    `final` names arrays in meta with one row more for each episode, as observations have with their final ones; they
    become columns. `each` names those with one row for each episode, which becomes its meta.

    >>> import episodepipes as ep
    >>> flat = ep.source([ep.Episode.from_arrays({"x": range(5), "done": [0, 1, 0, 0, 1]}, id="log")])
    >>> [(episode.id, episode["x"][:].tolist()) for episode in flat | ep.cut(ends="done")]
    [('log/0', [0, 1]), ('log/1', [2, 3, 4])]
    """

    _: KW_ONLY
    ends: str | Sequence[str] | None = None
    starts: str | None = None
    by: str | None = None
    indices: str | Sequence[int] | None = None
    lengths: str | Sequence[int] | None = None
    lasts: str | Sequence[int] | None = None
    fresh: bool | str | Sequence[str] = False
    within: str | int | None = None
    merge_runs: bool = False
    reused: bool = False
    final: Sequence[str] = ()
    each: Sequence[str] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        lists_of_names(final=self.final, each=self.each)
        rules = bool(self.fresh) + sum(
            rule is not None for rule in (self.ends, self.starts, self.by, self.indices, self.lasts, self.lengths)
        )
        if rules > 1 or (not rules and self.within is None):
            raise TypeError("cut needs just one of ends=, starts=, by=, indices=, lasts=, lengths= and fresh=.")
        if self.merge_runs and self.ends is None:
            raise TypeError("merge_runs has a meaning only with ends=.")
        if self.reused and self.by is None:
            raise TypeError("reused has a meaning only with by=.")
        if self.within is not None and (self.lasts is not None or self.lengths is not None or self.fresh):
            raise TypeError("within goes with ends=, starts=, by= or indices=, or stands alone.")
        if isinstance(self.within, int):
            at_least(1, within=self.within)

    def _recipe(self) -> str | None:
        return write_recipe(self) if type(self) is cut else None

    def _table(self, episode: Episode) -> EpisodeTable:
        if self.fresh:
            return keep_fresh(episode, list(episode) if self.fresh is True else as_names(self.fresh))
        return CutRule(**{field.name: getattr(self, field.name) for field in fields(CutRule)}).divide(episode)
