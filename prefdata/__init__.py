"""Remove length bias from preference data, and pack it for training."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from prefdata.errors import PrefdataError

if TYPE_CHECKING:
    from prefdata.pipeline import PackedPairs, Pairs, TokenizedPairs, read
    from prefdata.shards.reader import Shards, open_shards

__version__ = "0.1.0"
__all__ = [
    "PackedPairs",
    "Pairs",
    "PrefdataError",
    "Shards",
    "TokenizedPairs",
    "open_shards",
    "read",
]

# Imported on use: `--help` stays quick, and reading shards needs no polars.
_HOMES = {
    "prefdata.pipeline": ("PackedPairs", "Pairs", "TokenizedPairs", "read"),
    "prefdata.shards.reader": ("Shards", "open_shards"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'prefdata' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
