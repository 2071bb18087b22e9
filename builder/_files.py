"""Writes files so that a reader sees all of one or none of it."""

import contextlib
import os
import re
import secrets
from pathlib import Path

PARTIAL_SUFFIX = ".partial"
PARTIAL_FILE = re.compile(rf"\.[0-9a-f]{{16}}\{PARTIAL_SUFFIX}")  # what a killed write leaves


def write_atomically(path: Path, content: bytes, durable: bool = True) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{secrets.token_hex(8)}{PARTIAL_SUFFIX}")
    try:
        with partial.open("xb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        if isinstance(error, OSError):
            error.filename = str(path)
        raise


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
