"""Tell prefdata's outputs from a user's data, so that neither takes the other's place."""

import contextlib
import enum
import errno
import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from prefdata.errors import PrefdataError, require
from prefdata.formats import sets
from prefdata.formats.manifest import is_own_path, is_prepared
from prefdata.support.storage import Location, StrPath
from prefdata.support.terminal import os_problem

EXPORTED_ROWS = "prefdata.arrow"  # In a folder for LLaMA-Factory.


class Output(enum.StrEnum):
    EVALUATION_SET = "an evaluation set"
    PREPARED = "part of a prepared folder"
    EXPORT = "an export"
    RESULTS = "a file of results"
    PAGE = "a page"
    FIT = "a length fit"
    CARD = "a data card"
    PAIRS = "an output"  # Saved pairs are the user's data, and bear no mark of ours.


_TEXT_STARTS = {
    Output.RESULTS: rb'\[?\s*\{\s*"format_version": ?\d+,\s*"(model|key|resamples)":',
    Output.EXPORT: rb'\{"id":"[0-9a-f]{32}","kind":"\w+","weight":',
    Output.FIT: rb'\{"format":"prefdata-length-fit"',
    Output.PAGE: rb"(?i)<!doctype html>|# What would a model learn",
    Output.CARD: rb'---\ntask_categories: .*\ntags: \["prefdata"',
}
_TRL_TEXT = ["prompt", "chosen", "rejected", "chat_template_kwargs"]


def made_as(file: Location) -> Output | None:
    """What prefdata wrote this file as, in any release. None for any other file."""
    folder, *names = file.uri.rsplit("/", 2)
    if is_own_path("/".join(names)) and is_prepared(Location(folder)):
        return Output.PREPARED
    if names[-1] == EXPORTED_ROWS:
        return Output.EXPORT
    # If it cannot be opened, reading will say why.
    with contextlib.suppress(OSError, pa.ArrowException), file.open() as source:
        head = source.read(128)
        if head.startswith(b"PAR1"):
            return _parquet_made_as(pq.ParquetFile(source))
        return next((kind for kind, start in _TEXT_STARTS.items() if re.match(start, head)), None)
    return None


def _parquet_made_as(parquet: pq.ParquetFile) -> Output | None:
    names = parquet.schema_arrow.names
    if sets.FORMAT_NAME.encode() in (parquet.metadata.metadata or {}).get(sets.METADATA_KEY, b""):
        return Output.EVALUATION_SET
    if names[:1] == ["format_version"] and {"model", "key"} <= set(names):
        return Output.RESULTS
    is_export = names[:2] == ["id", "kind"] and ("chosen_ids" in names or names[2:] == _TRL_TEXT)
    return Output.EXPORT if is_export else None


def claim_output(
    path: StrPath, overwrite: bool, kind: Output, reads: Iterable[StrPath | Location | None]
) -> Location:
    """Check, before any work is done, that a file may be written here.

    `reads` are the files, folders and globs that the command reads. Other names do no harm.
    """
    target = Location.of(path)
    require(not target.is_folder(), f"{path} is a folder. Name a file.")
    if target.is_file():
        is_ours = made_as(target) == kind
        for source in locations_of(reads):
            require(
                not source.is_same_as(target),
                f"{path} is also an input, and would be lost. Choose another name for the output.",
            )
            require(
                is_ours or not source.leads_to(target),
                f"{path} is in {source}, which this command reads, and it is not {kind} of "
                "prefdata's. Choose another name for the output.",
            )
        require_free(path, overwrite)
    require_writable(target)
    target.discard_partials()
    return target


def require_free(path: StrPath, is_free: bool) -> None:
    require(is_free, f"{path} exists already. Choose another name, or pass --overwrite.")


def locations_of(names: Iterable[StrPath | Location | None]) -> Iterator[Location]:
    for name in filter(None, names):
        text = os.path.expanduser(str(name))  # noqa: PTH111
        yield Location.of(text)
        if glob.has_magic(text) and "://" in text:  # It can match nothing outside this folder.
            yield Location.of(re.split(r"[*?\[]", text)[0].rpartition("/")[0])
        elif glob.has_magic(text):
            yield from map(Location.of, glob.glob(text, recursive=True))  # noqa: PTH207


def require_writable(target: Location) -> None:
    if not target.is_local:
        return
    folder = next(parent for parent in Path(target.uri).parents if parent.exists())
    require(folder.is_dir(), f"Cannot write {target}: {folder} is a file. Choose another name.")
    if not os.access(folder, os.W_OK):
        number = errno.EROFS if os.statvfs(folder).f_flag & os.ST_RDONLY else errno.EACCES
        raise PrefdataError(f"Cannot write {target}: {os_problem(OSError(number, ''))}")
