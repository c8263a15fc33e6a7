"""The tables of texts, and the indices into them: each step's task, GR00T's annotations, subtasks and labels."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from typing import Any, TypeGuard

import numpy as np

from episodepipes.extending import DataError, Episode, Ints, StepReader
from episodepipes.formats.lerobot.modality import is_annotation
from episodepipes.formats.lerobot.writing.features import NewFeature, choose_stand_ins


@dataclass(frozen=True)
class RepeatedIndices:
    """An episode's indices as runs of equal ones, since all episodes' are held until they are written."""

    values: list[int]
    counts: list[int]

    def expand(self) -> Ints:
        return np.repeat(np.array(self.values, np.int64), self.counts)


class TextTable:
    """Numbers texts from 0 in the order in which they come, as LeRobot looks them up by place."""

    def __init__(self, sources: Iterable[Mapping[int, str]] = ()) -> None:
        self._numbers: dict[str, int] = {}
        for source in sources:
            for index in sorted(source):
                self.number(source[index])

    def number(self, text: str) -> int:
        return self._numbers.setdefault(text, len(self._numbers))

    @property
    def texts(self) -> dict[int, str]:
        return dict(enumerate(self._numbers))


class DatasetTexts:
    """The new dataset's texts, to which each episode is added in turn.

    `task` is a key, or else the text itself. GR00T's `modality` may say which features index the table of tasks.
    """

    def __init__(
        self,
        episodes: Sequence[Episode],
        features: Mapping[str, NewFeature],
        modality: Mapping[str, Any],
        task: str | None,
    ) -> None:
        keys = {name: feature.key for name, feature in features.items() if feature.is_index}
        annotations = [name for name in keys if is_annotation(name, modality)]
        self._keys, self._task = keys, task
        self._task_keys = [feature.key for feature in features.values() if feature.meaning.role == "task"]
        self._sources = {name: _find_tables(episodes, key) for name, key in keys.items()}
        self.tasks = TextTable(table for name in keys if name in annotations for table in self._sources[name])
        self._renumbered = {name: self.tasks for name in keys if name in annotations}
        for name, tables in self._sources.items():
            if name not in annotations and len(tables) > 1:
                self._renumbered[name] = TextTable(tables)
        self.indices: dict[str, list[RepeatedIndices]] = {name: [] for name in ("task_index", *self._renumbered)}
        """For each column that is numbered anew, each episode's values."""
        self.listed: list[list[str]] = []
        """Each episode's "tasks"."""

    def add(self, episode: Episode) -> None:
        runs = [(text, len(list(run))) for text, run in groupby(_read_tasks(episode, self._task, self._task_keys))]
        numbers = [self.tasks.number(text) for text, _ in runs]
        self.indices["task_index"].append(RepeatedIndices(numbers, [count for _, count in runs]))
        self.listed.append(_list_tasks(episode, [text for text, _ in runs]))
        for text in self.listed[-1]:
            self.tasks.number(text)
        for name, table in self._renumbered.items():
            self.indices[name].append(_renumber(episode, self._keys[name], table))

    def replaces_list(self, episode: Episode) -> bool:
        """Whether the meta "tasks" of the episode that was added last is the list that LeRobot's column holds anew."""
        own = episode.meta.get("tasks")
        return is_list_of_texts(own) and (own == self.listed[-1] or bool(episode.schema.tasks))

    def own_tables(self) -> dict[str, Mapping[int, str]]:
        """The texts of each column that does not index the tasks."""
        tables: dict[str, Mapping[int, str]] = {}
        for name, sources in self._sources.items():
            if name not in self._renumbered:
                tables[name] = sources[0]
            elif self._renumbered[name] is not self.tasks:
                tables[name] = self._renumbered[name].texts
        return tables


def _find_tables(episodes: Sequence[Episode], key: str) -> list[Mapping[int, str]]:
    """The distinct tables that a key indexes."""
    tables: list[Mapping[int, str]] = []
    for episode in episodes:
        if (texts := episode.schema[key].texts) is None:
            raise DataError(
                f'{episode.location}: has no texts for "{key}", as others have; add declare("{key}", texts=...).'
            )
        if texts not in tables:
            tables.append(texts)
    return tables


def _renumber(episode: Episode, key: str, table: TextTable) -> RepeatedIndices:
    """An index that has no text, such as -1 for none, stays as it is, unless it would gain one."""
    texts, values, counts = episode.schema[key].texts or {}, [], []
    for index, run in groupby(episode[key][:].ravel().tolist()):
        if index not in texts and index in (new := table.texts) and any(new.get(at) != texts[at] for at in texts):
            raise DataError(
                f'{episode.location}: "{key}" holds {index}, which has no text and would get "{new[index]}"; '
                f'add declare("{key}", texts=...), or leave the key out with select().'
            )
        values.append(table.number(texts[index]) if index in texts else index)
        counts.append(len(list(run)))
    return RepeatedIndices(values, counts)


def holds_the_task(episodes: Sequence[Episode], task: str | None, reader: StepReader) -> bool:
    """Whether any key or meta "task" is the task that is written, or the one that a given text replaces."""
    for episode in dict.fromkeys(choose_stand_ins(episodes, "task")):
        if "task" in episode or "task" in episode.meta:
            names_another_key = task != "task" and (task in episode or task in episode.meta)
            with reader.episode():
                if names_another_key or episode.meaning("task").kind != "text":
                    return False
    return True


def _read_tasks(episode: Episode, task: str | None, task_keys: Sequence[str]) -> list[str]:
    """Each step's task. `task` is a key or the text itself. Without it, `task_keys` and the meta are tried."""
    if task is not None and task not in episode and task not in episode.meta:
        return [task] * len(episode)
    of_meta = (key for key in episode.meta if episode.meaning(key).role == "task")
    candidates = chain(["task"], task_keys, of_meta) if task is None else [task]
    for key in candidates:
        if key in episode or key in episode.meta:
            values = episode[key][: len(episode)].tolist() if key in episode else [episode.meta[key]] * len(episode)
            texts = [_as_text(value, episode.schema[key].texts or {}) for value in values]
            if None not in texts:
                return texts  # type: ignore[return-value]
    raise DataError(
        f"{episode.location}: has no text that says its task; pass task=, as a text or as the key with one."
    )


def _as_text(value: Any, texts: Mapping[int, str]) -> str | None:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, int | np.integer):
        return texts.get(int(value))
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return str(value) if isinstance(value, str) else None


def _list_tasks(episode: Episode, of_steps: list[str]) -> list[str]:
    """An episode's own list may hold more than its steps do, such as other wordings. It stays while it is true."""
    own = episode.meta.get("tasks")
    if is_list_of_texts(own) and not episode.first_step and set(of_steps) <= set(own):
        return list(own)
    return list(dict.fromkeys(of_steps))


def is_list_of_texts(value: Any) -> TypeGuard[list[str]]:
    return isinstance(value, list) and all(isinstance(text, str) for text in value)
