"""A folder that `datasets.load_from_disk` opens, as LLaMA-Factory reads tokenized data."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from prefdata.errors import require
from prefdata.formats.own_files import EXPORTED_ROWS
from prefdata.support.storage import Location, is_partial

_DATA, _INFO, _STATE = EXPORTED_ROWS, "dataset_info.json", "state.json"
_DICT, _SPLITS = "dataset_dict.json", ("train", "validation")  # LLaMA-Factory's names.
# The files of a folder with one data set, and of one with two.
_OF_ONE = (_STATE, _INFO, _DATA)
_OF_TWO = (_DICT, *(f"{split}/{name}" for split in _SPLITS for name in _OF_ONE))


def holds_an_export(out: Location) -> bool:
    """A finished one: these files are written last."""
    return (out / _STATE).is_file() or (out / _DICT).is_file()


def require_no_foreign_file(out: Location) -> None:
    """LLaMA-Factory's own list of data sets has the same name as a file of ours."""

    def is_ours(name: str) -> bool:
        if name not in (*_OF_ONE, *_OF_TWO):
            return is_partial(name)
        if name == _DICT:
            return any((out / split / _DATA).is_file() for split in _SPLITS)
        if name.endswith(_INFO):
            return (out / name).read_bytes().strip() == b"{}"
        return name.endswith(_DATA) or _DATA.encode() in (out / name).read_bytes()

    foreign = sorted(itertools.filterfalse(is_ours, out.files()), key=lambda name: name != _INFO)
    require(
        not foreign,
        f"{out} holds files that are not an export's, such as {''.join(foreign[:1])}. Give the "
        f"export a folder of its own, as with --out {out / 'prefdata'}, and add `tokenized_path: "
        f"{out / 'prefdata'}` to your training configuration. Your {_INFO} needs no new entry.",
    )


def write_dataset_folder(
    tables: Iterator[pa.Table], out: Location, validation: Iterator[pa.Table] | None = None
) -> None:
    """What `datasets.load_from_disk` opens: one data set, or with `validation` a dict of two.

    `save_to_disk` would need all rows at once, and names its column types in a way that the
    older releases which trainers pin cannot read. With no types named, each infers its own.
    """
    for name in (*_OF_ONE, *_OF_TWO):
        (out / name).discard_partials()
    parts = {out: tables}
    if validation:
        parts = {out / name: part for name, part in zip(_SPLITS, (tables, validation), strict=True)}
    existed = out.is_folder()
    try:
        with contextlib.ExitStack() as unfinished:
            for folder, part in parts.items():
                _write_stream(part, unfinished.enter_context((folder / _DATA).create(durable=True)))
            # From here until its last file is written, the folder opens as neither export.
            for name in (_STATE, _DICT, *(_OF_ONE if validation else _OF_TWO)):
                (out / name).delete()
        for folder in parts:
            _describe_data_set(folder)
        if validation:
            (out / _DICT).write_json({"splits": _SPLITS}, durable=True)
    finally:
        for folder in [out / name for name in _SPLITS] if existed else [out]:
            folder.delete_if_empty()


def _write_stream(tables: Iterator[pa.Table], file: Any) -> None:
    first = next(tables)
    with pa.ipc.new_stream(file, first.schema) as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table)


def _describe_data_set(out: Location) -> None:
    state: dict[str, object] = {
        "_data_files": [{"filename": _DATA}],
        "_fingerprint": (out / _DATA).sha256()[:16],
        "_format_columns": None,
        "_format_kwargs": {},
        "_format_type": None,
        "_output_all_columns": False,
        "_split": None,
    }
    (out / _INFO).write_json({}, durable=True)
    (out / _STATE).write_json(state, durable=True)
