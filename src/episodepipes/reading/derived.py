"""A column that a user's function gives."""

from collections.abc import Callable, Sequence
from typing import Any

from episodepipes.base.errors import DataError, PipeError
from episodepipes.core.arrays import Array, as_array
from episodepipes.core.column import Column
from episodepipes.core.computed import Computed
from episodepipes.core.episode import Episode
from episodepipes.tensors.autocast import without_autocast


def derived_column(
    episode: Episode, key: str, function: Callable[..., Any], inputs: Sequence[str], *, token: str, whole: bool
) -> Computed:
    """The column `function(*inputs)`, where each input names a column of the episode or a value of its meta."""
    label = f'{episode.location}: deriving "{key}"'
    columns = [episode[name] for name in inputs if name in episode]
    meta = {place: episode.meta_columns[name] for place, name in enumerate(inputs) if name not in episode}
    steps = range(min(map(len, columns), default=len(episode)))
    call = _CheckedCall(function, meta, label)
    return Computed([*columns, steps], call, token=token, whole=whole, uses=[*meta.values()], label=label, costly=True)


class _CheckedCall:
    """Calls the function with the values of `meta` put in at their places, and checks what it gives."""

    def __init__(self, function: Callable[..., Any], meta: dict[int, Column], label: str) -> None:
        self._function, self._meta, self._label = function, meta, label

    def __call__(self, *arrays: Array) -> Array:
        *inputs, steps = arrays
        for place, column in self._meta.items():
            inputs.insert(place, column[0])
        try:
            with without_autocast():
                result = as_array(self._function(*inputs))
        except (PipeError, OSError):
            raise
        except Exception as error:
            raise DataError(f"{self._label} raised {error!r}.") from error
        if result.shape[:1] != steps.shape:
            raise DataError(f"{self._label} gave shape {list(result.shape)}, where {len(steps)} rows are needed.")
        return result
