"""Composable PyTorch data pipes for episodic data."""

import importlib.util as _importlib_util
from importlib import import_module as _import_module

TYPE_CHECKING = False

if TYPE_CHECKING:
    from episodepipes.exports import *  # noqa: F403
    from episodepipes.exports import __all__ as __all__
    from episodepipes.exports import filter as filter
    from episodepipes.exports import map as map
else:

    def __getattr__(name: str) -> object:
        """Import a submodule, or all the exports at once, so that none is left for a worker or a thread to import."""
        if name.isidentifier() and name[0] != "_" and _importlib_util.find_spec(f"{__name__}.{name}"):
            return _import_module(f"{__name__}.{name}")
        if name == "__all__" or not name.startswith("_"):  # tools probe every module for special names
            _import_exports()
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        _import_exports()
        return sorted(globals())

    def _import_exports() -> None:
        exports = _import_module(f"{__name__}.exports")
        globals().update({name: getattr(exports, name) for name in ("__all__", "filter", "map", *exports.__all__)})


del TYPE_CHECKING
