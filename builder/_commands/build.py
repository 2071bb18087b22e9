"""The `build` command."""

import argparse
import atexit
import functools
import gc
import math
import re
from collections.abc import Sequence
from pathlib import Path

from runtime._console import add_json, positive, print_json, say, warn
from runtime._errors import UsageError

from .._build.build import Result, VariantsFailed, build_variants, describe_shard, make_parts
from .._build.cache import Cache, default_cache_folder
from .._build.other_targets import OtherTargets, other_targets
from .._build.report import (
    closing_table,
    describe_variant,
    replay_warnings,
    spill_warnings,
    uncached_warnings,
)
from .._bundle.contents import Contents
from .._bundle.publish import check_destination, publish
from .._bundle.shards import check_shard_destination
from .._bundle.update import updated
from .._capture.folder import write_pending_specs
from .._files import write_atomically
from .._spec.selection import Selection, deal_shard, select
from .._workers.machine import default_workers
from .._workers.outcome import Runner
from .._workers.pool import run_locally
from . import options

DEFAULT_TIMEOUT = 600.0
_COLLECT_AFTER = 100_000  # Jobs live to the end, so frequent collections would only walk them.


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


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    options.add_specs(parser)
    options.add_out(parser)
    add("-j", "--jobs", type=positive, metavar="N", help="workers (one for each core)")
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
    add("--scheduler", metavar="ADDRESS", help="compile on the workers of this Dask scheduler")
    add_json(parser)


def _runner(args: argparse.Namespace, cache: Cache) -> Runner:
    timeout = args.timeout or DEFAULT_TIMEOUT
    size = args.jobs or default_workers()
    here = functools.partial(run_locally, size=size, timeout=timeout, memo=cache.memo)
    if args.scheduler is not None:
        from .._workers.farm.client import LocalMachine, run_on_farm  # It imports slowly.

        local = LocalMachine(cache.toolchain, cache.hashes, cache.folder, here)
        return functools.partial(run_on_farm, address=args.scheduler, timeout=timeout, local=local)
    return here


def _check_usage(args: argparse.Namespace) -> None:
    if args.shard and args.variant:
        raise UsageError("--variant writes no bundle, so it cannot make a --shard. Drop one.")
    if args.scheduler is not None and not args.scheduler.strip():
        raise UsageError("--scheduler: expected an address such as tcp://HOST:8786, got none.")
    check_destination(args.out)
    if args.shard:
        check_shard_destination(args.out)


def _write_ptx(folder: Path, results: Sequence[Result], cache: Cache) -> None:
    for result in results:
        name = re.sub(r"[^\w=.-]+", "-", str(result.job).replace(" for ", "."))[:200]
        path = folder / f"{name.replace('-.', '.')}.{result.built.cubin[:8]}.ptx"
        write_atomically(path, cache.read_ptx(result.built).encode(), durable=False)


def run(args: argparse.Namespace) -> int:
    _check_usage(args)
    gc.set_threshold(_COLLECT_AFTER)
    atexit.register(gc.freeze)  # Python's last collection would walk them too.
    selection = Selection(args.only, args.target, args.variant, args.full)
    write_pending_specs(args.specs)
    expansions = select(args.specs, selection)
    for expansion in expansions:
        for warning in expansion.spec.warnings:
            warn(warning)
    cache = Cache(args.cache or default_cache_folder(), needs_ptx=bool(args.ptx))
    share = deal_shard(expansions, *args.shard) if args.shard else expansions
    others = OtherTargets([], set())
    if args.target and not args.shard and not args.variant:
        others = other_targets(args.out, expansions)
    if others.expansions:
        say(f"Also keeping up to date the other targets that {args.out} has of these kernels.")
    share = [*share, *others.expansions]
    jobs = [job for expansion in share for job in expansion.jobs]
    command = [*args.program.split(), "build"]
    command += ["--timeout", f"{args.timeout:g}"] if args.timeout else []
    try:
        results = build_variants(jobs, cache, _runner(args, cache), args.why, command)
    except VariantsFailed as error:
        if args.json:
            print_json({"digest": None, "failures": error.failures})
        raise
    except KeyboardInterrupt as interrupt:
        interrupt.add_note("Finished variants are in the cache.")
        raise
    if args.ptx:
        _write_ptx(args.ptx, results, cache)
    parts, digest = make_parts(share, results, cache), None
    if args.shard:
        shard = describe_shard(args.shard, expansions, selection.scope, results, cache)
        digest = publish(args.out, lambda: Contents(parts, shard=shard._asdict())).digest
    elif not args.variant:
        compose = functools.partial(updated, args.out, parts, selection.scope, others.gone)
        digest = publish(args.out, compose).digest
    for warning in [
        *spill_warnings(results),
        *uncached_warnings(results),
        *replay_warnings(results, cache),
    ]:
        warn(warning)
    if args.json:
        variants = list(map(describe_variant, results))
        print_json({"digest": digest, "failures": [], "variants": variants})
    else:
        print(closing_table(results))
        print(f"{args.out}: {digest}" if digest else "With --variant, no bundle is written.")
    return 0
