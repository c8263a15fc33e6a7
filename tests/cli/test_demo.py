import numpy as np
from PIL import Image

from episodepipes.cli.demo import main


def test_the_demo_runs_each_recipe_and_saves_a_picture(tmp_path, capsys):
    main([str(tmp_path / "out")])
    printed = capsys.readouterr().out
    assert "gr1.windows: 361 windows" in printed and "[19, 10, 3, 200, 200]" in printed
    assert "genrl.sequences: 9,600 windows" in printed and "[48, 10, 3, 64, 64]" in printed
    assert "diamond.sample: 144 windows" in printed and "[16, 10, 3, 128, 128]" in printed
    assert "minerl.sequences: 80 windows" in printed and "[8, 10, 64, 64, 3]" in printed
    assert "dreamer.ReplayBuffer: 500 windows" in printed and "add_embeddings: 8 written" in printed
    picture = np.asarray(Image.open(tmp_path / "out/batch.png"))
    assert picture.shape == (20 * 66 + 2, 10 * 66 + 2, 3) and picture[2:66, 2:66].std() > 10
