"""Keys such as "rgb_{step}" or "{episode}/obs/{step:05d}", in both directions."""

import re
import string
from collections.abc import Iterable

from episodepipes.extending import quoted

Label = int | str
"""What stands for {episode}."""

_PATTERNS = {"step": "[0-9]+", "episode": ".+?"}


class Template:
    """Makes the key of an episode and a step, and tells both from a key."""

    def __init__(self, text: str) -> None:
        self.text = text
        parts = list(string.Formatter().parse(text))
        self.names = [name for _, name, _, _ in parts if name is not None]
        if set(self.names) - set(_PATTERNS) or len(set(self.names)) < len(self.names):
            raise ValueError(f'A key may hold {{step}} and {{episode}}, each once; "{text}" has {quoted(self.names)}.')
        self.prefix = next((plain for plain, *_ in parts), "").encode()
        """What every such key starts with."""
        groups = (re.escape(plain) + (f"(?P<{name}>{_PATTERNS[name]})" if name else "") for plain, name, _, _ in parts)
        self._pattern = re.compile("".join(groups).encode(), re.DOTALL)
        # Most templates end in a plain {step}, and their keys can be made without str.format.
        self._before_step = text.removesuffix("{step}") if parts and parts[-1][1:] == ("step", "", None) else None
        self._plain = self._before_step is not None and self.names == ["step"]

    def key(self, episode: Label, step: int) -> bytes:
        return self.text.format(episode=episode, step=step).encode()

    def keys(self, episode: Label, steps: Iterable[int]) -> list[bytes]:
        if self._before_step is None:
            return [self.key(episode, step) for step in steps]
        before = self._before_step.format(episode=episode).encode()
        return [b"%b%d" % (before, step) for step in steps]

    def parse(self, key: bytes) -> tuple[Label, int] | None:
        """The episode (0 if the template has none) and step for which the template gives exactly this key."""
        if (match := self._pattern.fullmatch(key)) is None:
            return None
        step = int(match["step"])
        if self._plain:
            return (0, step) if b"%d" % step == match["step"] else None
        text = match["episode"].decode(errors="replace") if "episode" in self.names else "0"
        labels: list[Label] = [int(text), text] if text.isascii() and text.isdigit() else [text]
        for label in labels:
            try:
                if self.key(label, step) == key:
                    return label, step
            except ValueError:  # text where the template asks for a number
                pass
        return None
