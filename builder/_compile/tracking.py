"""Observes what a worker's kernels use, from their import to the end of each trace."""

import tempfile

from runtime._jit import dsl
from runtime._jit.callers import Frameworks
from runtime._jit.hashes import Hashes
from runtime._jit.inputs import Record
from runtime._jit.interception import Interception
from runtime._jit.observer import Observer

from .._errors import VariantError
from .._inputs.distributions import Owners
from .._inputs.sources import places_for, remedy_for_change, split_sources
from .._spec.jobs import Job
from .._workers.process import INHERITED
from .reach import Reach

# Kernels import these for types and launching. Their start reads /proc, HOME and every
# distribution's metadata, which would tie each variant to one machine.
FRAMEWORKS = (
    *("cuda", "nvidia", "nvidia_cutlass_dsl", "numpy"),
    *("torch", "torch_c_dlpack_ext", "triton", "tvm_ffi"),
)


class _Observer(Observer):
    reach: Reach | None = None

    def reads(self, path: str, may_spell_paths: bool = True) -> None:
        if self.reach:
            self.reach.note_read(path)
        super().reads(path, may_spell_paths)


class InputTracker:
    def __init__(self, first: Job, hashes: Hashes, started_ns: int, scratch: str | None) -> None:
        tempfile.gettempdir()  # Its first call looks at the current folder.
        variables = [name for name in INHERITED if name not in first.env]
        self._observer = _Observer(places_for(first.folder), hashes, variables, scratch)
        self._observer.adopt_loaded_modules(started_ns)
        self._reach = self._observer.reach = Reach()  # The builder's own modules are loaded by now.
        self._reach.watch_imports()
        self._owners = Owners(self._observer.places.search)
        self.note_spec(first)
        for pattern in first.inputs or ():
            self._observer.declare(pattern)
        interception = Interception(self._observer, FRAMEWORKS)
        self.listening = interception.listening
        self._own: object = None
        # The compiler opens bitcode from C++.
        dsl.watch_linking(interception.reads)

    def note_spec(self, job: Job) -> None:
        """It may spell out paths."""
        self._observer.naming.add_text(repr((job.recipe, job.options, job.env, job.inputs)))

    def record(self) -> Record:
        record = self._observer.record()
        if self._observer.edited:
            path, remedy = self._observer.edited[0], remedy_for_change([record])
            raise VariantError(f"{path} changed during the build. {remedy}")
        return record

    def used(self, record: Record) -> list[str]:
        """The files that the kernel's code imports or reads, but not those that frameworks do."""
        places = self._observer.places
        frameworks = Frameworks(FRAMEWORKS, places)
        paths = self._reach.files(lambda path: places.is_tool(path) or frameworks.hold(path))
        names = {name for path in paths for name in self._observer.naming.of(path)}
        return sorted(names & record.files().keys())

    def has_grown(self, record: Record) -> bool:
        """Whether it has more since the last call that should not count against later variants.

        A bundle lists the user's files and libraries, and must not depend on the order of the jobs.
        """
        before = self._own
        own = split_sources(record, self._observer.places)[0]
        owners = self._owners.of(self.used(record), self._observer.places)
        self._own = own, owners, record.unfollowed, record.unsettled
        return self._own != before
