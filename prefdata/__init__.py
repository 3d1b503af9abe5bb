"""Remove length bias from preference data, and pack it for training."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from prefdata.errors import PrefdataError

if TYPE_CHECKING:
    from prefdata.checks.verify import verify
    from prefdata.evalsets.build import EvalSet, evalset
    from prefdata.evalsets.judging import judge
    from prefdata.exports.exporting import export
    from prefdata.llm.server import Server
    from prefdata.pipeline import PackedPairs, Pairs, TokenizedPairs, read
    from prefdata.reports.evaluation.build import report
    from prefdata.reports.inspection import Inspection, inspect
    from prefdata.reports.showing import show
    from prefdata.shards.reader import Shards, open_shards

__version__ = "0.1.0"
__all__ = [
    "EvalSet",
    "Inspection",
    "PackedPairs",
    "Pairs",
    "PrefdataError",
    "Server",
    "Shards",
    "TokenizedPairs",
    "evalset",
    "export",
    "inspect",
    "judge",
    "open_shards",
    "read",
    "report",
    "show",
    "verify",
]

# Imported on use: `--help` stays quick, and reading shards needs no polars.
_HOMES = {
    "prefdata.checks.verify": ("verify",),
    "prefdata.evalsets.build": ("EvalSet", "evalset"),
    "prefdata.evalsets.judging": ("judge",),
    "prefdata.llm.server": ("Server",),
    "prefdata.exports.exporting": ("export",),
    "prefdata.pipeline": ("PackedPairs", "Pairs", "TokenizedPairs", "read"),
    "prefdata.reports.inspection": ("Inspection", "inspect"),
    "prefdata.reports.showing": ("show",),
    "prefdata.reports.evaluation.build": ("report",),
    "prefdata.shards.reader": ("Shards", "open_shards"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'prefdata' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
