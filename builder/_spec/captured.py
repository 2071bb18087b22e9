"""Reads the `captured` key, which ties a spec to the compile that it was written from."""

import json
from dataclasses import dataclass

from runtime._formats.device import FACTS
from runtime._formats.schema import is_hexadecimal

from .yaml_nodes import Node

_KEYS = ("trace", "dsl", "script", "changed", "device", "active_clusters", "key")


@dataclass(frozen=True)
class Captured:
    trace: str  # the hash of the application's own IR
    dsl: str
    script: str  # the file that was `__main__`, if the spec names it
    changed: tuple[int, ...]  # which of the key's objects the trace changes
    device: dict[str, int]  # the GPU that it was captured on
    clusters: tuple[int, ...]  # its active clusters of each size, from 2
    key: str  # JSON


def _count(node: Node) -> int:
    if not node.text.isdecimal() or len(node.text) > 18:
        raise node.expected("a whole number")
    return int(node.text)


def read_captured(node: Node) -> Captured:
    keys = node.as_mapping(_KEYS)
    try:
        captured = Captured(
            keys["trace"].text,
            keys["dsl"].text,
            keys["script"].text if "script" in keys else "",
            tuple(map(_count, keys["changed"].as_list())),
            {name: _count(item) for name, item in keys["device"].as_mapping(FACTS).items()},
            tuple(map(_count, keys["active_clusters"].as_list())),
            keys["key"].text,
        )
        if is_hexadecimal(captured.trace, 64) and "target" in dict(json.loads(captured.key)):
            return captured
    except (KeyError, TypeError, ValueError):
        pass
    raise node.location.error(
        "expected this key as `cubinet capture` wrote it. Capture again, or remove the key to "
        "make an ordinary spec."
    )
