"""Describes the libraries that kernels were built from, as their metadata has them now."""

import functools
import re
from collections.abc import Iterable
from importlib.metadata import Distribution, distributions
from pathlib import Path

import runtime
from runtime._formats.index import UNKNOWN, Library
from runtime._formats.libraries import in_order
from runtime._formats.schema import NOT_IN_TEXT
from runtime._formats.store import content_hash

from .._errors import BuildError
from .._inputs.distributions import CUBINET

_DSL = "nvidia-cutlass-dsl"
_LONGEST = 200  # A longer `License` is the licence's text, and not its name.
_NOTICE = re.compile(r"licen[cs]e|copying|copyright|notice|authors", re.IGNORECASE)


def _line(text: str) -> str:
    return " ".join(re.sub(NOT_IN_TEXT, " ", text).split())


def _name(text: str) -> str:
    return re.sub(r"[-_.]+", "-", _line(text)).lower()[:_LONGEST]


def _decoded(content: bytes) -> str:
    try:
        return content.decode()
    except UnicodeDecodeError:  # A wheel's notices must be UTF-8.
        return content.decode("latin-1")


def _notice_files(folder: Path, declared: Iterable[str]) -> dict[str, str]:
    """Only the metadata's own folder is searched, so `License-File` cannot lead out of it."""
    names = {Path(name).name for name in declared}
    files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*")}
    return {
        name.removeprefix("licenses/"): _decoded(path.read_bytes())
        for name, path in sorted(files.items())
        if (_NOTICE.match(name) or name in names) and path.is_file()
    }


class Libraries:
    def __init__(self) -> None:
        self.notices: dict[str, bytes] = {}  # by hash
        self._of_owner = functools.cache(self._describe)

    def describe(self, owners: Iterable[str]) -> tuple[Library, ...]:
        """The compiler is among them, once, although it is several distributions."""
        found = (self._of_owner(owner) for owner in owners)
        return in_order([self._compiler, *(x for x in found if not x.name.startswith(_DSL))])

    @functools.cached_property
    def _compiler(self) -> Library:
        """It has no notice, since no file of the DSL may be passed on."""
        return self._read(Distribution.from_name(_DSL), _DSL, None)._replace(role="compiler")

    def _describe(self, owner: str) -> Library:
        try:
            if owner.startswith("/"):
                folder = Path(owner)
                return self._read(Distribution.at(folder), folder.stem.partition("-")[0], folder)
            library = Library(_name(owner), UNKNOWN, UNKNOWN, False, None, "library")
            if owner != CUBINET:
                return library
            # A checkout may be newer than its metadata, or have none.
            if own := next(iter(distributions(name=CUBINET)), None):
                library = self._read(own, CUBINET, getattr(own, "_path", None))
            return library._replace(version=runtime.__version__)
        except (OSError, UnicodeError) as error:
            raise BuildError(
                f"Cannot read the version and licence of {owner}: {error}. Install it again."
            ) from None

    def _read(self, distribution: Distribution, name: str, folder: Path | None) -> Library:
        has_metadata = any(map(distribution.read_text, ("METADATA", "PKG-INFO", "")))
        fields = distribution.metadata.json if has_metadata else {}
        name = _name(str(fields.get("name") or name))
        version = _line(str(fields.get("version", "")))[:_LONGEST] or UNKNOWN
        expression = _line(str(fields.get("license_expression", "")))[: 10 * _LONGEST]
        stated = str(fields.get("license", "")).strip()
        declared = distribution.metadata.get_all("License-File", []) if fields else []
        texts = _notice_files(folder, declared) if folder else {}
        if "\n" in stated or len(stated) > _LONGEST:
            texts |= {"The License field of its metadata": stated} if folder else {}
            stated = ""
        classified = "; ".join(
            classifier.rpartition("::")[2].strip()
            for classifier in fields.get("classifier", ())
            if classifier.startswith("License ::")
        )
        stated = "" if stated.lower() == UNKNOWN else stated
        licence = expression or _line(stated or classified)[: 10 * _LONGEST] or UNKNOWN
        notice = self._keep(f"{name} {version}", texts) if texts else None
        return Library(name, version, licence, bool(expression), notice, "library")

    def _keep(self, title: str, texts: dict[str, str]) -> str:
        """One file for a library keeps an index small: torch has a hundred notices."""
        sections = (f"\n===== {_line(name)} =====\n\n{text}\n" for name, text in texts.items())
        content = f"The licence notices of {title}\n{''.join(sections)}".encode()
        self.notices[digest := content_hash(content)] = content
        return digest
