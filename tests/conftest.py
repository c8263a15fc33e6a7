import gc

import pytest
import torch


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("cuda"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture
def no_gc():
    """Clean-up must not wait for the cycle collector."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(
    params=[{"workers": 0}, {"workers": 3}, {"workers": 2, "executor": "processes"}],
    ids=["inline", "threads", "processes"],
)
def workers(request):
    return request.param
