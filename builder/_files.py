"""Writes files so that a reader sees all of one or none of it."""

import contextlib
import os
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

PARTIAL_SUFFIX = ".partial"
PARTIAL_FILE = re.compile(rf"\.[0-9a-f]{{16}}\{PARTIAL_SUFFIX}")  # what a killed write leaves


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        error.filename = str(path)
        raise


def write_together(sources: Mapping[Path, Callable[[], bytes]], durable: bool = True) -> None:
    """None appears until all are written, so a full disk leaves none. They appear in this order."""
    partials = {
        path: path.with_name(f".{secrets.token_hex(8)}{PARTIAL_SUFFIX}") for path in sources
    }
    try:
        for path in sorted(sources):
            content = sources[path]()
            path.parent.mkdir(parents=True, exist_ok=True)
            with _naming(path), partials[path].open("xb") as file:
                file.write(content)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
        for path, partial in partials.items():
            with _naming(path):
                partial.replace(path)
    except BaseException:
        for partial in partials.values():
            with contextlib.suppress(OSError):
                partial.unlink()
        raise


def write_atomically(path: Path, content: bytes, durable: bool = True) -> None:
    write_together({path: lambda: content}, durable)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
