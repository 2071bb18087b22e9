"""Finds the installed distribution that a file belongs to."""

import contextlib
import csv
import functools
import json
import os
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote, urlsplit

from runtime._jit.places import Places, is_installed, is_within

from .sources import OWN_ROOT

CUBINET = "cubinet"
_SHIPPED = "builder/_specs" if os.path.isdir(f"{OWN_ROOT}/builder/_specs") else "specs"
_OWN_KERNELS = (f"{OWN_ROOT}/builder/device", f"{OWN_ROOT}/{_SHIPPED}")
_METADATA = (".dist-info", ".egg-info")


def _text(path: str) -> str:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


@functools.lru_cache(maxsize=64)
def _listed_files(record: str) -> set[str]:
    """`Distribution.files` takes most of a second for torch."""
    with contextlib.suppress(csv.Error):
        return {row[0] for row in csv.reader(record.splitlines()) if row}
    return set()


def _metadata_in(folder: str) -> list[str]:
    with contextlib.suppress(OSError):
        return sorted(f"{folder}/{name}" for name in os.listdir(folder) if name.endswith(_METADATA))
    return []


class Owners:
    """An owner is the path of a distribution's metadata, or the name of a package with none."""

    def __init__(self, search: Iterable[str]) -> None:
        self._search = list(search)
        self._metadata_in = functools.cache(_metadata_in)
        self._text = functools.cache(_text)
        self._candidates = functools.cache(self._with_top_level)
        self._of_file = functools.cache(self._find)

    def of(self, names: Iterable[str], places: Places) -> set[str]:
        """Of files by their names in a record. The user's own files have none."""
        found: set[str] = set()
        for name in names:
            if path := places.locate(name):
                is_local = name[0] != "@" and is_within(path, places.folder)
                found.update(self._of_file(path, is_local))
        return found

    def _find(self, path: str, is_local: bool) -> list[str]:
        if any(is_within(path, folder) for folder in _OWN_KERNELS):
            return [CUBINET]
        if any(f"{suffix}/" in f"{path}/" for suffix in _METADATA):
            return []  # Code that looks for plug-ins reads every distribution's.
        for folder in map(str, Path(path).parents[:-1]):
            inside = path.removeprefix(f"{folder}/")
            candidates = self._candidates(folder, inside.partition("/")[0])
            if owners := [each for each in candidates if self._lists(each, inside)]:
                return owners
        if is_installed(path):
            return [path.rpartition("-packages/")[2].partition("/")[0].partition(".")[0]]
        if is_local:
            return []
        projects = [p for p in self._editable if is_within(os.path.realpath(path), p)]
        return self._editable[max(projects, key=len)] if projects else []

    def _with_top_level(self, folder: str, top: str) -> list[str]:
        def may_hold(metadata: str) -> bool:
            if record := self._text(f"{metadata}/RECORD"):
                return top in record
            # Debian's packages and `setup.py develop` list only their top-level names.
            names = self._text(f"{metadata}/top_level.txt").split()
            return folder in self._search and top.partition(".")[0] in names

        return list(filter(may_hold, self._metadata_in(folder)))

    def _lists(self, metadata: str, name: str) -> bool:
        record = self._text(f"{metadata}/RECORD")
        return not record or name in _listed_files(record)

    @functools.cached_property
    def _editable(self) -> dict[str, list[str]]:
        """By the project's folder. Cubinet's checkout also holds kernels that it does not ship."""
        projects: dict[str, list[str]] = {}
        for metadata in (each for entry in self._search for each in self._metadata_in(entry)):
            if os.path.basename(metadata).startswith(f"{CUBINET}-"):
                continue
            if text := self._text(f"{metadata}/direct_url.json"):
                with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
                    if (origin := json.loads(text))["dir_info"]["editable"]:
                        folder = os.path.realpath(unquote(urlsplit(origin["url"]).path))
                        projects.setdefault(folder, []).append(metadata)
        return projects
