"""Remove length bias from preference data, and pack it for training."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from prefdata.errors import PrefdataError
from prefdata.support.version import __version__ as __version__

if TYPE_CHECKING:
    from prefdata.audit.inspection import Inspection, inspect
    from prefdata.audit.show import show
    from prefdata.audit.verify import verify
    from prefdata.evalsets.build import EvalSet, evalset
    from prefdata.evalsets.judging import judge
    from prefdata.exports.export import export
    from prefdata.formats.shards import Shards, open_shards
    from prefdata.llm.server import Server
    from prefdata.mixes import mix
    from prefdata.pipeline import Pairs, read
    from prefdata.reports.build import report
    from prefdata.reports.result import Report
    from prefdata.tokenized import PackedPairs, TokenizedPairs

__all__ = [
    "EvalSet",
    "Inspection",
    "PackedPairs",
    "Pairs",
    "PrefdataError",
    "Report",
    "Server",
    "Shards",
    "TokenizedPairs",
    "evalset",
    "export",
    "inspect",
    "judge",
    "mix",
    "open_shards",
    "read",
    "report",
    "show",
    "verify",
]

# Imported on use: `--help` stays quick, and reading shards needs no polars.
_HOMES = {
    "prefdata.audit.verify": ("verify",),
    "prefdata.evalsets.build": ("EvalSet", "evalset"),
    "prefdata.evalsets.judging": ("judge",),
    "prefdata.llm.server": ("Server",),
    "prefdata.exports.export": ("export",),
    "prefdata.pipeline": ("Pairs", "read"),
    "prefdata.tokenized": ("PackedPairs", "TokenizedPairs"),
    "prefdata.mixes": ("mix",),
    "prefdata.audit.inspection": ("Inspection", "inspect"),
    "prefdata.audit.show": ("show",),
    "prefdata.reports.build": ("report",),
    "prefdata.reports.result": ("Report",),
    "prefdata.formats.shards": ("Shards", "open_shards"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'prefdata' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
