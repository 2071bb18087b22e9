"""Turns sizes, recorded calls and a user's own inputs into cases to measure."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

from .._arguments.binding import Call
from .._arguments.folding import fold
from .._arguments.frameworks import read_array
from .._arguments.tensor import Tensor
from .._cuda.contexts import Context, context_for
from .._dispatch.dispatcher import Dispatcher
from .._dispatch.gpu import runnable_targets, wrong_assumption
from .._dispatch.search import in_dispatch_order
from .._errors import CallError, Refusal, listed
from .._formats.family import Family, StoredVariant
from .agreement import Tolerance
from .sizes import calls_at, features_of, index_arguments
from .trial import Case
from .workspace import check_memory


class NeedsInputs(CallError):
    """The kernel must not run on made-up data."""


def identity(case: Case) -> str:
    """Equal for cases that would give the same entry in a table."""
    signature = case.rivals[0].plan.signature
    return f"{case.rivals[0].rival_key} {features_of(signature, case.values)}"


def has_rivals(kernel: Dispatcher) -> bool:
    seen = [(variant.rival_key, variant.target) for variant in kernel.variants()]
    return len(set(seen)) < len(seen)


def _groups(kernel: Dispatcher, context: Context) -> dict[str, list[StoredVariant]]:
    """Rivals that run here, in the order in which dispatch tries them."""
    targets = runnable_targets(kernel.family, context)
    groups: dict[str, dict[str, StoredVariant]] = {}
    for variant in in_dispatch_order(v for v in kernel.variants() if v.target in targets):
        if not wrong_assumption(variant, context.device):  # The same code gets one vote.
            groups.setdefault(variant.rival_key, {}).setdefault(variant.hash, variant)
    return {key: list(group.values()) for key, group in groups.items()}


def _refuse_indices(rivals: Sequence[StoredVariant]) -> None:
    if names := [name for v in rivals for name in index_arguments(v.plan.signature)]:
        raise NeedsInputs(
            f"{listed(dict.fromkeys(names))} may hold indices or lengths, so it is never tuned on "
            "random data. Supply inputs and tolerances: --inputs FILE.py:FUNCTION --rtol R --atol A"
        )


def from_sizes(
    kernel: Dispatcher, sizes: Mapping[str, Sequence[int]], context: Context
) -> list[Case]:
    cases = []
    for rivals in _groups(kernel, context).values():
        if len(rivals) > 1:
            _refuse_indices(rivals)
            # Rivals may differ in what they demand, so the one that fixes the least sets the form.
            loosest = min(rivals, key=lambda variant: variant.entry.fixed)
            calls = calls_at(loosest, sizes, context)
            cases += [Case(context, rivals, values, True) for values in calls]
    return cases


def _chosen(kernel: Dispatcher, call: Call, context: Context) -> StoredVariant:
    """A call that only rejected variants take is still measured, so that one can be cleared."""
    try:
        return kernel.decide(call, context).variant
    except CallError:
        return Dispatcher(kernel.family, kernel.selection, None).decide(call, context).variant


def _rivals_for(kernel: Dispatcher, call: Call, context: Context) -> list[StoredVariant]:
    chosen = _chosen(kernel, call, context)
    check_memory(kernel.family.name, call.values, kernel.family.leaf_kinds)
    return _groups(kernel, context)[chosen.rival_key]


def from_record(kernel: Dispatcher, args: Mapping[str, Any], context: Context) -> Case:
    call = kernel.read((), args)
    _refuse_indices([_chosen(kernel, call, context)])
    return Case(context, _rivals_for(kernel, call, context), call.values, True)


def _expected(call: Call, family: Family, given: Mapping[str, Any]) -> dict[str, Tensor]:
    kinds, interface = family.leaf_kinds, family.interface
    written = {x: v for x, v in call.given.items() if isinstance(v, Tensor) and kinds[x] != "input"}
    expected = {}
    for leaf, array in given.items():
        where = f"{call.kernel}: the expected {leaf}"
        if leaf not in written:
            raise CallError(f"{where}: expected a tensor that the call writes: {listed(written)}.")
        try:
            tensor = array if isinstance(array, Tensor) else read_array(array, call.exports)
        except Refusal as refusal:
            raise CallError(f"{where}: {str(refusal).rstrip('.')}.") from None
        wanted, found = (f"{t.dtype} {list(t.shape)}" for t in (written[leaf], tensor))
        if wanted != found:
            raise CallError(f"{where}: expected {wanted}, got {found}.")
        expected[leaf] = tensor
    folded = fold(interface, call.given | expected)
    for leaf in expected:
        if (ours := cast(Tensor, folded[leaf])).shape != cast(Tensor, call.values[leaf]).shape:
            raise CallError(f"{call.kernel}: the expected {leaf}: expected a contiguous tensor.")
        expected[leaf] = ours
    check_memory(call.kernel, expected, kinds)
    return expected


def from_inputs(kernel: Dispatcher, inputs: Iterable[Any], tolerance: Tolerance) -> Iterator[Case]:
    """Lazily, so that only one call's tensors need exist at a time."""
    for item in inputs:
        args, expected = item if isinstance(item, tuple) and len(item) == 2 else (item, {})
        if not (isinstance(args, Mapping) and isinstance(expected, Mapping)):
            raise CallError(
                f"{kernel.family.name}: expected each input to be a dict of arguments by name, "
                f"or a pair of that and a dict of expected outputs; got {type(item).__name__}."
            )
        call = kernel.read((), args)
        context = context_for(call)
        rivals = _rivals_for(kernel, call, context)
        if None in tolerance and (names := index_arguments(rivals[0].plan.signature)):
            raise CallError(
                f"{kernel.family.name}: {listed(names)} may hold indices or lengths, so there "
                "is no default tolerance. Give both rtol and atol; 0 and 0 demand equal outputs."
            )
        outputs = _expected(call, kernel.family, expected)
        yield Case(context, rivals, call.values, False, outputs or None)
