"""What holds for `write_npz` and `write_lmdb` alike."""

import numpy as np
import pytest

import episodepipes as ep
from episodepipes.formats.common import zips

WRITERS = {
    "npz": ep.write_npz,
    "lmdb": lambda folder: ep.write_lmdb(folder, {"obs": "{episode}/{step}"}, workers=0),
}


@pytest.mark.parametrize("name", WRITERS)
def test_an_array_of_many_episodes_is_inflated_once(name, tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "flat.npz", obs=np.arange(600.0).reshape(200, 3), done=np.arange(200) % 10 == 9)
    sizes, whole = [], zips.Member.whole
    monkeypatch.setattr(zips.Member, "whole", lambda member, stream: sizes.append(member.size) or whole(member, stream))
    (ep.open_dataset(tmp_path / "flat.npz") | WRITERS[name](tmp_path / "out")).run()
    assert sum(size > 600 * 8 for size in sizes) == 1
