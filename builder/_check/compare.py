"""The build-time check: on each sample, the plan must do just what the host function does."""

import contextlib
import itertools
import math
from collections.abc import Sequence

from runtime._errors import Refusal
from runtime._formats.interpreter import Launch, LimitExceeded, run
from runtime._formats.operations import DIVISION_FAULT, unsigned
from runtime._formats.plan import AnyMap, Coverage, Function, Program
from runtime._formats.signature import Signature

from .._errors import VariantError
from .._lift.flow import OVERFLOW, TMA
from .._lift.host import HostFunction
from .descriptors import check_fixed_strides
from .oracle import STREAM, Oracle, Trace, fingerprint
from .samples import Sampler

SAMPLES = 32  # always compared
MAX_TRIES = 320  # in search of branches that those missed
_STEP_LIMITS = (1 << 11, 1 << 18)


class PlanMismatch(VariantError):
    def __init__(self, difference: str, variables: dict[str, int]) -> None:
        super().__init__(
            f"the launch plan disagrees with the compiler's host function: {difference} "
            f"(with {variables}). This is a fault in Cubinet: please report it, with the kernel."
        )


def _difference(planned: list[Launch], actual: list[Launch]) -> str:
    if len(planned) != len(actual):
        return f"it makes {len(planned)} launches, not {len(actual)}"
    for number, (ours, theirs) in enumerate(zip(planned, actual, strict=True)):
        for part in ("function", "grid", "block", "shared_bytes", "attributes"):
            if getattr(ours, part) != getattr(theirs, part):
                return (
                    f"launch {number} has {part} {getattr(ours, part)}, not {getattr(theirs, part)}"
                )
        for index, (a, b) in enumerate(zip(ours.params, theirs.params, strict=True)):
            if a != b:
                return f"launch {number} has parameter {index} {a.hex():.300}, not {b.hex():.300}"
    return ""


def _judge(outcome: list[Launch] | Refusal, trace: Trace) -> str:
    if isinstance(outcome, Refusal):
        agreed = trace.division_fault if str(outcome) == DIVISION_FAULT else trace.aborted
        return "" if agreed else f"it refuses the call ({outcome})"
    if trace.aborted:
        return "" if trace.division_fault else "it launches where the host function aborts"
    if not trace.streams <= {0, STREAM}:
        return "it ignores a launch's own stream"
    return _difference(outcome, trace.launches)


def _letting_sizes_wrap(program: Program) -> Program:
    """The host function goes on past an overflow, so the samples that have one are compared too."""
    code = (
        ("jump", "", position + 1)
        if instruction[0] == "require" and program.messages[instruction[3]].subject == OVERFLOW
        else instruction
        for position, instruction in enumerate(program.code)
    )
    return program._replace(code=tuple(code))


class _Check:
    def __init__(
        self,
        host: HostFunction,
        signature: Signature,
        program: Program,
        functions: Sequence[Function],
    ) -> None:
        self.host, self.signature, self.functions = host, signature, functions
        self.program = _letting_sizes_wrap(program)
        self.oracle = Oracle(host, functions)
        self.reached: set[tuple[int, bool]] = set()
        self.compared = self.launching = 0

    def sample(self, words: list[int], step_limit: int, always: bool = False) -> None:
        """Unless `always`, it skips the comparison once it would show nothing new."""
        branches: set[tuple[int, bool]] = set()
        encoded: list[AnyMap] = []

        def encode(tensor_map: AnyMap) -> Sequence[int]:
            encoded.append(tensor_map)
            return fingerprint(tensor_map)

        outcome: list[Launch] | Refusal
        try:
            outcome = run(
                self.program,
                list(words),
                self.functions,
                encode,
                step_limit=step_limit,
                on_branch=lambda position, taken: branches.add((position, taken)),
            )
        except Refusal as refusal:
            # The host function would run on for ever, or make a wrong launch.
            if isinstance(refusal, LimitExceeded) or refusal.subject == TMA:
                return
            outcome = refusal
        if not always and self.compared >= SAMPLES and self.launching and branches <= self.reached:
            return
        variables = dict(zip(self.signature.variables, words, strict=True))
        inputs = [
            math.prod(variables[f] if isinstance(f, str) else f for f in factors or (STREAM,))
            for factors in self.host.inputs
        ]
        if difference := _judge(outcome, self.oracle.run([unsigned(n, 64) for n in inputs])):
            raise PlanMismatch(difference, variables)
        if not isinstance(outcome, Refusal):
            check_fixed_strides(self.signature, variables, outcome, encoded)
            self.launching += bool(outcome)
        self.reached |= branches
        self.compared += 1


def check_plan(
    host: HostFunction,
    signature: Signature,
    program: Program,
    functions: Sequence[Function],
) -> Coverage:
    branches = 2 * sum(instruction[0] == "branch" for instruction in program.code)
    check = _Check(host, signature, program, functions)
    with contextlib.closing(check.oracle):
        for step_limit, tries in zip(_STEP_LIMITS, (MAX_TRIES, 8), strict=True):
            for words in itertools.islice(Sampler(signature, host), tries):
                check.sample(words, step_limit)
                if check.compared >= SAMPLES and check.launching and len(check.reached) == branches:
                    break
            if check.launching:
                for words in Sampler(signature, host).at_thresholds():
                    check.sample(words, _STEP_LIMITS[0], always=True)
                return Coverage(check.compared, branches, len(check.reached))
    raise VariantError(
        f"the plan cannot be checked: none of {MAX_TRIES} sample calls reaches a launch. State "
        "what the host function expects with `min`, `max` and `multiple_of`."
    )
