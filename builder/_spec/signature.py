"""Evaluates `args` and `when` for one variant: its signature, its guard and its bindings."""

import functools
import math
from typing import Any

from runtime._formats.dtypes import DTYPES, SCALAR_DTYPES, DType
from runtime._formats.index import TENSOR_KINDS
from runtime._formats.operations import bits_to_float, float_to_bits
from runtime._formats.signature import (
    MAX_DIMS,
    MAX_LEAVES,
    MAX_NARROW_SPAN,
    MAX_RANK,
    ComputedScalar,
    Dim,
    Fact,
    PointerRule,
    ScalarRule,
    Signature,
    TensorRule,
    Term,
)

from . import bounds
from .dims import Dims
from .formulas import Formula
from .jobs import Binding, Computed, Requirement
from .layouts import layout_problem
from .model import GROUP_KINDS, ArgSpec
from .operators import active_clusters, arithmetic, both, choose, compare, either
from .ranges import may_hold
from .scope import VariantScope, number_kind
from .values import (
    ACTIVE_CLUSTERS,
    FREE,
    Late,
    Reference,
    is_dim,
    shown,
    variable,
    variables_in,
    whole,
)

_FLOAT_ALIGNMENT = 16


def read_shape(formula: Formula, scope: VariantScope, what: str = "extent") -> tuple[Any, ...]:
    value = formula(scope)
    terms = value if type(value) is tuple else (value,)
    if float in map(type, terms):
        terms = tuple(map(whole, terms))
    if len(terms) > MAX_RANK:
        raise formula.error(f"expected at most {MAX_RANK} axes, got {len(terms)}", scope)
    low = 1 if what == "extent" else 0
    for term in terms:
        if isinstance(term, Late):
            valid = term.kind is int
        else:
            valid = term is FREE or (type(term) is int and low <= term <= MAX_NARROW_SPAN)
        if not valid:
            expected = f"each {what} to be a dim or an integer from {low} to {MAX_NARROW_SPAN}"
            raise formula.error(f"expected {expected}, got {shown(term)}", scope)
    return terms


def cluster_requirement(size: int, assumed: int, remedy: str) -> Requirement:
    actual = active_clusters(size)
    built_for = f"it was built for a device with active_clusters({size}) = {assumed}"
    text = f"{built_for}, and this one has {{}}. {remedy}"
    return Requirement(compare("==", actual, assumed), "device", text, (actual,))


class SignatureBuilder:
    def __init__(self, scope: VariantScope) -> None:
        self._scope = scope
        self._dims = Dims(scope)
        self._tensors: list[tuple[TensorRule, ArgSpec]] = []
        self._pointers: list[PointerRule] = []
        self._scalars: list[ScalarRule] = []
        self._steps: list[tuple[Requirement | Computed, Formula]] = []

    def bind(self, arg: ArgSpec) -> Binding:
        scope, keys = self._scope, arg.keys
        if arg.kind == "none" or ("if" in keys and not keys["if"].holds(scope)):
            return Binding(arg.param, "const")
        if arg.kind == "const":
            return Binding(arg.param, "const", value=keys["const"].fixed(scope))
        if arg.kind == "stream":
            return Binding(arg.param, "stream", arg.name)
        if arg.kind in GROUP_KINDS:
            members = tuple(self.bind(member) for member in arg.members)
            return Binding(arg.param, arg.kind, value=arg.maker, members=members)
        if "count" not in keys:
            return self._leaf(arg, arg.name)
        count = keys["count"].integer(scope, 0, MAX_LEAVES)
        items = tuple(self._leaf(arg, f"{arg.name}[{index}]") for index in range(count))
        return Binding(arg.param, "repeated", members=items)

    def _leaf(self, arg: ArgSpec, name: str) -> Binding:
        if arg.kind == "scalar":
            return self._scalar(arg, name)
        dtype = arg.keys[arg.kind].dtype(self._scope)
        traced_as = self._traced_as(arg)
        if arg.kind in TENSOR_KINDS:
            self._tensors.append((self._tensor(arg, name, dtype), arg))
            return Binding(arg.param, "tensor", name, traced_as=traced_as)
        is_generic, is_nullable = (
            key in arg.keys and arg.keys[key].holds(self._scope) for key in ("generic", "nullable")
        )
        self._pointers.append(PointerRule(name, dtype.name, self._align(arg, dtype), is_nullable))
        space = "generic" if is_generic else "gmem"
        return Binding(arg.param, "pointer", name, space, traced_as=traced_as)

    def _traced_as(self, arg: ArgSpec) -> Reference | None:
        value = arg.keys["traced_as"].fixed(self._scope) if "traced_as" in arg.keys else None
        if not isinstance(value, Reference | None):
            expected = "one of the DSL's number types, as in {import: cutlass:TFloat32}"
            problem = f"expected {expected}, got {shown(value)}"
            raise arg.keys["traced_as"].error(problem, self._scope)
        return value

    def _align(self, arg: ArgSpec, dtype: DType) -> int:
        size = max(dtype.bits // 8, 1)
        if "align" not in arg.keys:
            return _FLOAT_ALIGNMENT if dtype.is_float else size
        return arg.keys["align"].integer_that(
            self._scope,
            f"a power of two from {size} to 4096 bytes",
            lambda v: size <= v <= 4096 and v.bit_count() == 1,
        )

    def _tensor(self, arg: ArgSpec, name: str, dtype: DType) -> TensorRule:
        scope, keys = self._scope, arg.keys
        shape = tuple(
            self._term(extent, f"{name}.shape[{axis}]", keys["shape"])
            for axis, extent in enumerate(read_shape(keys["shape"], scope))
        )
        strides, align = None, self._align(arg, dtype)
        if "strides" in keys and keys["strides"](scope) is not None:
            given = read_shape(keys["strides"], scope, "stride")
            if len(given) != len(shape):
                problem = f"expected {len(shape)} strides, one for each axis, got {len(given)}"
                raise keys["strides"].error(problem, scope)
            strides = tuple(
                self._term(
                    stride, f"{name}.strides[{axis}]", keys["strides"], (dtype, align), shape[axis]
                )
                for axis, stride in enumerate(given)
            )
        large = "large" in keys and keys["large"].holds(scope)
        return TensorRule(name, dtype.name, arg.kind != "input", align, large, shape, strides)

    def _term(
        self,
        value: Any,
        where: str,
        source: Formula,
        layout: tuple[DType, int] | None = None,
        extent: Term | None = None,
    ) -> Term:
        """An extent; or, given its tensor's dtype and alignment and its axis's extent, a stride."""
        if type(value) is int:
            return value
        name, formula = (
            (value.operands[0], None)
            if is_dim(value)
            else (where, None if value is FREE else value)
        )
        if layout is None:
            self._dims.use_as_extent(name, formula)
        else:
            self._dims.use_as_stride(name, *layout, formula)
        if formula is not None:
            holds = compare("==", variable(name), formula)
            if extent is not None:
                size = variable(extent) if isinstance(extent, str) else extent
                holds = either(compare("<=", size, 1), holds)
            text = (
                f"{where}: expected {{}}, which the spec derives from the other arguments, got {{}}"
            )
            self._require(holds, where, text, source, formula, variable(name))
        return str(name)

    def _require(self, holds: Any, subject: str, text: str, source: Formula, *values: Any) -> None:
        if holds is not True:
            self._steps.append((Requirement(holds, subject, text, values), source))

    def _number(self, arg: ArgSpec, key: str, dtype: DType) -> Any:
        if key not in arg.keys:
            return None
        low, high = (-math.inf, math.inf) if dtype.is_float else dtype.integer_range

        def fits(value: Any) -> bool:
            if isinstance(value, Late):
                return dtype.is_float or value.kind is not float
            if dtype.is_float and type(value) in (int, float):
                rounded = bits_to_float(dtype.name, float_to_bits(dtype.name, float(value)))
                return math.isinf(rounded) == math.isinf(value)
            return type(whole(value)) in (int, bool) and bool(low <= value <= high)

        value = arg.keys[key].expect(self._scope, f"a value that {dtype.name} can hold", fits)
        return value if isinstance(value, Late) else float(value) if dtype.is_float else int(value)

    def _scalar(self, arg: ArgSpec, name: str) -> Binding:
        scope, keys = self._scope, arg.keys
        dtype = keys["scalar"].dtype(scope, SCALAR_DTYPES)
        default, low, high, value = (
            self._number(arg, key, dtype) for key in ("default", "min", "max", "value")
        )
        multiple = keys["multiple_of"].integer(scope, 1, 1 << 62) if "multiple_of" in keys else 1
        if multiple > 1 and dtype.is_float:
            raise keys["multiple_of"].error("expected an integer scalar", scope)
        computed = value is not None or isinstance(default, Late)
        if value is None:
            value = variable(f"{name}.value", number_kind(dtype))
            fixed = [None if isinstance(n, Late) else n for n in (low, high)]
            stored = (0.0 if dtype.is_float else 0) if isinstance(default, Late) else default
            self._scalars.append(ScalarRule(name, dtype.name, stored, fixed[0], fixed[1], multiple))
            self._check_limits(arg, self._scalars[-1], None if computed else default)
            if name in scope.spec.dims:
                text = f"{name}: expected {{}}, the size of the dim {name}, got {{}}"
                same = compare("==", value, variable(name))
                self._require(same, name, text, keys["scalar"], variable(name), value)
            if computed:
                value = choose(variable(f"{name}.given", bool), value, default)
        for key, limit, holds in (("min", low, ">="), ("max", high, "<=")):
            if isinstance(limit, Late) or (computed and limit is not None):
                text = (
                    f"{name}: expected {'at least' if key == 'min' else 'at most'} {keys[key].text}"
                )
                numbers = () if dtype.is_float else (limit, value)
                text += " ({}), got {}" if numbers else ""
                self._require(compare(holds, value, limit), name, text, keys[key], *numbers)
        if not computed:
            return Binding(arg.param, "scalar", f"{name}.value", dtype.name)
        if multiple > 1:
            divides = compare("==", arithmetic("%", value, multiple), 0)
            text = f"{name}: expected a multiple of {multiple}, got {{}}"
            self._require(divides, name, text, keys["multiple_of"], value)
        self._steps.append(
            (Computed(name, dtype.name, value), keys.get("value") or keys["default"])
        )
        return Binding(arg.param, "scalar", f"{name}.computed", dtype.name)

    def _check_limits(self, arg: ArgSpec, rule: ScalarRule, default: Any) -> None:
        low = -math.inf if rule.min is None else rule.min
        high = math.inf if rule.max is None else rule.max
        if not low <= high:
            raise arg.location.error(f"expected min <= max, got {low} and {high}.")
        if rule.multiple_of > 1:
            bottom, top = DTYPES[rule.dtype].integer_range
            low, high = max(low, bottom), min(high, top)
            if high // rule.multiple_of * rule.multiple_of < low:
                raise arg.location.error(
                    f"no multiple of {rule.multiple_of} lies from {low} to {high}."
                )
        if default is not None and (
            default < low or default > high or (rule.multiple_of > 1 and default % rule.multiple_of)
        ):
            problem = f"expected a default within min, max and multiple_of, got {default}"
            raise arg.keys["default"].error(problem, self._scope)

    def finish(self) -> tuple[Signature, tuple[Requirement | Computed, ...], bool]:
        """The signature, the guard, and whether `when` could hold for any call."""
        scope, spec = self._scope, self._scope.spec
        conditions = [formula.condition(scope) for formula in spec.when]
        arguments, self._steps = self._steps, []
        for size, assumed in scope[ACTIVE_CLUSTERS].items():
            step = cluster_requirement(size, assumed, "Change `device` in its spec and build again")
            self._steps.append((step, spec.device[ACTIVE_CLUSTERS]))
        for formula, condition in zip(spec.when, conditions, strict=True):
            names = [n for n in variables_in(condition) if n in spec.dims][:8]
            found = ", ".join(f"{name} = {{}}" for name in names)
            text = f"expected `when: {formula.text}` to hold" + (f", got {found}" if found else "")
            self._require(condition, "when", text, formula, *map(variable, names))
        # Checks come before computed values, so that `when` can shield a division in one.
        steps = sorted(self._steps + arguments, key=lambda step: isinstance(step[0], Computed))
        dims = self._dims.finish()
        if len(dims) > MAX_DIMS:
            raise spec.location.error(f"expected at most {MAX_DIMS} dims and free strides.")
        for rule, arg in self._tensors:
            self._check_span(rule, arg, dims)
        signature = Signature(
            tuple(rule for rule, _ in self._tensors),
            tuple(self._pointers),
            tuple(self._scalars),
            tuple(dims.values()),
            self._facts(steps),
            tuple(ComputedScalar(s.name, s.dtype) for s, _ in steps if isinstance(s, Computed)),
            " and ".join(f"({f.text})" if len(spec.when) > 1 else f.text for f in spec.when),
        )
        condition = functools.reduce(both, conditions, True)
        narrowed = bounds.narrow(signature, condition)
        if is_wanted := may_hold(condition, narrowed):
            self._check_satisfiable(narrowed, arguments)
        return narrowed, tuple(step for step, _ in steps), is_wanted

    def _check_satisfiable(
        self, signature: Signature, steps: list[tuple[Requirement | Computed, Formula]]
    ) -> None:
        dims = {dim.name: dim for dim in signature.dims}
        outputs = [rule for rule in signature.tensors if rule.written]
        for rule, arg in self._tensors:
            if problem := layout_problem(rule, dims, outputs == [rule]):
                raise arg.location.error(f"no call can fit: {problem}{self._scope.context}")
        for step, source in steps:
            if isinstance(step, Requirement) and not may_hold(step.condition, signature):
                problem = (
                    f"no call can fit: what this asks of {step.subject} is outside what `min`, "
                    "`max`, `multiple_of`, `align` and `when` allow. Loosen one of them"
                )
                raise source.error(problem, self._scope)

    def _facts(self, steps: list[tuple[Requirement | Computed, Formula]]) -> tuple[Fact, ...]:
        """The device facts that the guard reads. Every dim that it reads must have a value."""
        facts = {}
        for step, source in steps:
            parts = step.value if isinstance(step, Computed) else (step.condition, step.values)
            for name in variables_in(parts):
                if name.startswith("device."):
                    fact, _, size = name.removeprefix("device.").partition("(")
                    facts[name] = Fact(fact, int(size[:-1]))
                elif name in self._scope.spec.dims and name not in self._dims:
                    problem = f"the dim {name} has no value: make it some tensor's extent or stride"
                    raise source.error(problem, self._scope)
        return tuple(facts.values())

    def _check_span(self, rule: TensorRule, arg: ArgSpec, dims: dict[str, Dim]) -> None:
        wide = [s for s in rule.strides or () if isinstance(s, str) and dims[s].bits == 64]
        if rule.large and not wide:
            raise arg.keys["large"].error(
                "expected a free 64-bit outer stride, as in `strides: [_, 1]`: the compiler "
                "multiplies by a fixed stride in 32 bits",
                self._scope,
            )
        if DTYPES[rule.dtype].bits < 8 and rule.strides is not None and 1 not in rule.strides:
            problem = f"expected a stride of 1 for packed {rule.dtype}"
            raise arg.keys["strides"].error(problem, self._scope)
