"""All ranks of a group on one GPU, in one process, each with allocations of its own."""

import contextlib
import itertools
import math
import random
from collections.abc import Callable, Sequence
from numbers import Number
from types import NoneType
from typing import Any, Generic, Self, TypeVar

from .._arguments.frameworks import stream_handle
from .._arguments.tensor import Tensor, device_ordinal
from .._bundle import Bundle
from .._cuda.contexts import Context, find_context
from .._cuda.streams import order_launch
from .._errors import CallError
from .._formats.family import StoredVariant
from .._formats.interpreter import Launch
from .._formats.plan import Function
from .._kernel import Kernel, dispatcher_of
from ._groups import ALIGNMENT, Group, Memory, check_size
from ._operation import Operation, Poller, Rehearsal, Step, has_axis

_NON_BLOCKING, _NO_TIMING = 1, 2
# Kernels that poll may fill this much of the GPU. The rest is for those that they wait for.
_MOST_POLLING = 0.6

Kind = TypeVar("Kind", bound=Operation)


class _Rank(Group):
    _ranks_start_together = False

    def __init__(self, rank: int, whole: "SimulatedGroup") -> None:
        super().__init__(rank, whole.size, whole._context)
        self._whole = whole

    def _allocate(self, size: int) -> Memory:
        if self.rank == 0:
            self._whole._latest = self._whole._allocate_all(size)
        return self._whole._latest

    def _barrier(self) -> None:
        """One thread drives every rank."""


class SimulatedGroup:
    """By default the ranks take turns on the caller's stream, step by step, so none ever waits.

    With `concurrent`, each has a stream of its own and really polls.
    """

    def __init__(self, size: int, *, concurrent: bool = False, device: Any = None) -> None:
        check_size("SimulatedGroup", size)
        self.size, self.concurrent = size, concurrent
        self._context = find_context(device_ordinal(device))
        self._ranks = [_Rank(rank, self) for rank in range(size)]
        self._latest, self._releases = Memory((), 0), contextlib.ExitStack()
        self._random = random.Random(size)
        count = size if concurrent else 0
        self._streams = [self._make("Stream", _NON_BLOCKING) for _ in range(count)]
        self._events = [self._make("Event", _NO_TIMING) for _ in range(1 + count)]

    def _call(self, function: str, *args: Any) -> Any:
        with self._context.made_current():
            return self._context.cuda.call(function, *args, doing="SimulatedGroup")

    def _make(self, kind: str, flags: int) -> Any:
        handle = self._call(f"cu{kind}Create", flags)
        self._releases.callback(self._call, f"cu{kind}Destroy", handle)
        return handle

    def _allocate_all(self, size: int) -> Memory:
        """Out of order and unevenly spaced, as on real GPUs: nothing may rely on a pattern."""
        addresses = []
        for _ in range(self.size):
            gap = self._random.randrange(64) * ALIGNMENT
            allocation = self._call("cuMemAlloc", gap + size)
            self._releases.callback(self._call, "cuMemFree", allocation)
            addresses.append(int(allocation) + gap)
        self._random.shuffle(addresses)
        return Memory(tuple(addresses), 0)

    def create(
        self, kind: Callable[..., Kind], bundle: Bundle, **options: Any
    ) -> "Simulated[Kind]":
        """An operation of this class on every rank."""
        first = kind(bundle, self._ranks[0], **options)
        if self.concurrent:
            _refuse_unless_resident(first, self._context, self.size)
        return Simulated(
            self, [first, *(kind(bundle, rank, **options) for rank in self._ranks[1:])]
        )

    def _launch(self, calls: Sequence[Sequence[Step]], stream: Any) -> None:
        phases = list(zip(*calls, strict=True))
        if not self.concurrent:
            for kernel, arguments in itertools.chain(*phases):
                kernel(**arguments, stream=stream)
            return
        values = (value for step in itertools.chain(*calls) for value in step.arguments.values())
        arrays = [x for x in values if not isinstance(x, (Tensor, Number, NoneType))]
        origin, (start, *ends) = stream_handle(stream), self._events
        finish = order_launch(arrays, stream, origin, self._context.ordinal)
        self._call("cuEventRecord", start, origin)
        for own in self._streams:
            self._call("cuStreamWaitEvent", own, start, 0)
        for phase in phases:
            for (kernel, arguments), own in zip(phase, self._streams, strict=True):
                # The fork and the join order them. Any other wait could keep the ranks apart.
                kernel(**arguments, stream=int(own), options={"order_streams": False})
        for own, end in zip(self._streams, ends, strict=True):
            self._call("cuEventRecord", end, own)
            self._call("cuStreamWaitEvent", origin, end, 0)
        finish()

    def close(self) -> None:
        """Frees every workspace. No operation of the group, and no graph of one, may run after."""
        for rank in self._ranks:
            rank.close()
        self._releases.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _resident_blocks(context: Context, function: Function, handle: Any, cluster: int) -> int:
    cuda, shape = context.cuda, (cluster, 1, 1)
    carveout = cuda.api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
    with context.made_current():
        # An SM changes its split of L1 only when idle, so a poller would shut a GEMM out.
        cuda.call("cuFuncSetAttribute", handle, carveout, 100)
        if cluster == 1:
            query = (handle, math.prod(function.block), 0)
            each = cuda.call("cuOccupancyMaxActiveBlocksPerMultiprocessor", *query)
            return int(each * context.device.sm_count)
        probe = Launch("", shape, function.block, 0, {"cluster": shape}, [], [])
        config = cuda.launch_config(probe, 0, pdl=False)
        return int(cluster * cuda.call("cuOccupancyMaxActiveClusters", handle, config))


def _loaded(kernel: Kernel, context: Context) -> list[tuple[StoredVariant, list[int]]]:
    variants = dispatcher_of(kernel).variants()
    return [(variant, handles) for variant in variants if (handles := context.loaded(variant))]


def _form_that_runs(poller: Poller, context: Context) -> Poller:
    if not has_axis(poller.kernel, "clustered"):
        return poller
    clustered = poller.kernel.select(clustered=True)
    if all(context.max_cluster(v) >= poller.cluster for v, _ in _loaded(clustered, context)):
        return poller._replace(kernel=clustered)
    return Poller(poller.kernel.select(clustered=False), poller.lone_blocks)


def _refuse_unless_resident(operation: Operation, context: Context, size: int) -> None:
    as_function = context.cuda.api.CUfunction
    for poller in operation._pollers():
        kernel, blocks, cluster, _ = _form_that_runs(poller, context)
        resident = min(
            _resident_blocks(context, variant.plan.functions[0], as_function(handles[0]), cluster)
            for variant, handles in _loaded(kernel, context)
        )
        if size * blocks > (room := int(_MOST_POLLING * resident)):
            raise CallError(
                f"{operation._name}: {size} concurrent ranks with a capacity of "
                f"{operation.capacity} would have {size * blocks} blocks of {kernel.name} polling, "
                f"and this GPU has room for {room}. Lower the capacity, or drop `concurrent`."
            )


def _refuse_shared_updates(operation: Operation, calls: Sequence[Sequence[Step]]) -> None:
    """A tensor that two ranks both update in place would be updated twice."""
    for steps in zip(*calls, strict=True):
        kinds = dispatcher_of(steps[0].kernel).family.leaf_kinds
        given = [
            (rank, *item) for rank, step in enumerate(steps) for item in step.arguments.items()
        ]
        readers = {id(x): rank for rank, name, x in given if kinds.get(name) == "input"}
        for rank, name, x in given:
            if kinds.get(name) == "output" and x is not None and readers.get(id(x), rank) != rank:
                raise CallError(
                    f"{operation._name}: {name}: expected a tensor for each rank, got one that "
                    f"rank {rank} writes and rank {readers[id(x)]} reads. Pass a list."
                )


class Simulated(Generic[Kind]):
    """Called as the operation is. A list has an item for each rank; anything else goes to all."""

    def __init__(self, group: SimulatedGroup, ranks: list[Kind]) -> None:
        self._group, self.ranks = group, ranks

    def _for_rank(self, rank: int, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        if len(value) != len(self.ranks):
            raise CallError(
                f"{self.ranks[0]._name}: expected a list with an item for each of the "
                f"{len(self.ranks)} ranks, got {len(value)} items."
            )
        return value[rank]

    def __call__(self, *args: Any, stream: Any = None, **kwargs: Any) -> None:
        calls, rows = [], set()
        for rank, operation in enumerate(self.ranks):
            named = {name: self._for_rank(rank, value) for name, value in kwargs.items()}
            call: Any = operation
            call(*(self._for_rank(rank, x) for x in args), **named, stream=(held := Rehearsal()))
            calls.append(held.steps if self._group.concurrent else operation._in_phases(held.steps))
            rows.add(operation._rows("out", held.like))
        if len(rows) > 1:
            raise CallError(
                f"{operation._name}: expected the same number of tokens on every rank, but `out` "
                f"has {' or '.join(map(str, sorted(rows)))} rows."
            )
        _refuse_shared_updates(operation, calls)
        with operation._turn_on(stream, held.like) as chosen:
            self._group._launch(calls, chosen)

    def check(self) -> None:
        for operation in self.ranks:
            operation.check()

    def reset(self) -> None:
        for operation in self.ranks:
            operation.reset()
