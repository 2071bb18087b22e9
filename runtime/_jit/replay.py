"""Finds the variant that a compile would give, or says why there is none."""

import itertools
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from .._bundle import load
from .._cuda.contexts import find_context
from .._errors import Error
from .._formats.family import StoredVariant
from .._formats.guards import Guards, read_guards
from .._kernel import Kernel, dispatcher_of
from .guards import answer_about_the_dsl, changes
from .key import KEY_DIGITS, Key
from .record import device_facts

_DIFFERENCES_TO_SHOW = 5
_MAX_TO_READ_AHEAD = 256  # kernels; a process may use only a few of a larger bundle


class Miss(Exception):
    """Why the bundle does not answer a compile."""

    def __init__(self, reason: str, is_final: bool = False) -> None:
        super().__init__(reason)
        self.is_final = is_final  # Another capture would not help.


class Hit(NamedTuple):
    kernel: Kernel
    variant: StoredVariant
    guards: Guards


def _flattened(node: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Each part of a description, by a path that reads like the program's own names."""
    if isinstance(node, dict) and node.keys() not in ({"text"}, {"import"}):
        for name, item in node.items():
            is_form = name in ("dict", "list", "const", "kwargs", "init", "fields", "args")
            yield from _flattened(item, path if is_form else f"{path}.{name}".lstrip("."))
    elif isinstance(node, list) and any(isinstance(item, dict) for item in node):
        for position, item in enumerate(node):
            named = isinstance(item, dict) and "dict" in item and position == 1
            yield from _flattened(item, path if named else f"{path}[{position}]")
    else:
        yield (
            path.replace("owner", "self", 1),
            next(iter(node.values())) if type(node) is dict else node,
        )


def _differences(stored: Any, given: Any) -> list[str]:
    old, new = dict(_flattened(stored, "")), dict(_flattened(given, ""))
    return [
        f"{path}: expected {old.get(path, 'nothing')}, found {new.get(path, 'nothing')}"
        for path in {**old, **new}
        if repr(old.get(path, ...)) != repr(new.get(path, ...))
    ]


def _changes(hit: Hit) -> list[str]:
    found = list(itertools.islice(changes(hit.guards), _DIFFERENCES_TO_SHOW))
    facts = device_facts() if hit.guards.device else {}
    found += [
        f"the GPU's {fact}: expected {value}, found {facts.get(fact)}"
        for fact, value in hit.guards.device.items()
        if facts.get(fact) != value
    ]
    for size, assumed in () if found else hit.guards.clusters:
        if (count := find_context(None).active_clusters(hit.variant, size)) != assumed:
            found.append(f"active clusters of size {size}: expected {assumed}, found {count}")
    return found


class Answers:
    """The captured kernels of one bundle."""

    def __init__(self, path: str) -> None:
        self._bundle = load(path, pdl=True)
        self._names: dict[str, list[str]] = {}  # by the start of a key
        for name in self._bundle:
            self._names.setdefault(name[-KEY_DIGITS:], []).append(name)
        self._hits: dict[str, list[Hit]] = {}
        if len(self._bundle) <= _MAX_TO_READ_AHEAD:
            self._read_ahead()

    def _read_ahead(self) -> None:
        """While the program starts, so that its first requests wait less."""
        for hit in (hit for name in self._bundle for hit in self._stored(name)):
            hit.variant.plan  # noqa: B018
            answer_about_the_dsl(hit.guards)

    def _stored(self, name: str) -> list[Hit]:
        if name not in self._hits:
            family = dispatcher_of(kernel := self._bundle[name]).family
            self._hits[name] = [
                Hit(kernel, variant, family.store.parse("plans", digest, read_guards))
                for variant in family.variants()
                if (digest := variant.entry.guards)
            ]
        return self._hits[name]

    def find(self, key: Key) -> Hit:
        """A key has several kernels if the environment changes its trace."""
        miss = Miss("the bundle has no such compile")
        wanted = key.digest, key.description["target"]
        for name in self._names.get(key.digest[:KEY_DIGITS], ()):
            for hit in self._stored(name):
                if (hit.guards.key, str(hit.variant.target)) == wanted:
                    if not (found := _changes(hit)):
                        return hit
                    reason = f"{name} has the same arguments, but:\n  " + "\n  ".join(found)
                    miss = Miss(reason, is_final=hit.guards.problem.startswith("its trace"))
        raise miss

    def nearest(self, key: Key) -> str:
        """Slow, so only for an error. Empty if an entry has this very key."""
        candidates = []
        for name in self._bundle:
            try:
                stored = self._stored(name)
            except Error:
                continue
            for hit in stored:
                differences = _differences(json.loads(hit.guards.description), key.description)
                is_other = not name.startswith(key.label.strip("_")[:60])
                candidates.append((is_other, len(differences), name, differences))
        if not candidates:
            return "\nIt has no captured kernel at all."
        _, count, name, differences = min(candidates)
        lines = differences[:_DIFFERENCES_TO_SHOW]
        lines += [f"and {count - len(lines)} more"] if count > len(lines) else []
        return f"\nThe nearest is {name}:\n  " + "\n  ".join(lines) if count else ""
