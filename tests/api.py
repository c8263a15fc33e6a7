"""The public names as a page of the manual. Run this file to write docs/api.md anew."""

import dataclasses
import inspect
import re
from pathlib import Path

import episodepipes as ep
from episodepipes import deploy, extending, testing, transforms
from episodepipes.chain.profile import Profile
from episodepipes.drawing.sheet import Sheet
from episodepipes.pipes.describe import Description
from episodepipes.recipes import diamond, dreamer, genrl, gr1, lerobot, minerl, openpi
from episodepipes.replay.weights import Priorities
from episodepipes.statistics.saved import Summary
from episodepipes.tensors.dataset import PipeDataset

PAGE = Path(__file__).parents[1] / "docs/api.md"
HEAD = """# API

These names and arguments are public. A program that uses them as the manual shows goes on working in later releases,
but for the upgrade steps in the [changelog](../CHANGELOG.md). Nothing else is promised, even if it can be imported.

`help(ep.segment)` explains a name's arguments, with an example. `tests/api.py` writes this page, and a test holds the
code to it.
"""
NOT_CALLED = (ep.Context, ep.File, ep.Pipe, ep.Report, ep.Stats)
KINDS = (ep.EpisodeMap, ep.Expand, ep.Reorder, ep.Stream)
RETURNED = (Description, PipeDataset, Priorities, Profile, Sheet, Summary)


def _arguments(function):
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for name, parameter in inspect.signature(function).parameters.items()
        if name != "self" and name[0] != "_"
    ]
    return re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(parameters))).replace("<factory>", "{}")


def _members(kind):
    """A built-in stage's fields are its arguments, and what it has from its base is not for calling."""
    built_in = kind.__name__.islower()
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    hidden = (
        {*fields, *(name for base in (ep.EpisodeMap, ep.Expand, ep.Reorder, ep.Stream) for name in dir(base))}
        if built_in
        else ()
    )
    for name in dict.fromkeys(name for name in [*fields, *vars(kind)] if name[0] != "_" and name not in hidden):
        member = getattr(kind, name, None)
        yield f"`{name}{_arguments(member) if callable(member) else ''}`"


def _entry(name, value):
    if not hasattr(value, "__code__") and not inspect.isclass(value):
        return f"- **`{name}`**<br>A type, for annotations.\n"
    is_class = inspect.isclass(value)
    named_only = (
        is_class and not name.islower() and issubclass(value, (BaseException, str, ep.Stage, *NOT_CALLED, *RETURNED))
    )
    call = "" if named_only else f"`{_arguments(value)}`"
    summary = re.split(r"(?<=\.) (?=[A-Z`])", " ".join(value.__doc__.split("\n\n")[0].split()))[0]
    lines = [f"- **`{name}`**{call}", summary, ", ".join(_members(value)) if is_class else ""]
    return "<br>".join(filter(None, lines)) + "\n"


def page():
    sections = {}
    for module in (ep, transforms, deploy, extending, testing, gr1, diamond, minerl, genrl, dreamer, lerobot, openpi):
        names = {*module.__all__, *(["map", "filter"] if module is ep else [])} - {"transforms"}
        names -= {*ep.__all__} if module is extending else set()
        names = sorted(names, key=lambda name: (not name.islower(), name))
        sections[f"`{module.__name__}`"] = {name: getattr(module, name) for name in names}
    sections["What calls return, which is not imported"] = {kind.__name__: kind for kind in RETURNED}
    return HEAD + "".join(
        f"\n## {title}\n\n" + "".join(_entry(*pair) for pair in named.items()) for title, named in sections.items()
    )


if __name__ == "__main__":
    PAGE.write_text(page())
