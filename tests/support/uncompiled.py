"""Bundles from real specs, with real signatures and guards, round a kernel that is not theirs."""

import yaml

from builder._bundle.contents import Part
from builder._lift.guard import compile_guard
from builder._spec.bounds import box_of
from runtime._formats.index import Entry
from runtime._formats.schema import to_json
from runtime._formats.store import content_hash
from tests.support.crafted import relabelled, write_bundle
from tests.support.projects import expand_text


def uncompiled_bundle(crafter, folder, spec):
    """`spec` is a dict, in which `name`, `entry` and `targets` may be left out."""
    folder.mkdir()
    spec = {"name": "k", "entry": "kernel.py:fill", "targets": "sm_90a", **spec}
    expansion = expand_text(folder, yaml.safe_dump(spec, sort_keys=False))
    files, entries = {}, {}

    def store(content):
        files[content_hash(content)] = content
        return content_hash(content)

    for job in expansion.jobs:
        signature = job.recipe.signature
        plan = crafter.plan(signature, tag=job.order)._replace(guard=compile_guard(job.recipe))
        fixed = sum(type(term) is int for rule in signature.tensors for term in rule.shape)
        box = box_of(signature, expansion.interface.leaves)
        digests = store(to_json(plan)), store(relabelled(crafter.cubin, job.target.sm))
        entry = Entry(job.params, job.order, fixed, box, job.device, *digests)
        entries.setdefault(job.target, []).append(entry)
    shared = expansion.interface, crafter.provenance
    parts = (
        Part(spec["name"], target, *shared, tuple(each), lambda _, digest: files[digest])
        for target, each in entries.items()
    )
    return write_bundle(folder / "bundle", *parts)
