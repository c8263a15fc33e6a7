"""The dataset that a command is about."""

import re
from typing import Any, NamedTuple

from episodepipes.formats.known import Recognised, recognise_dataset
from episodepipes.storage.places import Places


class GivenDataset(NamedTuple):
    """A dataset as the command line gives it: the URL, `--layout`, and the reader's arguments from `--set`."""

    url: str
    layout: str | None = None
    options: dict[str, Any] = {}  # noqa: RUF012

    def recognise(self, max_errors: int = 0, *, verify: bool = False) -> Recognised:
        options = dict(self.options)
        max_errors, storage = options.pop("max_errors", max_errors), options.pop("storage_options", None)
        return recognise_dataset(Places(self.url, storage), self.layout, options, max_errors, verify)


def advice(text: str) -> list[str]:
    """The lines that say how to give, on the command line, the argument that a message names."""
    if re.search(r"\b(fresh|on_change)=True", text):
        return ["Here, those are --keys, --fresh and --on-change."]
    text = re.sub(r"\b(cut|unstack)\(.*?\)", "", text)  # whose arguments are not the reader's
    if not (named := re.search(r"\b(?!layout)([a-z_]+)=", text)):
        return []
    if named[1] in ("fps", "task", "overwrite"):
        return [f"Here, that is --{named[1]}."]
    return [f"Give an argument of the reader, such as read_table or read_npz, as --set {named[1]}=VALUE."]
