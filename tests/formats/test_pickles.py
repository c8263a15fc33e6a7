import collections
import io
import os
import pickle
import re

import numpy as np
import pytest
import torch

import episodepipes as ep
from episodepipes.formats.common import pickles
from episodepipes.formats.common.pickled_vectors import stack_vectors, vector

PROTOCOLS = pytest.mark.parametrize("protocol", [2, 3, 4, 5])
GRID = torch.arange(24.0).reshape(2, 3, 4)
DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.half, torch.double]


class Calls:
    def __init__(self, function, *arguments, state=None):
        self.reduced = function, arguments, state

    def __reduce__(self):
        return self.reduced


@PROTOCOLS
def test_tensors_load_as_arrays(protocol):
    views = [
        GRID[1],
        GRID.permute(2, 0, 1),
        GRID[0, 1, ::2],
        GRID.flatten()[:5],
        GRID[1, 1, 1],
        GRID[0, 0].expand(3, 4),
    ]
    others = [torch.zeros(0, 3), torch.nn.Parameter(GRID), torch.arange(70_000), (GRID * 1j).conj()]
    for tensor in [*(GRID.flatten().to(dtype) for dtype in DTYPES), *views, *others]:
        loaded = pickles.loads(pickle.dumps(tensor, protocol))
        np.testing.assert_array_equal(loaded, tensor.detach().resolve_conj().numpy(), strict=True)
    np.testing.assert_array_equal(pickles.loads(pickle.dumps(GRID.bfloat16(), protocol)), GRID.numpy(), strict=True)


@PROTOCOLS
def test_arrays_and_plain_data_load(protocol):
    grid = GRID.numpy()
    for array in [
        grid,
        grid.T,
        grid.transpose(1, 0, 2),
        grid[:, ::2],
        np.array(["a", "é"]),
        np.array([None, {}]),
        np.ones(0),
    ]:
        np.testing.assert_array_equal(pickles.loads(pickle.dumps(array, protocol)), array, strict=True)
    np.testing.assert_array_equal(pickles.loads(pickle.dumps(grid.astype(">f4"), protocol)), grid)
    data = {
        "scalars": [
            np.float32(1.5),
            np.int64(3),
            np.bool_(True),
            np.str_("a"),
            np.str_(""),
            1j,
            b"",
            b"\xff",
            bytearray(b"a"),
        ],
        "groups": ({1}, frozenset("a"), collections.OrderedDict(a=1), collections.Counter("aa"), torch.Size([2])),
        "default": collections.defaultdict(list, a=[1]),
    }
    assert pickles.loads(pickle.dumps(data, protocol)) == data


def test_numpy_1_names_load():
    data = pickle.dumps([np.arange(3), np.int8(4)], 2).replace(b"numpy._core", b"numpy.core")
    array, scalar = pickle.loads(pickle.dumps(pickles.loads(data)))
    assert type(array) is np.ndarray and array.tolist() == [0, 1, 2] and scalar == 4


@pytest.mark.parametrize("protocol", [4, 5])
@pytest.mark.parametrize("length", [7, 255, 256, 9000])
def test_the_fast_paths_apply_and_agree_with_the_unpickler(protocol, length):
    for dtype in (torch.uint8, torch.int32, torch.half, torch.float32):
        tensors = [torch.arange(n, n + length).to(dtype) for n in range(3)]
        values = [pickle.dumps(tensor, protocol) for tensor in tensors]
        slow = np.stack([pickles.Restricted(io.BytesIO(value)).load() for value in values])
        np.testing.assert_array_equal(np.stack([vector(value) for value in values]), slow, strict=True)
        out = np.empty_like(slow)
        values[1] = re.sub(rb"X.\0\0\0[0-9]+q", b"X\1\0\0\0007q", values[1], flags=re.DOTALL)  # a shorter name
        assert stack_vectors(values, out) and np.array_equal(out, slow)


def test_the_fast_paths_leave_views_alone():
    whole = torch.arange(4)
    for view in (whole[1:], whole[:3], whole.view(2, 2), whole[:1].expand(4)):
        assert vector(pickle.dumps(view)) is None
    assert not stack_vectors([pickle.dumps(whole), pickle.dumps(whole[:1].expand(4))], np.empty((2, 4), np.int64))


@PROTOCOLS
def test_nothing_else_is_called_not_even_inside_a_storage(tmp_path, protocol):
    evil = Calls(os.mkdir, str(tmp_path / "ran"))
    storage = GRID._typed_storage().__reduce__()[1][0]
    for value in (
        evil,
        {"deep": [np.array([evil])]},
        Calls(torch.storage._load_from_bytes, pickle.dumps(evil, 2)),
        Calls(torch.storage._load_from_bytes, storage[:15] + pickle.dumps(evil, 2) + storage[15:]),
    ):
        with pytest.raises(ep.DataError, match=r"the pickle names \w+\.mkdir"):
            pickles.loads(pickle.dumps(value, protocol))
    assert os.listdir(tmp_path) == []


def rebuilt(offset, shape, strides):
    return Calls(torch._utils._rebuild_tensor_v2, GRID._typed_storage(), offset, shape, strides, False, {})


RECONSTRUCT = np.zeros(1).__reduce__()[0]


@pytest.mark.parametrize(
    "value",
    [
        rebuilt(20, (5,), (1,)),
        rebuilt(0, (2,), (-1,)),
        rebuilt(0, (10**6, 10**6), (0, 0)),
        Calls(np.ndarray, (1,), np.dtype(object), b"12345678"),
        Calls(RECONSTRUCT, np.ndarray, (0,), b"b", state=(1, (9,), np.dtype(object), False, [1])),
        Calls(RECONSTRUCT, np.ndarray, (0,), b"b", state=(1, (1,), np.dtype(object), False, b"12345678")),
        Calls(bytearray, 10**12),
    ],
)
def test_allowed_names_cannot_be_misused(value):
    with pytest.raises(ep.DataError):
        pickles.loads(pickle.dumps(value))


def test_a_pickle_cannot_alter_the_loader():
    with pytest.raises(ep.DataError, match="tampers"):
        pickles.loads(b"cnumpy\ndtype\n(N}Vfunction\nNstb.")
    assert pickles.loads(pickle.dumps(np.ones(1))) == 1


def test_every_cut_of_a_tensor_is_an_error():
    data = pickle.dumps(torch.arange(3))
    for size in range(len(data)):
        with pytest.raises(ep.DataError):
            pickles.loads(data[:size])
