"""Opens a bundle with the runtime's own readers, before any of it is written."""

from collections.abc import Collection, Mapping
from pathlib import Path

from runtime import BundleError
from runtime._formats.family import Family
from runtime._formats.schema import Malformed
from runtime._formats.shipped_table import ShippedTable
from runtime._formats.store import MAX_JSON_BYTES, Store, file_name, size_limit

from .._errors import BuildError
from .contents import Source


def _within(limit: int, content: bytes) -> bytes:
    if len(content) > limit:
        raise Malformed(f"a file of at most {limit} bytes", len(content))
    return content


class _Unwritten(Store):
    def __init__(self, folder: Path, manifest: bytes, files: Mapping[str, Source]) -> None:
        super().__init__([folder], _within(MAX_JSON_BYTES, manifest))
        self._files = files

    def read(self, folder: str, digest: str) -> bytes:
        return _within(size_limit(folder), self._files[file_name(folder, digest)]())


def rehearse(
    folder: Path, manifest: bytes, files: Mapping[str, Source], new: Collection[str]
) -> None:
    """Plans and cubins that are not `new` were opened when they were first published."""
    subject = "the manifest"
    try:
        store = _Unwritten(folder, manifest, files)
        subject = "the tuning table"
        if store.manifest.tuning:
            ShippedTable(store).check()
        for kernel in store.manifest.kernels:
            subject = kernel
            family = Family(store, kernel)
            for notice in {n for i in family.indexes.values() for n in i.provenance.notices}:
                store.read("notices", notice)
            for variant in family.variants():
                entry, subject = variant.entry, str(variant)
                if file_name("plans", entry.plan) in new or file_name("cubins", entry.cubin) in new:
                    variant.read_files()
    except (BundleError, Malformed) as error:
        problem = error.__context__ if isinstance(error.__context__, Malformed) else error
        raise BuildError(
            f"The runtime could not open {subject}, so {folder} is unchanged: "
            f"{str(problem).rstrip('.')}. Rename or change what this names."
        ) from None
