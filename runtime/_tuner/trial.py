"""Runs the rivals for one call: first to compare their outputs, then to time them."""

import functools
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from .._arguments.tensor import Tensor, Value
from .._cuda.contexts import Context
from .._dispatch.evaluation import evaluate
from .._errors import DriverError, Refusal
from .._formats.family import StoredVariant
from .agreement import Elements, Outputs, Tolerance, Verdict, Vote
from .elements import gather, memory_order, span_bytes
from .resources import GpuResources, open_resources
from .workspace import MAX_COPIES, Workspace, make_random

_ROUNDS = 9
_GRAPH_MICROSECONDS = 5000


class Case(NamedTuple):
    """One call, the variants that could serve it, and where to run them."""

    context: Context
    rivals: Sequence[StoredVariant]
    values: Mapping[str, Value]
    random: bool  # whether its tensors are only descriptions
    expected: Mapping[str, Tensor] | None = None


def takes(variant: StoredVariant, values: Mapping[str, Value], context: Context) -> bool:
    """Whether it accepts the call, and has something to launch for it."""
    try:
        with context.made_current():
            return bool(evaluate(variant, values, context, context.encode))
    except Refusal:
        return False


class _Trial:
    def __init__(self, gpu: GpuResources, case: Case, pdl: bool) -> None:
        self._gpu, self._case, self._pdl = gpu, case, pdl
        kinds = case.rivals[0].family.leaf_kinds
        values = make_random(gpu, case.values, kinds) if case.random else case.values
        gpu.synchronize()
        self._workspace = Workspace(gpu, values, kinds, alias=not case.random)
        self._compared = {
            leaf: value
            for leaf, value in self._workspace.calls[0].items()
            if isinstance(value, Tensor)
            and (leaf in case.expected if case.expected else kinds[leaf] != "input")
        }
        self._slowest = 1.0

    def _launch(self, variant: StoredVariant, times: int) -> None:
        context, calls = self._gpu.context, self._workspace.calls[:times]
        plans = [evaluate(variant, call, context, context.encode) for call in calls]
        for index in range(times):
            context.launch(variant, plans[index % len(plans)], int(self._gpu.stream), self._pdl)

    def _read(self, tensors: Mapping[str, Tensor]) -> Outputs:
        outputs = {}
        for leaf, tensor in tensors.items():
            span = self._gpu.download(tensor.address, span_bytes(tensor))
            order = memory_order(self._compared[leaf])
            outputs[leaf] = Elements(tensor.dtype, gather(tensor, span, order))
        return outputs

    def compare(self, tolerance: Tolerance, suspects: Collection[StoredVariant]) -> Verdict:
        gpu, expected = self._gpu, self._case.expected
        vote = Vote(tolerance, self._read(expected) if expected else None, suspects)
        failed = {}
        for variant in self._case.rivals:
            gpu.context.load(variant)
            self._workspace.reset()
            launch = functools.partial(self._launch, variant, 1)
            try:
                self._slowest = max(self._slowest, gpu.microseconds(launch, f"Running {variant}"))
            except DriverError as error:
                if error.sticky:
                    raise
                failed[variant] = str(error).rstrip(".")
            else:
                vote.add(variant, self._read(self._compared))
        if len(failed) == len(self._case.rivals):
            return Verdict([], failed, "")
        verdict = vote.verdict()
        return verdict._replace(rejected=failed | verdict.rejected)

    def time(self, variants: Sequence[StoredVariant]) -> dict[StoredVariant, float]:
        gpu, workspace = self._gpu, self._workspace
        most = len(workspace.calls) if workspace.consumes_inputs else MAX_COPIES
        times = max(min(int(_GRAPH_MICROSECONDS / self._slowest), most), 1)
        restore = functools.partial(workspace.restore, times)
        prepare = gpu.capture(restore) if workspace.consumes_inputs else lambda: None
        graphs = {v: gpu.capture(functools.partial(self._launch, v, times)) for v in variants}
        samples: dict[StoredVariant, list[float]] = {variant: [] for variant in variants}
        for _ in range(_ROUNDS):  # Taking turns spreads a change of clocks over all of them.
            for variant, replay in graphs.items():
                # The untimed replay keeps the GPU busy while the timed one is being queued.
                prepare()
                replay()
                prepare()
                samples[variant].append(gpu.microseconds(replay, f"Timing {variant}") / times)
        return {variant: statistics.median(found) for variant, found in samples.items()}


def run_trial(
    case: Case,
    tolerance: Tolerance,
    pdl: bool,
    suspects: Collection[StoredVariant],
    judged: Callable[[Verdict], None],
) -> tuple[Verdict, dict[StoredVariant, float]]:
    """`judged` hears the verdict before the timing, which may fail."""
    with open_resources(case.context) as gpu:
        trial = _Trial(gpu, case, pdl)
        verdict = trial.compare(tolerance, suspects)
        judged(verdict)
        return verdict, trial.time(verdict.accepted) if verdict.accepted else {}
