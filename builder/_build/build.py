"""A build from end to end: look each variant up, compile the rest, publish."""

import contextlib
import json
import shlex
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from runtime._console import say
from runtime._formats.index import Entry, Provenance
from runtime._formats.store import content_hash
from runtime._formats.targets import Target

from .._bundle.contents import Part
from .._bundle.shards import Shard
from .._errors import BuildError
from .._inputs.sources import Sources
from .._progress import Progress
from .._spec.bounds import box_of
from .._spec.expansion import Expansion
from .._spec.jobs import Job
from .._spec.selection import spelt
from .._workers.outcome import Failure, Runner
from .cache import Built, Cache
from .libraries import Libraries

_FAILURES_TO_SHOW = 10


@dataclass
class Result:
    job: Job
    built: Built
    reason: str | None  # why it was compiled; None if it came from the cache


class VariantsFailed(BuildError):
    def __init__(self, failures: list[tuple[Job, str]], total: int, command: Sequence[str]) -> None:
        failures.sort(key=lambda item: (item[0].kernel, item[0].target, item[0].order))
        self.failures = [
            {"variant": str(job), "message": message, "reproduce": _reproduction(job, command)}
            for job, message in failures
        ]
        blocks = []
        explained: dict[str, str] = {}
        for failure in self.failures:
            variant, message = failure["variant"], failure["message"]
            if message in explained:
                blocks.append(f"{variant} failed like {explained[message]}.")
            elif len(explained) < _FAILURES_TO_SHOW:
                explained[message] = variant
                blocks.append(f"{variant} failed:\n{textwrap.indent(message, '  ')}")
            else:
                blocks.append(f"{variant} failed: {message.partition(chr(10))[0]}")
            blocks.append(f"  To reproduce: {failure['reproduce']}")
        summary = (
            f"{len(failures)} of {total} variants failed, so the bundle is unchanged. "
            "The others are in the cache."
        )
        if any(job.captured for job, _ in failures):
            summary += " To leave a captured compile to the JIT, delete its spec."
        super().__init__("\n".join([*blocks, summary]))


def _reproduction(job: Job, command: Sequence[str]) -> str:
    words = [*command, str(job.spec_path), "--only", job.kernel]
    words += ["--target", str(job.target)]
    for axis, value in job.params.items():
        words += ["--variant", f"{axis}={spelt(value)}"]
    return shlex.join(words)


def build_variants(
    jobs: Sequence[Job], cache: Cache, runner: Runner, why: bool, command: Sequence[str]
) -> list[Result]:
    """In the order of `jobs`. `command` starts the line that reproduces a failure."""
    found = {id(job): cache.find(job) for job in jobs}
    cache.hashes.save()
    reasons = {key: reason for key, reason in found.items() if isinstance(reason, str)}
    missing = [job for job in jobs if id(job) in reasons]
    say(f"{len(jobs)} variants: {len(jobs) - len(missing)} in the cache, {len(missing)} to compile")
    if why:
        for job in missing:
            say(f"{job}: {reasons[id(job)]}")
    failures = []
    if missing:
        cache.check_writable()
        with (
            contextlib.closing(Progress(len(missing))) as progress,
            contextlib.closing(runner(missing)) as outcomes,
        ):
            for job, outcome in outcomes:
                if isinstance(outcome, Failure):
                    failures.append((job, outcome.message))
                else:
                    found[id(job)] = cache.add(job, outcome)
                progress.advance(str(job), isinstance(outcome, Failure))
    if failures:
        raise VariantsFailed(failures, len(jobs), command)
    return [
        Result(job, built, reasons.get(id(job)))
        for job in jobs
        if isinstance(built := found[id(job)], Built)
    ]


def _entry(result: Result, leaves: list[str], cache: Cache) -> Entry:
    job, signature = result.job, result.job.recipe.signature
    fixed = sum(isinstance(term, int) for rule in signature.tensors for term in rule.shape)
    box = box_of(signature, leaves)
    built = result.built
    asked = json.loads(cache.read(built.guards))["device"] if built.guards else {}
    files = built.plan, built.cubin, built.hash, built.guards
    return Entry(job.params, job.order, fixed, box, job.device | asked, *files)


def describe_shard(
    share: tuple[int, int],
    whole: Sequence[Expansion],
    scope: str,
    results: Sequence[Result],
    cache: Cache,
) -> Shard:
    """All that `merge` needs to tell whether shards are the whole of one build."""
    specs = [(e.interface.spec, e.spec.sha256, [str(job) for job in e.jobs]) for e in whole]
    libraries: Sources = {}
    for folder in sorted({result.job.folder for result in results}):
        libraries |= cache.sources((r.built for r in results if r.job.folder == folder), folder)[1]
    return Shard(
        *share,
        variants=sum(len(expansion.jobs) for expansion in whole),
        specs=content_hash(json.dumps(specs).encode()),
        toolchain=str(cache.toolchain),
        scope=scope,
        libraries=libraries,
    )


def make_parts(
    expansions: Sequence[Expansion], results: Sequence[Result], cache: Cache
) -> list[Part]:
    groups: dict[str, dict[Target, list[Result]]] = {}
    for result in results:
        groups.setdefault(result.job.kernel, {}).setdefault(result.job.target, []).append(result)
    parts, libraries = [], Libraries()

    def read(folder: str, digest: str) -> bytes:
        return libraries.notices[digest] if folder == "notices" else cache.read(digest)

    for expansion in expansions:
        spec, interface = expansion.spec, expansion.interface
        by_target = groups.get(spec.name, {})
        # This refuses targets that were built from different states of the project.
        every = [member.built for members in by_target.values() for member in members]
        cache.sources(every, spec.folder)
        cache.observed(every, spec.folder)
        for target in dict.fromkeys(job.target for job in expansion.jobs):
            members = by_target[target]
            own, _ = cache.sources((member.built for member in members), spec.folder)
            sources = own | {interface.spec: spec.sha256}
            used = libraries.describe(cache.owners((m.built for m in members), spec.folder))
            observed = cache.observed((member.built for member in members), spec.folder)
            provenance = Provenance(
                *cache.toolchain, dict(sorted(sources.items())), used, observed or None
            )
            entries = tuple(_entry(member, interface.leaves, cache) for member in members)
            parts.append(Part(spec.name, target, interface, provenance, entries, read))
    return parts
