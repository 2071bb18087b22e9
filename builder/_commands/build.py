"""Compile specs into a bundle, with no GPU."""

import argparse
import functools
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

from runtime._store import MANIFEST, open_store

from .._build.build import Result, VariantsFailed, build_variants, make_parts
from .._build.cache import Cache, default_cache_folder
from .._build.outcome import Runner
from .._build.pool import run_locally
from .._build.progress import say
from .._build.report import closing_table, describe_variant, spill_warnings
from .._build.selection import Selection, select
from .._bundle.contents import Contents, Part, contents_of
from .._bundle.publish import check_destination, publish
from .._files import write_atomically
from . import options

DEFAULT_TIMEOUT = 600.0
_WORKER_BYTES = 1 << 30


def _seconds(text: str) -> float:
    try:
        if 0 < (seconds := float(text)) < math.inf:
            return min(seconds, 1e6)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number of seconds above 0, got '{text}'")


def _setting(text: str) -> tuple[str, str]:
    axis, found, value = text.partition("=")
    if not found:
        raise argparse.ArgumentTypeError(f"expected AXIS=VALUE, got '{text}'")
    return axis, value


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError(f"expected I/N with I from 1 to N, got '{text}'")
    return int(match[1]), int(match[2])


def _default_jobs() -> int:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(min(len(os.sched_getaffinity(0)), memory // _WORKER_BYTES), 1)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    options.add_specs(parser)
    add("--out", type=Path, default=Path("artifacts"), help="the bundle's folder (artifacts)")
    add("-j", "--jobs", type=options.positive, metavar="N", help="workers (one for each core)")
    add("--cache", type=Path, metavar="DIR", help="where finished variants are kept")
    add("--timeout", type=_seconds, metavar="SECONDS", help="the limit for one variant (600)")
    add("--why", action="store_true", help="say why each variant is compiled")
    add(
        "--variant",
        action="append",
        default=[],
        type=_setting,
        metavar="AXIS=VALUE",
        help="compile only the matching variants, and write no bundle",
    )
    add("--ptx", type=Path, metavar="DIR", help="also write each variant's PTX here")
    add("--shard", type=_shard, metavar="I/N", help="build the Ith of N shares, for `merge`")
    options.add_json(parser)


def _runner(args: argparse.Namespace, cache: Cache) -> Runner:
    timeout, size = args.timeout or DEFAULT_TIMEOUT, args.jobs or _default_jobs()
    return functools.partial(run_locally, size=size, timeout=timeout, memo=cache.memo)


def _compose(out: Path, parts: Sequence[Part], selection: Selection) -> Contents:
    if not selection.is_partial or selection.shard or not (out / MANIFEST).exists():
        return Contents(parts)
    rebuilt = {(part.kernel, part.target) for part in parts}
    wholly = set() if selection.targets else {kernel for kernel, _ in rebuilt}
    old = contents_of(open_store(out), lambda kernel: kernel not in wholly)
    kept = [part for part in old.parts if (part.kernel, part.target) not in rebuilt]
    return Contents([*kept, *parts], old.tuning)


def _write_ptx(folder: Path, results: Sequence[Result], cache: Cache) -> None:
    for result in results:
        name = re.sub(r"[^\w=.-]+", "-", str(result.job).replace(" for ", "."))[:200]
        path = folder / f"{name.replace('-.', '.')}.{result.built.cubin[:8]}.ptx"
        write_atomically(path, cache.read_ptx(result.built).encode(), durable=False)


def run(args: argparse.Namespace) -> int:
    selection = Selection(args.only, args.target, args.variant, args.shard)
    expansions = select(args.specs, selection)
    check_destination(args.out)
    for expansion in expansions:
        for warning in expansion.spec.warnings:
            say(f"warning: {warning}")
    cache = Cache(args.cache or default_cache_folder())
    jobs = [job for expansion in expansions for job in expansion.jobs]
    flags = ["--timeout", f"{args.timeout:g}"] if args.timeout else []
    try:
        results = build_variants(jobs, cache, _runner(args, cache), args.why, flags)
    except VariantsFailed as error:
        if args.json:
            options.print_json({"digest": None, "failures": error.failures})
        raise
    if args.ptx:
        _write_ptx(args.ptx, results, cache)
    digest = None
    if not args.variant:
        parts = make_parts(expansions, results, cache)
        digest = publish(args.out, lambda: _compose(args.out, parts, selection)).digest
    for warning in spill_warnings(results):
        say(f"warning: {warning}")
    if args.json:
        variants = list(map(describe_variant, results))
        options.print_json({"digest": digest, "failures": [], "variants": variants})
    else:
        print(closing_table(results))
        print(f"{args.out}: {digest}" if digest else "With --variant, no bundle is written.")
    return 0
