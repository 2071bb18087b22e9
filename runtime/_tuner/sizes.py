"""Makes up calls from sizes, and says which calls must not run on made-up data."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence

from .._arguments.call_file import SOME_ADDRESS
from .._arguments.tensor import Tensor, Value
from .._dispatch.evaluation import evaluate
from .._dispatch.gpu import Gpu
from .._errors import CallError, Refusal, listed
from .._formats.dtypes import DTYPES
from .._formats.family import StoredVariant
from .._formats.signature import Signature, TensorRule

_DERIVED = "which the spec derives"  # as stored plans word it, so the builder must keep to it
_DERIVED_VALUE = re.compile(rf"expected (\d+), {_DERIVED}")


def index_arguments(signature: Signature) -> list[str]:
    """Memory that may hold indices or lengths. Random ones would send a kernel out of bounds."""
    integers = [rule.name for rule in signature.tensors if not DTYPES[rule.dtype].is_float]
    return integers + [rule.name for rule in signature.pointers]


def size_names(signature: Signature) -> list[str]:
    extents = [term for rule in signature.tensors for term in rule.shape if isinstance(term, str)]
    integers = [rule.name for rule in signature.scalars if not DTYPES[rule.dtype].is_float]
    return list(dict.fromkeys(extents + integers))


def features_of(signature: Signature, values: Mapping[str, Value]) -> dict[str, int]:
    """A call's sizes as a table names them: each dim where it first appears, and each integer."""
    places: dict[str, tuple[str, int]] = {}
    for rule in signature.tensors:
        tensor = values[rule.name]
        if isinstance(tensor, Tensor) and len(tensor.shape) == len(rule.shape):
            for axis, term in enumerate(rule.shape):
                if isinstance(term, str):
                    places.setdefault(term, (f"{rule.name}.shape[{axis}]", tensor.shape[axis]))
    for scalar in signature.scalars:
        value = values[scalar.name]
        if isinstance(value, int) and not DTYPES[scalar.dtype].is_float and value < 1 << 63:
            places.setdefault(scalar.name, (f"{scalar.name}.value", value))
    return dict(places.values())


def _tensor(rule: TensorRule, signature: Signature, known: dict[str, int]) -> Tensor:
    """Free strides are the least that fit, last axis first. They are added to `known`."""
    shape = [known[term] if isinstance(term, str) else term for term in rule.shape]
    if rule.strides is None:
        return Tensor(SOME_ADDRESS, rule.dtype, shape)
    dims = {dim.name: dim for dim in signature.dims}
    strides = [known.get(term) if isinstance(term, str) else term for term in rule.strides]
    for axis, term in reversed(list(enumerate(rule.strides))):
        if isinstance(term, str) and strides[axis] is None:
            reach = 1 + sum((n - 1) * (step or 0) for n, step in zip(shape, strides, strict=True))
            step = dims[term].multiple_of
            strides[axis] = known.setdefault(term, -(-max(reach, dims[term].min) // step) * step)
    return Tensor(SOME_ADDRESS, rule.dtype, shape, [stride or 0 for stride in strides])


def _values(variant: StoredVariant, sizes: Mapping[str, int]) -> dict[str, Value]:
    signature, known = variant.plan.signature, dict(sizes)
    values: dict[str, Value] = dict.fromkeys(variant.family.leaf_kinds)
    values |= {rule.name: _tensor(rule, signature, known) for rule in signature.tensors}
    for rule in signature.scalars:
        if rule.name in sizes:
            values[rule.name] = sizes[rule.name]
        elif rule.default is None:
            low = -math.inf if rule.min is None else rule.min
            values[rule.name] = min(max(1.0, low), math.inf if rule.max is None else rule.max)
    return values


def _solve(variant: StoredVariant, sizes: dict[str, int], gpu: Gpu) -> dict[str, Value]:
    """Learns each extent that the spec derives from others by hearing the guard refuse a guess."""
    for _ in range(2 * len(variant.plan.signature.dims)):
        try:
            evaluate(variant, _values(variant, sizes), gpu)
            break
        except Refusal as refusal:
            if not (match := _DERIVED_VALUE.search(str(refusal))):
                break
            sizes[refusal.subject] = int(match[1])
    return _values(variant, sizes)


def calls_at(
    variant: StoredVariant, sizes: Mapping[str, Sequence[int]], gpu: Gpu
) -> Iterator[dict[str, Value]]:
    """A call in the variant's form for each combination of the sizes that it has."""
    signature = variant.plan.signature
    derived = {m.subject for m in variant.plan.guard.messages if _DERIVED in m.text}
    defaulted = {rule.name for rule in signature.scalars if rule.default is not None}
    names = [name for name in size_names(signature) if name not in derived]
    needed = {dim.name for dim in signature.dims} | set(names) - defaulted
    if missing := [name for name in names if name in needed and name not in sizes]:
        raise CallError(f"it needs a value for {listed(missing)}. Pass --size {missing[0]}=...")
    guesses = {
        dim.name: -(-max(dim.min, 1) // dim.multiple_of) * dim.multiple_of
        for dim in signature.dims
        if dim.name in derived and dim.name in size_names(signature)
    }
    given = [name for name in names if name in sizes]
    for point in itertools.product(*(sizes[name] for name in given)):
        yield _solve(variant, guesses | dict(zip(given, point, strict=True)), gpu)
