"""`episodepipes inspect`."""

import statistics

from episodepipes.base.errors import redacted
from episodepipes.cli.result import Result, size_text, table
from episodepipes.cli.survey import SAMPLED, Key, Survey


def inspect(url: str, layout: str | None) -> Result:
    """Show a dataset's episodes and keys, and a chain to start from."""
    survey = Survey(url, layout)
    lengths, count = survey.lengths, len(survey.lengths)
    spread = {"min": lengths[0], "median": statistics.median_low(lengths), "max": lengths[-1]}
    keys = {
        name: {
            "per_step": key.per_step,
            "episodes": key.episodes,
            "layouts": [{"shape": list(shape), "dtype": str(dtype)} for shape, dtype in key.layouts],
            "bytes": key.size,
            "problem": key.problem,
        }
        for name, key in survey.keys.items()
    }
    chain = _chain(url, layout, survey)
    data = {"layout": survey.layout, "episodes": count, "steps": sum(lengths), "lengths": spread, "keys": keys}
    lines = [
        f"{survey.layout}: {count:,} episodes, {sum(lengths):,} steps",
        "lengths: " + ", ".join(f"{name} {length:,}" for name, length in spread.items()),
        "",
        *table([("key", "one step", "decoded", ""), *(_row(name, key, count) for name, key in survey.keys.items())]),
        *([f"Shapes are from about {SAMPLED} episodes; episodepipes check reads all."] if count > SAMPLED else []),
        "",
        *chain.split("\n"),
    ]
    return Result(data | {"chain": chain}, lines)


def _row(name: str, key: Key, count: int) -> tuple[str, ...]:
    notes = [
        "" if key.per_step else "meta",
        f"only in {key.episodes:,} episodes" if key.episodes < count else "",
        f"or {', '.join(map(str, key.layouts[1:4]))}" if key.layouts[1:] else "",
        key.problem or "",
    ]
    layout = str(key.layouts[0]) if key.layouts else "-"
    return name, layout, size_text(key.size) if key.size else "-", "; ".join(filter(None, notes))


def _chain(url: str, layout: str | None, survey: Survey) -> str:
    keys = survey.batchable()
    lanes = survey.lanes(keys)
    stages = [
        f"open_dataset({redacted(url)!r}{f', layout={layout!r}' if layout else ''})",
        f'segment({survey.window()}, pad="end")',
        f"shuffle({f'lanes={lanes}' if lanes else ''})",
        "shard()",
        "batch(32)",
        f"collate({keys!r})" + ("" if keys else "  # no key has one shape in all episodes; see ep.conform"),
    ]
    return (
        "import episodepipes as ep\n\nbatches = (\n    ep."
        + "\n    | ep.".join(stages)
        + "\n)\nbatch = next(iter(batches))"
    )
