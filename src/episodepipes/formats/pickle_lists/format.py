"""Pickled lists of episodes: on their own, from `torch.save`, or as an array of objects in an npy or npz."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

from episodepipes.extending import DataError, Episode, File, flattened, lists_of_names, natural, one_of, quoted
from episodepipes.formats.common import npy, pickles
from episodepipes.formats.common.episode_names import find_episode_names
from episodepipes.formats.common.errors import check_claim, naming
from episodepipes.formats.common.known_format import Arrangement, Found
from episodepipes.formats.common.named_arrays import NamedArrays, keys_in_groups, length_key
from episodepipes.formats.common.stored import Stored, in_memory
from episodepipes.formats.common.whole import content
from episodepipes.formats.flat.dividing import arrange_arrays
from episodepipes.formats.folder.names import tell_kind
from episodepipes.formats.npz.arrays import NpzArray, read_arrays
from episodepipes.formats.pickle_lists.items import tell_items
from episodepipes.formats.tar.members import NpyFile
from episodepipes.formats.torch import torch_pickle
from episodepipes.formats.torch.entries import stored_tensor, with_values
from episodepipes.formats.usual_names import ACTIONS

_Store = Callable[[str, Any], Stored]
_LACKING = object()
"""Stands for the values of a key that only some of an episode's steps have."""


@dataclass(eq=False)
class EpisodeLists(NamedArrays):
    _: KW_ONLY
    items: Literal["episodes", "steps"] | None = None
    fields: Sequence[str] | None = None

    layout, title, sign, reader = "pickle", "pickles", "*.pkl", "read_pickle"
    suffixes = (".pkl", ".pickle")  # an npz or a torch file that holds a list is handed over by its own format
    many = incidental = indexed = True
    saves_work = False

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of((None, "episodes", "steps"), items=self.items)
        lists_of_names(fields=self.fields)

    def arrange(self, found: Found) -> Arrangement:
        return arrange_arrays(self, found)

    def arrays(self, file: File) -> Mapping[str, Stored]:
        episodes = self._episodes(file)
        return episodes[0] if len(episodes) == 1 else {}

    def open(self, file: File) -> list[Episode]:
        return [
            self._make_episode(
                f"{file}, episode {number}", arrays, usual=length_key(k for k in arrays if arrays[k].rows)
            )
            for number, arrays in enumerate(self._episodes(file))
        ]

    def _episodes(self, file: File) -> list[dict[str, Stored]]:
        value, store = self._load(file)
        with naming(file):
            found = [dict(flattened(episode)) for episode in self._list_episodes(value, store)]
        chosen = [{key: episode[key] for key in self._choose_keys(file, list(episode))} for episode in found]
        if lacking := {key: None for episode in chosen for key, values in episode.items() if values is _LACKING}:
            raise DataError(
                f"{file}: only some of an episode's steps have {quoted(lacking)}; pass the others as keys=."
            )
        return [{key: store(key, values) for key, values in episode.items()} for episode in chosen]

    def _list_episodes(self, value: Any, store: _Store) -> list[Mapping[str, Any]]:
        """Each episode, as a dict of all its steps."""
        if isinstance(value, np.ndarray) and value.dtype.hasobject:
            value = value.tolist()
        if isinstance(value, Mapping):
            if (key := _find_inner_list(value)) is not None:
                keys, episodes = [key], self._list_episodes(value[key], store)
            elif keys := _find_episode_keys(value):
                entries = [value[key] for key in keys]
                named = not str(keys[0]).isdecimal() and all(isinstance(entry, Mapping) for entry in entries)
                episodes = entries if named else self._list_episodes(entries, store)
            else:
                return [value]
            notes = {name: value[name] for name in sorted(value.keys() - set(keys), key=list(value).index)}
            return [{**notes, **episode} for episode in episodes]
        if not isinstance(value, list | tuple):
            raise DataError(
                f"it holds a {type(value).__name__}, where a list of episodes or a dict of arrays is needed"
            )
        items = list(map(self._name_parts, value))
        if items and all(isinstance(item, Mapping) for item in items):
            kind = self.items or tell_items(
                items, lambda values: store("", values).column(per_step=True)[:], bool(self.length_from or self.meta)
            )
            return [_transpose(items)] if kind == "steps" else items
        return [item if isinstance(item, Mapping) else _transpose(list(map(self._name_step, item))) for item in items]

    def _name_parts(self, item: Any) -> Any:
        """An item of the outer list as a dict, unless it is a list of steps."""
        if isinstance(item, list | tuple):
            of_dicts = all(isinstance(step, Mapping) for step in item)
            of_tuples = isinstance(item, list) and all(isinstance(step, tuple) for step in item)
            of_fields = all(isinstance(step, list | tuple) and len(step) == len(self.fields or ()) for step in item)
            if of_dicts or of_tuples or of_fields:
                return item
        return self._name_step(item)

    def _name_step(self, step: Any) -> Mapping[str, Any]:
        if isinstance(step, Mapping):
            return step
        if not isinstance(step, list | tuple):
            raise DataError(
                f"its list holds a {type(step).__name__}; an episode is a dict of arrays, or a list of steps"
            )
        if self.fields is None or len(self.fields) != len(step):
            raise DataError(
                f"its list holds a {type(step).__name__} whose {len(step)} parts have no names; "
                f"pass {suggest_names('fields', step)}"
            )
        return dict(zip(self.fields, step, strict=True))

    def _load(self, file: File) -> tuple[Any, _Store]:
        if file.name.lower().endswith((".pt", ".pth")):
            return self._load_torch(file)
        if file.name.lower().endswith(".npz"):
            if groups := _group_arrays(arrays := read_arrays(file, list, self.max_bytes, False)):
                return groups, lambda _, array: array
            if (array := _only_objects(arrays)) is None:
                raise DataError(f"{file}: holds no list of episodes, as one array of objects; use read_npz().")
            return array.values().tolist(), lambda _, value: in_memory(value)
        is_npy = file.name.lower().endswith(".npy")
        if is_npy and not (plain := NpyFile(file, self.max_bytes)).is_nested:
            return {"value": plain}, lambda _, array: array
        with naming(file):
            check_claim(file.size, self.max_bytes)
            value = (npy.loads if is_npy else pickles.loads)(content(file))
            if isinstance(value, np.ndarray) and value.dtype.names:
                value = {name: value[name] for name in value.dtype.names}
            return value, lambda _, value: in_memory(value)

    def _load_torch(self, file: File) -> tuple[Any, _Store]:
        """Load a torch file, whose tensors stay in the file unless they are within a list."""
        value, members = torch_pickle.load(file, self.max_bytes)

        def store(key: str, value: Any) -> Stored:
            if isinstance(value, torch_pickle.Tensor):
                return stored_tensor(file, key, value, members, verify=False)
            with naming(file), file.open() as stream:
                return in_memory(with_values(value, stream, members, self.max_bytes))

        return value, store


class Npy(EpisodeLists):
    """What `np.save` wrote: steps, episodes or a dict of arrays, or one array, which is the key "value"."""

    layout, title, sign = "npy", "npy", "*.npy"
    suffixes = (".npy",)  # type: ignore[assignment]

    def accounts_for(self, own: Sequence[File], layout: str, others: Sequence[File]) -> bool:
        """A few arrays beside many tables are those tables' statistics."""
        are_notes = len(own) > max(len(others), 2) or all(tell_kind(file.name) == "note" for file in others[:3])
        return are_notes and super().accounts_for(own, layout, others)


def holds_list(file: File) -> bool:
    """Whether an npz or a torch file holds a list, as opposed to named arrays."""
    if not file.name.lower().endswith(".npz"):
        with file.headers_kept():
            value = torch_pickle.load(file, 2**62)[0]
        if isinstance(value, Mapping):
            return _find_inner_list(value) is not None or bool(_find_episode_keys(value))
        return isinstance(value, list | tuple)
    with file.headers_kept():
        arrays = read_arrays(file, _choose_telling_keys, 2**62, False)
    if (array := _only_objects(arrays)) is not None:
        return _starts_with_steps(array.values().tolist())
    return len(arrays) > 2 and bool(_group_arrays(arrays))


def _choose_telling_keys(keys: list[str]) -> list[str]:
    """Two keys show whether an npz has just one. More headers are read only if groups are named like episodes."""
    return keys if find_episode_names(key.partition("/")[0] for key in keys) else keys[:2]


def _starts_with_steps(value: Any) -> bool:
    """Whether a list starts with a step or an episode. `read_npz` gives any other objects as they are."""
    first = value[0] if isinstance(value, list) and value else None
    if isinstance(first, list | tuple) and first:
        ends_in_flag = len(first) > 2 and isinstance(first[-1], bool | np.bool_)
        return ends_in_flag or isinstance(first[0], Mapping) or _starts_with_steps([first[0]])
    return isinstance(first, Mapping) and length_key(map(str, first)) is not None


def _find_inner_list(entries: Mapping[Any, Any]) -> Any:
    """The key of a dict's one list of steps or episodes, as in `{"transitions": [...], "seed": 1}`."""
    lists = [
        key for key, value in entries.items() if isinstance(value, list) and value and isinstance(value[0], Mapping)
    ]
    if len(lists) != 1 or length_key(map(str, entries)) is not None:
        return None
    return lists[0] if keys_in_groups(ACTIONS, list(map(str, entries[lists[0]][0]))) else None


def _find_episode_keys(entries: Mapping[Any, Any]) -> list[Any]:
    """The keys of a dict's episodes, in order, as in `{"demo_0": {...}, "demo_1": {...}}`."""
    by_name = {str(key): key for key in entries}
    keys = [by_name[name] for name in sorted(find_episode_names(by_name), key=natural)]
    for key in keys:
        entry = entries[key]
        first = entry[0] if isinstance(entry, list) and entry else entry
        if not isinstance(first, Mapping) or (str(key).isdecimal() and length_key(map(str, first)) is None):
            return []
    return keys


def _group_arrays(arrays: Mapping[str, NpzArray]) -> dict[str, Any] | None:
    """An npz's arrays as a dict with a dict for each episode, if they are named like "demo_0/action"."""
    names = {name for name in find_episode_names(key.partition("/")[0] for key in arrays) if not name.isdecimal()}
    groups: dict[str, Any] = {}
    for key, array in arrays.items():
        name, _, rest = key.partition("/")
        if name in names and rest:
            groups.setdefault(name, {})[rest] = array
        else:
            groups[key] = array
    return groups if _find_episode_keys(groups) else None


def suggest_names(argument: str, step: Sequence[Any]) -> str:
    """The argument that names the parts of a step, as a message shows it."""
    usual = ["observation", "action", "reward", "next_observation", "done"]
    if len(step) == len(usual):
        return f"{argument}=[{quoted(usual)}], or whichever they are"
    return f'their names in order, as in {argument}=["observation", "action", ...]'


def _only_objects(arrays: Mapping[str, NpzArray]) -> NpzArray | None:
    """The npz's array, if it has just one, and that is of objects."""
    first, *others = arrays.values()
    return first if first.header.dtype.hasobject and not others else None


def _transpose(steps: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Each key's values over the steps. What `infos` holds at only some steps is None at the others."""
    rows = [dict(flattened(step)) for step in steps]
    keys = list(dict.fromkeys(key for row in rows for key in row))
    infos = keys_in_groups(("info", "infos"), keys)
    return {
        key: [row.get(key) for row in rows] if key in infos or all(key in row for row in rows) else _LACKING
        for key in keys
    }
