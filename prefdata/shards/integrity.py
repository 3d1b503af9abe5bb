"""Compare a folder's files with its manifest."""

from collections.abc import Iterator

from prefdata.shards.format import FOLDERS, JOURNAL
from prefdata.shards.manifest import Manifest, is_own_path
from prefdata.storage import Location


def data_files(folder: Location) -> dict[str, int]:
    """The size of each file that a glob such as `train/*` would find."""
    return {
        f"{name}/{path}": info.size
        for name in FOLDERS
        for path, info in (folder / name).files().items()
        if not path.startswith(".")
    }


def journalled_files(folder: Location) -> set[str]:
    """Files that an interrupted commit may have added, or has yet to delete."""
    journal = folder / JOURNAL
    names = journal.read_bytes().decode(errors="replace").split('"') if journal.is_file() else []
    return set(filter(is_own_path, names))


def file_problems(folder: Location, manifest: Manifest, *, checksums: bool) -> Iterator[str]:
    present = data_files(folder)
    for entry in manifest["files"]:
        path, size = entry["path"], present.pop(entry["path"], None)
        if size is None:
            yield f"{path} is missing"
        elif size != entry["bytes"]:
            yield f"{path} has {size:,} bytes, and should have {entry['bytes']:,}"
        elif checksums and (folder / path).sha256() != entry["sha256"]:
            yield f"{path} does not match its checksum"
    for path in sorted(present.keys() - journalled_files(folder)):
        yield f"{path} is an extra file, not in the manifest"
