"""Stand-ins for what `stat` and `scandir` return, which tell what is read from them.

A test for a file then depends only on its kind, and not on a time that every checkout changes.
"""

import os
from collections.abc import Callable, Iterator
from typing import Any

_FIELDS = "st_mode st_ino st_dev st_nlink st_uid st_gid st_size st_atime st_mtime st_ctime".split()


class _StandIn:
    def __init__(self, real: Any, tell: Callable[..., Any]) -> None:
        self._real = real
        self._tell = tell

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


class Status(_StandIn):
    """`tell` hears each field that is read, and its value."""

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._real, name)
        if name.startswith("st_"):
            self._tell(name, value)
        return value

    def _whole(self, fields: str | list[str] = _FIELDS) -> Any:
        for field in [fields] if isinstance(fields, str) else fields:
            getattr(self, field)
        return self._real

    def __getitem__(self, index: int | slice) -> Any:
        return self._whole(_FIELDS[index])[index]

    def __len__(self) -> int:
        return len(_FIELDS)

    def __eq__(self, other: object) -> bool:
        return bool(self._whole() == other)

    def __hash__(self) -> int:
        return hash(self._whole())

    def __repr__(self) -> str:
        return repr(self._whole())

    def __reduce_ex__(self, protocol: object) -> Any:
        return self._whole().__reduce__()


class _Entry(_StandIn):
    def __fspath__(self) -> Any:
        return os.fspath(self._real)

    def stat(self, *, follow_symlinks: bool = True) -> Any:
        return self._tell(self._real.name, follow_symlinks)


class Entries(_StandIn):
    """`tell` measures an entry, given its name and whether to follow a link."""

    def __iter__(self) -> Iterator[_Entry]:
        return self

    def __next__(self) -> _Entry:
        return _Entry(next(self._real), self._tell)

    def __enter__(self) -> "Entries":
        return self

    def __exit__(self, *_: object) -> None:
        self._real.close()
