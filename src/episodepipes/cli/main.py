"""Look at episodic data in any layout that open_dataset knows."""

import argparse
import ast
import importlib
import json
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from episodepipes.base.errors import PipeError, printable, redacted

_MISTAKE, _INTERRUPTED = 2, 130

# Each command is the function of that name in the module of that name, which is imported only to run it.
_COMMANDS = {
    "inspect": "Show a dataset's episodes and keys, and a chain to start from.",
    "check": "Read everything, and report damage, unequal lengths, differing shapes and NaNs. It changes nothing.",
    "view": "Draw frames over time, with actions and rewards plotted beneath.",
    "bench": "Read shuffled windows for a while, and report the rate, the memory and the slowest stage.",
    "convert": "Write a dataset in another format. After a kill, the same command goes on from what was done.",
    "index": "Keep the table of episodes in a sidecar, so that ranks open only the files that they read.",
    "demo": "Run each recipe on made-up data, and save a picture of a batch of each.",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_MISTAKE, f"{self.prog}: {printable(redacted(message))}; see {self.prog} --help\n")


def pair(text: str) -> tuple[str, str]:
    """Parse NAME=TEXT."""
    name, value = text.split("=", 1)
    return name, value


def option(text: str) -> tuple[str, Any]:
    """Parse NAME=VALUE, where the value is written as in Python, or is plain text."""
    name, value = pair(text)
    with suppress(ValueError, SyntaxError):
        return name, ast.literal_eval(value)
    return name, value


def _make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="episodepipes", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    add = {}
    for command, summary in _COMMANDS.items():
        own = commands.add_parser(command, help=summary, description=summary)
        own.set_defaults(command=command)
        own.add_argument("--json", action="store_true", help="print the result as JSON")
        if command != "demo":
            own.add_argument("url", metavar="URL", help="a folder, a file, a glob or an fsspec URL")
            own.add_argument("--layout", help="which of the layouts in a folder to read, such as npz")
            own.add_argument(
                "--set",
                action="append",
                type=option,
                default=[],
                metavar="NAME=VALUE",
                help="an argument of its reader, such as split=val",
            )
        add[command] = own.add_argument
    for name in ("check", "view", "bench", "convert"):
        add[name]("--keys", nargs="+", metavar="KEY", help="only these keys, or groups of keys")
    for name in ("check", "bench"):
        add[name]("--workers", type=int, help="by default, as the CPUs allow")
        add[name]("--executor", choices=["threads", "processes"], default=None if name == "bench" else "threads")
    add["check"]("--quality", action="store_true", help="also find frozen or late cameras, spikes, copies and so on")
    add["view"]("--quality", action="store_true", help="check the whole dataset, and draw episodes with findings")
    add["view"]("-o", "--output", default="sheet.png", help=".png or .jpg; .gif or .webp to animate (sheet.png)")
    add["view"]("--episodes", nargs="+", type=int, metavar="N", help="their places in the dataset, from 0 (0 1)")
    add["view"]("--steps", nargs=2, type=int, metavar=("START", "STOP"), help="only these steps")
    add["view"]("--frames", type=int, default=10, help="frames in a row (10)")
    add["view"]("--fps", type=float, default=10, help="of an animation (10)")
    add["bench"]("--length", type=int, help="steps in a window (16, or the median episode's if that is less)")
    add["bench"]("--batch-size", type=int, default=32, help="(32)")
    add["bench"]("--lanes", type=int, help="episodes in use at a time (all, if they fit the cache)")
    add["bench"]("--seconds", type=float, default=10, help="(10)")
    add["convert"]("target", metavar="TARGET", help="a new folder")
    add["convert"]("--to", choices=["lerobot", "lerobot-v2.1", "npz"], required=True)
    add["convert"]("--fps", type=float, help="steps a second, if the data does not say")
    add["convert"]("--task", help="a text, or the key that has it, in place of the data's own")
    add["convert"]("--fresh", action="store_true", help="of a recording, only the stretches in which no key is stale")
    add["convert"]("--on-change", nargs="+", metavar="KEY", help="keys that are sent only when they change")
    add["convert"]("--rename", nargs="+", type=pair, metavar="OLD=NEW", help="the names to write keys under")
    add["convert"]("--overwrite", action="store_true", help="replace what is there")
    add["index"]("folder", metavar="FOLDER", help="the sidecar, a folder or an S3 URL")
    add["demo"]("folder", nargs="?", type=Path, default=Path("demo"), help="where the data and pictures go (demo)")
    return parser


def _say(message: object, *_: object) -> None:
    print(f"episodepipes: {printable(redacted(str(message)))}", file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_make_parser().parse_args(arguments))
    command, as_json = options.pop("command"), options.pop("json")
    # Imported after parsing, so that --help and a mistyped command are answered at once.
    from episodepipes.cli.dataset import GivenDataset, advice

    run_command = getattr(importlib.import_module(f"episodepipes.cli.{command}"), command)
    if command != "demo":
        options["dataset"] = GivenDataset(options.pop("url"), options.pop("layout"), dict(options.pop("set")))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _say  # type: ignore[assignment]
            result = run_command(**options)
        print(json.dumps(result.data, indent=1) if as_json else "\n".join(map(printable, result.lines)), flush=True)
    except BrokenPipeError:  # as under `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _MISTAKE
    except (PipeError, ValueError, OSError, ImportError) as error:
        _say(" ".join([str(error), *(advice(str(error)) if isinstance(error, PipeError) else ())]))
        return _MISTAKE
    except KeyboardInterrupt:
        return _INTERRUPTED
    return int(result.status)
