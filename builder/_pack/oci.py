"""A bundle as an OCI image layout, whose file system is the bundle's folder."""

import gzip
import hashlib
import json
import re
import tarfile
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from runtime._errors import UsageError
from runtime._formats.store import MANIFEST, MAX_JSON_BYTES, Store, content_hash

from .files import TIMESTAMP, Files, all_files, kernel_files, write_tar
from .output import check_replaceable, files_under, is_partial
from .sbom import SBOM, encode_sbom
from .tar import compression_of, is_our_tar

INDEX = "index.json"
ARCHITECTURES = ("amd64", "arm64")
MAX_KERNEL_LAYERS = 100  # Docker's overlay driver stacks about 125.
DIGEST_KEY = "cubinet.bundle.digest"
_TYPE = "application/vnd.oci.image"
_LAYOUT = {"imageLayoutVersion": "1.0.0"}
_LAYOUT_FILE = re.compile(r"oci-layout|index\.json|blobs/sha256/[0-9a-f]{64}")
_TAG = re.compile(r"[A-Za-z0-9]+(?:[._-][A-Za-z0-9]+)*")

Descriptor = dict[str, Any]


def _encode(data: object) -> bytes:
    return json.dumps(data, separators=(",", ":"), sort_keys=True).encode()


def _is_our_index(content: bytes) -> bool:
    """Another image or tag in a layout is the user's work."""
    try:
        (image,) = json.loads(content)["manifests"]
        return DIGEST_KEY in image["annotations"]
    except (ValueError, RecursionError, LookupError, TypeError):
        return False


def _is_our_json(content: bytes) -> bool:
    """A tool that changes one of ours also spells the JSON in its own way."""
    try:
        data = json.loads(content)
        is_known = DIGEST_KEY.encode() in content or data in (
            _LAYOUT,
            _index(data.get("manifests")),
        )
        return is_known and content == _encode(data)
    except (ValueError, RecursionError, AttributeError):
        return False


def _is_our_layer(path: Path) -> bool:
    try:
        with tarfile.open(path, "r:gz") as layer:
            ours = (m.name for m in layer if m.mtime == TIMESTAMP)
            return any(name == MANIFEST or name.startswith("index/") for name in ours)
    except (tarfile.TarError, OSError, EOFError, zlib.error):
        return False


def _is_ours(folder: Path, name: Path) -> bool:
    if not _LAYOUT_FILE.fullmatch(str(name)) or (path := folder / name).is_symlink():
        return False
    with path.open("rb") as file:
        head = file.read(MAX_JSON_BYTES)
    if str(name) == INDEX:
        return _is_our_index(head)
    return _is_our_json(head) or _is_our_layer(path)


def _check_folder(folder: Path) -> None:
    """Each file is judged alone, since a pack that was killed may have left any of them."""
    names = [file.relative_to(folder) for file in files_under(folder)]
    if not all(is_partial(name) or _is_ours(folder, name) for name in names):
        raise UsageError(
            f"--out {folder}: expected a new or empty folder, or one image that `pack` wrote. "
            "It holds other things, and is left as it is. Choose another folder."
        )


def _layers(store: Store, name: str) -> Iterator[tuple[str, Files]]:
    """A kernel's layer is whole in itself, so that no other kernel can change its digest."""
    names = sorted(store.manifest.kernels)
    groups: dict[object, list[str]] = {}
    for kernel in names:
        crowded = len(names) > MAX_KERNEL_LAYERS
        key = zlib.crc32(kernel.encode()) % MAX_KERNEL_LAYERS if crowded else kernel
        groups.setdefault(key, []).append(kernel)
    for group in groups.values():
        yield ", ".join(group), kernel_files(store, group)
    rest = {n: s for n, s in all_files(store).items() if n == MANIFEST or n.startswith("tuning/")}
    yield MANIFEST, {SBOM: lambda: encode_sbom(store, name), **rest}


class _Blobs:
    def __init__(self, layout: Path) -> None:
        self._folder = layout / "blobs/sha256"
        self._folder.mkdir(parents=True)

    def add(self, kind: str, data: object) -> Descriptor:
        content = _encode(data)
        (self._folder / (digest := content_hash(content))).write_bytes(content)
        return {
            "mediaType": f"{_TYPE}.{kind}.v1+json",
            "digest": f"sha256:{digest}",
            "size": len(content),
        }

    def add_layer(self, files: Files) -> tuple[Descriptor, str]:
        """Also gives the digest of the layer before compression."""
        write_tar(path := self._folder / "layer", files, "gz")
        with path.open("rb") as packed, gzip.open(path) as plain:
            digest = hashlib.file_digest(packed, "sha256").hexdigest()
            plain_digest = hashlib.file_digest(plain, "sha256").hexdigest()
        descriptor = {
            "mediaType": f"{_TYPE}.layer.v1.tar+gzip",
            "digest": f"sha256:{digest}",
            "size": path.stat().st_size,
        }
        path.replace(self._folder / digest)
        return descriptor, f"sha256:{plain_digest}"


def _index(images: Sequence[Descriptor]) -> dict[str, Any]:
    return {"schemaVersion": 2, "mediaType": f"{_TYPE}.index.v1+json", "manifests": images}


class Image:
    def __init__(self, out: Path, name: str, tag: str | None, architectures: Sequence[str]) -> None:
        self.path = out
        self._name = name
        self._tag = "latest" if tag is None else tag
        self._architectures = sorted(set(architectures)) or ARCHITECTURES[:1]
        self.details: dict[str, Any] = {"tag": self._tag}
        if not _TAG.fullmatch(self._tag) or len(self._tag) > 128:
            raise UsageError(
                f"--version {tag}: expected an image tag such as 1.4.0: at most 128 letters and "
                "digits, with single dots, dashes or underscores between them."
            )
        self._is_archive = not out.is_dir() and (".tar" in out.suffixes or out.suffix == ".tgz")
        if self._is_archive:
            self._compression = compression_of(out)
            check_replaceable(out, "an image", lambda path: is_our_tar(path, INDEX, _is_our_index))
        elif out.is_dir():
            _check_folder(out)
        elif out.exists():
            raise UsageError(f"--out {out}: expected a folder, found a file.")

    def write(self, store: Store, staged: Path) -> None:
        if not self._is_archive:
            self._write_layout(store, staged)
            return
        with tempfile.TemporaryDirectory(dir=staged.parent) as folder:
            self._write_layout(store, layout := Path(folder))
            files = {str(f.relative_to(layout)): f.read_bytes for f in files_under(layout)}
            write_tar(staged, files, self._compression)

    def _write_layout(self, store: Store, layout: Path) -> None:
        blobs = _Blobs(layout)
        layers = [(what, *blobs.add_layer(files)) for what, files in _layers(store, self._name)]
        labels = {DIGEST_KEY: store.digest, "org.opencontainers.image.title": self._name}
        images = []
        for architecture in self._architectures:
            platform = {"architecture": architecture, "os": "linux"}
            config = {
                **platform,
                "config": {"Labels": labels},
                "rootfs": {"type": "layers", "diff_ids": [plain for *_, plain in layers]},
                "history": [{"created_by": f"cubinet pack: {what}"} for what, *_ in layers],
            }
            manifest = {
                "schemaVersion": 2,
                "mediaType": f"{_TYPE}.manifest.v1+json",
                "config": blobs.add("config", config),
                "layers": [descriptor for _, descriptor, _ in layers],
                "annotations": labels,
            }
            images.append({**blobs.add("manifest", manifest), "platform": platform})
        top = images[0] if len(images) == 1 else blobs.add("index", _index(images))
        names = {DIGEST_KEY: store.digest, "org.opencontainers.image.ref.name": self._tag}
        (layout / INDEX).write_bytes(_encode(_index([{**top, "annotations": names}])))
        (layout / "oci-layout").write_bytes(_encode(_LAYOUT))
        self.details["image_digest"] = top["digest"]
