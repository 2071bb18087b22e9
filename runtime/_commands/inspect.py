"""The `inspect` command."""

import argparse
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from .._arguments.binding import usage
from .._bundle import Bundle
from .._console import add_json, counted, format_table, print_json
from .._errors import UsageError
from .._formats.family import StoredVariant
from .._formats.libraries import NOT_RECORDED, libraries_of
from .._formats.schema import to_data
from .._formats.shipped_table import ShippedTable
from .._formats.store import Store, file_name
from .._formats.wheels import installed
from .._kernel import Kernel, dispatcher_of
from . import options
from .listing import plan_lines, signature_lines

_ROLES = {"inferred": "from the arguments", "selected": "selected", "tune": "tuned"}
_COLUMNS = ("registers", "spills", "shared", "bytes", "samples", "branches reached", "signature")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", nargs="?", help=options.BUNDLE_HELP)
    options.add_subset(parser)
    parser.add_argument("--plan", action="store_true", help="also list each variant's launch plan")
    add_json(parser)


def _tuning(store: Store) -> list[dict[str, Any]]:
    table = ShippedTable(store)
    return [{"kernel": k, "gpu": gpu, "entries": table.count(k, gpu)} for k, gpu in table.tuned]


def _variant_report(variant: StoredVariant, with_plan: bool) -> dict[str, Any]:
    plan = variant.plan
    return {
        "params": variant.entry.params,
        "target": str(variant.target),
        "hash": variant.hash,
        "assumes": variant.entry.assumes,
        "cubin": variant.entry.cubin,
        "cubin_bytes": len(variant.read_cubin()),
        "signature": plan.signature,
        "functions": plan.functions,
        "coverage": plan.coverage,
        **({"plan": plan_lines(plan)} if with_plan else {}),
    }


def _kernel_report(kernel: Kernel, with_plans: bool) -> dict[str, Any]:
    family, variants = dispatcher_of(kernel).family, dispatcher_of(kernel).variants()
    return {
        "name": kernel.name,
        "spec": family.interface.spec,
        "arguments": family.interface.arguments,
        "axes": family.interface.axes,
        "provenance": {
            str(target): index.provenance._asdict() for target, index in family.indexes.items()
        },
        "variants": [_variant_report(variant, with_plans) for variant in variants],
    }


def _show(lines: Iterable[str], indent: int) -> None:
    print(textwrap.indent("\n".join(lines), " " * indent))


def _resources(variant: StoredVariant) -> list[object]:
    functions, coverage = variant.plan.functions, variant.plan.coverage
    shared = max(
        (f.static_shared_bytes + (f.dynamic_shared_bytes or 0) for f in functions), default=0
    )
    grows = any(function.dynamic_shared_bytes is None for function in functions)
    return [
        max((function.registers for function in functions), default=0),
        max((function.local_bytes for function in functions), default=0),
        f"{shared}+" if grows else shared,
        len(variant.read_cubin()),
        coverage.samples,
        f"{coverage.reached}/{coverage.branches}",
    ]


def _show_variants(kernel: Kernel, variants: Sequence[StoredVariant]) -> None:
    signatures: dict[tuple[str, ...], int] = {}
    axes, rows = options.axis_names(kernel), []
    for variant in variants:
        lines = signature_lines(variant.plan.signature, variant.family.leaf_kinds)
        lines += [f"assumes {fact} = {value}" for fact, value in variant.entry.assumes.items()]
        number = signatures.setdefault(tuple(lines), len(signatures) + 1)
        params = [variant.entry.params[axis] for axis in axes]
        rows.append([variant.hash[:12], variant.target, *params, *_resources(variant), number])
    _show([format_table(["variant", "target", *axes, *_COLUMNS], rows)], 2)
    for signature, number in signatures.items():
        _show([f"signature {number}:", *(f"  {line}" for line in signature)], 2)


def _show_kernel(kernel: Kernel, with_plans: bool) -> None:
    family, variants = dispatcher_of(kernel).family, dispatcher_of(kernel).variants()
    print(f"\n{usage(kernel.name, family.interface.arguments)}")
    lines = [f"{counted(len(variants), 'variant')} from {family.interface.spec}"]
    for target, index in family.indexes.items():
        compiler, cuda, builder, sources, libraries, _ = index.provenance
        lines.append(
            f"{target}: compiler {compiler.version} for CUDA {cuda}, builder {builder.version}"
        )
        lines += [f"  {digest[:12]} {name}" for name, digest in sources.items()]
        used = [f"{x.name} {x.version}" for x in libraries or () if x.role == "library"]
        absent = NOT_RECORDED if libraries is None else "none"
        lines.append(f"  libraries: {', '.join(used) or absent}")
    for axis in family.interface.axes:
        default = f", by default {axis.default[0]}" if axis.default else ""
        lines.append(f"axis {axis.name}: {_ROLES[axis.role]}{default}")
    _show(lines, 2)
    _show_variants(kernel, variants)
    for variant in variants if with_plans else ():
        _show([f"plan of {variant}:"], 2)
        _show(plan_lines(variant.plan), 4)


def _list_installed(args: argparse.Namespace) -> None:
    if args.only or args.select or args.plan:
        raise UsageError("--only, --select and --plan need a bundle.")
    bundles = {name: [str(folder) for folder in group] for name, group in installed().items()}
    if args.json:
        print_json({"installed": bundles})
    elif bundles:
        rows = [(name, folder) for name, group in bundles.items() for folder in group]
        print(format_table(["bundle", "folder"], rows))
    else:
        print("No bundle is installed. To inspect one in a folder, name the folder.")


def run(args: argparse.Namespace) -> int:
    if args.bundle is None:
        _list_installed(args)
        return 0
    store = options.find_store(args.bundle)
    bundle = Bundle(store, evaluator="python")
    kernels, tuning = options.chosen_kernels(bundle, args), _tuning(store)
    rejections = ShippedTable(store).rejections
    libraries, unrecorded = libraries_of(dispatcher_of(kernel).family for kernel in kernels)
    if args.json:
        print_json(
            {
                "digest": bundle.digest,
                "tuning": tuning,
                "rejected": [rejection._asdict() for rejection in rejections],
                "libraries": to_data(libraries),
                "libraries_not_recorded": unrecorded,
                "kernels": [to_data(_kernel_report(kernel, args.plan)) for kernel in kernels],
            }
        )
        return 0
    print(f"{args.bundle}: {counted(len(bundle), 'kernel')}, {bundle.digest}")
    for library in libraries:
        notice = f", {file_name('notices', library.notice)}" if library.notice else ""
        print(f"{library.role}: {library}{notice}")
    if unrecorded:
        print(f"libraries: {NOT_RECORDED} for {', '.join(unrecorded)}")
    for row in tuning:
        print(f"tuned: {row['kernel']} on {row['gpu']}, at {counted(row['entries'], 'size')}")
    for name, gpu, variant, reason in rejections:
        print(f"rejected: {variant[:12]} of {name} on {gpu}" + (reason and f": {reason}"))
    for kernel in kernels:
        _show_kernel(kernel, args.plan)
    return 0
