"""How an LMDB's keys are named and its values coded, which its reader and its writer must agree on."""

from collections.abc import Mapping

from episodepipes.extending import quoted
from episodepipes.formats.common.key_templates import Template
from episodepipes.formats.lmdb.codecs import Codec, CodecSpec


def name_note(template: Template) -> bytes:
    """The key of the note on what a template's values mean."""
    return f"episodepipes:{template.text}".encode()


class Keys:
    """The template and the codec of each name, checked against each other."""

    def __init__(
        self,
        keys: Mapping[str, str],
        codec: CodecSpec,
        codecs: Mapping[str, CodecSpec],
        episode_key: str | None,
        done_key: str | None,
        last_step_key: str | None,
    ) -> None:
        self.episode_key, self.done_key, self.last_step_key = episode_key, done_key, last_step_key
        self.templates = {name: Template(text) for name, text in keys.items()}
        self.per_step = [name for name, template in self.templates.items() if "step" in template.names]
        self.markers = {key: Template(key) for key in (episode_key, done_key) if key is not None}
        if not self.per_step:
            raise ValueError('An LMDB needs at least one key with {step} in it, such as "image_{step}".')
        nested = {"episode" in self.templates[name].names for name in self.per_step}
        self.nested = True in nested
        """Whether the columns' keys name their episode."""
        if len(nested) > 1 or (self.markers and self.nested):
            raise ValueError("Tell episodes apart in one way: episode_key, done_key, or {episode} in every column.")
        for marker, template in self.markers.items():
            if template.names != ["step"]:
                raise ValueError(f'episode_key and done_key are templates with {{step}}; "{marker}" is not.')
        names = [*keys, *self.markers, *([last_step_key] if last_step_key else [])]
        if unknown := codecs.keys() - set(names):
            raise ValueError(f"codecs names {quoted(sorted(unknown))}, but the keys are {quoted(names)}.")
        self.codecs = {name: Codec(codecs.get(name, codec)) for name in names}
