"""A bundle as a pure-data wheel. The runtime's wheels.py finds it once it is installed."""

import base64
import hashlib
import re
import stat
import time
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from runtime._errors import UsageError
from runtime._formats.family import Family
from runtime._formats.libraries import libraries_of
from runtime._formats.store import Store
from runtime._formats.targets import Target
from runtime._formats.wheels import SUFFIX, WHOLE_TABLE, normal_name

from .files import FILE_MODE, TIMESTAMP, all_files
from .output import check_replaceable
from .sbom import SBOM, encode_sbom

TAG = "py3-none-any"
_WHEEL = f"Wheel-Version: 1.0\nGenerator: cubinet\nRoot-Is-Purelib: true\nTag: {TAG}\n"
_NEEDED_TO_RUN = ("cubinet", "cuda_bindings", "cuda_pathfinder")


class Identity(NamedTuple):
    name: str | None
    version: str | None


def _is_ours(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            about = [name for name in archive.namelist() if name.endswith(".dist-info/WHEEL")]
            return any(b"Generator: cubinet\n" in archive.read(name) for name in about)
    except (zipfile.BadZipFile, OSError):
        return False


def _normal_version(text: str) -> str:
    try:
        return str(Version(text))
    except InvalidVersion:
        raise UsageError(f"--version {text}: expected a version such as 1.4.0.") from None


def _named_by_file(out: Path, given: Identity, ending: str) -> Identity:
    """pip reads the name and the version from the file's name, so they must agree."""
    try:
        name, version, build, tags = parse_wheel_filename(out.name)
        valid = not build and set(map(str, tags)) == {TAG}
    except (InvalidWheelFilename, InvalidVersion):
        valid = False
    if not valid:
        raise UsageError(
            f"--out {out}: pip would refuse this file name; expected NAME-VERSION-{TAG}.whl. "
            f"Give a folder, as in --out {out.parent}, and the wheel is named for you."
        )
    found = Identity(given.name or normal_name(name).removesuffix(ending), str(version))
    expected = f"{found.name}{ending}-{given.version or version}-{TAG}.whl"
    if f"{normal_name(name)}-{version}-{TAG}.whl" != expected:
        raise UsageError(
            f"--out {out}: expected the file name {expected}, to agree with --name, --target and "
            "--version. Give a folder, and the wheel is named for you."
        )
    return found


def _notices(store: Store) -> dict[str, str]:
    """Each one's hash by a file name, which is safe in a path and in a header."""
    libraries, _ = libraries_of(Family(store, kernel) for kernel in store.manifest.kernels)
    return {
        "-".join(re.findall(r"[A-Za-z0-9]+", f"{name[:60]} {version[:40]} {notice[:12]}"))
        + ".txt": notice
        for name, version, _, _, notice, _ in libraries
        if notice
    }


class Wheel:
    def __init__(
        self,
        out: Path,
        given: Identity,
        default_name: str,
        targets: Sequence[Target],
        digest: str,
        whole_table: bytes | None,
    ) -> None:
        share = "_".join(map(str, sorted(set(targets))))
        ending = f"_{share}" if share else ""
        name, version = given = Identity(
            given.name and normal_name(given.name),
            None if given.version is None else _normal_version(given.version),
        )
        if is_file := out.suffix == ".whl" and not out.is_dir():
            name, version = _named_by_file(out, given, ending)
        self._name = name or default_name
        if self._name in _NEEDED_TO_RUN:
            raise UsageError(
                f"A wheel named {self._name} would replace the package of that name, which the "
                "runtime needs. Choose another --name."
            )
        # pip skips a wheel whose version it has, so by default each bundle gets its own.
        self._version = version or _normal_version(f"0+sha256.{digest.partition(':')[2][:12]}")
        self._distribution = self._name + ending
        self._folder = f"{self._name}-{share}{SUFFIX}" if share else self._name + SUFFIX
        self._whole_table = whole_table if share else None
        self.path = out if is_file else out / f"{self._distribution}-{self._version}-{TAG}.whl"
        self.details: dict[str, Any] = {
            "name": self._name,
            "distribution": self._distribution,
            "version": self._version,
        }
        check_replaceable(self.path, "a wheel", _is_ours)

    def _metadata(self, store: Store, notices: Iterable[str]) -> bytes:
        licence_files = "".join(f"License-File: {name}\n" for name in notices)
        kernels = "".join(
            f"- `{kernel}`: {', '.join(targets)}\n"
            for kernel, targets in store.manifest.kernels.items()
        )
        # It requires nothing, since an application may carry the runtime under another name.
        return (
            f"Metadata-Version: 2.4\nName: {self._distribution}\nVersion: {self._version}\n"
            "Summary: GPU kernels compiled ahead of time by Cubinet\n"
            "Classifier: Environment :: GPU :: NVIDIA CUDA\n"
            f"{licence_files}Description-Content-Type: text/markdown\n\n"
            f'Open it with Cubinet: `runtime.load_package("{self._name}")`.\n\n'
            f"Digest: `{store.digest}`\n\n{kernels}"
        ).encode()

    def write(self, store: Store, staged: Path) -> None:
        info, record = f"{self._distribution}-{self._version}.dist-info", []
        with zipfile.ZipFile(staged, "w") as archive:

            def add(name: str, content: bytes) -> None:
                member = zipfile.ZipInfo(name, time.gmtime(TIMESTAMP)[:6])
                member.external_attr = (stat.S_IFREG | FILE_MODE) << 16
                archive.writestr(member, content, zipfile.ZIP_DEFLATED)
                digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=")
                record.append(f"{name},sha256={digest.decode()},{len(content)}\n")

            if self._whole_table and store.manifest.tuning:
                add(f"{self._folder}/{WHOLE_TABLE}", self._whole_table)
            for name, source in all_files(store).items():
                add(f"{self._folder}/{name}", source())
            for name, digest in (notices := _notices(store)).items():
                add(f"{info}/licenses/{name}", store.read("notices", digest))
            add(f"{info}/sboms/{SBOM}", encode_sbom(store, self._distribution, self._version))
            add(f"{info}/METADATA", self._metadata(store, notices))
            add(f"{info}/WHEEL", _WHEEL.encode())
            add(f"{info}/RECORD", "".join([*record, f"{info}/RECORD,,\n"]).encode())
