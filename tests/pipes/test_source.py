import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, DistributedSampler
from torch.utils.data.datapipes.iter import IterableWrapper as DataPipe
from torchdata.nodes import IterableWrapper, Mapper, SamplerWrapper

import episodepipes as ep
from support import check_resumes


class Squares(Dataset):
    def __init__(self):
        self.loaded = []

    def __len__(self):
        return 100

    def __getitem__(self, index):
        self.loaded.append(index)
        return index**2


def test_a_dataset_can_seek_and_loads_only_what_is_delivered():
    squares = Squares()
    share = list(ep.source(squares) | ep.shuffle() | ep.take(6) | ep.shard(rank=0, world_size=2))
    assert len(share) == 3 and share == [index**2 for index in squares.loaded]


def test_an_array_is_a_source():
    assert list(ep.source(np.arange(3)) | ep.take(1, 3)) == [1, 2]


def sampler():
    return DistributedSampler(range(7), num_replicas=1, rank=0)


SHUFFLING = {
    "node": lambda: Mapper(SamplerWrapper(sampler()), int),
    "datapipe": lambda: DataPipe(range(7)).shuffle(),
    "sampler": sampler,
}


@pytest.mark.parametrize("name", SHUFFLING)
def test_a_source_that_shuffles_itself_resumes_in_a_later_epoch(name):
    before = torch.get_rng_state()
    pipe = ep.source(SHUFFLING[name]())
    peeked, first, second = pipe.peek(), list(pipe), list(pipe)
    assert first != second and sorted(first) == sorted(second) == list(range(7)) and peeked == first[0]
    check_resumes(lambda: ep.source(SHUFFLING[name]()) | ep.batch(2), epoch=2)
    assert torch.get_rng_state().equal(before)


def test_a_plain_node_gives_everything_each_epoch():
    pipe = ep.source(IterableWrapper(range(3)))
    assert [list(pipe) for _ in range(3)] == [[0, 1, 2]] * 3


def test_a_used_iterator_is_an_error_not_an_empty_epoch():
    pipe = ep.source(n for n in range(3))
    assert list(pipe) == [0, 1, 2]
    with pytest.raises(RuntimeError, match="has been used"):
        list(pipe)


def test_a_node_that_is_moved_mid_epoch_is_an_error():
    pipe = ep.source(IterableWrapper(range(6)))
    with pytest.raises(RuntimeError, match="one position"):
        for _ in pipe:
            pipe.peek()


def test_a_source_that_counts_epochs_gets_a_new_one_for_each_pass():
    pipe = ep.source(sampler()) | ep.repeat(3) | ep.batch(7)
    assert len({tuple(order) for order in [*pipe, *pipe]}) == 6
