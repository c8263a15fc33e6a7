import io
import json
import pickle
import subprocess
import sys
import zipfile
from collections import defaultdict
from functools import reduce

import numpy as np
import pytest
import torch

import episodepipes as ep
import fuzz
from episodepipes.formats.common import npy, pickles
from support import opened


@pytest.mark.integration
@pytest.mark.parametrize("target", fuzz.TARGETS)
def test_damaged_input_gives_data_or_our_error_within_the_caps(target):
    count = "200" if target in ("recordings", "bag_messages") else "1000"  # each of these writes several indexes
    run = subprocess.run([sys.executable, fuzz.__file__, target, count], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert min(json.loads(run.stdout)[outcome] for outcome in ("data", "refused")) >= 10


def doubled(make, times=90):
    return reduce(lambda inner, _: make(inner), range(times), 0)


class Listed:
    def __reduce__(self):
        return list, (torch.zeros(1).expand(2**25),)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\x80\x02Nr\xff\xff\xff\x7f.", "memo"),
        (b"Np2147483647\n.", "memo"),
        (b"\x80\x02})" + b"\x85" * 300_000 + b"Ns.", "nested too deeply"),
        (b"\x80\x02})" + b"2\x86" * 90 + b"Ns.", "so often"),
        (pickle.dumps(doubled(lambda inner: [inner, inner])), "so often"),
        (pickle.dumps(doubled(lambda inner: {0: inner, 1: inner})), "so often"),
        (pickle.dumps([0, *["x" * 2**20] * 10_000]), "so often"),
        (b"\x80\x04\x95" + (2**40).to_bytes(8, "little") + b"N.", "cut short"),
        (pickle.dumps(torch.zeros(1).expand(2**30)), "claims a shape"),
        (pickle.dumps(np.empty((2**40, 0))), "claims a shape"),
        (pickle.dumps(Listed()), "takes an array apart"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_small_pickle_cannot_cost_much(data, cause):
    with pytest.raises(ep.DataError, match=cause):
        pickles.loads(data)


def test_a_pickle_that_passed_vouches_only_for_those_that_differ_in_their_data():
    sound = b"\x80\x02J\0\0\0\0r\0\0\0\0."
    assert [pickles.loads(data) for data in (sound, sound.replace(b"J\0", b"J\7"))] == [0, 7]
    with pytest.raises(ep.DataError, match="memo"):
        pickles.loads(sound.replace(b"\0.", b"\x01."))


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_the_limits_are_above_real_use(protocol):
    frame = np.ones((64, 64, 3), np.uint8)
    steps = [{"frame": frame, "info": {"x": np.float32(step), "empty": np.empty((0, 3))}} for step in range(2000)]
    assert len(pickles.loads(pickle.dumps(steps, protocol))) == 2000
    repeated = [list(np.zeros(100_000, bool)), [list(range(512))] * 2500, [np.zeros((480, 640, 3), "u1")] * 2000]
    assert [len(pickles.loads(pickle.dumps(value, protocol))) for value in repeated] == [100_000, 2500, 2000]
    assert pickles.loads(pickle.dumps(defaultdict(bool), protocol))["absent"] is False
    assert pickles.loads(pickle.dumps(deep := doubled(lambda inner: [inner]), protocol)) == deep
    assert pickles.loads(pickle.dumps(torch.zeros(1).expand(1000, 3, 64, 64), protocol)).size == 12_288_000


@pytest.mark.parametrize(("dtype", "shape"), [("<f4", (2**40, 0)), ("|V0", (2**40,)), ("|O", (2**30,))])
def test_an_npz_cannot_claim_steps_that_take_no_bytes(tmp_path, dtype, shape):
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), {"descr": dtype, "fortran_order": False, "shape": shape})
    with zipfile.ZipFile(tmp_path / "e.npz", "w") as archive:
        archive.writestr("x.npy", file.getvalue())
    with pytest.raises(ep.DataError, match="claims"):
        opened(tmp_path / "e.npz", ep.read_npz())
    with pytest.raises(ep.DataError):
        npy.loads(file.getvalue())


def test_views_of_one_storage_count_against_max_bytes(tmp_path):
    storage = torch.zeros(1000)
    torch.save({"x": [storage[:] for _ in range(100)]}, tmp_path / "e.pt")
    with pytest.raises(ep.DataError, match="max_bytes"):
        opened(tmp_path / "e.pt", ep.read_torch(max_bytes=100_000))["x"][:]


@pytest.mark.parametrize("damage", [{"highest": float("nan")}, {"weights": torch.ones(1)}, {"alpha": None}])
def test_a_damaged_state_leaves_the_buffer_as_it_was(damage):
    buffer = ep.ReplayBuffer(9)
    buffer.priorities()
    for step in range(3):
        buffer.add({"x": step})
    state = buffer.state_dict()
    buffer.add({"x": 3})
    with pytest.raises(ep.StateError, match="damaged"):
        buffer.load_state_dict(state | {"priorities": state["priorities"] | damage})
    assert len(buffer) == 4
