"""`pipe[a:b]`."""

from dataclasses import replace

from episodepipes.chain.link import Place, Traits
from episodepipes.chain.stage import Passthrough
from episodepipes.chain.view import View


class Sliced(Passthrough):
    _name_ = "slice"
    _moves_only_ = True

    def __init__(self, some: slice) -> None:
        range(0)[some]  # refuses what is no slice of whole numbers
        self._some = some

    def _described_(self) -> str:
        return f"slice({self._some.start}, {self._some.stop}, {self._some.step})"

    def _traits_(self, upstream: Traits, depth: int) -> Traits:
        self._need_index_(upstream, ", or use take()")
        if self._some.step not in (None, 1):
            upstream.check_reordering("A slice with a step")
        return replace(upstream, windows=False)

    def _view_(self, upstream: View, place: Place) -> View:
        kept = range(upstream.size or 0)[self._some]
        mark = self._described_()
        return upstream.renumbered(mark, lambda positions: upstream.get(kept.start + kept.step * positions), len(kept))
