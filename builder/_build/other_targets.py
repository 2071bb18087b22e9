"""The targets that `--target` leaves out, which must not stay behind on older sources."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from runtime._formats.store import MANIFEST, open_store
from runtime._formats.targets import Target

from .._bundle.contents import contents_of
from .._spec.expansion import Expansion, expand
from .._spec.selection import spelt


class OtherTargets(NamedTuple):
    expansions: list[Expansion]  # The cache knows which of these are still up to date.
    gone: set[tuple[str, Target]]  # those that their specs no longer have


def other_targets(bundle: Path, chosen: Sequence[Expansion]) -> OtherTargets:
    """What the bundle holds of the chosen kernels besides. A `--full` target stays full."""
    others = OtherTargets([], set())
    if not (bundle / MANIFEST).exists():
        return others
    by_name = {expansion.spec.name: expansion for expansion in chosen}
    expanded = functools.cache(lambda name, full: expand(by_name[name].spec, full))
    for part in contents_of(open_store(bundle), by_name.__contains__).parts:
        if any(job.target == part.target for job in by_name[part.kernel].jobs):
            continue
        usual, whole = (_for_target(expanded(part.kernel, f), part.target) for f in (False, True))
        held = {_label(entry.params) for entry in part.entries}
        if not whole.jobs:
            others.gone.add((part.kernel, part.target))
        elif not usual.jobs or held & (_labels(whole) - _labels(usual)):
            others.expansions.append(whole)
        else:
            others.expansions.append(usual)
    return others


def _for_target(expansion: Expansion, target: Target) -> Expansion:
    return replace(expansion, jobs=[job for job in expansion.jobs if job.target == target])


def _label(params: dict[str, object]) -> str:
    return spelt(sorted(params.items()))


def _labels(expansion: Expansion) -> set[str]:
    return {_label(job.params) for job in expansion.jobs}
