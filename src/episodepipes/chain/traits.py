"""What is known of a pipe before anything is read, so that a wrong chain fails where it is written."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from episodepipes.runtime.run import Workers

Tables = Literal["none", "one a pass", "one"]


@dataclass(frozen=True)
class Live:
    """A replay buffer as a pipe's source. `sample` passes each of its tables through the `stages` since."""

    ring: Any
    stages: tuple[Any, ...] = ()
    refusal: str | None = None
    """Why `sample` cannot draw through these stages in this order."""

    def then(self, stage: Any) -> "Live":
        return replace(self, stages=(*self.stages, stage))


@dataclass(frozen=True, kw_only=True)
class Traits:
    """The facts about a pipe that decide which stages may follow it."""

    forward_only: str | None = None
    """The stage since which the pipe cannot seek."""
    sized: bool = True
    endless: bool = False
    fixed: bool = True
    """Every pass has the same items in the same order."""
    steady: bool = True
    """Every pass has the same size."""
    catalogue: bool = True
    """The items are files or episodes, few and light enough to go through up front."""
    windows: bool = False
    """The items are each episode's windows in turn."""
    scattered: bool = False
    """Windows come from anywhere, so the steps beside one are not wanted soon."""
    drawn: bool = False
    """The order is random and the same on every rank, so ranks that do not shard would train on the same items."""
    joined: bool = False
    """The episodes are those of `concat`, which may be cut anywhere."""
    carried: bool = False
    """Each row of a batch goes on where that of the last batch ended."""
    tables: Tables = "none"
    """How many tables of all episodes the windows refer to. Those that were cut from a stream refer to none."""
    span: int | None = None
    """The length of every item, if they are the windows that `sample` drew."""
    weight: int = 1
    """How many references an item holds."""
    sharded: bool = False
    balanced: bool = False
    """All ranks have equally many items, and must go on doing so."""
    blocking: bool = False
    """The source is the user's iterable or a buffer, whose next item may be long in coming."""
    bare_cuda: bool = False
    """Some stage copies to "cuda", with no index."""
    live: Live | None = None
    """Set if the source is a buffer."""
    reach: int = 0
    """How many steps before a window's first the fields of a `collate` have read."""
    other_goals: bool = False
    """Whether those fields have drawn goals from other episodes."""
    finished: bool = False
    """Some stage needs each episode's end, and so none that a buffer is still adding to."""
    workers: Workers | None = None
    """Who performs the jobs among the items."""

    @property
    def indexable(self) -> bool:
        return self.sized and self.forward_only is None

    @property
    def listable(self) -> bool:
        """Whether a stage can go through all items up front, and still seek afterwards."""
        return self.indexable and self.catalogue

    def tables_of_windows(self) -> Tables:
        """The `tables` of windows that are cut from these episodes."""
        if not self.listable:
            return "none"
        return "one" if self.fixed else "one a pass"

    def check_index(self, stage: str, otherwise: str = "") -> None:
        """Refuse a stage that must seek, if this pipe cannot."""
        if self.endless:
            raise TypeError(f"{stage} needs a pipe that ends; move it earlier, or add take().")
        if not self.indexable:
            raise TypeError(
                f"{stage} needs a pipe that can seek, and after {self.forward_only} this one only reads "
                f"forwards; move {stage} earlier{otherwise}."
            )

    def check_reordering(self, stage: str) -> None:
        """Refuse a stage that moves items or leaves some out, if each must follow the one before."""
        if self.carried:
            raise TypeError(f"{stage} would move consecutive windows out of their rows; put it before consecutive.")

    def as_recounted(self, stage: str) -> "Traits":
        """After a stage whose count of items depends on what they are."""
        if self.balanced:
            raise TypeError(
                f"{stage} changes the number of items, so after shard() the ranks would fall out of step; "
                'move it before shard(), or pass remainder="uneven".'
            )
        return replace(self, endless=False, steady=self.fixed, windows=False, workers=None)

    def as_indexed(self, stage: str) -> "Traits":
        """After a stage that counts its items up front where it can, and otherwise gives a stream."""
        traits = self.as_recounted(stage)
        return traits if self.listable else traits.as_stream(stage)

    def as_drawn(self, stage: str) -> "Traits":
        """After a stage that draws the order. Each rank has a buffer of its own, so draws from one differ anyway."""
        self.check_reordering(stage)
        return replace(self, drawn=self.drawn or self.live is None)

    def as_stream(self, stage: str) -> "Traits":
        """After a stage that can only read forwards."""
        forward_only = self.forward_only or stage
        return replace(
            self, forward_only=forward_only, sized=False, fixed=False, windows=False, workers=None, span=None
        )
