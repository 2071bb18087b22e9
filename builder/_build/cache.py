"""Finished variants, kept between builds. Anything damaged or missing in it counts as a miss."""

import hashlib
import json
import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from runtime._formats.hashing import hash_of_behaviour
from runtime._formats.plan import Coverage, read_plan
from runtime._formats.store import content_hash

from .._files import write_atomically
from .._inputs.hashes import FileHashes
from .._inputs.sources import ABSENT, Sources, changed_sources
from .._inputs.toolchain import Toolchain, identify
from .._spec.jobs import Job
from .._workers.outcome import Product

_LAYOUT = 2  # of a variant's record; builders with another one can share the folder
_VERSIONS_TO_KEEP = 8  # of one variant, so that going back to a branch rebuilds nothing
_CAUSES = {
    "recipe": "its spec changed",
    "options": "its options changed",
    "env": "its environment keys changed",
    "device": "its device facts changed",
    "compiler": "the compiler changed",
    "builder": "the builder changed",
}


class Resources(NamedTuple):
    """The most that any kernel of a variant uses."""

    registers: int
    local_bytes: int
    shared_bytes: int
    cubin_bytes: int


class Built(NamedTuple):
    plan: str
    cubin: str
    hash: str  # the variant's
    ptx: str
    sources: str  # the hash of the list of them all
    own_sources: Sources
    resources: Resources
    coverage: Coverage


def default_cache_folder() -> Path:
    if folder := os.environ.get("CUBINET_CACHE"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "cubinet")


def _short_hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


class Cache:
    def __init__(self, folder: Path, needs_ptx: bool = False) -> None:
        self._needs_ptx = needs_ptx
        self.folder = folder.absolute()
        self.memo = self.folder / "hashes.json"
        self.hashes = FileHashes(self.memo)
        self.toolchain: Toolchain = identify(self.hashes)
        self.hashes.save()
        self._tools = {
            "compiler": _short_hash((self.toolchain.compiler, self.toolchain.cuda)),
            "builder": _short_hash(self.toolchain.builder),
        }
        self._changes: dict[tuple[str, Path], list[str]] = {}
        self._whole: set[str] = set()

    def read(self, digest: str) -> bytes:
        with open(f"{self.folder}/objects/{digest}", "rb") as file:
            content = file.read()
        if content_hash(content) != digest:
            raise OSError(0, "the file is damaged", f"{self.folder}/objects/{digest}")
        return content

    def _has(self, digest: str) -> bool:
        if digest not in self._whole:
            try:
                self.read(digest)
            except OSError:
                return False
            self._whole.add(digest)
        return True

    def _put(self, content: bytes) -> str:
        if not self._has(digest := content_hash(content)):
            write_atomically(self.folder / "objects" / digest, content, durable=False)
        return digest

    def _key(self, job: Job) -> dict[str, str]:
        parts = ("recipe", "options", "env", "device")
        return {part: _short_hash(getattr(job, part)) for part in parts} | self._tools

    def _path(self, job: Job) -> str:
        return (
            f"{self.folder}/variants/{_short_hash((_LAYOUT, job.kernel, job.target, job.params))}"
        )

    def _versions(self, job: Job) -> list[Any]:
        try:
            with open(self._path(job), "rb") as file:
                checksum, _, content = file.read().partition(b"\n")
        except OSError:
            return []
        return list(json.loads(content)) if content_hash(content).encode() == checksum else []

    def _changed_sources(self, digest: str, folder: Path) -> list[str]:
        if (digest, folder) not in self._changes:
            try:
                changed = changed_sources(json.loads(self.read(digest)), folder, self.hashes)
            except OSError:
                changed = ["the cache's list of sources"]
            self._changes[digest, folder] = changed
        return self._changes[digest, folder]

    def find(self, job: Job) -> Built | str:
        """The variant, or why it must be built."""
        key = self._key(job)
        reasons: list[str] = []
        for version in self._versions(job):
            causes = [
                text for part, text in _CAUSES.items() if version["key"].get(part) != key[part]
            ]
            if not causes or not reasons:
                changed = self._changed_sources(version["sources"], job.folder)
                causes += [f"{name.removeprefix('./')} changed" for name in changed[:3]]
            if not causes:
                plan, cubin, name, ptx, listed, own, resources, coverage = version["built"]
                if self._has(plan) and self._has(cubin) and (not self._needs_ptx or self._has(ptx)):
                    usage = Resources(*resources)
                    return Built(plan, cubin, name, ptx, listed, own, usage, Coverage(*coverage))
                causes = ["its cached files are damaged or gone"]
            reasons.append(", ".join(causes))
        return reasons[0] if reasons else "it is not in the cache"

    def add(self, job: Job, product: Product) -> Built:
        plan = read_plan(json.loads(product.plan))
        sources = self._put(json.dumps(product.sources, sort_keys=True).encode())
        cubin = self._put(product.cubin)
        built = Built(
            self._put(product.plan),
            cubin,
            hash_of_behaviour(plan, cubin),
            self._put(zlib.compress(product.ptx.encode(), 1)),
            sources,
            {name: product.sources[name] for name in product.own_sources},
            Resources(
                max(function.registers for function in plan.functions),
                max(function.local_bytes for function in plan.functions),
                max(f.static_shared_bytes + (f.dynamic_shared_bytes or 0) for f in plan.functions),
                len(product.cubin),
            ),
            plan.coverage,
        )
        newest = {"key": self._key(job), "sources": sources, "built": built}
        older = [
            version
            for version in self._versions(job)
            if (version["key"], version["sources"]) != (newest["key"], sources)
        ]
        content = json.dumps([newest, *older][:_VERSIONS_TO_KEEP]).encode()
        record = content_hash(content).encode() + b"\n" + content
        write_atomically(Path(self._path(job)), record, durable=False)
        return built

    def libraries(self, variants: Iterable[Built]) -> Sources:
        """The installed files that any of these was built from."""
        owns = {built.sources: built.own_sources for built in variants}
        return {
            name: digest
            for sources, own in owns.items()
            for name, digest in json.loads(self.read(sources)).items()
            if name not in own and digest != ABSENT
        }

    def read_ptx(self, built: Built) -> str:
        return zlib.decompress(self.read(built.ptx)).decode()
