"""Hashes of files, remembered by their status so that an unchanged build reads none of them."""

import contextlib
import hashlib
import json
import os
import time
from pathlib import Path

from .._files import write_atomically

_SETTLED_NS = 2_000_000_000  # a newer file could change again within one tick of its clock


class FileHashes:
    def __init__(self, memo: Path | None = None) -> None:
        self._memo = memo
        self._known: dict[str, list[str]] = {}
        self._checked: dict[str, str | None] = {}
        self._changed = False
        if memo:
            with contextlib.suppress(OSError, ValueError, TypeError):
                self._known = {
                    path: [a, b] for path, (a, b) in dict(json.loads(memo.read_bytes())).items()
                }

    def of(self, path: str) -> str | None:
        """None if there is no such file. One object gives one answer for a path."""
        if path not in self._checked:
            try:
                self._checked[path] = self._hash(path)
            except OSError:
                self._checked[path] = None
        return self._checked[path]

    def _hash(self, path: str) -> str:
        status = os.stat(path)
        stamp = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        if (known := self._known.get(path)) and known[0] == stamp:
            return known[1]
        with open(path, "rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if time.time_ns() - status.st_ctime_ns > _SETTLED_NS:
            self._known[path], self._changed = [stamp, digest], True
        return digest

    def save(self) -> None:
        if self._memo and self._changed:
            kept = {p: k for p, k in self._known.items() if p in self._checked or os.path.exists(p)}
            with contextlib.suppress(OSError):  # It only saves time.
                write_atomically(self._memo, json.dumps(kept).encode(), durable=False)
            self._changed = False
