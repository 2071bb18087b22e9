"""Which variants a command is about: `--only`, `--target`, `--variant`, `--full` and `--shard`."""

import fnmatch
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from runtime._errors import UsageError, did_you_mean, listed
from runtime._formats.dtypes import find_dtype
from runtime._formats.targets import Target, targets_meant

from .discovery import load_specs
from .expansion import Expansion, expand
from .jobs import Job


@dataclass(frozen=True)
class Selection:
    only: Sequence[str] = ()
    targets: Sequence[Target] = ()
    variant: Sequence[tuple[str, str]] = ()  # (axis, value as typed)
    full: bool = False

    @property
    def scope(self) -> str:
        """What a build of this selection replaces in a bundle."""
        return "targets" if self.targets else "kernels" if self.only else "bundle"


def spelt(value: Any) -> str:
    """An axis value as `--variant` takes it."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def matching_names(patterns: Sequence[str], names: Sequence[str]) -> set[str]:
    chosen = set() if patterns else set(names)
    for pattern in patterns:
        if not (found := [name for name in names if fnmatch.fnmatchcase(name, pattern)]):
            raise UsageError(
                f"--only {pattern}: there is no such kernel; expected one of {listed(names)}."
                + did_you_mean(pattern, names)
            )
        chosen.update(found)
    return chosen


def _has_value(job: Job, axis: str, text: str) -> bool:
    if axis not in job.params:
        return False
    value, dtype = job.params[axis], find_dtype(text)
    if isinstance(value, str):
        return value in (text, dtype and dtype.name)
    return spelt(value) in (text, text.lower().replace(" ", ""))


def _wanted(jobs: Sequence[Job], selection: Selection) -> list[Job]:
    targets = targets_meant(selection.targets, {job.target for job in jobs})
    on_target = (job for job in jobs if job.target in targets)
    return [job for job in on_target if all(_has_value(job, *x) for x in selection.variant)]


def select(paths: Sequence[Path], selection: Selection) -> list[Expansion]:
    specs = load_specs(paths)
    names = matching_names(selection.only, [spec.name for spec in specs])
    # --variant repeats one variant of any build, so it reaches them all.
    full = selection.full or bool(selection.variant)
    expansions = [expand(spec, full) for spec in specs if spec.name in names]
    available = dict.fromkeys(job.target for expansion in expansions for job in expansion.jobs)
    for target in selection.targets:
        if not targets_meant([target], available):
            raise UsageError(
                f"--target {target}: no chosen spec has a variant for it; they have "
                f"{listed(available)}. Add it to the `targets` of a kernel that is portable"
                + (", or pass --full." if not full and any(s.default_build for s in specs) else ".")
            )
    expansions = [
        replace(expansion, jobs=jobs)
        for expansion in expansions
        if (jobs := _wanted(expansion.jobs, selection))
    ]
    if not expansions:
        settings = " ".join(f"--variant {axis}={text}" for axis, text in selection.variant)
        raise UsageError(f"{settings}: no variant matches. `cubinet check` lists them.")
    return expansions


def deal_shard(expansions: list[Expansion], index: int, count: int) -> list[Expansion]:
    """Dealt in turn, so that each shard gets its share of every slow kernel. The first is 1."""
    shards, dealt = [], 0
    for expansion in expansions:
        if jobs := expansion.jobs[(index - 1 - dealt) % count :: count]:
            shards.append(replace(expansion, jobs=jobs))
        dealt += len(expansion.jobs)
    return shards
