"""`episodepipes inspect`."""

import statistics
from typing import Any

from episodepipes.base.errors import redacted
from episodepipes.cli.dataset import GivenDataset
from episodepipes.cli.result import Result, size_text, table
from episodepipes.cli.streams import describe_streams, measure_streams
from episodepipes.cli.survey import SAMPLED, KeySurvey, Survey
from episodepipes.core.schema import Meaning
from episodepipes.formats.left_out import describe_files, without_papers

_SHOWN = ("kind", "role", "names", "unit", "rotations", "channels", "following")


def inspect(dataset: GivenDataset) -> Result:
    """Show a dataset's episodes and keys, and a chain to start from."""
    survey = Survey(dataset)
    lengths, count = survey.lengths, len(survey.lengths)
    spread = {"min": lengths[0], "median": statistics.median_low(lengths), "max": lengths[-1]}
    keys = {
        name: {
            "per_step": key.per_step,
            "episodes": key.episodes,
            "layouts": [{"shape": list(shape), "dtype": str(dtype)} for shape, dtype in key.layouts],
            "meaning": key.meaning and _show_meaning(key.meaning),
            "bytes": key.size,
            "problem": key.problem,
        }
        for name, key in survey.keys.items()
    }
    chain, streams = _suggest_chain(dataset, survey), measure_streams(survey.episodes)
    others = without_papers(survey.left_out)
    left_out = [*describe_files(others), *describe_files(sorted(set(survey.left_out).difference(others)))]
    data = {"layout": survey.layout, "episodes": count, "steps": sum(lengths), "lengths": spread, "keys": keys}
    lines = [
        f"{survey.layout}: {count:,} episodes, {sum(lengths):,} steps",
        "lengths: " + ", ".join(f"{name} {length:,}" for name, length in spread.items()),
        "",
        *table(
            [
                ("key", "one step", "decoded", "meaning"),
                *(_describe_key(name, key, count) for name, key in survey.keys.items()),
            ]
        ),
        *([f"Shapes are from about {SAMPLED} episodes; episodepipes check reads all."] if count > SAMPLED else []),
        *describe_streams(streams),
        *(["", "left out:", *(f"  {files}" for files in left_out)] if left_out else []),
        "",
        *chain.split("\n"),
    ]
    return Result(data | {"streams": streams, "left_out": survey.left_out, "chain": chain}, lines)


def _show_meaning(meaning: Meaning) -> dict[str, Any]:
    poses = list(map(vars, meaning.poses)) if meaning.poses else None
    return {name: getattr(meaning, name) for name in _SHOWN} | {"poses": poses}


def _describe_key(name: str, key: KeySurvey, count: int) -> tuple[str, ...]:
    notes = [
        str(key.meaning or ""),
        "" if key.per_step else "meta",
        f"only in {key.episodes:,} episodes" if key.episodes < count else "",
        f"or {', '.join(map(str, key.layouts[1:4]))}" if key.layouts[1:] else "",
        key.problem or "",
    ]
    layout = str(key.layouts[0]) if key.layouts else "-"
    return name, layout, size_text(key.size) if key.size else "-", "; ".join(filter(None, notes))


def _suggest_chain(dataset: GivenDataset, survey: Survey) -> str:
    keys = survey.list_batchable()
    lanes = survey.suggest_lanes(keys)
    named = ({"layout": dataset.layout} if dataset.layout else {}) | dataset.options
    arguments = [f"{name}={value!r}" for name, value in named.items() if name != "storage_options"]
    stages = [
        f"open_dataset({', '.join([repr(redacted(dataset.url)), *arguments])})",
        f'segment({survey.suggest_length()}, pad="end")',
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
