"""All that is settled about a new dataset before its first file is written. Whatever it cannot hold is refused here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from episodepipes.extending import DataError, Episode, StepReader, rate_of
from episodepipes.formats.lerobot.features import COUNTED
from episodepipes.formats.lerobot.writing.features import settle_features
from episodepipes.formats.lerobot.writing.files import VERSIONS
from episodepipes.formats.lerobot.writing.meta import MetaColumns
from episodepipes.formats.lerobot.writing.modality import carry_modality, complete_modality
from episodepipes.formats.lerobot.writing.texts import DatasetTexts, holds_the_task
from episodepipes.formats.lerobot.writing.videos import plan_videos

_TOLERANCE = 1e-4  # seconds, by which LeRobot v2.1 lets two steps be nearer or further apart than its rate says


@dataclass(frozen=True, kw_only=True)
class DatasetChoices:
    """The arguments of `write_lerobot` that decide what the dataset holds."""

    version: str
    fps: float | None
    task: str | None
    names: Mapping[str, Sequence[str]]
    robot_type: str | None
    modality: Mapping[str, Any] | None
    codec: str | None
    options: Mapping[str, Any]


class DatasetPlan:
    """The episodes, numbered by their places, and what becomes of their keys, texts and meta."""

    def __init__(self, episodes: Sequence[Episode], choices: DatasetChoices) -> None:
        if not episodes:
            raise DataError("No episode reached write_lerobot: the stages before it left none.")
        if empty := [episode.location for episode in episodes if not len(episode)]:
            raise DataError(f"{empty[0]}: has no steps, and LeRobot needs some; filter() it out.")
        self.episodes, self.reader = episodes, StepReader()
        self.firsts = [0, *accumulate(map(len, episodes))]
        """Each episode's first row, and the end."""
        self.fps = _settle_rate(episodes, choices.fps)
        self.version = VERSIONS[choices.version]
        if not self.version.shared:
            _check_timestamps(max(episodes, key=len), self.fps)
        robots = {str(episode.meta.get("robot_type", "")) for episode in episodes}
        self.robot_type = choices.robot_type or (min(robots) if len(robots) == 1 else None)

        keeps_task = not holds_the_task(episodes, choices.task, self.reader)
        self.features = settle_features(episodes, choices.names, keeps_task, self.reader)
        self.modality = carry_modality(episodes, self.features) if choices.modality is None else choices.modality
        self.texts = DatasetTexts(episodes, self.features, self.modality, choices.task)

        elsewhere = {"fps"}
        if not keeps_task:
            elsewhere.add("task")
        if self.robot_type is not None:
            elsewhere.add("robot_type")
        meta = MetaColumns(len(episodes), {*self.features, *COUNTED, "task"})
        for number, episode in enumerate(episodes):
            with self.reader.episode():
                self.texts.add(episode)
                meta.add(
                    number, episode, left_out={"tasks", *elsewhere} if self.texts.replaces_list(episode) else elsewhere
                )
        self.meta, self.meta_as_json = meta.build()

        self.videos = {}
        for name, feature in self.features.items():
            if files := plan_videos(episodes, name, feature, self.fps, choices.codec, choices.options, self.version):
                self.videos[name] = files
        if choices.modality is None and not self.version.shared:
            self.modality = complete_modality(self.modality, self.features, self.videos)


def _check_timestamps(longest: Episode, fps: float) -> None:
    times = (np.arange(len(longest)) / fps).astype(np.float32)
    if len(uneven := np.flatnonzero(np.abs(np.diff(times) - 1 / fps) > _TOLERANCE)):
        raise DataError(
            f"{longest.location}: has {len(longest):,} steps, and LeRobot v2.1 would refuse the float32 times of more "
            f"than {uneven[0] + 1:,}; cut() it into shorter episodes."
        )


def _settle_rate(episodes: Sequence[Episode], fps: float | None) -> float:
    rates = {rate_of(episode) for episode in episodes if "fps" in episode.meta}
    if fps is not None:
        rates.add(float(fps))
    if len(rates) > 1:
        raise DataError(f"A dataset has one rate, and not {sorted(rates)}; put resample() before write_lerobot.")
    if fps is None and (lacking := [episode for episode in episodes if "fps" not in episode.meta]):
        raise DataError(f"{lacking[0].location}: does not say its rate in steps a second; pass fps=.")
    rate = rates.pop()
    return int(rate) if rate.is_integer() else rate
