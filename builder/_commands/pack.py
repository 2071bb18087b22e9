"""The `pack` command."""

import argparse
import re
from pathlib import Path

from runtime._console import add_json, print_json, warn
from runtime._errors import UsageError
from runtime._formats.family import Family
from runtime._formats.store import Store, open_store

from .._errors import BuildError
from .._pack.oci import ARCHITECTURES, INDEX, Image
from .._pack.output import Format, check_parents, files_under, install, staging
from .._pack.sizes import largest, parse_size, spelt_size
from .._pack.subset import subset
from .._pack.tar import Tar
from .._pack.wheel import Identity, Wheel
from . import options

DEFAULT_NAME = "cubinet_bundle"


def _name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9]([\w.-]{0,78}[A-Za-z0-9])?", text, re.ASCII):
        raise argparse.ArgumentTypeError(
            "expected at most 80 ASCII letters and digits, with dots, dashes or underscores "
            f"between them, got '{text}'"
        )
    return text


def _architectures(text: str) -> list[str]:
    if not set(words := text.split(",")) <= set(ARCHITECTURES):
        raise argparse.ArgumentTypeError(f"expected {' or '.join(ARCHITECTURES)}, got '{text}'")
    return words


def _path_as_typed(text: str) -> str:
    """A Path would drop the final slash, which says that a folder is meant."""
    if not text or text == "-":
        raise argparse.ArgumentTypeError(f"expected a file or a folder, got '{text}'")
    return text


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("bundle", type=Path, help="a bundle's folder")
    add("--format", required=True, choices=("wheel", "oci", "tar"))
    add(
        "--out",
        required=True,
        type=_path_as_typed,
        metavar="PATH",
        help="a folder for the wheel; the image layout's folder; the archive's file",
    )
    add("--name", type=_name, help=f"what `runtime.load_package` takes ({DEFAULT_NAME})")
    add("--version", help="the wheel's version (made from the digest) or the image's tag (latest)")
    add(
        "--arch",
        action="extend",
        default=[],
        type=_architectures,
        help="the CPUs that the image is labelled for: amd64 (the default), arm64 or both",
    )
    options.add_subset(parser)
    add(
        "--calls",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="only the variants that these recorded calls need; may be repeated",
    )
    add("--max-size", type=parse_size, metavar="SIZE", help="fail above this, such as 100MB")
    add_json(parser)


def _format(args: argparse.Namespace, whole: Store, digest: str) -> Format:
    out, name = Path(args.out), args.name or DEFAULT_NAME
    if args.format == "wheel":
        table = whole.read("tuning", whole.manifest.tuning) if whole.manifest.tuning else None
        return Wheel(out, Identity(args.name, args.version), name, args.target, digest, table)
    if args.format == "oci":
        return Image(out, name, args.version, args.arch)
    return Tar(out, out.is_dir() or args.out.endswith("/"), name)


def _check_size(store: Store, size: int, limit: int | None) -> None:
    if limit is not None and size > limit:
        lines = [
            f"The pack takes {spelt_size(size)}, over --max-size: expected at most {limit} bytes, "
            f"got {size}. Nothing was written.",
            *largest(store),
            "Pack less with --target, --only or --calls.",
        ]
        raise BuildError("\n".join(lines))


def run(args: argparse.Namespace) -> int:
    if args.arch and args.format != "oci":
        raise UsageError(f"--arch is for --format oci. A {args.format} serves every CPU.")
    if args.version is not None and args.format == "tar":
        raise UsageError("--version is for wheels and images. Put it in the archive's file name.")
    whole = open_store(args.bundle)
    store = subset(whole, args.only, args.target, args.calls, warn)
    variants = [v for name in store.manifest.kernels for v in Family(store, name).variants()]
    output = _format(args, whole, store.digest)
    check_parents(output.path)
    with staging(output.path) as staged:
        output.write(store, staged)
        size = sum(file.stat().st_size for file in files_under(staged))
        _check_size(store, size, args.max_size)
        install(staged, output.path, last=INDEX)
    kernels = list(store.manifest.kernels)
    targets = [str(target) for target in sorted({variant.target for variant in variants})]
    if args.json:
        report = {"path": str(output.path), "format": args.format, "digest": store.digest}
        counts = {"bytes": size, "kernels": kernels, "targets": targets, "variants": len(variants)}
        print_json(report | counts | output.details)
        return 0
    print(
        f"{len(variants)} variant(s) of {len(kernels)} kernel(s) for {', '.join(targets)}, "
        f"in {spelt_size(size)}"
    )
    print(f"{output.path}: {store.digest}")
    for key, value in output.details.items():
        print(f"  {key.replace('_', ' ')}: {value}")
    return 0
