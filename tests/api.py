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

Only these names and arguments are public, and [later releases keep them](concepts.md#what-later-releases-keep).
`tests/api.py` writes this page, and a test holds the code to it.

**Start with the names in bold**, which are all that most loaders need. `help(ep.segment)` explains any name. They are
in `episodepipes`, unless a heading gives another module. A class is followed by its members.
"""
TAUGHT = """open_dataset describe draw select rename declare derive stats normalize filter split merge mix segment
    sample pack shuffle repeat shard batch collate Field prefetch resize scale_pixels ReplayBuffer"""
TASKS = {
    "Opening and looking": "open_dataset list_files source describe draw check_quality Quality",
    "Changing episodes": """select rename declare Pose derive scan n_step subsample resample conform join cut unstack
        load_pictures cache sidecar""",
    "Choosing and combining": "filter split merge mix concat map",
    "Windows and order": "segment sample pack consecutive shuffle shuffle_buffer repeat take shard",
    "Batches": "batch collate Field Goal prefetch augment",
    "Normalising and deploying": "stats Stats normalize save_deployment",
    "Online RL": "ReplayBuffer collect",
    "Writing": "write_lerobot write_npz write_lmdb locked Report",
    "Pipes and their items": "Pipe Episode Segment",
}
SHOWN_ELSEWHERE = {
    "Readers, for `list_files`": """read read_calvin read_hdf5 read_lerobot read_lmdb read_npz read_pickle read_rlds
        read_table read_tar read_torch read_video read_zarr""",
    "Errors": """PipeError DataError NotReadyError StorageError CodecError StateError WorkerError JobError
        DataWarning""",
    "Your own stages and formats": """Stage Map Expand Reorder TableStage EpisodeMap Stream Context Format File Column
        EncodedColumn""",
}
"""Other pages explain these, so they get no summary. Nor do the modules for extending and testing, or the recipes."""
NOT_CALLED = (ep.Context, ep.File, ep.Pipe, ep.Report, ep.Stats)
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


def _entry(name, value, summarised):
    is_class = inspect.isclass(value)
    named_only = not (is_class or hasattr(value, "__code__")) or (
        is_class and not name.islower() and issubclass(value, (BaseException, str, ep.Stage, *NOT_CALLED, *RETURNED))
    )
    call = "" if named_only else _arguments(value)
    lines = [f"**`{name}`**`{call}`" if name in TAUGHT.split() and summarised else f"`{name}{call}`"]
    if summarised:
        lines.append(re.split(r"(?<=\.) (?=[A-Z`])", " ".join(value.__doc__.split("\n\n")[0].split()))[0])
    if is_class:
        lines.append(", ".join(_members(value)))
    return "- " + "<br>".join(filter(None, lines)) + "\n"


def _section(title, named, summarised):
    return f"\n## {title}\n\n" + "".join(_entry(name, value, summarised) for name, value in named.items())


def _task(title, names):
    return _section(title, {name: getattr(ep, name) for name in names.split()}, title in TASKS)


def _module(module):
    names = {*module.__all__} - ({*ep.__all__} if module is extending else set())
    named = {name: getattr(module, name) for name in sorted(names, key=lambda name: (not name.islower(), name))}
    return _section(f"`{module.__name__}`", named, module in (transforms, deploy))


def page():
    tasks = TASKS | SHOWN_ELSEWHERE
    assert sorted(" ".join(tasks.values()).split()) == sorted({*ep.__all__, "map", "filter"} - {"transforms"})
    modules = (transforms, deploy, extending, testing, gr1, diamond, minerl, genrl, dreamer, lerobot, openpi)
    returned = _section("What calls return, which is not imported", {kind.__name__: kind for kind in RETURNED}, False)
    return "".join([HEAD, *(_task(*task) for task in tasks.items()), returned, *map(_module, modules)])


if __name__ == "__main__":
    PAGE.write_text(page())
