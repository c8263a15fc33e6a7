"""One episode from two files."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Literal, get_args

from episodepipes.base.errors import one_of
from episodepipes.chain.indexing import EpisodeOpener
from episodepipes.chain.stage import Stage
from episodepipes.core.clocks import Way
from episodepipes.core.episode import Episode, expect_episode
from episodepipes.reshaping.partners import Alignment, Partners
from episodepipes.storage.file import File, Location


@dataclass(eq=False)
class join(EpisodeOpener):
    """Add to each episode the keys that `reader` finds in its partner file. One with no partner is an error.

    `path` is another suffix (".csv"), or a path from the episode's folder in which `{stem}` is its name without the
    suffix. It may also be a function from the episode to such a path, an absolute one, a URL or a `File`.

    - `align="exact"` needs equal lengths. "start" and "end" line those ends up and cut the longer one; with
      `shorten=False` only the partner may be cut. Cutting more than the share `max_cut` of either is an error,
      since their rates are then likely to differ.
    - A trimmed episode, or a piece of one, gets the rows that it would have got before it was trimmed. Pass
      `as_trimmed=True` if the partner holds only the steps that are left.
    - "latest", "nearest" and "linear" go by time, and `on` names the episode's key of times and the partner's. A step
      with no fresh row is masked, as in a recording. With a `tolerance`, one with no row that near is an error.
    - Up to `max_errors` episodes that cannot be joined are skipped. `storage_options` serves URLs.

    >>> import numpy as np, episodepipes as ep
    >>> np.savez(folder / "0.npz", image=np.arange(5))
    >>> _ = (folder / "0.csv").write_text("reward\\n1\\n2\\n3\\n")
    >>> images = ep.list_files(folder, "*.npz") | ep.read_npz()
    >>> episode = (images | ep.join(".csv", ep.read_table(), align="end")).peek()
    >>> episode["image"][:], episode["reward"][:]
    (array([2, 3, 4]), array([1., 2., 3.]))
    """

    path: str | Callable[[Episode], File | Location]
    reader: Stage[File, Episode]
    _: KW_ONLY
    align: Literal["exact", "start", "end"] | Way = "exact"
    shorten: bool = True
    on: tuple[str, str] | None = None
    tolerance: float | None = None
    max_cut: float = 0.4
    as_trimmed: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of(("exact", "start", "end", *get_args(Way)), align=self.align)
        if not isinstance(self.reader, Stage):
            raise TypeError(f"join needs a reader such as read_table(), not {self.reader!r}.")
        if self.align not in get_args(Way):
            if self.on is not None or self.tolerance is not None:
                raise ValueError('on and tolerance only have a meaning with align="latest", "nearest" or "linear".')
        elif isinstance(self.on, str) or len(self.on or ()) != 2 or not (self.tolerance or 0) >= 0:
            raise ValueError(f'align="{self.align}" needs on=(key, partner\'s key). A tolerance is 0 or more.')
        if not 0 <= self.max_cut <= 1:
            raise ValueError(f"max_cut is a share from 0 to 1, not {self.max_cut}.")
        self._alignment = Alignment(self.align, self.shorten, self.on, self.tolerance, self.max_cut, self.as_trimmed)
        self._partners = Partners(self.path, self.reader, self.storage_options)

    def _episode(self, item: Episode) -> Episode:
        episode = expect_episode(item, self)
        return self._alignment.join(episode, expect_episode(self._partners.open(episode), self))
