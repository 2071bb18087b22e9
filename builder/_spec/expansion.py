"""Expands a spec into its variants."""

import itertools
import math
import re
import shlex
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from runtime._formats.device import FACTS
from runtime._formats.index import Interface
from runtime._formats.signature import Signature
from runtime._formats.targets import Target

from .formulas import Formula
from .interface import axes_behind, make_interface
from .jobs import Binding, Computed, Job, Recipe, Requirement
from .model import Spec, walk_args
from .scope import MAX_FACT, VariantScope
from .signature import SignatureBuilder
from .values import ACTIVE_CLUSTERS, Invocation, as_stored

MAX_COMBINATIONS = 500_000  # before `where`
MAX_VARIANTS = 100_000
_OWN_OPTIONS = re.compile(r"--(gpu-arch|dump-dir|keep-\S+|enable-tvm-ffi|host-\S+)(=|$)")
_OWN_VARIABLES = (
    *("CUTE_DSL_ARCH", "CUTE_DSL_ENABLE_TVM_FFI", "CUDA_VISIBLE_DEVICES"),
    *("CUTE_EXPERIMENTAL_DSL_ARCH", "CUTE_EXPERIMENTAL_DSL_ENABLE_TVM_FFI"),
)


@dataclass(frozen=True)
class Expansion:
    spec: Spec
    interface: Interface
    jobs: list[Job]


def _setting(formula: Formula, scope: VariantScope) -> str:
    value = formula.expect(
        scope,
        "text, a number or a boolean",
        lambda v: isinstance(as_stored(v), (str, int, float)) and "\0" not in str(v),
    )
    return str(int(value) if type(value) is bool else as_stored(value))


def _options(spec: Spec, scope: VariantScope) -> tuple[str, ...]:
    options = []
    for formula in spec.options:
        try:
            words = shlex.split(_setting(formula, scope))
        except ValueError as error:
            raise formula.error(f"cannot split these options: {error}", scope) from None
        for word in filter(_OWN_OPTIONS.match, words):
            raise formula.error(f"the builder decides {word} itself. Remove it", scope)
        options += words
    return tuple(options)


def _environment(spec: Spec, scope: VariantScope) -> dict[str, str]:
    for name, formula in spec.env.items():
        if name in _OWN_VARIABLES:
            raise formula.error("the builder sets this variable itself. Remove it", scope)
        if name in ("PYTHONPATH", "PYTHONHOME"):
            problem = "the cache could not follow this. Set it in the shell, or use `import_roots`"
            raise formula.error(problem, scope)
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise formula.error("expected the name of an environment variable", scope)
    return {name: _setting(formula, scope) for name, formula in sorted(spec.env.items())}


def _pdl_waiver(spec: Spec, scope: VariantScope) -> bool | tuple[str, ...]:
    if spec.pdl_without_wait is None:
        return False

    def valid(value: Any) -> bool:
        names = value if type(value) is tuple else (value,)
        return type(value) is bool or all(type(name) is str and name for name in names)

    what = "true, false, or kernel function names such as [{text: copy_kernel}]"
    waiver: bool | str | tuple[str, ...] = spec.pdl_without_wait.expect(scope, what, valid)
    return (waiver,) if isinstance(waiver, str) else waiver


class _Call(NamedTuple):
    bindings: tuple[Binding, ...]
    signature: Signature
    guard: tuple[Requirement | Computed, ...]
    can_fit: bool  # False if `when` holds for no call


class _Calls:
    """Evaluates `args`, `dims` and `when` once for all variants that agree on the axes they use."""

    def __init__(self, spec: Spec) -> None:
        keys = [arg.keys for arg, _ in walk_args(spec.args)] + [d.keys for d in spec.dims.values()]
        keys.append({key: f for key, f in spec.device.items() if key == ACTIVE_CLUSTERS})
        self._axes = axes_behind(spec, [*spec.when, *(f for each in keys for f in each.values())])
        self._known: dict[tuple[Any, ...], _Call] = {}

    def of(self, scope: VariantScope) -> _Call:
        key = (scope["target"], *(scope.axes[axis] for axis in self._axes))
        if key not in self._known:
            builder = SignatureBuilder(scope)
            bindings = tuple(builder.bind(arg) for arg in scope.spec.args)
            self._known[key] = _Call(bindings, *builder.finish())
        return self._known[key]


def _job(spec: Spec, target: Target, scope: VariantScope, order: int, call: _Call) -> Job:
    bindings, signature, guard, _ = call
    init = None if spec.init is None else {k: f.fixed(scope) for k, f in spec.init.items()}
    return Job(
        kernel=spec.name,
        target=target,
        params={axis: as_stored(value) for axis, value in scope.axes.items()},
        order=order,
        spec_path=spec.location.path,
        folder=spec.folder,
        recipe=Recipe(spec.entry, init, bindings, signature, guard, _pdl_waiver(spec, scope)),
        options=_options(spec, scope),
        env=_environment(spec, scope),
        device={f: spec.device[f].integer(scope, 1, MAX_FACT) for f in spec.device if f in FACTS},
        inputs=spec.inputs,
        import_roots=spec.import_roots,
        active_clusters=scope[ACTIVE_CLUSTERS],
        captured=spec.captured,
    )


def _kept(spec: Spec) -> list[tuple[Target, VariantScope]]:
    combinations = math.prod(len(axis.values) for axis in spec.axes) * len(spec.targets)
    most = MAX_COMBINATIONS if spec.where else MAX_VARIANTS
    if combinations > most:
        raise spec.axes[0].location.error(
            f"expected at most {most} combinations of axes and targets, got {combinations}. "
            "Split the spec, or turn an axis into a dim."
        )
    names = [axis.name for axis in spec.axes]
    kept: list[tuple[Target, VariantScope]] = []
    last_to_refuse = 0
    for target in spec.targets:
        for values in itertools.product(*(axis.values for axis in spec.axes)):
            scope = VariantScope(spec, target, dict(zip(names, values, strict=True)))
            refusing = next((i for i, f in enumerate(spec.where) if not f.holds(scope)), None)
            if refusing is not None:
                last_to_refuse = max(last_to_refuse, refusing)
            elif len(kept) == MAX_VARIANTS:
                raise spec.where[0].location.error(
                    f"expected to keep at most {MAX_VARIANTS} variants."
                )
            else:
                kept.append((target, scope))
    if not kept:
        culprit = spec.where[last_to_refuse]
        raise culprit.location.error(
            f"no variant is left: `{culprit.text}` drops the last of the {combinations} "
            "combinations. Loosen it, or add axis values."
        )
    return kept


def _in_default_build(spec: Spec, jobs: list[Job], scopes: list[VariantScope]) -> list[Job]:
    usual = [
        job
        for job, scope in zip(jobs, scopes, strict=True)
        if all(condition.holds(scope) for condition in spec.default_build)
    ]
    if not usual:
        raise spec.default_build[0].location.error(
            f"expected it to hold for a variant, but it leaves out all {len(jobs)}. Loosen it."
        )
    return usual


def _passes(value: Any, text: str | None) -> bool:
    if isinstance(value, Binding):
        value = (value.value, value.members)
    elif isinstance(value, Invocation):
        value = (value.args, value.kwargs)
    if isinstance(value, (dict, tuple, list)):
        return any(_passes(x, text) for x in (value.values() if isinstance(value, dict) else value))
    return bool(value == text)


def _check_none_is_meant(spec: Spec, jobs: list[Job]) -> None:
    """Conditions take the text `none` for null. A kernel does not."""
    for axis in (axis for axis in spec.axes if axis.stray_none):
        for job in jobs:
            if job.params[axis.name] == axis.stray_none and _passes(
                (job.recipe.init, job.recipe.bindings), axis.stray_none
            ):
                raise axis.location.error(
                    f"{axis.stray_none} would reach the kernel as text. "
                    f'Write null for Python\'s None, or "{axis.stray_none}" in quotes for the text.'
                )


def _left_out(spec: Spec, jobs: list[Job], fits: list[bool]) -> str:
    """The warning about variants whose `when` holds for no call."""
    if not any(fits):
        raise spec.when[0].location.error(
            "no call can fit: this holds for no values that `dims` and `args` allow, in any "
            "variant. Loosen it."
        )
    return (
        f"{spec.when[0].location}: no call can fit {fits.count(False)} of the variants, such as "
        f"{jobs[fits.index(False)]}, so they are left out. If that is meant, say so in `where`."
    )


def expand(spec: Spec, full: bool = False) -> Expansion:
    kept = _kept(spec)
    # A default on a tune axis goes first, and so wins until something is measured.
    preferred = [a.name for a in spec.axes if a.tunes and a.name in spec.defaults]
    kept.sort(key=lambda item: sum(item[1].axes[a] != spec.defaults[a] for a in preferred))
    counters = {target: itertools.count() for target in spec.targets}
    calls = _Calls(spec)
    scopes = [scope for _, scope in kept]
    taken = list(map(calls.of, scopes))
    jobs = [
        _job(spec, target, scope, next(counters[target]), call)
        for (target, scope), call in zip(kept, taken, strict=True)
    ]
    interface = make_interface(spec, jobs)  # of all, so that --full changes no call
    fits = [call.can_fit for call in taken]
    if not all(fits):
        spec = replace(spec, warnings=(*spec.warnings, _left_out(spec, jobs, fits)))
        jobs, scopes = list(itertools.compress(jobs, fits)), list(itertools.compress(scopes, fits))
    _check_none_is_meant(spec, jobs)
    if spec.default_build and not full:
        jobs = _in_default_build(spec, jobs, scopes)
    jobs.sort(key=lambda job: (spec.targets.index(job.target), job.order))
    return Expansion(spec, interface, jobs)
