"""Finished episodes, as steps for a buffer."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np

from episodepipes.core.blocks.batch import scratch_reading
from episodepipes.core.episode import Episode, keys_under, missing_key
from episodepipes.replay.drift import find_jumps
from episodepipes.replay.steps import SAVED_KEYS, Step, StepKeys, parse_steps

Following = str | Sequence[str] | Mapping[str, str] | None


def _sources(episode: Episode, following: Following, step_keys: StepKeys | None) -> dict[str, str]:
    """For each key that has a next value, the key that holds it: itself, if that is its next row."""
    if following is None:
        following = (
            list(step_keys.observed) if step_keys else [key for key in episode if len(episode[key]) > len(episode)]
        )
    if not isinstance(following, Mapping):
        following = {name: name for name in ([following] if isinstance(following, str) else following)}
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


def pieces_of(episode: Episode, following: Following, step_keys: StepKeys | None, start: int = 0) -> Iterator[Step]:
    """The steps from `start` on, cut wherever a flag or a next value says that an episode ends.

    Where a piece's last step has no next value, it repeats its own if it is terminal, and is otherwise the final row.
    """
    sources, count = _sources(episode, following, step_keys), len(episode) - start
    if count <= 0:
        return
    left_out = SAVED_KEYS | (set(sources.values()) - sources.keys())
    with scratch_reading():
        rows = {key: episode[key][start:] for key in episode if key not in left_out}
        after = {key: episode[source][start : len(episode)] for key, source in sources.items() if source != key}
    own = [key for key in sources if key not in after]
    after |= {key: rows[key].take(np.arange(1, count + 1), 0, mode="clip") for key in own}
    steps, _ = parse_steps({key: array[:count] for key, array in rows.items()}, after, False, False)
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
