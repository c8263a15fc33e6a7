"""What importing the package costs. Each test has an interpreter of its own."""

import subprocess
import sys
import textwrap

import pytest


def modules_after(code, cwd=None):
    script = f"{textwrap.dedent(code)}\nimport sys; print('', *sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=cwd)
    assert done.returncode == 0, done.stderr
    return set(done.stdout.splitlines()[-1].split())


def test_importing_the_package_imports_no_library():
    assert not {"torch", "numpy"} & modules_after("import episodepipes")


@pytest.mark.parametrize("arguments", [["--help"], ["inspect", "--help"], ["inspekt"]])
def test_help_and_a_mistyped_command_import_no_library(arguments):
    code = f"""
        import contextlib
        from episodepipes.cli.main import main
        with contextlib.suppress(SystemExit):
            main({arguments})
    """
    assert not {"torch", "numpy"} & modules_after(code)


def test_the_exports_behave_as_plain_names():
    modules_after("""
        import pickle
        from episodepipes import *
        import episodepipes as ep
        assert shuffle is ep.shuffle and map is not ep.map and transforms is ep.transforms
        assert {*ep.__all__, "map", "filter"} <= set(dir(ep))
        assert pickle.loads(pickle.dumps(ep.Field)) is ep.Field and ep.extending.File is ep.File
        assert not hasattr(ep, "shufle") and not hasattr(ep, "a.b") and not hasattr(ep, "")
    """)
