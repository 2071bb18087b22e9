"""A bundle as a tar archive, with the manifest at its top."""

import lzma
import tarfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runtime._errors import UsageError
from runtime._formats.store import MANIFEST, Store

from .._bundle.ownership import is_manifest
from .files import TIMESTAMP, all_files, write_tar
from .output import check_replaceable
from .sbom import SBOM, encode_sbom

_COMPRESSIONS = {".gz": "gz", ".tgz": "gz", ".xz": "xz", ".txz": "xz", ".bz2": "bz2"}
_OTHER_FORMATS = (".zst", ".zstd", ".tzst", ".lz4", ".zip", ".7z", ".whl")


def is_our_tar(path: Path, name: str, is_ours: Callable[[bytes], bool]) -> bool:
    """Other tools fix their times too, so the member `name` must also be one of ours."""
    try:
        with tarfile.open(path) as archive:
            if any(member.mtime != TIMESTAMP for member in archive):
                return False
            return bool((file := archive.extractfile(name)) and is_ours(file.read()))
    except (tarfile.TarError, OSError, EOFError, KeyError, zlib.error, lzma.LZMAError):
        return False


def compression_of(path: Path) -> str:
    if path.suffix.lower() in _OTHER_FORMATS:
        raise UsageError(
            f"--out {path}: expected a name that ends in .tar, .tar.gz, .tar.xz or .tar.bz2, "
            f"got {path.suffix}."
        )
    return _COMPRESSIONS.get(path.suffix.lower(), "")


class Tar:
    def __init__(self, out: Path, is_folder: bool, name: str) -> None:
        self.path = out / f"{name}.tar" if is_folder else out
        self._name = name
        self.details: dict[str, Any] = {}
        self._compression = compression_of(self.path)
        check_replaceable(self.path, "an archive", lambda p: is_our_tar(p, MANIFEST, is_manifest))

    def write(self, store: Store, staged: Path) -> None:
        files = {SBOM: lambda: encode_sbom(store, self._name), **all_files(store)}
        write_tar(staged, files, self._compression)
