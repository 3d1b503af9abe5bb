"""Let `datasets` find a data set's files, but not read them: its parsers turn `007` into 7."""

import re
import tempfile
from typing import Any

from prefdata.errors import import_extra, require
from prefdata.sources.selection import Selection
from prefdata.sources.splits import files_of_split, pick_split, qualified_split, tests_beside_others
from prefdata.support.storage import Location


def lists_configs(folder: Location) -> bool:
    cards = (folder / "README.md", folder / ".huggingface.yaml")
    return any(card.is_file() and b"\nconfigs:" in b"\n" + card.read_bytes() for card in cards)


def files_of_data_set(name: str, folder: str, selection: Selection) -> list[str] | None:
    """Whole paths, or None for what only `datasets` can read, such as a slice."""
    datasets = import_extra("datasets", "datasets")
    with tempfile.TemporaryDirectory() as unused:
        builder = datasets.load_dataset_builder(folder, selection.config, cache_dir=unused)
    files = {str(split): list(urls) for split, urls in (builder.config.data_files or {}).items()}
    is_slice = not re.fullmatch(r"[\w.]*", selection.split or "")
    if builder.name not in ("json", "csv", "parquet", "arrow"):
        return None
    if any(getattr(builder.config, key, None) for key in ("field", "column_names", "names")):
        return None  # The card says how the files are to be parsed.
    root = Location.of(folder)

    def within(url: str) -> str:
        return url.removeprefix(f"{root}/")

    # With no card, it takes `train_prefs.jsonl` and `train_sft.jsonl` for one split.
    # Nor does it know every name for held-out data.
    inner = [list(map(within, urls)) for urls in files.values()]
    is_mixed = (len({*map(qualified_split, own)}) > 1 or tests_beside_others(own) for own in inner)
    if any(is_mixed) and not lists_configs(root):
        require(not is_slice, f"A slice would mix the splits of {name}. Name a whole split.")
        paths = sorted({within(url) for urls in files.values() for url in urls})
        return [f"{root}/{path}" for path in files_of_split(name, paths, selection)]
    return None if is_slice else files[pick_split(name, list(files), selection)]


def load_data_set(name: str, selection: Selection, revision: str | None = None) -> Any:
    datasets = import_extra("datasets", "datasets")
    split = selection.split or "train"
    return datasets.load_dataset(name, selection.config, split=split, revision=revision)
