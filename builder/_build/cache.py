"""Finished variants, kept between builds. Anything damaged or missing in it counts as a miss."""

import hashlib
import json
import operator
import os
import sys
import tempfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from runtime._formats.hashing import hash_of_behaviour
from runtime._formats.plan import Coverage, read_plan
from runtime._formats.store import content_hash
from runtime._jit.inputs import Record, Surroundings, subject

from .._errors import BuildError
from .._files import write_atomically
from .._inputs.distributions import Owners
from .._inputs.hashes import FileHashes
from .._inputs.sources import (
    Sources,
    project_answers,
    remedy_for_change,
    split_sources,
    surroundings_of,
)
from .._inputs.toolchain import Toolchain, identify
from .._spec.jobs import Job
from .._workers.outcome import Product

_LAYOUT = 4  # of a variant's record; builders with another one can share the folder
_VERSIONS_TO_KEEP = 8  # of one variant, so that going back to a branch rebuilds nothing
_CHOOSE_ANOTHER = "Name a folder that you can write to with --cache, or in CUBINET_CACHE."
_SETTINGS = ("options", "env", "device", "inputs", "import_roots", "captured")
_settings_of = operator.attrgetter(*_SETTINGS)
_CAUSES = {
    "recipe": "its spec changed",
    "options": "its options changed",
    "env": "its environment keys changed",
    "device": "its device facts changed",
    "inputs": "its declared inputs changed",
    "import_roots": "its import roots changed",
    "captured": "it was captured again",
    "python": "Python's version changed",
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
    inputs: str  # the hash of the record of what its trace observed
    used: str  # the hash of the list of those files that the kernel's own code led to
    resources: Resources
    coverage: Coverage
    why_uncached: str  # empty if later builds may use it
    guards: str | None = None


def default_cache_folder() -> Path:
    if folder := os.environ.get("CUBINET_CACHE"):
        return Path(folder)
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if home.startswith("~"):
        raise BuildError(f"There is no home folder to keep the cache in. {_CHOOSE_ANOTHER}")
    return Path(home, "cubinet")


def _why_uncached(job: Job, inputs: Record) -> str:
    if inputs.unfollowed and job.inputs is None:
        return (
            f"it {' and '.join(inputs.unfollowed[:3])}, which the cache cannot follow. List the "
            "files that this uses under `inputs` in the spec; `inputs: []` says that there are none"
        )
    return f"{inputs.unsettled[0]} changed while it was compiled" if inputs.unsettled else ""


def _short_hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


class Cache:
    def __init__(self, folder: Path, needs_ptx: bool = False) -> None:
        self._needs_ptx = needs_ptx
        self.folder = folder.absolute()
        self.memo = self.folder / "cubinet-hashes.json"
        self.hashes = FileHashes(self.memo)
        self.toolchain: Toolchain = identify(self.hashes)
        self.hashes.save()
        self._tools = {
            "compiler": _short_hash((self.toolchain.compiler, self.toolchain.cuda)),
            "builder": _short_hash(self.toolchain.builder),
            "python": _short_hash(sys.version_info[:2]),
        }
        self._changes: dict[tuple[str, Path], list[str]] = {}
        self._whole: set[str] = set()
        self._records: dict[str, Record] = {}
        self._surroundings: dict[Path, Surroundings] = {}
        self._sources: dict[tuple[str, Path], tuple[Sources, Sources, Sources]] = {}
        self._owners: Owners | None = None
        self._settings: dict[str, dict[str, str]] = {}  # Most jobs have the same.
        self._shared: dict[int, tuple[object, str]] = {}

    def check_writable(self) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.folder).close()
        except OSError as error:
            raise BuildError(
                f"Cannot write to the cache, {self.folder}: {error.strerror}. {_CHOOSE_ANOTHER}"
            ) from None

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
        recipe = dict(vars(job.recipe))
        recipe |= {p: self._shared_hash(recipe[p]) for p in ("bindings", "signature", "guard")}
        settings = _settings_of(job)
        if (text := repr(settings)) not in self._settings:
            hashes = zip(_SETTINGS, map(_short_hash, settings), strict=True)
            self._settings[text] = dict(hashes) | self._tools
        return {"recipe": _short_hash(recipe)} | self._settings[text]

    def _shared_hash(self, value: object) -> str:
        """Many jobs hold the very same object, which is slow to spell out."""
        if id(value) not in self._shared:
            self._shared[id(value)] = value, _short_hash(value)  # Holding it keeps its id its own.
        return self._shared[id(value)][1]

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

    def record(self, digest: str) -> Record:
        """What a trace observed, by a variant's `inputs`."""
        if digest not in self._records:
            self._records[digest] = Record(*json.loads(self.read(digest)))
        return self._records[digest]

    def surroundings(self, folder: Path) -> Surroundings:
        if folder not in self._surroundings:
            self._surroundings[folder] = surroundings_of(folder, self.hashes)
        return self._surroundings[folder]

    def _changed_inputs(self, digest: str, folder: Path) -> list[str]:
        if (digest, folder) not in self._changes:
            try:
                changed = list(map(subject, self.surroundings(folder).changes(self.record(digest))))
            except OSError:
                changed = ["the cache's record of its inputs"]
            self._changes[digest, folder] = list(dict.fromkeys(changed))
        return self._changes[digest, folder]

    def find(self, job: Job) -> Built | str:
        """The variant, or why it must be built."""
        key = self._key(job)
        reasons: list[str] = []
        for version in self._versions(job):
            *files, resources, coverage, why_uncached, guards = version["built"]
            plan, cubin, name, ptx, inputs, used = files
            causes = [
                text for part, text in _CAUSES.items() if version["key"].get(part) != key[part]
            ]
            if why_uncached:
                causes = causes or [why_uncached]
            elif not causes or not reasons:
                causes += [
                    f"{what} changed" for what in self._changed_inputs(inputs, job.folder)[:3]
                ]
            if not causes:
                needed = (plan, cubin, used, self._needs_ptx and ptx, guards)
                if all(self._has(digest) for digest in needed if digest):
                    figures = Resources(*resources), Coverage(*coverage)
                    return Built(plan, cubin, name, ptx, inputs, used, *figures, "", guards)
                causes = ["its cached files are damaged or gone"]
            reasons.append(", ".join(causes))
        return reasons[0] if reasons else "it is not in the cache"

    def add(self, job: Job, product: Product) -> Built:
        plan = read_plan(json.loads(product.plan))
        inputs = self._put(json.dumps(product.inputs).encode())
        cubin = self._put(product.cubin)
        built = Built(
            self._put(product.plan),
            cubin,
            hash_of_behaviour(plan, product.cubin),
            self._put(zlib.compress(product.ptx.encode(), 1)),
            inputs,
            self._put(json.dumps(product.used).encode()),
            Resources(
                max(function.registers for function in plan.functions),
                max(function.local_bytes for function in plan.functions),
                max(f.static_shared_bytes + (f.dynamic_shared_bytes or 0) for f in plan.functions),
                len(product.cubin),
            ),
            plan.coverage,
            _why_uncached(job, product.inputs),
            self._put(product.guards) if product.guards else None,
        )
        newest = {"key": self._key(job), "inputs": inputs, "built": built}
        older = [
            version
            for version in self._versions(job)
            if (version["key"], version["inputs"]) != (newest["key"], inputs)
        ]
        content = json.dumps([newest, *older][:_VERSIONS_TO_KEEP]).encode()
        record = content_hash(content).encode() + b"\n" + content
        write_atomically(Path(self._path(job)), record, durable=False)
        return built

    def _split(self, digest: str, folder: Path) -> tuple[Sources, Sources, Sources]:
        if (digest, folder) not in self._sources:
            record, places = self.record(digest), self.surroundings(folder).places
            own, others = split_sources(record, places)
            self._sources[digest, folder] = own, others, project_answers(record, places)
        return self._sources[digest, folder]

    def _agreed(self, tables: Iterable[tuple[str, Sources]]) -> Sources:
        """Joins tables, each of which comes with the hash of its record."""
        first: dict[str, tuple[str, str]] = {}
        for digest, table in tables:
            for name, answer in table.items():
                known, other = first.setdefault(name, (answer, digest))
                if known != answer:
                    remedy = remedy_for_change(map(self.record, (digest, other)))
                    raise BuildError(
                        f"{name} changed during the build, so the bundle would mix two versions "
                        f"of it. The bundle is unchanged. {remedy}"
                    )
        return {name: answer for name, (answer, _) in first.items()}

    def sources(self, variants: Iterable[Built], folder: Path) -> tuple[Sources, Sources]:
        """The user's own files that any of these was built from, and the installed ones."""
        digests = sorted({built.inputs for built in variants})
        own, others = (
            self._agreed((d, self._split(d, folder)[i]) for d in digests) for i in (0, 1)
        )
        return own, others

    def observed(self, variants: Iterable[Built], folder: Path) -> Sources:
        """What else these learnt about the project. A file may not be both read and missing."""
        splits = {d: self._split(d, folder) for d in sorted({built.inputs for built in variants})}
        agreed = self._agreed((d, own | answers) for d, (own, _, answers) in splits.items())
        names = {name for _, _, answers in splits.values() for name in answers}
        return {name: agreed[name] for name in sorted(names)}

    def owners(self, variants: Iterable[Built], folder: Path) -> set[str]:
        """The distributions that any of these used, as they are installed now."""
        places = self.surroundings(folder).places
        self._owners = self._owners or Owners(places.search)
        lists = (json.loads(self.read(digest)) for digest in {built.used for built in variants})
        return self._owners.of({name for names in lists for name in names}, places)

    def read_ptx(self, built: Built) -> str:
        return zlib.decompress(self.read(built.ptx)).decode()
