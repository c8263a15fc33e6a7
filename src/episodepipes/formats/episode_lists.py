"""Pickled lists of episodes: on their own, from `torch.save`, or as an array of objects in an npz."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from episodepipes.extending import DataError, Episode, File, flattened, quoted
from episodepipes.formats import pickles, torch_pickle
from episodepipes.formats.named_arrays import NamedArrays, length_key
from episodepipes.formats.npz import NpzArray, read_arrays
from episodepipes.formats.stored import Stored, check_claim, in_memory
from episodepipes.formats.torch_file import stored_tensor, with_values
from episodepipes.formats.whole import content, parsing

_Store = Callable[[str, Any], Stored]


@dataclass(eq=False)
class EpisodeLists(NamedArrays):
    suffixes = (".pkl", ".pickle", ".pt", ".pth", ".npz")
    many = True

    def arrays(self, file: File) -> Mapping[str, Stored]:
        episodes = self._episodes(file)
        return episodes[0] if len(episodes) == 1 else {}

    def open(self, file: File) -> list[Episode]:
        return [
            self._sorted(f"{file}, episode {number}", arrays, usual=length_key(k for k in arrays if arrays[k].rows))
            for number, arrays in enumerate(self._episodes(file))
        ]

    def _episodes(self, file: File) -> list[dict[str, Stored]]:
        value, store = self._loaded(file)
        with parsing(file):
            found = [dict(flattened(episode)) for episode in _listed(value)]
        return [{key: store(key, one[key]) for key in self._chosen(file, list(one))} for one in found]

    def _loaded(self, file: File) -> tuple[Any, _Store]:
        if file.name.lower().endswith((".pt", ".pth")):
            return self._from_torch(file)
        if file.name.lower().endswith(".npz"):
            if (array := _only_objects(file, self.max_bytes)) is None:
                raise DataError(f"{file}: holds no list of episodes, as one array of objects; use read_npz().")
            return array.values().tolist(), lambda _, value: in_memory(value)
        with parsing(file):
            check_claim(file.size, self.max_bytes)
            return pickles.loads(content(file)), lambda _, value: in_memory(value)

    def _from_torch(self, file: File) -> tuple[Any, _Store]:
        """Tensors stay in the file, unless they are within a list."""
        value, members = torch_pickle.load(file, self.max_bytes)

        def store(key: str, value: Any) -> Stored:
            if isinstance(value, torch_pickle.Tensor):
                return stored_tensor(file, key, value, members, verify=False)
            with parsing(file), file.open() as stream:
                return in_memory(with_values(value, stream, members, self.max_bytes))

        return value, store


def holds_list(file: File) -> bool:
    """For an npz or a torch file: whether it holds a list, as opposed to named arrays."""
    if not file.name.lower().endswith(".npz"):
        with file.headers_kept():
            return isinstance(torch_pickle.load(file, 2**62)[0], list | tuple)
    with file.headers_kept():
        array = _only_objects(file, 2**62)
    return array is not None and _of_episodes(array.values().tolist())


def _of_episodes(value: Any) -> bool:
    """Not of steps, which `read_npz` gives as they are."""
    first = value[0] if isinstance(value, list) and value else None
    if isinstance(first, list):
        return bool(first) and isinstance(first[0], Mapping)
    return isinstance(first, Mapping) and length_key(map(str, first)) is not None and not _is_step(first)


def _only_objects(file: File, max_bytes: int) -> NpzArray | None:
    """The npz's array, if it has just one, and that is of objects."""
    first, *others = read_arrays(file, lambda keys: keys[:2], max_bytes, False).values()
    return first if first.header.dtype.hasobject and not others else None


def _listed(value: Any) -> list[Mapping[str, Any]]:
    """Each episode, as a dict of all its steps."""
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        value = value.tolist()
    if isinstance(value, Mapping):
        return [value]
    if not isinstance(value, list | tuple):
        raise DataError(f"it holds a {type(value).__name__}, where a list of episodes or a dict of arrays is needed")
    if value and all(map(_is_step, value)):
        return [_transposed(value)]
    return [item if isinstance(item, Mapping) else _transposed(item) for item in value]


def _is_step(item: Any) -> bool:
    """Its action is one number; or its reward or end flag is, and its action has a single axis."""
    if not isinstance(item, Mapping):
        return False
    shapes = {
        key: getattr(value, "shape", np.shape(value[:1]) if isinstance(value, list) else ())
        for key, value in item.items()
    }
    single = {key for key, value in item.items() if not shapes[key] and not isinstance(value, Mapping | tuple)}
    action = length_key(map(str, item))
    return action in single or (bool(single & {"reward", "done"}) and len(shapes.get(action, ())) < 2)


def _transposed(steps: Any) -> dict[str, list[Any]]:
    if not isinstance(steps, list | tuple) or not all(isinstance(step, Mapping) for step in steps):
        raise DataError(
            f"its list holds a {type(steps).__name__} whose parts have no names; an episode is a dict of arrays, or a "
            "list of steps that are dicts"
        )
    rows = [dict(flattened(step)) for step in steps]
    keys = list(dict.fromkeys(key for row in rows for key in row))
    if lacking := [key for key in keys if not all(key in row for row in rows)]:
        raise DataError(f"only some of an episode's steps have {quoted(lacking)}")
    return {key: [row[key] for row in rows] for key in keys}
