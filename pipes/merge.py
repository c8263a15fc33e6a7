"""Several datasets as one."""

from collections.abc import Mapping, Sequence

from episodepipes.chain.link import Link
from episodepipes.chain.merging import Merge
from episodepipes.chain.pipe import Pipe
from episodepipes.core.episode import Episode


def merge(datasets: Sequence[Pipe[Episode]] | Mapping[str, Pipe[Episode]]) -> Pipe[Episode]:
    """The episodes of each pipe in turn, as one dataset. To draw from them in set proportions, use `mix`.

    Each id gains its dataset's name, or its place in the list, so all stay distinct. Episodes are numbered anew, but
    for a buffer's, and `collate` gives each row's dataset as "source".

    Elements that have the same names are put in the first dataset's order. A key in two units is an error.

    >>> import episodepipes as ep
    >>> one = ep.source([ep.Episode.from_arrays({"x": [1]}, id="0")])
    >>> [episode.id for episode in ep.merge({"lab": one, "home": one})]
    ['lab/0', 'home/0']
    """
    if isinstance(datasets, Sequence):
        datasets = {str(place): pipe for place, pipe in enumerate(datasets)}
    named = {str(name): pipe for name, pipe in datasets.items()} if isinstance(datasets, Mapping) else {}
    if not named or not all(isinstance(pipe, Pipe) for pipe in named.values()):
        raise TypeError("merge takes a list of one or more pipes, or a dict of them by name.")
    return Pipe(Link(Merge({name: pipe._link_ for name, pipe in named.items()}), None))
