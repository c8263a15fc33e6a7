"""The quality of a dataset, episode by episode."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from episodepipes.base.errors import DataError, Lines
from episodepipes.core.episode import Episode
from episodepipes.core.mappings import LazyColumns
from episodepipes.quality.findings import Finding


@dataclass(frozen=True)
class EpisodeQuality:
    """One episode's row. `idle` is the share of its steps in which the robot rests, or None if no key shows that.

    `lags` has, for each camera with a firm estimate, how many steps late its frames are. Early ones are negative.
    """

    id: str
    number: int
    steps: int
    idle: float | None
    lags: dict[str, int]
    findings: list[Finding]


@dataclass(frozen=True, eq=False, repr=False)
class Quality:
    """What `check_quality` gives. `quality[episode]` is that episode's row, found by its id.

    `lags` has the cameras' lags over the whole dataset, where they are firm. `notes` are facts that hold for all
    episodes, and so mark none.
    """

    episodes: list[EpisodeQuality]
    lags: dict[str, int]
    notes: list[str]

    def __getitem__(self, episode: Episode) -> EpisodeQuality:
        rows = self._by_id.get(episode.id, [])
        if len(rows) > 1:
            rows = [row for row in rows if row.number == episode.number]
        if len(rows) != 1:
            raise DataError(
                f'{episode.location}: the report has {len(rows)} rows for the id "{episode.id}". Use it on the pipe '
                "that check_quality was given, before any merge or cut."
            )
        return rows[0]

    def __iter__(self) -> Iterator[EpisodeQuality]:
        return iter(self.episodes)

    @cached_property
    def _by_id(self) -> dict[str, list[EpisodeQuality]]:
        rows: dict[str, list[EpisodeQuality]] = {}
        for row in self.episodes:
            rows.setdefault(row.id, []).append(row)
        return rows

    @property
    def findings(self) -> list[Finding]:
        return [finding for row in self.episodes for finding in row.findings]

    def is_sound(self, episode: Episode, allow: Collection[str] = ()) -> bool:
        """Whether an episode has no finding, other than of the kinds in `allow`. It is for `filter`."""
        return all(finding.kind in allow for finding in self[episode].findings)

    def undo_lag(self, episode: Episode) -> Episode:
        """Shift each camera that has a finding of lag, and trim the steps that then lack a frame. It is for `map`."""
        row = self[episode]
        lags = {found.key: row.lags[found.key] for found in row.findings if found.kind == "lag" and found.key}
        lags = {key: lag for key, lag in lags.items() if key in episode}
        if not lags:
            return episode
        first = max(0, -min(lags.values()))
        stop = max(len(episode) - max(0, *lags.values()), first)
        kept = episode[first:stop]
        shifted = {key: episode[first + lag : stop + lag] for key, lag in lags.items()}
        return replace(kept, columns=LazyColumns(kept.keys(), lambda key: shifted.get(key, kept)[key]))

    def summarize(self) -> list[str]:
        """The lines that follow the findings."""
        shares = [(row.idle, row.steps) for row in self.episodes if row.idle is not None]
        sound = sum(not row.findings for row in self.episodes)
        line = f"{sound:,} of {len(self.episodes):,} episodes are sound"
        if shares:
            line += f"; {sum(idle * steps for idle, steps in shares) / sum(steps for _, steps in shares):.0%} idle"
        lags = [f'"{key}" has a lag of {lag} over the whole dataset.' for key, lag in self.lags.items()]
        return [*self.notes, *lags, line]

    def __repr__(self) -> str:
        return Lines.of(*(finding.message for finding in self.findings), *self.summarize())
