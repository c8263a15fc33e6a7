import numpy as np
import pytest
from PIL import Image

from support import run_script

WITHOUT_EXTRAS = """
    import sys

    for name in "accelerate aiobotocore aiohttp botocore dask gcsfs gymnasium lightning minari pytest s3fs".split():
        sys.modules[name] = None
    import episodepipes.testing
    from episodepipes.cli.main import main

    if __name__ == "__main__":
        sys.exit(main(["demo", "out"]) or main(["check", "out/episodes"]) or main(["inspect", "s3://bucket"]) - 2)
"""


@pytest.mark.integration
def test_the_demo_runs_each_recipe_with_no_optional_package(tmp_path):
    printed, errors = run_script(tmp_path, WITHOUT_EXTRAS)
    assert "gr1.windows: 361 windows" in printed and "[19, 10, 3, 200, 200]" in printed
    assert "genrl.sequences: 9,600 windows" in printed and "[48, 10, 3, 64, 64]" in printed
    assert "diamond.sample: 144 windows" in printed and "[16, 10, 3, 128, 128]" in printed
    assert "minerl.sequences: 80 windows" in printed and "[8, 10, 64, 64, 3]" in printed
    assert "dreamer.ReplayBuffer: 500 windows" in printed and "add_embeddings: 8 written" in printed
    assert "1,128 steps read; findings: 0" in printed and "pip install s3fs" in errors
    for name in ("gr1", "genrl", "diamond", "minerl", "dreamer"):
        assert np.asarray(Image.open(tmp_path / f"out/{name}.png"))[50:110, 20:90].mean() < 150
