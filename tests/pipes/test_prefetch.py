import contextlib
import threading
import time
from collections import OrderedDict, namedtuple

import pytest
import torch

import episodepipes as ep
from episodepipes.tensors import devices
from support import episodes

Pair = namedtuple("Pair", "left right")


def test_it_reads_ahead_by_its_depth_and_the_state_counts_what_was_received():
    made, enough = [], threading.Event()
    pipe = ep.source(range(99)) | ep.map(lambda n: made.append(n) or (n == 3 and enough.set())) | ep.prefetch(depth=3)
    items = iter(pipe)
    next(items)
    assert enough.wait(30) and pipe.state_dict()["position"] == 1 and len(pipe) == 99
    pipe.close()
    assert made == [0, 1, 2, 3]


def test_tensors_are_found_in_nested_batches():
    batch = {"a": OrderedDict(b=[torch.ones(1), "text"]), "c": Pair(torch.ones(2), None)}
    moved = (ep.source([batch]) | ep.prefetch("meta")).peek()
    assert moved["a"]["b"][0].is_meta and moved["a"]["b"][1] == "text" and moved["c"].left.is_meta
    assert batch["c"].left.is_cpu


def test_waited_is_the_consumers_wait(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    pipe = ep.source([3.0, 0.5]) | ep.map(lambda seconds: now.__setitem__(0, now[0] + seconds))
    assert [pipe.waited for _ in pipe] == [3.0, 0.5]


def test_cuda_without_a_gpu_is_a_clear_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="finds no GPU"):
        list(ep.source([1]) | ep.prefetch("cuda"))


@pytest.fixture
def cuda_calls(monkeypatch):
    """Stands in for CUDA, and logs (thread, current stream, call). The consumer's device is 3, and others' is 0."""
    log, local, consumer = [], threading.local(), threading.get_ident()

    def current_device():
        return getattr(local, "device", 3 if threading.get_ident() == consumer else 0)

    def note(*call):
        log.append(
            ("consumer" if threading.get_ident() == consumer else "background", getattr(local, "stream", None), *call)
        )

    class Stream:
        def __init__(self, device, name="side"):
            self.name = f"{name} on {device}"
            self.events = 0

        def record_event(self):
            self.events += 1
            note("record", self.name, self.events)
            return self.events

        def wait_event(self, event):
            note("wait", self.name, event)

    @contextlib.contextmanager
    def on_device(index):
        before, local.device = current_device(), index
        yield
        local.device = before

    @contextlib.contextmanager
    def on_stream(stream):
        local.stream = stream.name
        yield
        local.stream = None
        assert current_device() == 3, "torch sets the earlier device again here, which makes a context on it"

    def pin(tensor):
        note("pin", int(tensor), f"cuda:{current_device()}")
        return tensor + 100

    def to(tensor, device, non_blocking=False):
        note("copy", int(tensor), str(device), non_blocking)
        return tensor + 1000

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", current_device)
    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: Stream(device, "compute"))
    monkeypatch.setattr(torch.cuda, "stream", on_stream)
    monkeypatch.setattr(torch.cuda, "device", on_device)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    monkeypatch.setattr(torch.Tensor, "to", to)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: note("keep", int(tensor), stream.name))
    devices._side_stream.cache_clear()
    yield log
    devices._side_stream.cache_clear()


@pytest.mark.parametrize("after", [ep.take(9), ep.repeat(1)])
def test_the_order_of_stream_calls(cuda_calls, after):
    batches = [{"a": torch.tensor(n), "deep": {"b": [torch.tensor(n + 1)]}} for n in (10, 20)]
    for batch in ep.source(batches) | ep.prefetch("cuda") | after:
        cuda_calls.append(("consumer", None, "use", int(batch["a"]), int(batch["deep"]["b"][0])))

    side, compute = "side on cuda:3", "compute on cuda:3"
    assert [call[1:] for call in cuda_calls if call[0] == "background"] == [
        call
        for event, n in [(1, 10), (2, 20)]
        for call in [
            (side, "pin", n, "cuda:3"),
            (side, "copy", n + 100, "cuda:3", True),
            (side, "pin", n + 1, "cuda:3"),
            (side, "copy", n + 101, "cuda:3", True),
            (None, "record", side, event),
        ]
    ]
    assert [call[2:] for call in cuda_calls if call[0] == "consumer"] == [
        call
        for event, n in [(1, 1110), (2, 1120)]
        for call in [("wait", compute, event), ("keep", n, compute), ("keep", n + 1, compute), ("use", n, n + 1)]
    ]


def test_a_bare_cuda_is_the_consumers_device_also_behind_another_thread(cuda_calls):
    list(ep.source([torch.tensor(1)]) | ep.prefetch("cuda") | ep.prefetch())
    assert [call[4] for call in cuda_calls if call[2] == "copy"] == ["cuda:3"]


def test_all_epochs_and_pipes_copy_on_one_stream(cuda_calls):
    pipe = ep.source([torch.tensor(1)]) | ep.prefetch("cuda")
    for epoch in pipe, pipe, ep.source([torch.tensor(1)]) | ep.prefetch("cuda:3"):
        list(epoch)
    assert [call[4] for call in cuda_calls if call[2] == "record"] == [1, 2, 3]


@pytest.mark.parametrize("device", [None, "cuda"])
def test_the_stages_before_it_run_on_the_consumers_gpu(cuda_calls, device):
    assert list(ep.source([1]) | ep.map(lambda _: torch.cuda.current_device()) | ep.prefetch(device)) == [3]


def test_only_the_consumers_thread_copies_to_other_devices(cuda_calls):
    assert list(ep.source([{"a": torch.tensor(1)}]) | ep.prefetch("mps")) == [{"a": 1001}]
    assert cuda_calls == [("consumer", None, "copy", 1, "mps", False)]


@pytest.mark.parametrize("size", [2, 2**16])
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32])
def test_expanded_and_turned_tensors_are_pinned_whole(monkeypatch, size, dtype):
    """`pin_memory` copies into a tensor of the same strides, which fails where those overlap."""
    empty_like = torch.empty_like
    monkeypatch.setattr(torch, "empty_like", lambda tensor, pin_memory: empty_like(tensor))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda t: t.new_empty_strided(t.shape, t.stride()).copy_(t))
    row = (torch.arange(size) % 7).to(dtype)
    for tensor in (row.expand(3, size), row.repeat(3, 1).T):
        assert torch.equal(devices._pin_tensor(tensor), tensor)


def filled(count, size):
    return ep.source(range(1, count + 1)) | ep.map(lambda n: {"deep": [torch.full((size,), n, dtype=torch.uint8)]})


@pytest.mark.cuda
def test_a_batch_is_never_seen_half_copied(monkeypatch):
    """Each copy is held back on the side stream, so a consumer that did not wait would read stale memory."""
    to = torch.Tensor.to

    def slow(tensor, *arguments, **options):
        torch.cuda._sleep(200_000_000)
        return to(tensor, *arguments, **options)

    monkeypatch.setattr(torch.Tensor, "to", slow)
    ends = [torch.stack(torch.aminmax(batch["deep"][0])) for batch in filled(8, 2**24) | ep.prefetch("cuda")]
    assert torch.stack(ends).tolist() == [[n, n] for n in range(1, 9)]


@pytest.mark.cuda
@pytest.mark.parametrize("own_stream", [False, True])
def test_a_batch_is_not_overwritten_while_the_gpu_still_needs_it(own_stream):
    """The consumer's stream lags far behind its thread, which has long since dropped each batch."""
    ends = []
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        for batch in filled(16, 2**22) | ep.prefetch("cuda"):
            torch.cuda._sleep(200_000_000)
            ends.append(torch.stack(torch.aminmax(batch["deep"][0])))
        assert torch.stack(ends).tolist() == [[n, n] for n in range(1, 17)]


@pytest.mark.cuda
def test_batches_on_the_gpu_equal_those_on_the_cpu(workers):
    batches = episodes(90, 70, side=64) | ep.segment(8, stride=1) | ep.shuffle() | ep.batch(8) | ep.collate(**workers)
    on_gpu = list(batches | ep.prefetch("cuda"))
    assert all(tensor.is_cuda for batch in on_gpu for tensor in batch.values())
    torch.testing.assert_close(on_gpu, list(batches), check_device=False, rtol=0, atol=0)


@pytest.mark.cuda
@pytest.mark.parametrize("device", [None, "cuda"])
def test_a_tensor_that_is_made_on_the_gpu_is_waited_for(device):
    def slowly(value):
        tensor = torch.zeros(2**20, device="cuda")
        torch.cuda._sleep(200_000_000)
        return tensor.fill_(value)

    with torch.cuda.stream(torch.cuda.Stream()):
        least = [tensor.min() for tensor in ep.source(range(1, 9)) | ep.map(slowly) | ep.prefetch(device)]
        assert torch.stack(least).tolist() == list(range(1, 9))
