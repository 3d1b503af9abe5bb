"""Turn what the user names into files and tables."""

import contextlib
import glob
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import polars as pl
import pyarrow as pa

from prefdata.errors import PrefdataError, import_extra, require, suggestion
from prefdata.formats.manifest import EVAL_TEXT, WORK_FOLDER, is_prepared
from prefdata.formats.own_files import made_as
from prefdata.formats.shards import files_in, open_shards
from prefdata.io.opening import InputFile
from prefdata.sources.data_sets import files_of_data_set, lists_configs, load_data_set
from prefdata.sources.selection import Selection
from prefdata.sources.splits import files_of_split, pick_split, tests_beside_others, without_tests
from prefdata.support.hub import hub_problem
from prefdata.support.settings import values_of
from prefdata.support.storage import Location, of_each
from prefdata.table.other_columns import column_of

logger = logging.getLogger(__name__)

_DATA_FILE = re.compile(
    r"\.(jsonl?|ndjson|csv|tsv|parquet|pq|arrow|feather|ipc)(\.(gz|zstd?))?$", re.IGNORECASE
)
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "state.json", "dataset_dict.json")
_HUB_NAME = re.compile(r"([\w-][\w.-]*/[\w.-]+)(@.+)?")
_OUTPUT_FOLDER = re.compile(
    rf"(.*/)(tokenizer/\d+-\w+\.json|{WORK_FOLDER}/|prefdata\.json$|run\.json$)"
)
_SCRATCH = re.compile(r"(^|/)prefdata-([0-9a-f]{12}|[0-9a-f]{32})(/|$)")
_OWN_OUTPUTS = "%s: left out %d files that prefdata wrote, such as %s"
_BATCH_ROWS = 256


@dataclass(frozen=True)
class InMemory:
    """Arrow batches or Python rows, which a job first writes to its scratch folder."""

    name: str
    parts: Callable[[], Iterator[pa.Table | pa.RecordBatch | Mapping[str, Any]]]


Input = InputFile | InMemory


def find_inputs(sources: tuple[Any, ...], selection: Selection) -> list[Input]:
    inputs = [found for source in sources for found in _expand(source, selection)]
    require(inputs, "There is no input. Name a file, a folder, a glob or a Hub data set.")
    files = [each.name for each in inputs if isinstance(each, InputFile)]
    if len(sources) > 1 and not selection.is_eval_set and (tests := tests_beside_others(files)):
        logger.warning(
            "%s is named as held-out data, and is read with the rest. To test on it, give it to "
            "--exclude-prompts instead",
            tests[0],
        )
    return inputs


def is_data(source: Any) -> bool:
    """Whether it is for `read`, and not a pipeline or a set, which are run by `collect`."""
    return isinstance(source, pl.LazyFrame) or not hasattr(source, "collect")


def table_of(source: Any) -> pa.Table:
    """Rows that are in memory, with the columns that they have."""
    found = find_inputs((source,), Selection())
    parts = [part for each in found if isinstance(each, InMemory) for part in each.parts()]
    require(parts, "Name each file by itself, and not in a list.")
    if not isinstance(parts[0], Mapping):
        return pa.concat_tables(map(pa.table, parts))
    names = dict.fromkeys(name for row in parts for name in row)
    return pa.table({name: column_of([row.get(name) for row in parts]) for name in names})


def names_among(sources: Any) -> list[str]:
    """The paths, globs and Hub names among these inputs, each without its own settings."""
    if isinstance(sources, str | os.PathLike):
        return [Selection().for_input(os.fspath(sources))[0]]
    nested = sources if isinstance(sources, list | tuple) else ()
    return [name for each in nested if not isinstance(each, Mapping) for name in names_among(each)]


def _expand(source: Any, selection: Selection) -> list[Input]:
    if isinstance(source, Input):
        return [source]
    if isinstance(source, str | os.PathLike):
        return _expand_name(*selection.for_input(os.fspath(source)))
    datasets, pandas = sys.modules.get("datasets"), sys.modules.get("pandas")
    if datasets and isinstance(source, datasets.DatasetDict | datasets.IterableDatasetDict):
        return _expand(source[pick_split("The DatasetDict", list(source), selection)], selection)
    if datasets and isinstance(source, datasets.Dataset | datasets.IterableDataset):
        return [_dataset("<Dataset>", source)]
    if pandas and isinstance(source, pandas.DataFrame):
        require(source.columns.is_unique, "The DataFrame repeats a column name. Rename one.")
        source = source.reset_index() if any(source.index.names) else source
        try:
            source = pa.Table.from_pandas(source, preserve_index=False)
        except (
            pa.ArrowException,
            UnicodeError,
        ):  # A column mixes types, as JSON can and Arrow cannot.
            source = source.astype(object).where(source.notna(), None).to_dict("records")
    if isinstance(source, pl.DataFrame | pl.LazyFrame):
        source = (
            source.lazy().cast({pl.Int128: pl.String, pl.UInt128: pl.String}).collect().to_arrow()
        )
    if isinstance(source, pa.Table | pa.RecordBatch):
        return [InMemory("<table>", lambda: iter([source]))]
    if isinstance(source, list | tuple):
        if source and isinstance(source[0], Mapping):
            return [InMemory("<rows>", lambda: iter(source))]
        return [found for item in source for found in _expand(item, selection)]
    raise PrefdataError(
        f"Cannot read the type {type(source).__name__}. Pass a path, a Hub name, a list of dicts, "
        "an Arrow table, a polars or pandas frame, or a datasets.Dataset."
    )


def _expand_name(name: str, selection: Selection) -> list[Input]:
    if name.startswith("hf://"):
        return _expand_hub(name, selection)
    name = name if "://" in name else str(Path(name).expanduser()) if name.startswith("~") else name
    location = Location.of(name)
    if location.is_file():
        if any(values_of(selection).values()):
            logger.warning(
                "%s is one file, so a config, split, revision or folder does not apply", name
            )
        return [InputFile(os.path.normpath(name) if location.is_local else name, location)]
    if location.is_folder() and selection.data_dir:
        inner = f"{name.rstrip('/')}/{selection.data_dir}"
        return _expand_name(inner, replace(selection, data_dir=None))
    if location.is_folder():
        return _expand_folder(name.rstrip("/"), location, selection)
    if glob.has_magic(name):
        matches = [match for match in _glob(name) if not _SCRATCH.search(match)]
        require(matches, f"No file matches {name}. Check the pattern.")
        if name.endswith(("**", "**/*")):
            matches = _files_among(name, matches)
        matched = [found for match in matches for found in _expand_name(match, selection)]
        matched = _without_outputs(name, matched, selection)
        kept = set(without_tests(name, [each.name for each in matched], selection))
        return [each for each in matched if each.name in kept]
    require(
        not Path(name).exists(), f"{name} is a pipe or device. Save its content to a file first."
    )
    on_hub = _HUB_NAME.fullmatch(name)
    if on_hub and not (_DATA_FILE.search(name) or Path(on_hub[1]).parent.is_dir()):
        return _expand_hub(name, selection)
    raise PrefdataError(
        f"{name}: there is no such file or folder. Check the path. "
        "For one on the Hub, write hf://datasets/OWNER/NAME/PATH."
    )


def _files_among(pattern: str, matches: list[str]) -> list[str]:
    """A last `**` matches folders as well as all that they hold, and reaches into our own."""
    inner = [match for match in matches if Location.of(match).is_file()]
    kept = _without_output_folders(pattern, inner) or inner
    return [match for match in kept if match.rpartition("/")[2] not in _NOT_DATA]


def _glob(pattern: str) -> list[str]:
    if "://" not in pattern:
        return sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207
    folder = Location.of(re.split(r"[*?\[]", pattern)[0].rpartition("/")[0])
    matches = _matching(folder.files(), pattern.removeprefix(f"{folder}/"))
    return [f"{folder}/{path}" for path in matches]


def _matching(files: Iterable[str], pattern: str) -> list[str]:
    """The files that match, and the folders above them that do. As on a disk, none is hidden."""
    from fsspec.utils import glob_translate

    paths = {str(path) for file in map(PurePosixPath, files) for path in (file, *file.parents)}
    found = filter(re.compile(glob_translate(pattern)).match, paths - {"."})
    return sorted(path for path in found if f"/{path}".count("/.") <= f"/{pattern}".count("/."))


def _expand_folder(name: str, folder: Location, selection: Selection) -> list[Input]:
    def files(paths: list[str]) -> list[Input]:
        return [InputFile(f"{name}/{path}", folder / path) for path in paths]

    if (folder / "dataset_dict.json").is_file():
        split = pick_split(name, (folder / "dataset_dict.json").read_json()["splits"], selection)
        return _expand_folder(f"{name}/{split}", folder / split, selection)
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        return files(
            [entry["filename"] for entry in (folder / "state.json").read_json()["_data_files"]]
        )
    if is_prepared(folder):
        held_out = files_in(open_shards(folder.uri), EVAL_TEXT)
        require(held_out, f"{name} has no held-out pairs. Prepare it with --eval-fraction 0.1.")
        return files([file.uri.removeprefix(f"{folder}/") for file in held_out])
    if selection.config or lists_configs(folder):
        return _expand_data_set(name, selection)
    listed = _without_output_folders(name, list(folder.files()))
    candidates = files(list(filter(_is_data_file, listed)))
    own = set(candidates) - set(_without_outputs(name, candidates, selection))
    left = [path for path, file in zip(listed, files(listed), strict=True) if file not in own]
    return files(_data_files(name, left, selection))


def _without_outputs(name: str, found: list[Input], selection: Selection) -> list[Input]:
    """Of what a folder or a glob holds, the user's data. If it holds none, the rest is meant."""
    if selection.is_eval_set:  # Our own sets are what should not be trained on.
        return found
    files = [each for each in found if isinstance(each, InputFile)]
    kinds = zip(files, of_each([file.location for file in files], made_as), strict=True)
    own: dict[Input, str] = {file: kind for file, kind in kinds if kind}
    if not own or len(own) == len(found):
        return found
    first = next(iter(own))
    logger.warning(_OWN_OUTPUTS, name, len(own), f"{first.name}, which is {own[first]}")
    return [each for each in found if each not in own]


def _without_output_folders(name: str, listed: list[str]) -> list[str]:
    """Without the prepared folders, runs, trained models and temporary files that lie below."""
    listed = [path for path in listed if not _SCRATCH.search(path)]
    present, signs = set(listed), filter(None, map(_OUTPUT_FOLDER.match, listed))
    is_ours = (m for m in signs if m[2] != "run.json" or f"{m[1]}metrics.jsonl" in present)
    folders = tuple(sorted({match[1] for match in is_ours}))
    left = [path for path in listed if not path.startswith(folders)]
    if folders:
        logger.info(_OWN_OUTPUTS, name, len(listed) - len(left), f"those in {folders[0]}")
    return left


def _is_hidden(path: str) -> bool:
    return re.search(r"(^|/)[._]", path) is not None


def _is_data_file(path: str) -> bool:
    is_data = _DATA_FILE.search(path) and path.rpartition("/")[2] not in _NOT_DATA
    return bool(is_data) and not _is_hidden(path)


def _data_files(name: str, listed: list[str], selection: Selection) -> list[str]:
    """Of the files below a folder, those to read."""
    paths = list(filter(_is_data_file, listed))
    require(paths, f"{name} holds no JSON, JSONL, CSV, TSV, Parquet or Arrow file. Name the files.")
    every, paths = paths, files_of_split(name, paths, selection)
    others = sorted(set(listed) - set(paths) - set(tests_beside_others(every)))
    if left_out := [path for path in others if not (_is_hidden(path) or path.endswith(".md"))]:
        logger.warning("%s: left out %d other files, such as %s", name, len(left_out), left_out[0])
    return paths


def _expand_data_set(folder: str, selection: Selection) -> list[Input]:
    with _explained(folder, selection):
        urls = files_of_data_set(folder, folder, selection)
        if urls is None:
            return [_dataset(folder, load_data_set(folder, selection))]
        paths = import_extra("datasets", "datasets").DownloadManager().download(urls)
    return [InputFile(url, Location.of(path)) for url, path in zip(urls, paths, strict=True)]


def _expand_hub(name: str, selection: Selection) -> list[Input]:
    from prefdata.sources import hub

    address = hub.Address.of(name, selection)
    with _explained(address.repository, selection):
        try:
            repository = hub.Repository(address)
        except hub.NOT_IN_CACHE:
            if hub.is_offline() and not (address.path or address.revision):
                with contextlib.suppress(ConnectionError):  # `datasets` has a cache of its own.
                    return [_dataset(address.repository, address.load(selection))]
            raise
        if address.path:
            paths = _paths_at(address.path, repository.files, f"{address.repository}/", selection)
        elif (found := repository.files_selected(selection)) is not None:
            paths = found
        else:
            return [_dataset(address.repository, address.load(selection, repository.commit))]
        return [InputFile(url, Location.of(at)) for url, at in repository.download(paths).items()]


def _paths_at(path: str, files: list[str], prefix: str, selection: Selection) -> list[str]:
    """What a file's path, a folder's or a glob gives among `files`, as it would on a disk."""
    if path in files:
        if selection.split:
            logger.warning("%s is one file, so a split does not apply", prefix + path)
        return [path]
    if below := [file.removeprefix(f"{path}/") for file in files if file.startswith(f"{path}/")]:
        below = _without_output_folders(prefix + path, below)
        return [f"{path}/{file}" for file in _data_files(prefix + path, below, selection)]
    matches = _matching(files, path)
    if not matches:
        known = _matching(files, re.sub(r"[^/]+", "*", path)) or _matching(files, "*")
        raise PrefdataError(
            f"No file or folder matches {prefix}{path}. {suggestion(path, known[:50])}"
        )
    paths = [found for match in matches for found in _paths_at(match, files, prefix, selection)]
    return without_tests(prefix + path, paths, selection)


@contextlib.contextmanager
def _explained(name: str, selection: Selection) -> Iterator[None]:
    try:
        yield
    except PrefdataError:
        raise
    except Exception as error:  # `datasets` raises many kinds; each is one line for the user.
        problem = " ".join(str(error).partition("Example of usage")[0].split())[:400].rstrip(".")
        raise PrefdataError(
            hub_problem(error, name)
            or f"{name} cannot be loaded as a data set: {problem}. Check the name and the split. "
            f"To choose a config, {selection.how_to_set('config')}."
        ) from error


def _dataset(name: str, dataset: Any) -> InMemory:
    return InMemory(name, lambda: dataset.with_format("arrow").iter(_BATCH_ROWS))
