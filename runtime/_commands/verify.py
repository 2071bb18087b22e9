"""The `verify` command."""

import argparse
import contextlib
from collections.abc import Iterator

from .._console import add_json, counted, print_json, say
from .._errors import BundleError
from .._formats.family import Family, StoredVariant
from .._formats.guards import read_guards
from .._formats.hashing import hash_of_behaviour
from .._formats.index import Branch
from .._formats.schema import require
from .._formats.shipped_table import ShippedTable
from .._formats.store import Store, file_name
from .._formats.targets import Target, find_target
from . import options


class _OneTarget(Store):
    """Shows one index of a bundle, since a damaged one keeps its whole kernel from opening."""

    def __init__(self, store: Store, kernel: str, target: str) -> None:
        vars(self).update(vars(store), read=store.read)
        digest = store.manifest.kernels[kernel][target]
        self.manifest = store.manifest._replace(kernels={kernel: {target: digest}})


def _check_hash(variant: StoredVariant) -> None:
    actual, stored = hash_of_behaviour(*variant.read_files()), variant.entry.hash
    with variant.family.store.blaming("index", variant.family.digests[variant.target]):
        require(stored in (None, actual), f"the hash {actual} for {variant}", stored)


class Audit:
    """Goes on past damage, to report all that can be reached."""

    def __init__(self, store: Store) -> None:
        self.files: set[str] = set()
        self.variants = 0
        self._problems: dict[str, None] = {}
        if digest := store.manifest.tuning:
            with self._noting("tuning", digest):
                table = ShippedTable(store)
                self.files.update(file_name("tuning", page) for page in table.pages())
                table.check()
        for kernel, targets in store.manifest.kernels.items():
            with self._noting():
                Family(store, kernel)
            for name in targets if isinstance(targets, dict) else ():
                with self._noting():
                    family = Family(_OneTarget(store, kernel, name), kernel)
                    if target := find_target(name):
                        self._index(family, target)

    @property
    def problems(self) -> list[str]:
        return list(self._problems)

    @contextlib.contextmanager
    def _noting(self, folder: str = "", digest: str = "") -> Iterator[None]:
        if folder:
            self.files.add(file_name(folder, digest))
        try:
            yield
        except BundleError as error:
            self._problems[str(error)] = None

    def _index(self, family: Family, target: Target) -> None:
        def is_whole(branch: Branch) -> bool:
            with self._noting("index", branch.page):
                family.page(target, branch.page)
                return True
            return False

        self.files.add(file_name("index", family.digests[target]))
        for notice in family.indexes[target].provenance.notices:
            with self._noting("notices", notice):
                family.store.read("notices", notice)
        for variant in family.walk(target, is_whole):
            self.variants += 1
            with self._noting("plans", variant.entry.plan):
                _check_hash(variant)
            with self._noting("cubins", variant.entry.cubin):
                variant.read_cubin()
            if guards := variant.entry.guards:
                with self._noting("plans", guards):
                    family.store.parse("plans", guards, read_guards)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", help=options.BUNDLE_HELP)
    add_json(parser)


def run(args: argparse.Namespace) -> int:
    try:
        store = options.find_store(args.bundle)
    except BundleError as error:
        digest, files, variants, problems = None, 0, 0, [str(error)]
    else:
        audit = Audit(store)
        digest, variants, problems = store.digest, audit.variants, audit.problems
        files = len(audit.files) + 1  # the manifest
    if args.json:
        counts = {"files": files, "variants": variants}
        print_json({"ok": not problems, "digest": digest, **counts, "problems": problems})
    elif problems:
        for problem in problems:
            say(f"error: {problem}")
        print(f"{args.bundle}: {counted(len(problems), 'problem')}")
    else:
        print(f"{args.bundle}: {files} files of {variants} variants are whole; {digest}")
    return 1 if problems else 0
