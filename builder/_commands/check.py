"""The `check` command."""

import argparse

from runtime._console import add_json, print_json, warn

from .._capture.folder import write_pending_specs
from .._spec.selection import Selection, select
from . import options


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_specs(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> int:
    write_pending_specs(args.specs)
    expansions = select(args.specs, Selection(args.only, args.target, full=args.full))
    kernels = []
    for expansion in expansions:
        for warning in expansion.spec.warnings:
            warn(warning)
        axes = expansion.interface.axes
        variants = [{"params": job.params, "target": str(job.target)} for job in expansion.jobs]
        roles = {axis.name: axis.role for axis in axes}
        kernels.append({"name": expansion.spec.name, "axes": roles, "variants": variants})
        if not args.json:
            to_select = [axis.name for axis in axes if axis.role == "selected" and not axis.default]
            note = f"; callers must select {', '.join(to_select)}" if to_select else ""
            print(f"{expansion.spec.name}: {len(variants)} variants{note}")
            print("\n".join(f"  {job}" for job in expansion.jobs))
    if args.json:
        print_json({"kernels": kernels})
    return 0
