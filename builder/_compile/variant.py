"""Compiles one variant."""

import contextlib
import functools
import inspect
import os
import shlex
import tempfile
from collections.abc import Iterator
from typing import Any

from cutlass import CUDA_VERSION, cute

from runtime._formats.targets import compiler_problem
from runtime._jit import dsl

from .._errors import VariantError
from .._lift.host import HostFunction
from .._lift.llvm_text import Module
from .._lift.workspaces import appended_workspaces
from .._spec.jobs import Job
from .arguments import StandIns, unwrapped
from .captured import CapturedBuild
from .flattening import host_inputs
from .objects import find_object, realise
from .planning import Compiled
from .symbols import kernel_symbol


def _refuse_triton(entry: Any, job: Job) -> None:
    if any(kind.__module__.startswith("triton.") for kind in type(unwrapped(entry)).__mro__):
        raise VariantError(
            f"{job.recipe.entry} is a Triton kernel, and Triton is not supported: Cubinet compiles "
            "only CuTe DSL kernels. Name a @cute.jit function, and leave this one to Triton."
        )


def _entry(job: Job) -> Any:
    recipe = job.recipe
    entry = find_object(recipe.entry, job.folder)
    _refuse_triton(entry, job)
    if recipe.init is not None:
        arguments = realise(recipe.init, job.folder)
        try:
            inspect.signature(entry).bind(**arguments)
        except TypeError as error:
            takes = f"{recipe.entry}{inspect.signature(entry)}"
            raise VariantError(f"`init` does not fit {takes}: {error}.") from None
        entry = entry(**arguments)
        _refuse_triton(entry, job)
    if inspect.isclass(entry):
        raise VariantError(
            f"{recipe.entry} is a class. Give its constructor's arguments under `init`; "
            "`init: {}` passes none."
        )
    if not callable(entry):
        raise VariantError(f"expected {recipe.entry} to give a @cute.jit function, got {entry!r}.")
    return entry


@contextlib.contextmanager
def _dump_folder() -> Iterator[str]:
    """Named by its descriptor, since the DSL cannot quote every path that TMPDIR may hold."""
    with tempfile.TemporaryDirectory() as folder:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            yield f"/proc/self/fd/{descriptor}"
        finally:
            os.close(descriptor)


def compile_variant(job: Job, captured: CapturedBuild | None = None) -> Compiled:
    if problem := compiler_problem(job.target, (CUDA_VERSION.major, CUDA_VERSION.minor)):
        raise VariantError(problem)
    recipe, entry = job.recipe, _entry(job)
    # Replay's key has no scalar's value. If a trace keeps one, an unlikely value shows that.
    stand_ins = StandIns(recipe.signature, job.folder, 113 if captured else 0)
    traced = stand_ins.bind(entry, str(recipe.entry), recipe.bindings)
    slots = stand_ins.markers.flatten(traced)
    watching: Any = contextlib.nullcontext()
    if captured:
        watching = captured.tracing(entry, slots)
    naming = dsl.kernel_names(functools.partial(kernel_symbol, job))
    with _dump_folder() as folder, naming as names, watching:
        own = ["--gpu-arch", str(job.target), "--keep-cubin", "--keep-ptx", "--dump-dir", folder]
        options = shlex.join([*own, *job.options])
        compile_ = captured.compile if captured else cute.compile
        result = compile_(unwrapped(entry), *traced.args, **traced.kwargs, options=options)
        cubin, ptx = dsl.device_code(result)
    if not cubin or not ptx:
        raise VariantError(f"{recipe.entry} launches no kernel.")
    text, name = dsl.host_code(result)
    module = Module(text)
    parameters = [operand.type for operand in module.function(name).parameters]
    markers = [(workspace.marker,) for workspace in appended_workspaces(module)]
    inputs = [*host_inputs(slots, parameters[: len(parameters) - len(markers)]), *markers]
    return Compiled(HostFunction(module, name, inputs), cubin, ptx, names)
