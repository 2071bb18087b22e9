"""The files of a bundle: its manifest, and content-addressed files checked as they are read."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import itertools
import json
import os
import stat
import struct
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from .._errors import BundleError
from .._records import Record
from . import schema
from .schema import Malformed, Reader

T = TypeVar("T")

FORMAT = 2  # of a new build. What is repacked or joined keeps the format that it had.
MANIFEST = "manifest.json"
SHARD_KEY = "shard"  # in the provenance of a folder that holds only a share of a build
SUFFIXES = {
    "index": ".json",
    "plans": ".json",
    "tuning": ".json",
    "cubins": ".cubin",
    "notices": ".txt",
}
MAX_JSON_BYTES = 32 << 20
MAX_CUBIN_BYTES = 256 << 20
_BYTE_LOCK = struct.Struct("hhqqi0q")  # struct flock: kind, whence, start, length, process
_BLANK_CHECKSUM = "0" * 64
_REMEDY = "Copy or build the bundle again."


class Manifest(Record):
    format: int
    kernels: dict[str, Any]  # name: {target: hash of its index}; checked on first use
    tuning: str | None
    provenance: dict[str, Any]


def content_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def file_name(folder: str, digest: str) -> str:
    return f"{folder}/{digest}{SUFFIXES[folder]}"


def encode_manifest(manifest: Manifest) -> bytes:
    data = {"checksum": _BLANK_CHECKSUM, **manifest._asdict()}
    blank = json.dumps(data, indent=1, sort_keys=True).encode() + b"\n"
    return blank.replace(_BLANK_CHECKSUM.encode(), content_hash(blank).encode(), 1)


def check_format(data: Any, what: str, newest: int = FORMAT) -> None:
    version = data.get("format") if type(data) is dict else None
    if type(version) is int and version > newest:
        raise BundleError(
            f"{what} has format {version}, which is newer than this runtime: it reads up to "
            f"format {newest}. Upgrade cubinet."
        )
    schema.require(type(version) is int and version > 0, "a format number", version)


def decode_manifest(content: bytes, path: Path) -> Manifest:
    with blaming(path):
        data = schema.parse_json(content)
        check_format(data, f"The bundle in {path.parent}")
        checksum = schema.sha256(data.get("checksum"))
        actual = content_hash(content.replace(checksum.encode(), _BLANK_CHECKSUM.encode(), 1))
        schema.require(actual == checksum, f"the checksum {checksum}", actual)
        return _read_manifest({k: v for k, v in data.items() if k != "checksum"})


@contextlib.contextmanager
def blaming(path: object, remedy: str = _REMEDY) -> Iterator[None]:
    try:
        yield
    except Malformed as error:
        raise BundleError(f"{path} is damaged: {error}. {remedy}") from None


def _object(data: Any) -> Any:
    schema.require(type(data) is dict, "an object", data)
    return data


_read_manifest = schema.record(
    Manifest,
    format=schema.integer(1),
    kernels=_object,
    tuning=schema.optional(schema.sha256),
    provenance=_object,
)


def _open(path: Path, folder: int | None = None) -> int:
    # Without O_NONBLOCK, a pipe in a file's place would hang the server.
    return os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC, dir_fd=folder)


def _read_all(descriptor: int, path: Path, limit: int) -> bytes:
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode) or status.st_size > limit:
        raise BundleError(f"{path}: expected a plain file of at most {limit} bytes.")
    with open(descriptor, "rb", closefd=False) as file:
        return file.read(status.st_size)


def read_file(path: Path, limit: int = MAX_JSON_BYTES, folder: int | None = None) -> bytes:
    descriptor = _open(path, folder)
    try:
        return _read_all(descriptor, path, limit)
    finally:
        os.close(descriptor)


def size_limit(folder: str) -> int:
    return MAX_CUBIN_BYTES if folder == "cubins" else MAX_JSON_BYTES


class Store:
    """One bundle's files, which may be spread over several folders."""

    def __init__(self, roots: Sequence[Path], manifest_bytes: bytes) -> None:
        self.roots = tuple(roots)
        self.manifest_bytes = manifest_bytes
        self.manifest = decode_manifest(manifest_bytes, self.roots[0] / MANIFEST)
        self._parsed: dict[tuple[str, Reader[Any]], Any] = {}
        self.descriptor: int | None = None  # of the first root, which follows it through a rename

    @property
    def digest(self) -> str:
        return "sha256:" + content_hash(self.manifest_bytes)

    def read(self, folder: str, digest: str) -> bytes:
        name = file_name(folder, digest)
        path = next((root / name for root in self.roots[1:] if (root / name).exists()), None)
        path = path or self.roots[0] / name
        try:
            if self.descriptor is None or os.path.exists(path):
                content = read_file(path, size_limit(folder))
            else:
                content = read_file(Path(name), size_limit(folder), self.descriptor)
        except OSError as error:
            raise BundleError(f"Cannot read {path}: {error.strerror}. {_REMEDY}") from None
        if (actual := content_hash(content)) != digest:
            raise BundleError(
                f"{path} is damaged: expected the hash in its name, found {actual} "
                f"({len(content)} bytes). {_REMEDY}"
            )
        return content

    def parse(self, folder: str, digest: str, reader: Reader[T]) -> T:
        if (digest, reader) not in self._parsed:
            content = self.read(folder, digest)
            with self.blaming(folder, digest):
                self._parsed[digest, reader] = reader(schema.parse_json(content))
        parsed: T = self._parsed[digest, reader]
        return parsed

    def blaming(self, folder: str, digest: str) -> contextlib.AbstractContextManager[None]:
        return blaming(f"{self.roots[0]}/{file_name(folder, digest)}")


class ComposedStore(Store):
    """A bundle made from the files of others, and a few of its own that are held in memory."""

    def __init__(self, roots: Sequence[Path], manifest: bytes, own: Mapping[str, bytes]) -> None:
        super().__init__(roots, manifest)
        self._own = own

    def read(self, folder: str, digest: str) -> bytes:
        return self._own.get(file_name(folder, digest)) or super().read(folder, digest)


def _byte_of(manifest: bytes) -> int:
    """Each manifest has its own byte of the folder, so that lock outlives the manifest's file."""
    return int(content_hash(manifest)[:15], 16)


def _lock_bytes(folder: int, command: int, kind: int, start: int, length: int = 1) -> int:
    request = _BYTE_LOCK.pack(kind, os.SEEK_SET, start, length, 0)
    return int(_BYTE_LOCK.unpack(fcntl.fcntl(folder, command, request))[0])


def _mark_in_use(store: Store, manifest: int) -> None:
    """Shared locks write nothing. They tell `cubinet prune` to spare this bundle's files."""
    with contextlib.suppress(OSError):  # Only a file's lock reaches other machines.
        fcntl.flock(manifest, fcntl.LOCK_SH | fcntl.LOCK_NB)
    with contextlib.suppress(OSError):
        store.descriptor = folder = _open(store.roots[0])
        weakref.finalize(store, os.close, folder)
        _lock_bytes(folder, fcntl.F_OFD_SETLK, fcntl.F_RDLCK, _byte_of(store.manifest_bytes))


def is_in_use(current: Store, replaced: Path) -> bool:
    """Whether a process has open the bundle of a manifest that `current` replaced."""
    with replaced.open("rb") as file, contextlib.suppress(OSError):
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return _is_held(current, _byte_of(replaced.read_bytes()), 1)


def _is_held(store: Store, start: int, length: int) -> bool:
    with contextlib.suppress(OSError):
        if (folder := store.descriptor) is not None and length:
            held = _lock_bytes(folder, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, start, length)
            return held != fcntl.F_UNLCK
    return False


def has_unknown_reader(current: Store, replaced: Sequence[bytes]) -> bool:
    """Whether a process has the folder open under a manifest that is none of these."""
    known = sorted({-1, 16**15, *map(_byte_of, (current.manifest_bytes, *replaced))})
    return any(_is_held(current, a + 1, b - a - 1) for a, b in itertools.pairwise(known))


def open_store(path: str | os.PathLike[str]) -> Store:
    """Opens a bundle's folder, and marks the bundle as in use until the Store is dropped."""
    try:
        root = Path(path)
        if root.name == MANIFEST and not root.is_dir():
            root = root.parent
        root = Path(os.path.realpath(root))  # A deployment may turn a link to another bundle.
        descriptor = _open(root / MANIFEST)
    except (OSError, TypeError, ValueError) as error:
        raise BundleError(
            f"Cannot open a bundle at {path}: {getattr(error, 'strerror', error)}. Expected a "
            f"folder that holds {MANIFEST}; `cubinet build specs/` makes one."
        ) from None
    try:
        store = Store([root], _read_all(descriptor, root / MANIFEST, MAX_JSON_BYTES))
    except BaseException:
        os.close(descriptor)
        raise
    weakref.finalize(store, os.close, descriptor)
    _mark_in_use(store, descriptor)
    return store
