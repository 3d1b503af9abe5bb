"""One kind of path for local disks and object stores."""

import contextlib
import fcntl
import functools
import glob
import hashlib
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.fs as pafs

from prefdata.errors import PrefdataError

StrPath = str | os.PathLike[str]
T = TypeVar("T")

_BLOCK_BYTES = 1 << 20
_HELD_BYTES = 32 << 20
_MOST_FOR_THREADS = 1000
_DISK = pafs.LocalFileSystem()


@dataclass(frozen=True)
class Location:
    """A local path or a URI such as `s3://bucket/key`. It means the same on every worker."""

    uri: str

    @staticmethod
    def of(path: "str | os.PathLike[str] | Location") -> "Location":
        if isinstance(path, Location):
            return path
        text = os.fspath(path).removeprefix("file://")
        return Location(text.rstrip("/") if "://" in text else str(Path(text).resolve()))

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.uri}/{name}")

    def __str__(self) -> str:
        return self.uri

    def __fspath__(self) -> str:
        return self.uri

    @property
    def is_local(self) -> bool:
        return "://" not in self.uri

    @property
    def _path(self) -> str:
        return self.uri.split("://", 1)[-1]

    @property
    def _filesystem(self) -> pafs.FileSystem:
        if self.is_local:
            return _DISK
        return _object_store(self.uri.split("://")[0], self._path.split("/")[0])

    def info(self) -> pafs.FileInfo:
        return self._filesystem.get_file_info(self._path)

    def is_file(self) -> bool:
        return bool(self.info().is_file)

    def is_folder(self) -> bool:
        return bool(self.info().type == pafs.FileType.Directory)

    def is_same_as(self, other: "Location") -> bool:
        with contextlib.suppress(OSError):  # One file may have two names, as by a link.
            return Path(self.uri).samefile(other.uri)
        return self == other

    def holds(self, other: "Location") -> bool:
        return other.uri.startswith(self.uri.rstrip("/") + "/")

    def leads_to(self, file: "Location") -> bool:
        """Whether the file is below this folder, if only through a link."""
        below = self.files() if self.is_local and self.is_folder() else ()
        return self.holds(file) or any((self / name).is_same_as(file) for name in below)

    def files(self) -> dict[str, pafs.FileInfo]:
        """Every file below this folder, by relative path, in order. Empty if there is no folder."""
        selector = pafs.FileSelector(self._path, recursive=True, allow_not_found=True)
        found = (info for info in self._filesystem.get_file_info(selector) if info.is_file)
        by_name = {info.path.removeprefix(self._path).lstrip("/"): info for info in found}
        return dict(sorted(by_name.items()))

    def names(self) -> list[str]:
        """Of the files and folders directly in this one."""
        if self.is_local:  # Without a look at each.
            return [path.name for path in Path(self.uri).iterdir()]
        return [i.base_name for i in self._filesystem.get_file_info(pafs.FileSelector(self._path))]

    def open(self) -> pa.NativeFile:
        return self._filesystem.open_input_file(self._path)

    def map(self) -> pa.NativeFile:
        """Like `open`, but a local file is mapped, so that Arrow reads it without a copy."""
        return pa.memory_map(self.uri) if self.is_local else self.open()

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return bytes(file.read())

    def read_json(self) -> Any:
        return json.loads(self.read_bytes())

    def sha256(self) -> str:
        return self.hash(hashlib.sha256())

    def hash(self, hasher: Any) -> str:
        with self.open() as file:
            while block := file.read_buffer(_BLOCK_BYTES):
                hasher.update(block)
        return str(hasher.hexdigest())

    @contextlib.contextmanager
    def create(self, *, durable: bool = False) -> Iterator[Any]:
        """A binary file that appears whole when the block ends, or not at all."""
        if not self.is_local:
            with tempfile.SpooledTemporaryFile(_HELD_BYTES) as held:
                yield held
                with ThreadPoolExecutor(1) as thread:  # Which Ctrl-C cannot cut short.
                    thread.submit(self._upload, held).result()
            return
        target = Path(self.uri)
        partial = target.with_name(f".{target.name}.{uuid.uuid4().hex}.partial")
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                _lock(file)
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(target)
        except OSError as error:
            if error.errno and error.filename in (None, str(partial)):
                error.filename = self.uri
            raise
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()

    def discard_partials(self) -> None:
        """Remove what `create` left here when it was killed."""
        target = Path(self.uri)
        found = target.parent.glob(f".{glob.escape(target.name)}.*") if self.is_local else ()
        for partial in (each for each in found if is_partial(each.name)):
            with contextlib.suppress(OSError), partial.open("r+b") as file:
                if _lock(file):
                    partial.unlink()

    def _upload(self, file: Any) -> None:
        """Closing an upload commits it, even after an error, so it starts once all is known."""
        file.seek(0)
        with self._filesystem.open_output_stream(self._path, compression=None) as upload:
            shutil.copyfileobj(file, upload, _HELD_BYTES)

    def write_bytes(self, data: bytes | pa.Buffer, *, durable: bool = False) -> None:
        with self.create(durable=durable) as file:
            file.write(data)

    def write_json(self, value: Any, *, durable: bool = False) -> None:
        self.write_bytes(json.dumps(value, indent=1).encode() + b"\n", durable=durable)

    def move_to(self, target: "Location") -> None:
        """A rename within one disk. Anywhere else, a copy and then a delete."""
        if self.is_local and target.is_local:
            Path(target.uri).parent.mkdir(parents=True, exist_ok=True)
        if self._filesystem.equals(target._filesystem):
            with contextlib.suppress(OSError):
                return self._filesystem.move(self._path, target._path)  # type: ignore[no-any-return]
        target.write_bytes(self.read_bytes(), durable=True)
        return self.delete()

    def delete_if_empty(self, *, nested: bool = True) -> None:
        """Remove this folder if it holds nothing; or, with `nested`, only empty folders."""
        if not self.is_local:
            if not self.files():
                self.delete()
            return
        for folder in [f for f, _, _ in os.walk(self.uri, topdown=False)] if nested else [self.uri]:
            with contextlib.suppress(OSError):
                Path(folder).rmdir()

    def delete(self) -> None:
        """Remove this file or folder, if it is there."""
        with contextlib.suppress(FileNotFoundError):
            if self.is_folder():
                self._filesystem.delete_dir(self._path)
            else:
                self._filesystem.delete_file(self._path)


def of_each(files: Sequence[Location], function: Callable[[Location], T]) -> list[T]:
    """Threads hide requests and long reads. Over many local files, they would only contend."""
    if len(files) > _MOST_FOR_THREADS and all(file.is_local for file in files):
        return list(map(function, files))
    with ThreadPoolExecutor() as threads:
        return list(threads.map(function, files))


def _lock(file: Any) -> bool:
    """False if a living process holds the file. A disk that has no locks cannot tell."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def digest(value: Any) -> str:
    """SHA-256 of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def cache_folder(name: str) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("PREFDATA_CACHE") or home / "prefdata") / name


def is_partial(name: str) -> bool:
    """Whether `Location.create` made this name for a file that it never finished."""
    return re.fullmatch(r"(.*/)?\..+\.[0-9a-f]{32}\.partial", name) is not None


@functools.cache
def _object_store(scheme: str, bucket: str) -> pafs.FileSystem:
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    if scheme == "s3" and endpoint:
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        return pafs.S3FileSystem(endpoint_override=endpoint, region=region or "us-east-1")
    if scheme not in ("s3", "gs"):
        raise PrefdataError(f"Cannot open {scheme}://{bucket}. Use a local path, s3:// or gs://.")
    return pafs.FileSystem.from_uri(f"{scheme}://{bucket}")[0]
