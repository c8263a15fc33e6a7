"""A shard's episodes, which are made only when they are wanted."""

import posixpath
import re
from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial

from episodepipes.extending import (
    Column,
    DataError,
    Episode,
    EpisodeTable,
    File,
    LazyColumns,
    Texts,
    lists_of_names,
    select_files,
)
from episodepipes.formats.common.errors import naming
from episodepipes.formats.common.known_format import Arrangement, Found, KnownFormat
from episodepipes.formats.common.named_arrays import named_keys
from episodepipes.formats.common.pictures import declare_pictures
from episodepipes.formats.rlds.columns import by_step, column
from episodepipes.formats.rlds.decoding import parts_of
from episodepipes.formats.rlds.description import Info, TfdsFeature, features_beside, info_beside
from episodepipes.formats.rlds.records import Index, TfRecord
from episodepipes.formats.rlds.shards import choose_shards

_SHARD = re.compile(r"\.(tfrecords?|array_record|riegeli)(-[-\dof]+)?$", re.IGNORECASE)


@dataclass(eq=False)
class Rlds(KnownFormat):
    keys: Collection[str] | None = None
    _: KW_ONLY
    verify: bool = False

    layout, title, sign, reader = "rlds", "RLDS", "*.tfrecord-*", "read_rlds"
    companions = ("table", "bag")
    also_reads = r"(features|dataset_info|metadata)\.json$|\.labels\.txt$"
    many = indexed = True

    def __post_init__(self) -> None:
        lists_of_names(keys=self.keys)
        self._described: dict[str, tuple[list[TfdsFeature], Info]] = {}

    def recognise(self, files: Sequence[File]) -> Sequence[File]:
        return select_files(files, (".tfrecord", ".array_record", ".riegeli"), _SHARD.search)

    def arrange(self, found: Found) -> Arrangement:
        asked, found = found.take_options("split")
        shards, which = choose_shards(found, asked.get("split"))
        return Arrangement(f"{self.title}, {which}", shards, found.configure(self))

    def open(self, file: File) -> EpisodeTable:
        if (folder := posixpath.dirname(file.url)) not in self._described:
            self._described[folder] = features_beside(file), info_beside(file)
        features, info = self._described[folder]
        with naming(file):
            index = Index(file, features)
            if (named := info.identify(file)) is not None:
                listed = info.counts[named.split][named.number : named.number + 1]
                if listed not in ([], [len(index.lengths)]):
                    raise DataError(f"it has {len(index.lengths)} episodes, where {listed[0]} are listed")
        shard = _OpenShard(file, index, features, self._choose_features(file, features), self.verify)
        return EpisodeTable(Texts.of(map(shard.id, range(len(index.lengths)))), index.lengths, shard.episode)

    def _choose_features(self, file: File, features: list[TfdsFeature]) -> list[TfdsFeature]:
        wanted = set(named_keys(self.keys or (), [feature.key for feature in features], file))
        return [feature for feature in features if self.keys is None or feature.key in wanted]


class _OpenShard:
    def __init__(
        self, file: File, index: Index, declared: list[TfdsFeature], chosen: list[TfdsFeature], verify: bool
    ) -> None:
        self._file, self._index, self._verify = file, index, verify
        self._name = file.id or file.name
        self._by_step = [feature.stored for feature in declared if by_step(feature)]
        self._steps = {feature.key: feature for feature in chosen if feature.per_step}
        self._meta = {  # one that is named like a key of the steps must give way
            f"episode/{feature.key}" if feature.key in self._steps else feature.key: feature
            for feature in chosen
            if not feature.per_step
        }
        self._schema = declare_pictures(key for key, feature in self._steps.items() if feature.encoding == "picture")

    def id(self, number: int) -> str:
        return f"{self._name}/{number}"

    def episode(self, number: int) -> Episode:
        record = TfRecord(self._file, self._index, number, self._by_step, self._verify)
        location = f"{self._file}, episode {number}"

        def lazily(features: dict[str, TfdsFeature]) -> LazyColumns:
            present = {
                key: one for key, one in features.items() if all(map(record.entries.__contains__, parts_of(one)))
            }
            return LazyColumns(present, partial(self._column, record, present, location))

        id, columns, meta = self.id(number), lazily(self._steps), lazily(self._meta)
        return Episode(id, record.length, columns, meta_columns=meta, location=location, schema=self._schema)

    def _column(self, record: TfRecord, features: dict[str, TfdsFeature], location: str, key: str) -> Column:
        return column(record, features[key], location)
