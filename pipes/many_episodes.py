"""What the readers of many episodes an item have in common."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from episodepipes.core.bases import Expand, Index, number_of, summary
from episodepipes.core.episode import Episode, Several
from episodepipes.core.link import Place
from episodepipes.core.stage import A
from episodepipes.storage.file import File, Location, place_of
from episodepipes.storage.remote.store import Store


class ManyEpisodes(Expand[A, Episode]):
    """Episode k of item f has the number f * 2**32 + k, where k is the episode's own number if it has one."""

    @abstractmethod
    def _within(self, item: A) -> list[Episode]: ...

    def count(self, item: A) -> int:
        return len(self._within(item))

    def pick(self, item: A, k: int) -> Episode:
        return self._within(item)[k]

    def _index_(self, items: list[Any]) -> Index:
        index = super()._index_(items)
        episodes = [episode for item in items for episode in self._within(item)]
        return index._replace(mark=f"{self._name_} of {summary(episodes, index.bounds)}")

    def _part_(self, item: Any, position: int, k: int, place: Place) -> Episode:
        episode = self.pick(item, k)
        number = number_of(item, place.link.stages[0]._paths_, position) * 2**32
        number += k if episode.number < 0 else episode.number
        return episode if number == episode.number else replace(episode, number=number)


class OneByOne(ManyEpisodes[Several]):
    _name_ = "episodes"
    _helper_ = True

    def _within(self, item: Several) -> list[Episode]:
        return item.episodes


@dataclass(eq=False, kw_only=True)
class FolderReader(ManyEpisodes[File | Location]):
    """Opens each dataset once. An item is its folder, or the file `_marker` within that."""

    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)

    _marker = ""

    def __post_init__(self) -> None:
        self._opened: dict[File | Location, list[Episode]] = {}

    @abstractmethod
    def _episodes(self, item: File | Location) -> list[Episode]: ...

    def _within(self, item: File | Location) -> list[Episode]:
        if item not in self._opened:
            self._opened[item] = self._episodes(item)
        return self._opened[item]

    def _root(self, item: File | Location) -> tuple[Store | None, str, str]:
        """The store, the folder in it, and what the ids of its episodes start with."""
        store, path = place_of(item, self.storage_options)
        listed = item.id if isinstance(item, File) and item.id.endswith(f"/{self._marker}") else ""
        return store, path.removesuffix(f"/{self._marker}"), listed.removesuffix(f"/{self._marker}")
