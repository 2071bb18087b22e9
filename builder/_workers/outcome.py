"""What comes of building one variant."""

from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

from .._inputs.sources import Sources
from .._spec.jobs import Job


class Product(NamedTuple):
    cubin: bytes
    plan: bytes
    ptx: str
    sources: Sources  # every file that the worker had imported or read
    own_sources: list[str]  # those of them that are not in installed packages


class Failure(NamedTuple):
    message: str


class Reply(NamedTuple):
    outcome: Product | Failure
    needs_restart: bool  # The worker must be replaced before the next job.


# Builds jobs somewhere, and yields each as it ends. Closing the iterator stops the work.
Runner = Callable[[Sequence[Job]], Generator[tuple[Job, Product | Failure], None, None]]
