"""The names that profilers show for a variant's kernels."""

import hashlib
import re

from .._spec.jobs import Job

_MOST_FOR_AXES = 160


def _words(text: object) -> str:
    return "_".join(re.findall("[A-Za-z0-9]+", str(text)))


def kernel_symbol(job: Job, function: str, number: int) -> str:
    """PTX allows few characters, so a hash tells apart the variants that they would not."""
    name = re.sub("[^A-Za-z0-9]", "_", job.kernel)
    axes = _words(list(job.params.items()))[:_MOST_FOR_AXES]
    tag = hashlib.sha256(repr((job.kernel, job.target, job.params)).encode()).hexdigest()[:8]
    parts = ("_" * name[0].isdigit() + name, axes, tag, _words(function)[:40], str(number))
    return "_".join(filter(None, parts))
