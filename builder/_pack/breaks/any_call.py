"""All the calls in one signature's form at once, and what any variant requires of them.

The conditions follow `runtime/_dispatch/checks.py`.
"""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from runtime._formats.device import Device, device_fact
from runtime._formats.dtypes import DTYPES
from runtime._formats.family import StoredVariant
from runtime._formats.operations import float_to_bits
from runtime._formats.signature import (
    MAX_NARROW_SPAN,
    MAX_SPAN,
    Dim,
    ScalarRule,
    Signature,
    TensorRule,
)

from . import floats, terms
from .programs import program_conditions, unsigned
from .terms import FALSE, ONE, ZERO, Term, at_most, constant, either, equal, negation, within

# No GPU is near these, and past them a kernel's arithmetic fails in ways that concern no one.
MAX_SM_COUNT = 4096
MAX_WRITTEN_ELEMENTS = 1 << 40
Point = Mapping[str, int]  # a value for each variable


class View(NamedTuple):
    rule: TensorRule
    shape: list[Term]
    strides: list[Term]

    @property
    def empty(self) -> Term:
        return negation(terms.every(at_most(ONE, extent) for extent in self.shape))

    def ignores(self, axis: int) -> Term:
        return either(at_most(self.shape[axis], ONE), self.empty)

    def reach(self, axis: int) -> Term:
        last = terms.subtract(self.shape[axis], ONE)
        return terms.multiply(terms.magnitude(self.strides[axis]), last)

    def spans_at_most(self, limit: int, axes: Sequence[int]) -> Term:
        span = functools.reduce(terms.add, map(self.reach, axes), ONE)
        if self.rule.strides is None and len(axes) == len(self.shape):
            span = terms.product(self.shape)
        return either(self.empty, at_most(span, constant(limit)))

    def keeps_apart(self, axis: int) -> Term:
        """Whether this axis steps past all that the axes with smaller strides reach."""
        steps, reach = list(map(terms.magnitude, self.strides)), ONE
        for other, step in enumerate(steps):
            if other != axis:
                smaller = at_most(step, steps[axis])
                reach = terms.add(reach, terms.choice(smaller, self.reach(other), ZERO))
        return either(self.ignores(axis), at_most(reach, steps[axis]))


def _compact(shape: Sequence[Term]) -> list[Term]:
    return [terms.product(shape[axis + 1 :]) for axis in range(len(shape))]


def _narrow_axes(rule: TensorRule, signature: Signature) -> list[int]:
    wide = {dim.name for dim in signature.dims if dim.bits == 64 and rule.large}
    return [n for n, step in enumerate(rule.strides or [1] * len(rule.shape)) if step not in wide]


def _ignored_stride(dim: Dim, inner: Term) -> Term:
    least = -(-max(dim.min, 1) // dim.multiple_of) * dim.multiple_of
    step = constant(dim.multiple_of)
    stride = terms.multiply(terms.divide(terms.add(inner, constant(step.low - 1)), step), step)
    return terms.choice(within(stride, least, dim.max), stride, constant(least))


def _integer_range(rule: ScalarRule) -> tuple[int, int]:
    """The integers that a scalar of any dtype takes."""
    dtype = DTYPES[rule.dtype]
    low, high = dtype.integer_range
    if dtype.is_float:
        low, high = -(most := int(floats.greatest_finite(rule.dtype))), most
    low = low if rule.min is None else math.ceil(min(max(rule.min, low), high + 1))
    return low, high if rule.max is None else math.floor(max(min(rule.max, high), low - 1))


def _takes_float(rule: ScalarRule, rank: Term) -> Term:
    if not DTYPES[rule.dtype].is_float:
        return FALSE
    low = floats.LOWEST if rule.min is None else floats.rank_of(rule.min)
    high = floats.NAN - (rule.min is not None) if rule.max is None else floats.rank_of(rule.max)
    most = floats.greatest_finite(rule.dtype)
    finite = within(rank, floats.rank_of(-most), floats.rank_of(most))
    special = negation(within(rank, floats.LOWEST + 1, floats.NAN - 2))
    return terms.both(within(rank, low, high), either(finite, special))


class AnyCall:
    """Its extents, strides, addresses and scalars are terms, and so are the GPU's facts."""

    def __init__(self, signature: Signature, device: Device) -> None:
        self._signature, self._device = signature, device
        self._scalars = {rule.name: rule for rule in signature.scalars}
        self._pointers = {rule.name: rule.dtype for rule in signature.pointers}
        self.parts: dict[str, Term] = {}  # each variable, with its whole range
        dims = {d.name: self._part(f"dims.{d.name}", *d[2:]) for d in signature.dims}
        self.views: dict[str, View] = {}
        for rule in signature.tensors:
            shape, strides = (
                [dims[n] if isinstance(n, str) else constant(n) for n in given]
                for given in (rule.shape, rule.strides or ())
            )
            self.views[rule.name] = View(rule, shape, strides or _compact(shape))
        for memory in signature.tensors + signature.pointers:
            self._part(f"{memory.name}.address", int(not memory.nullable), 1 << 62, memory.align)
        for name, scalar in self._scalars.items():
            self._part(f"{name}.given", int(scalar.default is None), 1)
            if DTYPES[scalar.dtype].is_float:
                self._part(f"{name}.value", floats.LOWEST, floats.NAN)
            else:
                self._part(f"{name}.value", *_integer_range(scalar), scalar.multiple_of)

    def _part(self, name: str, low: int, high: int, multiple: int = 1) -> Term:
        return self.parts.setdefault(name, terms.variable(name, low, high, multiple))

    def _fact(self, name: str, size: int = 0) -> Term:
        if name.startswith("shared_bytes"):
            return constant(device_fact(self._device, name))
        if size > self._device.max_cluster:
            return ZERO
        most = (1 << 31) - 1 if name == "l2_bytes" else MAX_SM_COUNT // (size or 1)
        return self._part(f"device.{name}({size})", 1, most)

    def givens(self) -> Iterator[Term]:
        """What holds of every call that launches, whichever variant takes it."""
        written = [view for view in self.views.values() if view.rule.written]
        if written:
            yield negation(terms.every(view.empty for view in written))
        yield from (within(terms.product(v.shape), 0, MAX_WRITTEN_ELEMENTS) for v in written)
        for view in self.views.values():
            most = min(MAX_SPAN, ((1 << 66) - 1) // DTYPES[view.rule.dtype].bits)
            yield view.spans_at_most(most, range(len(view.shape)))
            yield view.spans_at_most(MAX_NARROW_SPAN, _narrow_axes(view.rule, self._signature))

    def _has_form(self, signature: Signature) -> bool:
        def form(each: Signature) -> object:
            tensors = {rule.name: (rule.dtype, len(rule.shape)) for rule in each.tensors}
            return tensors, {rule.name: rule.dtype for rule in each.pointers}

        return form(signature) == form(self._signature)

    def conditions(self, variant: StoredVariant) -> list[Term]:
        """The variant takes the call where all of these hold."""
        signature = variant.plan.signature
        if not self._has_form(signature):
            return [FALSE]
        needs = [equal(self._fact(k), constant(n)) for k, n in variant.entry.assumes.items()]
        taken = {rule.name for rule in signature.scalars}
        needs += [negation(self.parts[f"{n}.given"]) for n in self._scalars if n not in taken]
        registers = []
        for rule in signature.tensors + signature.pointers:
            registers.append(address := self.parts[f"{rule.name}.address"])
            empty = self.views[rule.name].empty if rule.name in self.views else FALSE
            least = int(not rule.nullable)
            needs.append(either(empty, within(address, least, address.high, rule.align)))
        for scalar in signature.scalars:
            registers += self._scalar(scalar, needs)
        sizes = self._dims(signature, needs)
        if FALSE in needs:
            return [FALSE]
        registers += [unsigned(sizes[dim.name], 64) for dim in signature.dims]
        registers += [self._fact(*fact) for fact in signature.facts]
        registers += [ZERO] * len(signature.computed)
        return [*needs, *program_conditions(variant.plan, registers, self._device)]

    def _scalar(self, rule: ScalarRule, needs: list[Term]) -> list[Term]:
        dtype, own = DTYPES[rule.dtype], self._scalars.get(rule.name)
        given, value = (self.parts.get(f"{rule.name}.{part}", ZERO) for part in ("given", "value"))
        is_rank = own is not None and DTYPES[own.dtype].is_float
        if is_rank:
            valid = _takes_float(rule, value)
        else:
            valid = within(value, *_integer_range(rule), rule.multiple_of)
        needs.append(terms.choice(given, valid, constant(int(rule.default is not None))))
        if dtype.is_float:
            value = floats.rounding(rule.dtype, is_rank)(value)
            default = float_to_bits(rule.dtype, rule.default or 0.0)
        else:
            default = int(rule.default or 0)
        return [unsigned(terms.choice(given, value, constant(default)), dtype.bits), given]

    def _dims(self, signature: Signature, needs: list[Term]) -> dict[str, Term]:
        dims = {dim.name: dim for dim in signature.dims}
        sizes: dict[str, Term] = {}
        strides: dict[str | int, list[tuple[View, int]]] = {}
        for rule in signature.tensors:
            view = self.views[rule.name]
            for size, extent in zip(rule.shape, view.shape, strict=True):
                wanted = sizes.setdefault(size, extent) if isinstance(size, str) else constant(size)
                needs.append(equal(extent, wanted))
            for axis, compact in enumerate(_compact(view.shape)):
                if rule.strides is None:
                    needs.append(either(view.ignores(axis), equal(view.strides[axis], compact)))
                else:
                    strides.setdefault(rule.strides[axis], []).append((view, axis))
                if rule.written and view.rule.strides is not None:
                    needs.append(view.keeps_apart(axis))
            narrow = _narrow_axes(rule, signature)
            if not set(narrow) <= set(_narrow_axes(view.rule, self._signature)):
                needs.append(view.spans_at_most(MAX_NARROW_SPAN, narrow))
        needs += [within(size, *dims[name][2:]) for name, size in sizes.items()]
        for step, places in strides.items():
            if isinstance(step, str) and step not in sizes:
                view, axis = places[0]
                sizes[step] = _ignored_stride(dims[step], _compact(view.shape)[axis])
                for view, axis in reversed(places):
                    stride, ignored = view.strides[axis], view.ignores(axis)
                    sizes[step] = terms.choice(ignored, sizes[step], stride)
                    needs.append(either(ignored, within(stride, *dims[step][2:])))
                if len({view.strides[axis] for view, axis in places}) == 1:
                    continue
            wanted = sizes[step] if isinstance(step, str) else constant(step)
            needs += [either(v.ignores(n), equal(v.strides[n], wanted)) for v, n in places]
        return sizes

    def same_view(self, first: str, second: str) -> list[Term]:
        a, b = self.views[first], self.views[second]
        if len({(DTYPES[view.rule.dtype].bits, len(view.shape)) for view in (a, b)}) > 1:
            return [FALSE]
        steps = map(either, map(a.ignores, range(len(a.shape))), map(equal, a.strides, b.strides))
        return [negation(a.empty), *map(equal, a.shape, b.shape), *steps]

    def leaves_at(self, point: Point) -> dict[str, Any]:
        """One of the calls, with each leaf as a file of calls has it."""
        done = {self.parts[name]: constant(value) for name, value in point.items()}

        def values(sizes: Sequence[Term]) -> list[int]:
            return [terms.rewritten(size, lambda _: None, done).low for size in sizes]

        leaves: dict[str, Any] = {n: {"dtype": d, "shape": [1]} for n, d in self._pointers.items()}
        for name, (rule, shape, strides) in self.views.items():
            leaves[name] = {"dtype": rule.dtype, "shape": values(shape), "strides": values(strides)}
        for name, leaf in leaves.items():
            leaf["align"] = point[f"{name}.address"] & -point[f"{name}.address"]
        for name, scalar in self._scalars.items():
            if point[f"{name}.given"]:
                value = point[f"{name}.value"]
                leaves[name] = floats.float_at(value) if DTYPES[scalar.dtype].is_float else value
        return leaves
