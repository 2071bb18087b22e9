"""Calls as data: the JSON Lines files that recorders write and `covers`, `tune` and `pack` read."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .._errors import BundleError, CallError, did_you_mean
from .._formats.dtypes import DTYPES
from .._formats.index import RESERVED_NAMES, Argument
from .._formats.schema import to_data
from .._formats.signature import compact_strides
from .recorder import LOST_KEY
from .size_ranges import read_ranges
from .tensor import Tensor, Value

FULL_ALIGNMENT = 256  # what the allocators give; a record names only less than this
SOME_ADDRESS = 1 << 40
_MOST_ROOM = 1 << 12  # times SOME_ADDRESS: more than any GPU has, and 128 of them fit 64 bits
_SPACE = re.compile(r"\s*")
_BEFORE_ITEM = re.compile(r"\s*[,\[]\s*")
_CALL_KEYS = ("kernel", "select", "sizes", "args", "variant")
_TENSOR_KEYS = ("dtype", "shape", "strides", "align")


class RecordedCall(NamedTuple):
    kernel: str
    select: dict[str, Any]
    args: dict[str, Any]  # numbers, lists, and Tensors at made-up addresses
    where: str  # file:line


def _alignment(address: int) -> dict[str, int]:
    align = address & -address
    return {"align": align} if 0 < align < FULL_ALIGNMENT else {}


def _describe_value(kind: str, value: Value) -> Any:
    if isinstance(value, Tensor):
        compact = value.strides == compact_strides(value.shape)
        strides = {} if compact else {"strides": list(value.strides)}
        shape = list(value.shape)
        return {"dtype": value.dtype, "shape": shape, **strides, **_alignment(value.address)}
    if kind == "pointer" and isinstance(value, int) and value > 0:
        return _alignment(value)
    return to_data(value)


def describe_call(
    kernel: str,
    selection: Mapping[str, Any],
    arguments: Sequence[Argument],
    values: Mapping[str, Value],
) -> dict[str, Any]:
    """All that dispatch depends on, and no address or data."""
    args = {}
    for argument in arguments:
        items = [_describe_value(argument.kind, values[leaf]) for leaf in argument.leaves]
        while items and items[-1] is None:
            items.pop()
        if items:
            args[argument.name] = items[0] if argument.items is None else items
        elif argument.items is not None and not argument.optional:
            args[argument.name] = []
    return {"kernel": kernel, **({"select": dict(selection)} if selection else {}), "args": args}


def _check_keys(data: Any, keys: Sequence[str], what: str) -> None:
    if not isinstance(data, dict):
        raise CallError(f"expected {what} as an object with {', '.join(keys)}; got {data!r:.60}.")
    for key in data:
        if key not in keys:
            raise CallError(
                f"unknown key '{key}' in {what}; expected {', '.join(keys)}."
                + did_you_mean(key, keys)
            )


class _MadeUpMemory:
    """A file holds no addresses, so each tensor of a call is put where it overlaps no other."""

    def __init__(self) -> None:
        self._free = SOME_ADDRESS

    def place(self, tensor: Tensor, offset: int) -> Tensor:
        steps = zip(tensor.shape, tensor.strides, strict=True)
        reach = sum(abs(step) * max(n - 1, 0) for n, step in steps) * DTYPES[tensor.dtype].bits // 8
        room = min(reach // SOME_ADDRESS + 1, _MOST_ROOM) * SOME_ADDRESS
        address, self._free = self._free + room + offset, self._free + 2 * room + SOME_ADDRESS
        return Tensor(address, tensor.dtype, tensor.shape, tensor.strides)


def _whole(data: Any) -> Any:
    """Spreadsheets and data frames write a size as 4096.0."""
    if isinstance(data, list):
        return [item if isinstance(item, list) else _whole(item) for item in data]
    return int(data) if type(data) is float and data.is_integer() and abs(data) < 1 << 53 else data


def _read_value(name: str, data: Any, memory: _MadeUpMemory, in_list: bool = False) -> Any:
    if isinstance(data, list) and not in_list:
        return [_read_value(name, item, memory, in_list=True) for item in data]
    if data is None or isinstance(data, (int, float)):
        return data
    if data in ("inf", "-inf", "nan"):
        return float(data)
    _check_keys(data, _TENSOR_KEYS, f"the argument {name}")
    align = _whole(data.get("align", FULL_ALIGNMENT))
    if type(align) is not int or align < 1 or align.bit_count() != 1:
        raise CallError(f"{name}: expected align to be a power of two, got {align!r}.")
    offset = align if align < FULL_ALIGNMENT else 0
    if data.keys() <= {"align"}:
        return SOME_ADDRESS + offset
    try:
        tensor = Tensor(
            0, data.get("dtype"), _whole(data.get("shape")), _whole(data.get("strides"))
        )
        return memory.place(tensor, offset)
    except CallError as error:
        raise CallError(f"{name}: {error}") from None


def parse_call(data: Any, where: str) -> RecordedCall:
    try:
        if isinstance(data, dict) and LOST_KEY in data:
            raise CallError(
                f"expected every call of the workload, but the recorder was full and lost "
                f"{data[LOST_KEY]!r:.20} of them. Record it in shorter parts, or delete this line "
                "to go on without those."
            )
        _check_keys(data, _CALL_KEYS, "a call")
        kernel, select, args = data.get("kernel"), data.get("select", {}), data.get("args")
        for key, value, kind in (
            ("kernel", kernel, str),
            ("args", args, dict),
            ("select", select, dict),
        ):
            if not isinstance(value, kind):
                what = "a name" if kind is str else "an object"
                found = f"{json.dumps(value):.60}" if key in data else "no such key"
                raise CallError(f"expected `{key}` to be {what}, got {found}.")
        if reserved := [name for name in args if name in RESERVED_NAMES]:
            raise CallError(f"args: '{reserved[0]}' is no part of a recorded call. Remove it.")
        memory = _MadeUpMemory()
        values = {name: _read_value(name, value, memory) for name, value in args.items()}
    except CallError as error:
        raise BundleError(f"{where}: {error}") from None
    return RecordedCall(kernel, select, values, where)


def _distinct_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    data: dict[str, Any] = {}
    for key, value in pairs:
        if key in data:
            raise ValueError(f"the key '{key}' is given twice. Keep one")
        data[key] = value
    return data


def _after(gap: re.Pattern[str], text: str, position: int) -> int:
    return match.end() if (match := gap.match(text, position)) else position


def _objects(text: str, path: object) -> Iterator[tuple[Any, int]]:
    """JSON values in a row or in an array, each with its line. They may be pretty-printed."""
    decoder = json.JSONDecoder(object_pairs_hook=_distinct_keys)
    end, counted, line = 0, 0, 1

    def line_at(position: int) -> int:
        nonlocal counted, line
        line, counted = line + text.count("\n", counted, position), position
        return line

    while (start := _after(_SPACE, text, end)) < len(text):
        try:
            data, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            place, found = getattr(error, "pos", start), ""
            if isinstance(error, json.JSONDecodeError):
                rest = text[place : place + 30].partition("\n")[0].strip()
                found = f", but found {repr(rest) if rest else 'the end of the line'}"
            raise BundleError(
                f"{path}:{line_at(place)}: expected one JSON object for each call: "
                f"{getattr(error, 'msg', error)}{found}."
            ) from None
        if not isinstance(data, list):
            yield data, line_at(start)
            continue
        for item in data:
            start = _after(_BEFORE_ITEM, text, start)
            yield item, line_at(start)
            start = decoder.raw_decode(text, start)[1]


def read_objects(path: str | os.PathLike[str]) -> list[tuple[Any, str]]:
    """Each with its file and line."""
    try:
        content = Path(path).read_bytes()
        text = content.decode(json.detect_encoding(content))
    except (OSError, UnicodeDecodeError) as error:
        reason = getattr(error, "strerror", "it is not UTF-8")
        raise BundleError(f"Cannot read the file of calls {path}: {reason}.") from None
    return [(data, f"{path}:{line}") for data, line in _objects(text, path)]


def read_calls(path: str | os.PathLike[str]) -> list[RecordedCall]:
    ranges = list(read_ranges(read_objects(path), {}))
    return [parse_call(calls.at(p), where) for calls, where in ranges for p in calls.points()]
