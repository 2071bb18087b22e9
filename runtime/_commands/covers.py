"""The `covers` command."""

import argparse
import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from .._arguments.call_file import RecordedCall, parse_call, read_objects
from .._arguments.size_ranges import CallRange, Sizes, read_ranges
from .._bundle import Bundle
from .._console import add_json, positive, print_json, warn
from .._dispatch.gpu import DescribedGpu
from .._errors import (
    BundleError,
    CallError,
    DeviceError,
    UnknownKernelError,
    UsageError,
    did_you_mean,
    listed,
)
from .._formats.device import FACTS, Device
from .._kernel import dispatcher_of
from . import options
from .named_sizes import size_places, with_names
from .runs import Run, runs_of


def _cluster_count(text: str) -> tuple[int, int]:
    size, equals, count = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected SIZE=COUNT, such as 2=66; got '{text}'")
    return positive(size), positive(count)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", help=options.BUNDLE_HELP)
    parser.add_argument("calls", help="a file of calls")
    parser.add_argument("--device", required=True, metavar="TARGET", help="such as sm_90")
    parser.add_argument(
        "--gpu-name", metavar="NAME", help="follow the bundle's tuning table for this GPU model"
    )
    parser.add_argument(
        "--size",
        action="append",
        default=[],
        type=options.named_values,
        metavar="NAME=A..B",
        help="try the calls at these values of a size, a dim or an integer scalar; may be repeated",
    )
    facts = parser.add_argument_group("facts about the device, for the kernels that read them")
    facts.add_argument("--sm-count", type=positive, metavar="N")
    facts.add_argument("--l2-bytes", type=positive, metavar="N")
    facts.add_argument("--max-cluster", type=positive, metavar="N")
    facts.add_argument(
        "--active-clusters", action="append", default=[], type=_cluster_count, metavar="SIZE=COUNT"
    )
    add_json(parser)


def _judge(bundle: Bundle, call: RecordedCall, device: Device) -> dict[str, Any]:
    report = {"where": call.where, "kernel": call.kernel}
    try:
        kernel = bundle[call.kernel].select(**call.select)
        variant = kernel.explain(**call.args, device=device).variant
    except (CallError, DeviceError, UnknownKernelError) as error:
        for fact in FACTS:
            if f"device's {fact}," in str(error):
                raise UsageError(
                    f"{call.where}: {call.kernel} depends on the device's {fact}. "
                    f"Pass --{fact.replace('_', '-')}."
                ) from None
        return {**report, "covered": False, "reason": str(error)}
    return {**report, "covered": True, "variant": str(variant)}


def _server(bundle: Bundle, call: RecordedCall, gpu: DescribedGpu) -> str | None:
    """The variant that takes the call. Wording every miss of a range would take far longer."""
    try:
        dispatcher = dispatcher_of(bundle[call.kernel].select(**call.select))
        choice = dispatcher.choose(dispatcher.read((), call.args), gpu)
    except (CallError, DeviceError, UnknownKernelError):
        return _judge(bundle, call, gpu.device).get("variant")
    return str(choice.variant) if choice else None


def _judge_range(bundle: Bundle, calls: CallRange, where: str, device: Device) -> dict[str, Any]:
    def report(run: Run) -> dict[str, Any]:
        first = {name: stretch.first for name, stretch in run.sizes}
        judged = _judge(bundle, parse_call(calls.at(first), where), device)
        return {
            "sizes": {name: stretch.values for name, stretch in run.sizes},
            "except": {name: stretch.without for name, stretch in run.sizes if stretch.without},
            "first": first,
            "count": math.prod(stretch.total for _, stretch in run.sizes),
            **{key: judged[key] for key in ("covered", "variant", "reason") if key in judged},
        }

    gpu = DescribedGpu(device)
    servers = [_server(bundle, parse_call(calls.at(point), where), gpu) for point in calls.points()]
    runs = list(map(report, runs_of(calls.sizes, servers)))
    reasons = [run["reason"] for run in runs if not run["covered"]]
    return {
        "where": where,
        "kernel": calls.at(runs[0]["first"])["kernel"],
        "covered": not reasons,
        **({"reason": reasons[0]} if reasons else {}),
        "runs": runs,
    }


def _read(bundle: Bundle, path: str, sizes: Sizes) -> list[tuple[CallRange, str]]:
    objects, known = read_objects(path), set[str]()
    if not objects:  # A recording that failed must not pass for full coverage.
        raise BundleError(f"{path}: expected at least one call, found none.")
    for (calls, _), (data, _) in zip(read_ranges(objects, sizes), objects, strict=True):
        known.update(calls.sizes)
        names = sizes.keys() - calls.sizes.keys()
        has_args = isinstance(data, dict) and isinstance(data.get("args"), dict)
        if names and has_args and data.get("kernel") in bundle:
            family = dispatcher_of(bundle[data["kernel"]]).family
            known.update(size_places(family).values())
            data["args"] = with_names(data["args"], family, names)
    ranges = list(read_ranges(objects, sizes))
    used = {name for calls, _ in ranges for name in calls.sizes}
    for name in sizes:
        if name not in used:
            others = sorted(known - {name})
            raise UsageError(
                f"--size {name}: expected a size that some call in {path} gives, such as one of "
                f"{listed(others)}.{did_you_mean(name, others)}"
            )
    return ranges


def _lines(call: dict[str, Any]) -> Iterator[str]:
    if "runs" not in call:
        if not call["covered"]:
            yield f"{call['where']}:\n{textwrap.indent(call['reason'], '  ')}"
        return
    yield f"{call['where']}:"
    labels = [
        ", ".join(
            f"{name}={values}" + (f" except {run['except'][name]}" if name in run["except"] else "")
            for name, values in run["sizes"].items()
        )
        for run in call["runs"]
    ]
    for label, run in zip(labels, call["runs"], strict=True):
        first = ", ".join(f"{name}={value}" for name, value in run["first"].items())
        result = run.get("variant") or f"MISS. At {first}:"
        yield f"  {label.ljust(min(max(map(len, labels)), 48))}  {result}"
        if not run["covered"]:
            yield textwrap.indent(run["reason"], "    ")


def _warn_if_untuned(bundle: Bundle, calls: Sequence[dict[str, Any]], device: Device) -> None:
    kernels = [name for name in dict.fromkeys(call["kernel"] for call in calls) if name in bundle]
    if not any(dispatcher_of(bundle[name]).preferences(device) for name in kernels):
        warn(
            f"--gpu-name: the bundle has no tuning entry of these kernels for {device.name!r}. "
            "`cubinet inspect` lists the models in its table."
        )


def run(args: argparse.Namespace) -> int:
    try:
        device = Device(
            args.device,
            name=args.gpu_name,
            sm_count=args.sm_count,
            l2_bytes=args.l2_bytes,
            active_clusters=dict(args.active_clusters),
            max_cluster=args.max_cluster,
        )
    except CallError as error:
        raise UsageError(f"--{error}") from None
    bundle = options.open_bundle(args.bundle)
    sizes: dict[str, list[int]] = {}
    for name, values in args.size:
        sizes[name] = sorted({*sizes.get(name, ()), *values})
    calls = [
        _judge_range(bundle, each, where, device)
        if each.sizes
        else _judge(bundle, parse_call(each.at({}), where), device)
        for each, where in _read(bundle, args.calls, sizes)
    ]
    if device.name:
        _warn_if_untuned(bundle, calls, device)
    runs = [run for call in calls for run in call.get("runs", [call])]
    total = sum(run.get("count", 1) for run in runs)
    covered = sum(run.get("count", 1) for run in runs if run["covered"])
    if args.json:
        print_json({"device": str(device), "covered": covered == total, "calls": calls})
    else:
        for line in (line for call in calls for line in _lines(call)):
            print(line)
        print(f"{covered} of {total} calls are covered on {device}.")
    return 0 if covered == total else 1
