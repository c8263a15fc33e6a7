"""Finished episodes, as steps for a buffer."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.base.names import as_names
from episodepipes.core.arrays import Array
from episodepipes.core.episode import Episode, keys_under, missing_key
from episodepipes.core.inference import keys_with_role, next_keys
from episodepipes.core.schema import Role
from episodepipes.replay.drift import find_jumps
from episodepipes.replay.steps import FLAGS, SAVED_KEYS, Step, StepKeys, parse_steps

Following = str | Sequence[str] | Mapping[str, str] | None
_ENDINGS: tuple[Role, ...] = ("terminal", "truncated", "last", "continues")


def _sources(episode: Episode, following: Following, step_keys: StepKeys | None) -> dict[str, str]:
    """For each key that has a next value, the key that holds it: itself, if that is its next row."""
    if following is None:
        with_final_rows = [key for key in episode if len(episode[key]) > len(episode)]
        paired = next_keys(episode.schema, episode.keys())
        observed = step_keys.observed if step_keys else with_final_rows
        following = {key: key if key in with_final_rows else paired.get(key) or key for key in observed}
    if not isinstance(following, Mapping):
        following = {name: name for name in as_names(following)}
    sources: dict[str, str] = {}
    for name, source in following.items():
        if not (keys := keys_under(name, episode)):
            raise missing_key(episode, name)
        sources |= {key: source + key.removeprefix(name) for key in keys}
    return sources


def steps_before(episode: Episode, start: int) -> int:
    """How many steps of its episode lie before `start` and are not copied, as far as the episode shows."""
    if start >= len(episode) or "is_first" not in episode or episode["is_first"][start].any():
        return 0
    return episode.first_step + int(episode.meta.get("replay/first_step", 0)) + start


def _read_endings(episode: Episode, values: Mapping[str, Array]) -> tuple[Array | bool, Array | bool]:
    """Whether the episode is terminated and whether it is truncated, at each step, by the roles of its flags."""
    if "is_terminal" in values:
        return False, False

    def read(role: Role) -> dict[str, Array]:
        keys = keys_with_role(episode.schema, values, role)
        return {key: values[key].reshape(-1) != 0 for key in keys if values[key].size == len(values[key])}

    terminals = [*read("terminal").values(), *(~flag for flag in read("continues").values())]
    timeouts, lasts = list(read("truncated").values()), read("last")
    lasts.pop("is_last", None)
    terminated, truncated, ended = (np.any(flags, 0) for flags in (terminals, timeouts, list(lasts.values())))
    if not terminals and ended.any():
        if not timeouts:
            key = next(iter(lasts))
            raise DataError(
                f'{episode.location}: "{key}" may mark terminal steps, or also those at a time limit. Add '
                f'ep.declare("{key}", role="terminal") if nothing follows any of them, and otherwise role="truncated".'
            )
        terminated = ended & ~truncated
    return _mark_ends_of_runs(terminated), _mark_ends_of_runs(truncated)


def _mark_ends_of_runs(flags: Any) -> Array | bool:
    """A flag that stays raised, as robomimic's does after a success, ends the episode only once."""
    return flags & ~np.append(flags[1:], False) if np.ndim(flags) else False


def pieces_of(episode: Episode, following: Following, step_keys: StepKeys | None, start: int = 0) -> Iterator[Step]:
    """The steps from `start` on, cut wherever a flag or a next value says that an episode ends.

    Where a piece's last step has no next value, it repeats its own if it is terminal, and is otherwise the final row.
    """
    sources, count = _sources(episode, following, step_keys), len(episode) - start
    if count <= 0:
        return
    left_out = SAVED_KEYS | (set(sources.values()) - sources.keys() - set(step_keys.layouts if step_keys else ()))
    rows = {key: episode[key][start:] for key in episode if key not in left_out}
    after = {key: episode[source][start : len(episode)] for key, source in sources.items() if source != key}
    own = [key for key in sources if key not in after]
    after |= {key: rows[key].take(np.arange(1, count + 1), 0, mode="clip") for key in own}
    values = {key: array[:count] for key, array in rows.items()}
    terminated, truncated = _read_endings(episode, values)
    if step_keys:  # the flags are now the buffer's own, and need no key there
        unwanted = set(keys_with_role(episode.schema, values, *_ENDINGS)) - {*step_keys.layouts, *FLAGS}
        values = {key: array for key, array in values.items() if key not in unwanted}
    steps, _ = parse_steps(values, after, terminated, truncated)
    ends = steps.last[:-1] | steps.first[1:]
    if count > 1:
        led_to = {key: after[key][:-1].astype(rows[key].dtype) for key in after if key not in own}
        before = {key: rows[key][: count - 1] for key in led_to}
        ends |= find_jumps({key: rows[key][1:count] for key in led_to}, led_to, before)
    for first, stop in pairwise([0, *(np.flatnonzero(ends) + 1).tolist(), count]):
        lacking = [key for key in own if stop < count or len(rows[key]) == count]
        for key in lacking:
            after[key][stop - 1] = rows[key][stop - 1]
        piece = steps.pick(slice(first, stop - bool(lacking and not steps.terminal[stop - 1])))
        if len(piece.first):
            piece.first[0] = piece.last[-1] = True
            yield piece
