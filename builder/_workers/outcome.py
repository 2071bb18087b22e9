"""What comes of building one variant."""

from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

from runtime._jit.inputs import Record

from .._spec.jobs import Job


class Product(NamedTuple):
    cubin: bytes
    plan: bytes
    ptx: str
    inputs: Record  # all that the worker's kernels had observed
    used: list[str]  # those of its files that the kernel's own code led to
    guards: bytes = b""  # of a captured variant


class Failure(NamedTuple):
    message: str


class Reply(NamedTuple):
    outcome: Product | Failure
    needs_restart: bool  # The worker must be replaced before the next job.


# Builds jobs somewhere, and yields each as it ends. Closing the iterator stops the work.
Runner = Callable[[Sequence[Job]], Generator[tuple[Job, Product | Failure], None, None]]
