"""Files of scores, generations and verdicts: plain tables, which any tool may write.

A file's columns say which it is.
"""

import itertools
import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, Literal

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from prefdata.errors import PrefdataError, require
from prefdata.formats.own_files import Output, claim_output
from prefdata.formats.sets import (
    CANDIDATES,
    FACTS,
    REASONING,
    SOURCE,
    STYLES,
    breakdown_type,
    prompt_key,
)
from prefdata.io.files import open_rows
from prefdata.io.limits import BadRow
from prefdata.io.opening import InputFile
from prefdata.io.rows import source_rows
from prefdata.io.writing import write_tables
from prefdata.support.storage import Location, StrPath

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
Kind = Literal["scores", "generations", "verdicts"]

GENERATED = "generated"  # The `set` of scores that a reward model gave to a policy's replies.
MEASURE = "measure_"  # Starts the name of a column of generations with a measure of the user's.

_SHARED = {
    "format_version": pa.int32(),
    "model": pa.string(),
    **dict(zip(FACTS.names, FACTS.types, strict=True)),
    "skipped": pa.string(),
}
COLUMNS: dict[Kind, dict[str, pa.DataType]] = {
    "scores": {
        **_SHARED,
        **dict.fromkeys((*REASONING, *STYLES), pa.int32()),
        **CANDIDATES,
        "truncated_tokens": pa.int32(),
        "evalset": pa.string(),
        "ending": pa.string(),
        "chosen_score": pa.float64(),
        "rejected_score": pa.float64(),
        "chosen_cut_score": pa.float64(),
        "rejected_cut_score": pa.float64(),
        "prefix_tokens": pa.list_(pa.int32()),
        "chosen_prefix_scores": pa.list_(pa.float64()),
        "rejected_prefix_scores": pa.list_(pa.float64()),
    },
    "generations": {
        **_SHARED,
        "tools": pa.string(),
        "output": pa.string(),
        "finish_reason": pa.string(),
    },
    "verdicts": {
        **_SHARED,
        "judge": pa.string(),
        "asked": pa.int64(),
        "baseline": pa.string(),
        "preference": pa.float64(),
        "shown_first": pa.string(),
        "shown_second": pa.string(),
        "model_chars": pa.int64(),
        "baseline_chars": pa.int64(),
        "difficulty": pa.float64(),
        "criterion": pa.string(),
        "passed": pa.bool_(),
    },
}
# The first of these columns that a file has gives its kind.
SIGNS: dict[str, Kind] = {
    "chosen_score": "scores",
    "preference": "verdicts",
    "passed": "verdicts",
    "output": "generations",
}
_ALPACA_EVAL_NAMES = {"generator": "model", "generator_2": "model", "generator_1": "baseline"}
_ALPACA_EVAL_OUTPUTS = {"model_chars": "output_2", "baseline_chars": "output_1"}
# Every column that means something in a file of results.
READ_NAMES = frozenset({"instruction", "prompt_json"}).union(
    *COLUMNS.values(), _ALPACA_EVAL_NAMES, _ALPACA_EVAL_OUTPUTS.values()
)
_BUFFER_BYTES = 1 << 20
_SUFFIXES = (".parquet", ".jsonl", ".json")


@dataclass(frozen=True)
class Results:
    name: str
    kind: Kind
    table: pa.Table  # Always has `model` and `key`; known columns have their types.


def claim_results(path: StrPath, overwrite: bool, reads: Iterable[StrPath | None]) -> Location:
    require(
        os.fspath(path).endswith(_SUFFIXES),
        f"The name {path} must end in .parquet, .jsonl or .json, which sets the format.",
    )
    return claim_output(path, overwrite, Output.RESULTS, reads)


def results_table(kind: Kind, rows: list[dict[str, Any]]) -> pa.Table:
    names = dict.fromkeys(name for row in rows for name in row)
    return pa.table({n: pa.array([row.get(n) for row in rows], type_of(kind, n)) for n in names})


def type_of(kind: Kind, column: str) -> pa.DataType | None:
    """None for a column that means nothing in such a file."""
    if kind == "generations" and column.startswith(MEASURE):
        return pa.float64()
    return COLUMNS[kind].get(column, breakdown_type(column) if kind == "scores" else None)


def for_alpaca_eval(generation: dict[str, Any]) -> dict[str, Any]:
    """AlpacaEval hashes every value, so none may be a list, and it measures every output."""
    prompt = generation["prompt"]
    return {name: value for name, value in generation.items() if name != "prompt"} | {
        "output": generation["output"] or "",
        "instruction": [turn["content"] for turn in prompt if turn["role"] == "user"][-1],
        "generator": generation["model"],
        "prompt_json": orjson.dumps(prompt).decode(),
    }


def _from_alpaca_eval(file: str, columns: dict[str, Any]) -> dict[str, Any]:
    """The columns as they were before `for_alpaca_eval`."""
    try:
        prompts = [orjson.loads(text) for text in _listed(columns["prompt_json"])]
    except orjson.JSONDecodeError as error:
        raise PrefdataError(f"{file}: `prompt_json` is not JSON text. Correct it.") from error
    skipped = _listed(columns.get("skipped", [None] * len(prompts)))
    rows = zip(_listed(columns["output"]), skipped, strict=True)
    return columns | {"prompt": prompts, "output": [None if why else text for text, why in rows]}


def write_results(tables: Iterable[pa.Table], location: Location) -> None:
    marked = (t.add_column(0, "format_version", pa.repeat(FORMAT_VERSION, len(t))) for t in tables)
    write_tables(marked, location, location.uri, dict)


def read_results(path: str | os.PathLike[str]) -> Results:
    (whole,) = read_results_in_parts(path, None)
    return whole


def read_results_in_parts(path: str | os.PathLike[str], rows: int | None) -> Iterator[Results]:
    """Scores in Parquet or JSON Lines come `rows` at a time, and any other file whole."""
    location = Location.of(path)
    require(location.is_file(), f"There is no file {path}. Check the path.")
    with location.open() as file:
        is_parquet = file.read(4) == b"PAR1"
    for columns in (_parquet_columns if is_parquet else _text_columns)(path, rows):
        yield _results_of(os.fspath(path), columns)


def results_of(name: str, table: pa.Table) -> Results:
    return _results_of(name, dict(zip(table.column_names, table.columns, strict=True)))


def _results_of(name: str, columns: dict[str, Any]) -> Results:
    if columns.keys() >= {"prompt_json", "output"}:
        columns = _from_alpaca_eval(name, columns)
    for theirs, ours in _ALPACA_EVAL_NAMES.items():
        if theirs in columns:
            columns.setdefault(ours, columns[theirs])
    kind = next((kind for column, kind in SIGNS.items() if column in columns), None)
    if kind is None:
        raise PrefdataError(
            f"{name} holds no scores, generations or verdicts. It needs a column "
            "`chosen_score`, `output`, `preference` or `passed`."
        )
    if SOURCE in columns and not _is_text(columns[SOURCE]):  # Then it is not ours.
        del columns[SOURCE]
    known = dict(_known_columns(name, kind, columns))
    versions = known.pop("format_version", pa.array([])).drop_null().unique().to_pylist()
    require(
        set(versions) <= {FORMAT_VERSION},
        f"{name} has format version {max(versions, default=0)}, and this release reads version "
        f"{FORMAT_VERSION}. Upgrade prefdata.",
    )
    count = len(next(iter(known.values())))
    require(count, f"{name} has no rows. Check that it is the file you meant.")
    known.setdefault("model", pa.repeat(PurePath(name).stem, count))
    asked = columns.get("prompt", columns.get("instruction"))
    if asked is not None and (kind == "generations" or (kind != "scores" and "key" not in known)):
        known["prompt"] = _prompts(name, asked)
        if "key" not in known:
            tools = known.get("tools", pa.nulls(count)).to_pylist()
            known["key"] = pa.array(map(prompt_key, known["prompt"].to_pylist(), tools))
    if kind == "generations" and (given := columns.get("chat_template_kwargs")) is not None:
        texts = (
            v if isinstance(v, str | None) else orjson.dumps(v).decode() for v in _listed(given)
        )
        known["chat_template_kwargs"] = pa.array(texts, pa.string())
    for side, output in _ALPACA_EVAL_OUTPUTS.items():
        if output in columns and side not in known:
            known[side] = pa.array([len(text or "") for text in _listed(columns[output])])
    require(
        "key" in known,
        f"{name} has no column `key`. Copy it from the evaluation set"
        + (", or add each pair's `prompt`, `chosen` and `rejected`." if kind == "scores" else "."),
    )
    for column in ("key", "model"):
        require(not known[column].null_count, f"{name} has rows with no `{column}`. Fill those in.")
    return Results(name, kind, pa.table(known))


def _known_columns(file: str, kind: Kind, columns: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for column in dict.fromkeys([*COLUMNS[kind], *columns]):
        if column in columns and (own := type_of(kind, column)) is not None:
            try:
                yield column, _typed(file, column, columns[column], own)
            except PrefdataError as error:
                if column in COLUMNS[kind]:
                    raise
                # Its name only starts as a measure's does, so it may be another tool's.
                logger.warning("%s Until then, it is not used as a measure.", error)


def _parquet_columns(path: str | os.PathLike[str], rows: int | None) -> Iterator[dict[str, Any]]:
    try:
        with Location.of(path).open() as file:
            parquet = pq.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            names = parquet.schema_arrow.names
            are_scores = "chosen_score" in names
            # An evaluation set with scores added still has its text, which no report needs.
            wanted = [
                name for name in names if type_of("scores", name) is not None or not are_scores
            ]
            is_cut = rows and are_scores and parquet.metadata.num_rows
            for part in (
                parquet.iter_batches(rows, columns=wanted) if is_cut else [parquet.read(wanted)]
            ):
                yield dict(zip(part.column_names, part.columns, strict=True))
    except (pa.ArrowException, OSError) as error:
        raise PrefdataError(f"{path} is damaged ({error}). Write it again.") from error


def _text_columns(path: str | os.PathLike[str], rows: int | None) -> Iterator[dict[str, Any]]:
    left, names = _text_rows(path), dict[str, None]()
    part = list(itertools.islice(left, rows))
    if not any("chosen_score" in row for row in part):
        part += left
    while True:
        names |= dict.fromkeys(name for row in part for name in row)
        yield {name: [row.get(name) for row in part] for name in names}
        if not (part := list(itertools.islice(left, rows))):
            return


def _text_rows(path: str | os.PathLike[str]) -> Iterator[dict[str, Any]]:
    file = InputFile(os.fspath(path), Location.of(path))
    kind, batches, _ = open_rows(
        file, Counter(), is_header=lambda names: not SIGNS.keys().isdisjoint(names), stops=False
    )
    for row in (row for batch in batches for row in source_rows(batch)):
        if isinstance(row.record, BadRow):
            raise PrefdataError(f"{path}, line {row.line}: {row.record}. Mend it.")
        yield {k: v or None for k, v in row.record.items()} if kind == "csv" else row.record


def _typed(file: str, column: str, values: Any, kind: pa.DataType) -> Any:
    try:
        given = pa.array(values) if isinstance(values, list) else values
        typed = given.cast(kind)
    except (pa.ArrowException, OverflowError) as error:
        raise PrefdataError(
            f"{file}: the column `{column}` must hold {kind} values ({error}). Correct it."
        ) from error
    if kind == pa.bool_() and given.type not in (kind, pa.null()):  # A cast takes 0.1 for true.
        require(
            typed.cast(given.type).equals(given),
            f"{file}: the column `{column}` must hold true or false. Correct it.",
        )
    return typed


def _is_text(values: Any) -> bool:
    if isinstance(values, list):
        return all(isinstance(value, str | None) for value in values)
    return values.type in (pa.string(), pa.large_string(), pa.string_view())


def _listed(values: Any) -> Iterable[Any]:
    return values if isinstance(values, list) else list(values.to_pylist())


def _prompts(file: str, values: Any) -> pa.Array:
    prompts = [
        [{"role": "user", "content": value}] if isinstance(value, str) else value
        for value in _listed(values)
    ]
    for number, prompt in enumerate(prompts, 1):
        require(
            isinstance(prompt, list)
            and prompt
            and all(
                isinstance(message, dict)
                and all(isinstance(message.get(field), str) for field in ("role", "content"))
                and all(isinstance(value, str | None) for value in message.values())
                for message in prompt
            ),
            f"{file}, row {number}: the prompt is neither text nor a list of messages. Correct it.",
        )
    return pa.array(prompts)


def answered(results: Results) -> list[dict[str, Any]]:
    """The rows of a file of generations, for a model to read."""
    require(
        results.kind == "generations" and "prompt" in results.table.column_names,
        f"{results.name} is not a file of generations with the columns `prompt` and `output`. "
        "Make one with `prefdata-train generate`.",
    )
    rows: list[dict[str, Any]] = results.table.to_pylist()
    require(
        len({(row["model"], row["key"]) for row in rows}) == len(rows),
        f"{results.name} has two replies of one model to one prompt. Keep one of them.",
    )
    return rows
