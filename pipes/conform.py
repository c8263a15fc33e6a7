"""Episodes of different robots in one shape."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from episodepipes.base.errors import DataError, at_least, one_of, quoted
from episodepipes.chain.tables import EpisodeMap
from episodepipes.core.arrays import Layout
from episodepipes.core.column import Column
from episodepipes.core.episode import Episode
from episodepipes.core.inference import infer
from episodepipes.core.renaming import add_columns
from episodepipes.core.schema import Meaning
from episodepipes.formats.lerobot.columns import is_absent
from episodepipes.reading.conforming import WantedForm, fit_column, make_zeros


@dataclass(eq=False)
class conform(EpisodeMap):
    """Give keys the step `shapes`, and add for each the bool column "<key>_mask", true where it holds real data.

    - A picture or a map of depth is resized to its shape, `(H, W, C)` or `(C, H, W)`, however it is stored. Its mask is
      one flag a step. With `fit="pad"` it keeps its proportions between zeros, and its mask is `[H, W]`.
    - Any other key is padded with zeros at its end, and its mask has its shape. One that is too large is an error.
    - A key in `optional` may be missing, and is then zeros with a false mask.
    - Pictures are uint8 and all else float32, unless `dtypes` says otherwise.

    >>> import episodepipes as ep
    >>> episodes = ep.source([ep.Episode.from_arrays({"action": [[1, 2]]})])
    >>> episode = (episodes | ep.conform({"action": (3,), "wrist": (8, 8, 3)}, optional=["wrist"])).peek()
    >>> [episode[key][0].tolist() for key in ("action", "action_mask", "wrist_mask")]
    [[1.0, 2.0, 0.0], [True, True, False], False]
    """

    shapes: Mapping[str, Sequence[int]]
    _: KW_ONLY
    optional: Collection[str] = ()
    fit: Literal["stretch", "pad"] = "stretch"
    dtypes: Mapping[str, DTypeLike] = field(default_factory=dict)

    stepwise = True

    def __post_init__(self) -> None:
        one_of(("stretch", "pad"), fit=self.fit)
        if unknown := {*self.optional, *self.dtypes} - self.shapes.keys():
            raise ValueError(f"optional and dtypes are lists of keys in shapes, which lacks {quoted(sorted(unknown))}.")
        self._shapes = {key: tuple(np.atleast_1d(sizes).tolist()) for key, sizes in self.shapes.items()}
        for key, shape in self._shapes.items():
            at_least(1, **{f'the shape of "{key}"': min(shape, default=1)})

    def edit(self, episode: Episode) -> Episode:
        columns, meanings = dict[str, Column](), {}
        for key in self._shapes:
            if (mask := f"{key}_mask") in episode:
                raise DataError(f'{episode.location}: has "{mask}" already; rename() it first.')
            target = self._find_target(key, episode.schema[key])
            if key in self.optional and (key not in episode or is_absent(episode[key])):
                columns[key] = make_zeros(len(episode), target.layout)
                columns[mask] = make_zeros(len(episode), target.mask)
            else:
                columns[key], columns[mask] = fit_column(episode[key], target, f'{episode.location}: "{key}"')
            only_resized = target.is_image and not target.proportional and key not in self.optional
            declared = episode.schema[key]
            meanings[key] = replace(declared, mask=declared.mask if only_resized else mask, channels=None)
        return replace(episode, columns=add_columns(episode.columns, columns), schema=episode.schema.declare(meanings))

    def _find_target(self, key: str, declared: Meaning) -> WantedForm:
        """Judge the key as bytes of the wanted shape, since its own layout may take opening a file."""
        shape = self._shapes[key]
        kind = infer(key, declared, Layout(shape, np.dtype(np.uint8))).kind if len(shape) == 3 else "vector"
        in_bytes = kind == "picture" and not (declared.scale or declared.pixels)
        dtype = np.dtype(self.dtypes.get(key, np.uint8 if in_bytes else np.float32))
        return WantedForm(Layout(shape, dtype), self.fit == "pad", kind in ("picture", "depth"), declared.channels)
