"""The `tune` command."""

import argparse
import runpy
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from .._arguments.call_file import RecordedCall, read_calls
from .._console import add_json, counted, print_json, say, warn
from .._cuda.contexts import Context, find_context
from .._errors import CallError, DeviceError, Error, UsageError, did_you_mean, listed
from .._kernel import Kernel, dispatcher_of, settings_of
from .._tuner import cases
from .._tuner.agreement import Tolerance
from .._tuner.measure import Measurement, check_tolerance, describe, measure_cases, settings
from .._tuner.sizes import size_names
from .._tuner.table import Ledger, check_table, lift_rejections
from .._tuner.trial import Case
from . import options


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", help=options.BUNDLE_HELP)
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--size",
        action="append",
        default=[],
        type=options.named_values,
        metavar="NAME=N,N",
        help="values of a dim or an integer scalar; may be repeated",
    )
    source.add_argument("--calls", metavar="FILE", help="take the sizes from a file of calls")
    source.add_argument(
        "--inputs", metavar="FILE.py:FUNCTION", help="FUNCTION(kernel) yields dicts of arguments"
    )
    parser.add_argument("--table", default="tuning.json", help="what to write or merge into")
    options.add_subset(parser)
    parser.add_argument("--rtol", type=float, help="how far outputs may differ, relatively")
    parser.add_argument("--atol", type=float, help="and absolutely")
    parser.add_argument(
        "--lift",
        action="append",
        default=[],
        metavar="HASH",
        help="take this variant's rejection out of the table, and judge it anew; may be repeated",
    )
    add_json(parser)


def _sizes(pairs: Iterable[tuple[str, list[int]]], kernels: list[Kernel]) -> dict[str, list[int]]:
    sizes: dict[str, list[int]] = {}
    for name, numbers in pairs:
        sizes[name] = list(dict.fromkeys(sizes.get(name, []) + numbers))
    signatures = (v.plan.signature for kernel in kernels for v in dispatcher_of(kernel).variants())
    known = dict.fromkeys(name for signature in signatures for name in size_names(signature))
    for name in sizes:
        if name not in known:
            is_axis = any(name in options.axis_names(kernel) for kernel in kernels)
            hint = (
                f" For an axis, use --select {name}=..." if is_axis else did_you_mean(name, known)
            )
            raise UsageError(f"--size {name}: expected one of {listed(known)}.{hint}")
    return sizes


def _raised(error: Exception, path: str) -> Error:
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path
    ]
    where = f"{path}:{frames[-1].lineno}" if frames else path
    return Error(f"{where}: {type(error).__name__}: {error}")


def _load_inputs(reference: str) -> Callable[[Kernel], Iterator[Any]]:
    path, _, name = reference.rpartition(":")
    if not (name.isidentifier() and Path(path).is_file()):
        raise UsageError(
            f"--inputs: expected FILE.py:FUNCTION in a file that exists, got {reference}"
        )
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(Path(path).absolute().parent))
    try:
        function = runpy.run_path(path).get(name)
    except Exception as error:
        raise _raised(error, path) from None
    if not callable(function):
        raise UsageError(f"--inputs: {path} defines no function '{name}'.")

    def inputs(kernel: Kernel) -> Iterator[Any]:
        try:
            found = function(kernel)
            yield from [found] if isinstance(found, dict) else found or ()
        except Exception as error:
            raise _raised(error, path) from None

    return inputs


def _recorded(kernel: Kernel, calls: Sequence[RecordedCall], context: Context) -> list[Case]:
    found = {}
    for call in calls:
        if call.kernel == kernel.name:
            try:
                selected = dispatcher_of(kernel).narrowed(call.select)
                case = cases.from_record(selected, call.args, context)
            except cases.NeedsInputs:
                raise
            except CallError as error:
                warn(f"{call.where}: skipped. {str(error).splitlines()[0]}")
            else:
                found[cases.identity(case)] = case
    return list(found.values())


def _source(
    args: argparse.Namespace, kernels: list[Kernel], tolerance: Tolerance
) -> Callable[[Kernel], Iterable[Case]]:
    """A function from a kernel to its cases. It reads what it can before the GPU is touched."""
    if args.inputs:
        inputs = _load_inputs(args.inputs)
        return lambda kernel: cases.from_inputs(dispatcher_of(kernel), inputs(kernel), tolerance)
    if args.calls:
        calls = read_calls(args.calls)
        return lambda kernel: _recorded(kernel, calls, find_context(None))
    sizes = _sizes(args.size, kernels)
    return lambda kernel: cases.from_sizes(dispatcher_of(kernel), sizes, find_context(None))


def _result_report(result: Measurement) -> dict[str, Any]:
    return {
        "kernel": result.variants[0].family.name,
        "gpu": result.gpu,
        "sizes": result.sizes,
        "winner": result.winner and result.winner.hash,
        "problem": result.problem or None,
        "variants": [
            {
                "hash": variant.hash,
                "params": variant.entry.params,
                "target": str(variant.target),
                "microseconds": result.microseconds.get(variant),
                "rejected": result.rejected.get(variant),
                "barred": variant in result.barred,
            }
            for variant in result.variants
        ],
    }


def _show(result: Measurement) -> None:
    print(describe(result) + (f": {result.problem}." if result.problem else ""))
    for variant in result.variants:
        label = " ".join([str(variant.target), *settings(variant, tuned=True)])
        named = f"(variant {variant.hash[:12]})"
        if variant in result.rejected:
            print(f"  {'rejected':>12}  {label}: {result.rejected[variant]} {named}")
        elif variant in result.barred:
            print(f"  {'barred':>12}  {label}: it is right here, but was rejected before {named}")
        elif variant in result.microseconds:
            mark = "  <- wins" * (variant is result.winner)
            print(f"  {result.microseconds[variant]:9.2f} us  {label}{mark}")


def run(args: argparse.Namespace) -> int:
    try:
        tolerance = check_tolerance(args.rtol, args.atol)
    except CallError as error:
        raise UsageError(f"--{error}") from None
    chosen = options.chosen_kernels(options.open_bundle(args.bundle), args)
    if not (kernels := [kernel for kernel in chosen if cases.has_rivals(dispatcher_of(kernel))]):
        names = listed(kernel.name for kernel in chosen)
        raise Error(f"Nothing to tune: no two variants of {names} differ only in `tune` axes.")
    table = check_table(args.table)
    source = _source(args, kernels, tolerance)
    find_context(None)  # With no GPU, that is the one error to give.
    lifted = lift_rejections(table, list(map(dispatcher_of, chosen)), args.lift)
    results: list[Measurement] = []
    skipped: dict[str, str] = {}
    for kernel in kernels:
        ledger = Ledger(table, dispatcher_of(kernel), lifted)
        try:
            found = measure_cases(source(kernel), tolerance, settings_of(kernel).pdl, ledger, say)
        except (CallError, DeviceError) as error:
            skipped[kernel.name] = str(error).removeprefix(f"{kernel.name}: ")
        else:
            ledger.record(found)
            results += found
            if not found:
                skipped[kernel.name] = "it was given no call that launches anything."
    won = sum(result.winner is not None for result in results)
    for name, reason in skipped.items():
        say(f"{'error' if args.only or not won else 'warning'}: {name} was not tuned: {reason}")
    if args.json:
        reports = [_result_report(result) for result in results]
        print_json({"table": str(table), "results": reports, "skipped": skipped})
    else:
        for result in results:
            _show(result)
        print(f"{args.table}: {counted(won, 'winner')} recorded")
    disputed = any(result.rejected or result.problem for result in results)
    return 1 if disputed or not won or (args.only and skipped) else 0
