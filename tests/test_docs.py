import doctest
import importlib
import pkgutil
import re
import shutil
from pathlib import Path

import pytest
import torch

import episodepipes
from episodepipes.testing import write_rlds
from episodepipes.testing.made_research import write_diamond, write_genrl, write_gr1, write_minerl, write_mp4
from episodepipes.testing.made_robots import write_calvin, write_lerobot, write_robomimic
from samples import write_d4rl
from videos import painted

ROOT = Path(__file__).parents[1]
MODULES = [
    importlib.import_module(found.name) for found in pkgutil.walk_packages(episodepipes.__path__, "episodepipes.")
]
DOCTESTS = [test for module in MODULES for test in doctest.DocTestFinder().find(module) if test.examples]
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()]


@pytest.mark.parametrize("test", DOCTESTS, ids=lambda test: test.name)
def test_docstring(test, tmp_path):
    test.globs["folder"] = tmp_path
    assert doctest.DocTestRunner().run(test).failed == 0


def test_every_stage_has_an_example():
    stages = {name for name in [*episodepipes.__all__, "map", "filter"] if name.islower()} - {"transforms"}
    assert stages <= {test.name.rsplit(".")[-1] for test in DOCTESTS}


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("datasets")
    write_genrl(folder / "episodes", [60] * 3)
    write_genrl(folder / "demo/episodes", [60] * 6)
    write_gr1(folder / "calvin_lmdb", [60] * 4)
    write_diamond(folder / "csgo", [20] * 2)
    write_minerl(folder / "navigate", [40] * 2)
    write_lerobot(folder / "lerobot", [20] * 8)
    write_rlds(folder / "rlds", [10] * 4)
    write_robomimic(folder / "lift.hdf5", [12] * 3)
    write_calvin(folder / "calvin/training", [15] * 2)
    write_d4rl(folder / "pendulum.hdf5")
    (folder / "runs").mkdir()
    for name in ("monday", "tuesday"):
        write_mp4(folder / f"runs/{name}.mp4", painted(40))
        rows = "".join(f"{step / 20},{step},{-step},0.5,{int(step == 39)}\n" for step in range(40))
        (folder / f"runs/{name}.csv").write_text("time,joint_1,joint_2,reward,done\n" + rows)
    return folder


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, datasets, tmp_path, monkeypatch):
    """A page's blocks run in turn, beside the datasets that they name."""
    monkeypatch.chdir(shutil.copytree(datasets, tmp_path / "copy"))
    if page.name == "recordings.md":
        Path("bags").mkdir()
        pytest.importorskip("bags").write_sample(Path("bags"))
    names = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(block if torch.cuda.is_available() else block.replace('"cuda"', '"cpu"'), names)
    pipes = [value for value in names.values() if isinstance(value, episodepipes.Pipe)]
    assert pipes
    for pipe in pipes:
        pipe.set_epoch(99)
        assert pipe.peek() is not None
        pipe.close()


def test_the_readme_is_among_the_pages():
    assert ROOT / "README.md" in PAGES


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
