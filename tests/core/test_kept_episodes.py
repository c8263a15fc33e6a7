"""The episodes that tables keep once they were made."""

import gc

import h5py
import numpy as np

import episodepipes as ep


def count_episodes():
    gc.collect()
    return sum(type(value) is ep.Episode for value in gc.get_objects())


def test_what_is_kept_does_not_grow_with_the_files(tmp_path, monkeypatch):
    monkeypatch.setattr("episodepipes.core.table._KEPT", 8)
    for number in range(20):
        with h5py.File(tmp_path / f"{number}.hdf5", "w") as file:
            for demo in range(6):
                file[f"data/demo_{demo}/actions"] = np.zeros((3, 2))
    before = count_episodes()
    pipe = ep.open_dataset(tmp_path) | ep.segment(3) | ep.shuffle() | ep.batch(4) | ep.collate(["actions"], workers=0)
    assert sum(len(batch["mask"]) for batch in pipe) == 120
    assert count_episodes() - before <= 24
