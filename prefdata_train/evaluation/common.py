"""The settings that `score` and `generate` share."""

from dataclasses import dataclass
from pathlib import PurePath
from typing import Literal

from prefdata.errors import require
from prefdata.settings import setting


@dataclass(frozen=True)
class ModelSettings:
    model: str = setting("", "a Hub model or a folder", metavar="MODEL", positional=True)
    evalsets: tuple[str, ...] = setting(
        (), "files that `prefdata evalset` wrote", metavar="EVALSET", positional=True
    )
    out: str = setting("", "a .parquet, .jsonl or .json file (required)", metavar="FILE")
    overwrite: bool = setting(False, "replace that file")
    name: str | None = setting(None, "of the model in reports (default: MODEL)", metavar="NAME")
    set: tuple[str, ...] = setting((), "use only this set's rows; repeatable", metavar="KIND")
    chat_template: str | None = setting(
        None, "a Jinja file; `plain`; or `pair`, for a cross-encoder", metavar="FILE"
    )
    template_date: str = setting("2025-01-01", "a template's today", metavar="DATE")
    allow_control_tokens: bool = setting(False, "keep rows whose text holds special tokens")
    max_length: int | None = setting(
        None, "tokens in prompt and reply (default: as many as the model reads)"
    )
    precision: Literal["fp32", "bf16"] = setting("fp32", "bf16 rounds differently in each batch")
    trust_remote_code: bool = setting(False, "run Python code that comes with the model")

    def __post_init__(self) -> None:
        require(self.model and self.evalsets, "Name a model, and then an evaluation set.")
        require(self.out, "Name the file to write with --out.")
        require(self.max_length is None or self.max_length > 1, "--max-length must be 2 or more.")

    @property
    def shown_name(self) -> str:
        """A run's model is known by its run."""
        path = PurePath(self.model)
        return self.name or str(path.parent if path.name == "model" and path.parent.name else path)
