"""The files to pack, and tar archives that depend on nothing but names and bytes."""

import bz2
import contextlib
import functools
import gzip
import io
import lzma
import tarfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from runtime._formats.family import bundle_files
from runtime._formats.store import MANIFEST, Store, encode_manifest

from .._bundle.contents import Source

Files = Mapping[str, Source]  # by path in the archive
FILE_MODE, FOLDER_MODE = 0o644, 0o755
# 1980-01-01, the earliest that a zip can hold. GNU tar warns of a time of 0.
TIMESTAMP = 315532800


def _sources(store: Store, places: Mapping[str, tuple[str, str]]) -> dict[str, Source]:
    return {name: functools.partial(store.read, *places[name]) for name in sorted(places)}


def all_files(store: Store) -> dict[str, Source]:
    """Each is checked as it is read. The manifest is last, as it must be when unpacking."""
    return {**_sources(store, bundle_files(store)), MANIFEST: lambda: store.manifest_bytes}


class _Kernels(Store):
    def __init__(self, whole: Store, names: Iterable[str]) -> None:
        kernels = {name: whole.manifest.kernels[name] for name in names}
        super().__init__(
            whole.roots, encode_manifest(whole.manifest._replace(kernels=kernels, tuning=None))
        )
        self._whole = whole

    def read(self, folder: str, digest: str) -> bytes:
        return self._whole.read(folder, digest)


def kernel_files(store: Store, names: Iterable[str]) -> dict[str, Source]:
    """The indexes, plans, cubins and notices of some kernels."""
    return _sources(store, bundle_files(_Kernels(store, names)))


def _compressor(file: io.BufferedWriter, compression: str) -> Any:
    if compression == "gz":
        return gzip.GzipFile(filename="", mode="wb", compresslevel=6, fileobj=file, mtime=0)
    if compression == "xz":
        return lzma.LZMAFile(file, "wb")
    return bz2.BZ2File(file, "wb") if compression == "bz2" else contextlib.nullcontext(file)


def write_tar(path: Path, files: Files, compression: str = "") -> None:
    with (
        path.open("wb") as file,
        _compressor(file, compression) as stream,
        tarfile.open(fileobj=stream, mode="w", format=tarfile.USTAR_FORMAT) as archive,
    ):
        folders = {str(parent) for name in files for parent in Path(name).parents[:-1]}
        for name in sorted(folders):
            member = tarfile.TarInfo(name)
            member.type, member.mode, member.mtime = tarfile.DIRTYPE, FOLDER_MODE, TIMESTAMP
            archive.addfile(member)
        for name, source in files.items():
            content, member = source(), tarfile.TarInfo(name)
            member.size, member.mode, member.mtime = len(content), FILE_MODE, TIMESTAMP
            archive.addfile(member, io.BytesIO(content))
