"""One pass over episodes for the faults of a recording."""

from functools import partial

from episodepipes.base.progress import SlowProgress
from episodepipes.chain.bases import Executor
from episodepipes.chain.pipe import Pipe, walk
from episodepipes.core.episode import Episode
from episodepipes.pipes.map import map
from episodepipes.quality.judging import judge
from episodepipes.quality.reading import read_episode
from episodepipes.quality.report import Quality
from episodepipes.reading.reader import StepReader


def check_quality(episodes: Pipe[Episode], *, workers: int | None = None, executor: Executor = "threads") -> Quality:
    """Find frozen, black and late cameras, dead sensors, spikes, gaps, copies and the like, reading each frame once.

    It is the report of `episodepipes check --quality`. An episode is judged beside the others, so check each robot's
    dataset whole and by itself. A key with the role "other" is only checked for damage.

    >>> import episodepipes as ep
    >>> episodes = ep.source([ep.Episode.from_arrays({"action": [1.0, 2, 4, 3, 1]}, id=name) for name in "ab"])
    >>> quality = ep.check_quality(episodes)
    >>> quality.findings[0].message, [episode.id for episode in episodes | ep.filter(quality.is_sound)]
    ('b: is a copy of a.', ['a'])
    """
    if episodes._link_.traits.sharded or episodes._link_.traits.endless:
        raise TypeError("check_quality needs a pipe that ends and has no shard(), so that all ranks find the same.")
    each = episodes | map(partial(read_episode, StepReader(), None, True), workers=workers, executor=executor)
    with each, SlowProgress("Checking", None, "episode") as progress:
        return judge(list(progress.over(walk(each))))
