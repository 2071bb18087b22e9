"""The `covers` command."""

import argparse
import textwrap
from typing import Any

from .._arguments.call_file import RecordedCall, read_calls
from .._bundle import Bundle
from .._console import add_json, positive, print_json
from .._errors import BundleError, CallError, DeviceError, UnknownKernelError, UsageError
from .._formats.device import FACTS, Device
from . import options


def _cluster_count(text: str) -> tuple[int, int]:
    size, equals, count = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected SIZE=COUNT, such as 2=66; got '{text}'")
    return positive(size), positive(count)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", help=options.BUNDLE_HELP)
    parser.add_argument("calls", help="a file of calls")
    parser.add_argument("--device", required=True, metavar="TARGET", help="such as sm_90")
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


def run(args: argparse.Namespace) -> int:
    try:
        device = Device(
            args.device,
            sm_count=args.sm_count,
            l2_bytes=args.l2_bytes,
            active_clusters=dict(args.active_clusters),
            max_cluster=args.max_cluster,
        )
    except CallError as error:
        raise UsageError(f"--{error}") from None
    bundle = options.open_bundle(args.bundle)
    calls = [_judge(bundle, call, device) for call in read_calls(args.calls)]
    if not calls:  # A recording that failed must not pass for full coverage.
        raise BundleError(f"{args.calls}: expected at least one call, found none.")
    misses = [call for call in calls if not call["covered"]]
    if args.json:
        print_json({"device": str(device), "covered": not misses, "calls": calls})
    else:
        for miss in misses:
            print(f"{miss['where']}:\n{textwrap.indent(miss['reason'], '  ')}")
        print(f"{len(calls) - len(misses)} of {len(calls)} calls are covered on {device}.")
    return 1 if misses else 0
