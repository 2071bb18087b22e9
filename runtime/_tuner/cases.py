"""Turns sizes, recorded calls and a user's own inputs into cases to measure."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from .._call import Call
from .._contexts import Context
from .._dispatch import wrong_assumption
from .._errors import CallError, Refusal, listed
from .._family import Variant
from .._frameworks import read_array
from .._kernel import Kernel
from .._loading import runnable_targets
from .._tensor import Tensor
from .agreement import Tolerance
from .sizes import calls_at, features_of, index_arguments
from .trial import Case
from .workspace import check_memory

Placed = tuple[Case, Context]


class NeedsInputs(CallError):
    """The kernel must not run on made-up data."""


def computation(variant: Variant) -> str:
    """Equal for variants of one kernel that differ only in `tune` axes and target."""
    axes, params = variant._family.interface.axes, variant._entry.params
    return ", ".join(f"{axis.name}={params[axis.name]}" for axis in axes if axis.role != "tune")


def identity(case: Case) -> str:
    """Equal for cases that would give the same entry in a table."""
    signature = case.rivals[0]._plan.signature
    return f"{computation(case.rivals[0])} {features_of(signature, case.values)}"


def has_rivals(kernel: Kernel) -> bool:
    seen = [(computation(variant), variant.target) for variant in kernel.variants]
    return len(set(seen)) < len(seen)


def _groups(kernel: Kernel, context: Context) -> dict[str, list[Variant]]:
    """Rivals that run here, in the order in which dispatch tries them."""
    targets = runnable_targets(kernel._family, context)
    variants = [v for v in kernel.variants if v._target in targets]
    variants.sort(key=lambda v: (v._entry.fixed, v._target.specificity, -v._entry.order))
    groups: dict[str, dict[str, Variant]] = {}
    for variant in reversed(variants):
        if not wrong_assumption(variant, context.device):  # The same code gets one vote.
            groups.setdefault(computation(variant), {}).setdefault(variant.hash, variant)
    return {key: list(group.values()) for key, group in groups.items()}


def _refuse_indices(rivals: Sequence[Variant]) -> None:
    if names := [name for v in rivals for name in index_arguments(v._plan.signature)]:
        raise NeedsInputs(
            f"{listed(dict.fromkeys(names))} may hold indices or lengths, so it is never tuned on "
            "random data. Supply inputs and tolerances: --inputs FILE.py:FUNCTION --rtol R --atol A"
        )


def from_sizes(
    kernel: Kernel, sizes: Mapping[str, Sequence[int]], context: Context
) -> list[Placed]:
    cases = []
    for rivals in _groups(kernel, context).values():
        if len(rivals) > 1:
            _refuse_indices(rivals)
            # Rivals may differ in what they demand, so the one that fixes the least sets the form.
            loosest = min(rivals, key=lambda variant: variant._entry.fixed)
            cases += [Case(rivals, values, True) for values in calls_at(loosest, sizes, context)]
    return [(case, context) for case in cases]


def _rivals_for(kernel: Kernel, call: Call, context: Context) -> list[Variant]:
    chosen = kernel._decide(call, context).variant
    check_memory(kernel.name, call.values, kernel._family.leaf_kinds)
    return _groups(kernel, context)[computation(chosen)]


def from_record(kernel: Kernel, args: Mapping[str, Any], context: Context) -> Placed:
    call = kernel._read((), args)
    _refuse_indices([kernel._decide(call, context).variant])
    return Case(_rivals_for(kernel, call, context), call.values, True), context


def _expected(call: Call, kinds: Mapping[str, str], given: Mapping[str, Any]) -> dict[str, Tensor]:
    written = {
        x: v for x, v in call.values.items() if isinstance(v, Tensor) and kinds[x] != "input"
    }
    expected = {}
    for leaf, array in given.items():
        where = f"{call.kernel}: the expected {leaf}"
        if leaf not in written:
            raise CallError(f"{where}: expected a tensor that the call writes: {listed(written)}.")
        try:
            tensor = array if isinstance(array, Tensor) else read_array(array, call._exports)[0]
        except Refusal as refusal:
            raise CallError(f"{where}: {str(refusal).rstrip('.')}.") from None
        wanted, found = (f"{t.dtype} {list(t.shape)}" for t in (written[leaf], tensor))
        if wanted != found:
            raise CallError(f"{where}: expected {wanted}, got {found}.")
        expected[leaf] = tensor
    check_memory(call.kernel, expected, kinds)
    return expected


def from_inputs(kernel: Kernel, inputs: Iterable[Any], tolerance: Tolerance) -> Iterator[Placed]:
    """Lazily, so that only one call's tensors need exist at a time."""
    for item in inputs:
        args, expected = item if isinstance(item, tuple) and len(item) == 2 else (item, {})
        if not (isinstance(args, Mapping) and isinstance(expected, Mapping)):
            raise CallError(
                f"{kernel.name}: expected each input to be a dict of arguments by name, or a pair "
                f"of that and a dict of expected outputs; got {type(item).__name__}."
            )
        call = kernel._read((), args)
        context = kernel._context(call)
        rivals = _rivals_for(kernel, call, context)
        if None in tolerance and (names := index_arguments(rivals[0]._plan.signature)):
            raise CallError(
                f"{kernel.name}: {listed(names)} may hold indices or lengths, so there is no "
                "default tolerance. Give both rtol and atol; 0 and 0 demand equal outputs."
            )
        outputs = _expected(call, kernel._family.leaf_kinds, expected)
        yield Case(rivals, call.values, False, outputs or None), context
