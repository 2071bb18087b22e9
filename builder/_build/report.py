"""The closing report of a build."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

from runtime._console import counted, format_table

from .build import Result
from .cache import Cache


def _span(values: Sequence[int]) -> str:
    return str(values[0]) if min(values) == max(values) else f"{min(values)}-{max(values)}"


def describe_variant(result: Result) -> dict[str, Any]:
    job, built = result.job, result.built
    return {
        "kernel": job.kernel,
        "target": str(job.target),
        "params": job.params,
        "cached": result.reason is None,
        "reason": result.reason,
        "why_uncached": built.why_uncached or None,
        **built.resources._asdict(),
        "check": built.coverage._asdict(),
    }


def closing_table(results: Sequence[Result]) -> str:
    groups: dict[tuple[str, str], list[Result]] = {}
    for result in results:
        groups.setdefault((result.job.kernel, str(result.job.target)), []).append(result)
    rows = []
    for (kernel, target), members in groups.items():
        registers, local, shared, sizes = zip(*(m.built.resources for m in members), strict=True)
        _, branches, reached = map(sum, zip(*(m.built.coverage for m in members), strict=True))
        compiled = sum(member.reason is not None for member in members)
        spans = map(_span, (registers, local, shared))
        rows.append(
            [kernel, target, len(members), compiled, *spans, sum(sizes), f"{reached}/{branches}"]
        )
    header = "kernel,target,variants,compiled,registers,spills,shared memory,bytes,branches reached"
    return format_table(header.split(","), rows)


def spill_warnings(results: Sequence[Result]) -> list[str]:
    spilling: dict[str, list[Result]] = {}
    for result in results:
        if result.built.resources.local_bytes:
            spilling.setdefault(result.job.kernel, []).append(result)
    warnings = []
    for kernel, members in spilling.items():
        worst = max(members, key=lambda member: member.built.resources.local_bytes)
        warnings.append(
            f"{kernel}: {len(members)} variant(s) spill to local memory, which is slow. The worst "
            f"is {worst.job}, with {worst.built.resources.local_bytes} bytes a thread."
        )
    return warnings


def uncached_warnings(results: Sequence[Result]) -> list[str]:
    counts = Counter((r.job.kernel, r.built.why_uncached) for r in results if r.built.why_uncached)
    return [
        f"{kernel}: not cached ({counted(count, 'variant')}), since {why}."
        for (kernel, why), count in counts.items()
    ]


def replay_warnings(results: Sequence[Result], cache: Cache) -> list[str]:
    captured = ((each.job, each.built.guards) for each in results if each.built.guards)
    problems = ((job, json.loads(cache.read(guards))["problem"]) for job, guards in captured)
    return [f"{job} will always be a miss in a replay: {why}." for job, why in problems if why]
