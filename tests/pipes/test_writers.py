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


def test_names_that_are_too_many_for_an_npz_file_can_be_taken_away(tmp_path):
    wide = ep.source([ep.Episode.from_arrays({"x": np.ones((2, 9000))})])
    wide |= ep.declare("x", names=[f"cell_{k}" for k in range(9000)])
    with pytest.raises(ep.DataError, match=r"names=\[\]"):
        (wide | ep.write_npz(tmp_path)).run()
    (wide | ep.declare("x", names=[]) | ep.write_npz(tmp_path)).run()
    assert not ep.open_dataset(tmp_path).peek().meaning("x").names
