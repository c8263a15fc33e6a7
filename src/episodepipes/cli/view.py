"""`episodepipes view`."""

from dataclasses import replace

from episodepipes.cli.dataset import GivenDataset
from episodepipes.cli.result import Result
from episodepipes.core.episode import Episode, keys_under
from episodepipes.core.slices import piece
from episodepipes.drawing.sheet import draw
from episodepipes.pipes.check_quality import check_quality
from episodepipes.pipes.open_dataset import open_recognised

_MOST_FAULTY = 8  # episodes that are drawn unasked


def view(
    dataset: GivenDataset,
    output: str,
    episodes: list[int] | None,
    steps: list[int] | None,
    keys: list[str] | None,
    frames: int,
    fps: float,
    quality: bool,
) -> Result:
    """Draw frames over time, with actions and rewards plotted beneath."""
    _, every = open_recognised(dataset.recognise())
    if quality and steps:
        raise ValueError("--quality marks whole episodes; leave --steps out.")
    report = check_quality(every) if quality else None
    faulty = [place for place, row in enumerate(report or ()) if row.findings]
    places = episodes or faulty[:_MOST_FAULTY] or list(range(min(2, len(every))))
    if outside := [place for place in places if not 0 <= place < len(every)]:
        raise ValueError(f"There is no episode {outside[0]}: the dataset has {len(every)}, counted from 0.")
    chosen = [every[place] if steps is None else _cut_steps(every[place], *steps) for place in places]
    if keys and chosen:
        keys = [key for name in keys for key in keys_under(name, chosen[0]) or [name]]
    draw(chosen, keys, rows=max(len(chosen), 1), frames=frames, quality=report).save(output, fps=fps)
    return Result({"output": output, "episodes": [episode.id for episode in chosen]}, [output])


def _cut_steps(episode: Episode, start: int, stop: int) -> Episode:
    if not 0 <= start < (stop := min(stop, len(episode))):
        raise ValueError(f"{episode.location}: --steps covers none of its {len(episode)} steps.")
    return replace(piece(episode, start, stop - start, extra=False), id=f"{episode.id} from step {start}")
