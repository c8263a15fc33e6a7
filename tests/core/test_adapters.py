import itertools

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset
from torchdata.nodes import Batcher, Loader, Mapper, Prefetcher
from torchdata.stateful_dataloader import StatefulDataLoader

import episodepipes as ep
from support import as_version_1, episodes, plain, write_npz


def batches():
    return episodes(6, 9) | ep.segment(2, stride=1) | ep.shuffle() | ep.batch(3) | ep.collate(["x"], workers=2)


def two_epochs():
    pipe = batches()
    return plain(pipe), plain(pipe)


@pytest.mark.parametrize("wrap", [lambda node: node, lambda node: Prefetcher(Mapper(node, dict), 1)])
@pytest.mark.parametrize("done", [0, 2, 4])
def test_a_loader_checkpoints_a_node(wrap, done):
    first, second = two_epochs()
    loader = Loader(wrap(batches().node()))
    items = iter(loader)
    assert plain(list(itertools.islice(items, done))) == first[:done]
    resumed = Loader(wrap(batches().node()))
    resumed.load_state_dict(loader.state_dict())
    assert plain(list(resumed)) == first[done:] and plain(list(resumed)) == second
    assert plain(list(items)) == first[done:]


def test_a_loader_saved_at_the_end_of_an_epoch_starts_the_next():
    loader, resumed = Loader(batches().node()), Loader(batches().node())
    list(loader)
    resumed.load_state_dict(loader.state_dict())
    assert plain(list(resumed)) == two_epochs()[1]


def test_their_nodes_can_follow():
    assert list(Loader(Batcher(ep.source(range(4)).node(), 2))) == [[0, 1], [2, 3]]


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_a_dataset_follows_the_pipes_epochs_under_a_dataloader(options):
    dataset = batches().dataset()
    loader = DataLoader(dataset, batch_size=None, **options)
    first = plain(list(loader))
    dataset.set_epoch(1)
    assert (first, plain(list(loader))) == two_epochs()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_dataloader_can_do_the_batching(tmp_path, method):
    windows = write_npz(tmp_path, 4, 4) | ep.read_npz() | ep.segment(2)
    items = windows | ep.map(lambda window: window.episode["x"][window.start : window.start + 2])
    assert plain(list(DataLoader(items.dataset(), 3, num_workers=1, multiprocessing_context=method))) == [
        [[0, 1], [2, 3], [1000, 1001]],
        [[1002, 1003]],
    ]


@pytest.mark.filterwarnings("ignore:.*set_vital")
def test_a_stateful_dataloader_resumes():
    loader, resumed = (StatefulDataLoader(batches().dataset(), batch_size=None, num_workers=2) for _ in range(2))
    list(itertools.islice(loader, 2))
    resumed.load_state_dict(loader.state_dict())
    assert plain(list(resumed)) == two_epochs()[0][2:]


def test_a_dataset_rebuilds_any_batch():
    dataset, first = batches().dataset(), two_epochs()[0]
    assert len(dataset) == 5 and plain(dataset.__getitems__([4, 0, torch.tensor(-2)])) == [first[4], first[0], first[3]]
    with pytest.raises(IndexError):
        dataset[5]


def test_single_rows_are_those_of_the_batches_in_any_order():
    fields = {"a/x": ep.Field("x", [0, 1], mask="a/real"), "goal": ep.Field("x", goal=ep.Goal())}
    steps = episodes(6, 9) | ep.segment(None) | ep.shuffle()
    pipe = steps | ep.batch(4) | ep.collate(fields, nested=True) | ep.map(lambda batch: (batch, batch["goal"] + 1))
    dataset = pipe.dataset(rows=True)
    for epoch in range(2):
        dataset.set_epoch(epoch)
        assert plain(list(DataLoader(dataset, 4))) == plain([list(pair) for pair in pipe])
    torch.testing.assert_close(dataset.__getitems__([14, 3, 3, -1]), [dataset[index] for index in (14, 3, 3, 14)])


def test_a_single_row_is_augmented_as_in_its_batch():
    pictures = torch.arange(6 * 8 * 8 * 3).reshape(6, 8, 8, 3).to(torch.uint8).numpy()
    windows = ep.source([ep.Episode.from_arrays({"image": pictures})]) | ep.segment(2, stride=1)
    pipe = windows | ep.batch(5) | ep.collate(["image"]) | ep.augment(ep.transforms.random_crop(4, 4), ["image"])
    assert plain(list(DataLoader(pipe.dataset(rows=True), 5))) == plain(pipe)


def test_what_has_no_single_rows_is_refused():
    steps = episodes(6) | ep.segment(2)
    for pipe, message in [
        (steps, "segment in the place of batch"),
        (batches() | ep.take(1), "take in the place of batch"),
        (steps | ep.batch(2) | ep.collate(time_first=True), "time_first"),
        (batches() | ep.map(lambda batch: {"sum": batch["x"].sum()}), '"sum" has no such axis'),
    ]:
        with pytest.raises(TypeError, match=message):
            pipe.dataset(rows=True)[0]


def test_a_stream_has_no_dataset():
    with pytest.raises(TypeError, match="After prefetch"):
        (batches() | ep.prefetch()).dataset()


@pytest.mark.integration
def test_a_pipe_inside_a_dataloader_names_the_adapter():
    class Wrapper(IterableDataset):
        def __iter__(self):
            return iter(batches())

    with pytest.raises(RuntimeError, match=r"pipe\.dataset\(\)"):
        list(DataLoader(Wrapper(), num_workers=1, multiprocessing_context="fork"))
    with pytest.raises(TypeError, match=r"pipe\.dataset\(\)"):
        list(DataLoader(batches()))


@pytest.mark.filterwarnings("ignore:.*set_vital")
@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_a_stateful_dataloader_resumes_in_the_saved_epoch(options):
    loader, resumed = (StatefulDataLoader(batches().dataset(), batch_size=None, **options) for _ in range(2))
    loader.dataset.set_epoch(1)
    list(itertools.islice(loader, 2))
    resumed.load_state_dict(loader.state_dict())
    assert plain(list(resumed)) == two_epochs()[1][2:]
    resumed.dataset.set_epoch(0)
    assert plain(list(resumed)) == two_epochs()[0]


@pytest.mark.filterwarnings("ignore:.*set_vital")
@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_dataloader_saved_after_an_epoch_goes_on_with_the_next(workers):
    loader, resumed = (StatefulDataLoader(batches().dataset(), batch_size=None, num_workers=workers) for _ in range(2))
    list(loader)
    resumed.load_state_dict(loader.state_dict())
    resumed.dataset.set_epoch(1)
    assert plain(list(resumed)) == two_epochs()[1]


def loader_of(seed=0, size=2, **options):
    pipe = episodes(7, 8) | ep.segment(3, **options) | ep.shuffle(seed) | ep.batch(size, drop_last=True)
    return StatefulDataLoader(pipe.dataset(), batch_size=None)


@pytest.mark.filterwarnings("ignore:.*set_vital")
@pytest.mark.parametrize(("change", "message"), [({"seed": 1}, "seed=1"), ({"size": 3}, r"batch\(size=3")])
def test_a_stateful_dataloader_refuses_another_order_or_batch_size(change, message):
    loader, resumed = loader_of(), loader_of(**change)
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(ep.StateError, match=message):
        list(resumed)


def test_a_dataset_takes_no_position():
    next(iter(pipe := batches()))
    with pytest.raises(ep.StateError, match="load it into the pipe"):
        pipe.dataset().load_state_dict(pipe.state_dict())


def test_a_dataset_finishes_an_epoch_of_version_1_or_says_how_to():
    old, new = (episodes(7, 8) | ep.segment(3, drop_last=drop) | ep.shuffle() for drop in (True, False))
    state = as_version_1(old)
    (dataset := (new | ep.batch(6)).dataset()).load_state_dict(state)
    assert plain(dataset[0]) == plain(old) and dataset.state_dict() == state
    dataset.set_epoch(1)
    assert len(dataset[0]) == 6
    with pytest.raises(ep.StateError, match="drop_last=True"):
        new.dataset().load_state_dict(state)
