"""`check_format` finds each planted fault, under the name of its own check."""

import os
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import episodepipes as ep
from episodepipes.extending import EpisodeTable
from episodepipes.testing import check_format

EXPECTED = [{"x": [5, 6, 7]}, {"x": [8, 9]}]


class Counted(ep.Format):
    """A byte that counts the steps, and then a byte for each."""

    suffixes = (".steps",)

    def open(self, file):
        return ep.Episode.from_arrays({"x": self.column(self.steps(file))})

    def steps(self, file):
        data = Path(file).read_bytes()
        if not data or data[0] != len(data) - 1:
            raise ep.DataError(f"{file}: is cut short.")
        return np.frombuffer(data[1:], np.uint8)

    def column(self, steps):
        return steps


class TakesAll(Counted):
    suffixes = ("",)


class TakesDownloads(Counted):
    def recognise(self, files):
        return [file for file in files if ".steps" in file.name]


class OneId(Counted):
    def open(self, file):
        return replace(super().open(file), id="walk")


class AbsoluteIds(Counted):
    def open(self, file):
        return replace(super().open(file), id=file.url)


class ListsTooFew(Counted):
    many = True

    def open(self, file):
        episode = replace(super().open(file), id=file.id)
        return EpisodeTable([file.id], [len(episode) - 1], lambda _: episode)


class Reversed(Counted):
    def column(self, steps):
        return steps[::-1]


class Steps(ep.Column):
    def __init__(self, values):
        super().__init__(len(values), (), values.dtype)
        self.values, self.process = values, os.getpid()

    def read(self, steps, out):
        out[...] = self.values[steps]


class IgnoresSteps(Counted):
    class Faulty(Steps):
        def read(self, steps, out):
            out[...] = self.values[: len(steps)]

    def column(self, steps):
        return self.Faulty(steps)


class DiffersInWorkers(IgnoresSteps):
    class Faulty(Steps):
        def read(self, steps, out):
            out[...] = self.values[steps] + (os.getpid() != self.process)


class ClaimsTooMany(IgnoresSteps):
    class Faulty(Steps):
        def __init__(self, values):
            super().__init__(np.append(values, values))
            self.values = values


class HoldsALock(Counted):
    def __init__(self):
        self.lock = threading.Lock()


class WritesAnIndex(Counted):
    def open(self, file):
        Path(file).with_suffix(".index").touch()
        return super().open(file)


class KeepsFilesOpen(Counted):
    descriptors = []  # noqa: RUF012

    def open(self, file):
        KeepsFilesOpen.descriptors.append(os.open(file, os.O_RDONLY))
        return super().open(file)


class TrustsItsFile(Counted):
    def steps(self, file):
        return np.frombuffer(Path(file).read_bytes()[1:], np.uint8)


class RaisesItsOwnError(Counted):
    def steps(self, file):
        data = Path(file).read_bytes()
        return np.frombuffer(data, np.uint8, data[0], 1)


@pytest.fixture
def folder(tmp_path):
    for number, arrays in enumerate(EXPECTED):
        (tmp_path / f"{number}.steps").write_bytes(bytes([len(arrays["x"]), *arrays["x"]]))
    yield tmp_path
    while KeepsFilesOpen.descriptors:
        os.close(KeepsFilesOpen.descriptors.pop())


def test_a_sound_format_passes_on_a_folder_or_a_file(folder):
    check_format(Counted(), folder, EXPECTED)
    check_format(Counted(), folder / "1.steps", EXPECTED[1:], skip=["workers"])


@pytest.mark.parametrize(
    ("format", "finding"),
    [
        (TakesAll, 'recognise: it takes .*"README"'),
        (TakesDownloads, 'recognise: it takes "0.steps.partial"'),
        (OneId, 'ids: several episodes have the id "walk"'),
        (AbsoluteIds, "ids: .* for a copy in another folder"),
        (ListsTooFew, "open: .*lists .*0.steps.* with 2 steps"),
        (ClaimsTooMany, "lengths: "),
        (Reversed, 'values: "x" of "0.steps" is not as expected'),
        (IgnoresSteps, r'columns: "x" of "0.steps" fails check_column \(steps'),
        (DiffersInWorkers, "workers: batches on processes differ"),
        (HoldsALock, "pickle: .*lock"),
        (WritesAnIndex, 'writes: reading wrote or removed "0.index", "1.index"'),
        (KeepsFilesOpen, "leaks: reading left 2 files open"),
        (TrustsItsFile, "truncation: with 0.steps cut to 3 of its 4 bytes, it gives other episodes"),
        (RaisesItsOwnError, "truncation: .* it raises ValueError"),
    ],
)
def test_a_planted_fault_is_found_and_the_data_is_left_alone(folder, format, finding):
    with pytest.raises(AssertionError, match=finding):
        check_format(format(), folder, EXPECTED, skip=[] if format is DiffersInWorkers else ["workers"])
    assert sorted(path.name for path in folder.iterdir()) == ["0.steps", "1.steps"]


def test_the_folders_of_other_formats_are_tried(folder, tmp_path_factory):
    ((other := tmp_path_factory.mktemp("other")) / "dance.steps").touch()
    with pytest.raises(AssertionError, match=r'recognise: it takes "dance\.steps"'):
        check_format(Counted(), folder, others=[other], skip=["workers"])


def test_wrong_arguments_are_refused(folder):
    with pytest.raises(ValueError, match='skip names "cut", but the checks are "recognise"'):
        check_format(Counted(), folder, skip=["cut"])
    with pytest.raises(TypeError, match="an instance of a Format"):
        check_format(Counted, folder)
    with pytest.raises(ValueError, match="needs a local folder or file"):
        check_format(Counted(), folder / "absent")
