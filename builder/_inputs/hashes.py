"""Keeps the hashes of files between builds, so that an unchanged build reads none of them."""

import contextlib
import json
import os
from pathlib import Path

from runtime._jit.hashes import Hashes

from .._files import write_atomically


class FileHashes(Hashes):
    def __init__(self, memo: Path | None = None) -> None:
        super().__init__()
        self._memo = memo
        if memo:
            with contextlib.suppress(OSError, ValueError, TypeError):
                self.known = {
                    path: [a, b] for path, (a, b) in dict(json.loads(memo.read_bytes())).items()
                }

    def save(self) -> None:
        if self._memo and self.has_learnt:
            kept = {path: known for path, known in self.known.items() if os.path.exists(path)}
            with contextlib.suppress(OSError):  # It only saves time.
                write_atomically(self._memo, json.dumps(kept).encode(), durable=False)
            self.has_learnt = False
