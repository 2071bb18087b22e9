"""Hashes of files, remembered by their status so that an unchanged file is read only once."""

import hashlib
import os
import stat
import time

ABSENT = ""
FOLDER = "a folder"
UNREADABLE = "unreadable"
SPECIAL = "a device, pipe or socket"
_SETTLED_NS = 2_000_000_000  # a newer file could change again within one tick of its clock


def stamp_of(status: os.stat_result) -> str:
    """Any write or replacement changes this, even one that restores the size and the mtime."""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def modified_ns(stamp: str) -> int:
    return int(stamp.split()[2])


def is_hash(answer: str) -> bool:
    return len(answer) == 64


class Hashes:
    def __init__(self) -> None:
        self.known: dict[str, list[str]] = {}  # path: [stamp, hash]
        self.has_learnt = False

    def of(self, path: str) -> str:
        """The file's hash, or what is there instead."""
        return self.stamped(path)[1]

    def stamped(self, path: str) -> tuple[str, str]:
        try:
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode):
                return "", FOLDER if stat.S_ISDIR(status.st_mode) else SPECIAL
            stamp = stamp_of(status)
            if (known := self.known.get(path)) and known[0] == stamp:
                return stamp, known[1]
            settled = time.time_ns() - status.st_ctime_ns > _SETTLED_NS
            with open(path, "rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
        except PermissionError:
            return "", UNREADABLE
        except (OSError, ValueError):
            return "", ABSENT
        if settled:
            self.known[path], self.has_learnt = [stamp, digest], True
        return stamp, digest
