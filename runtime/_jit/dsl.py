"""Every use of the CuTe DSL's private Python names. To support a new version, start here."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cutlass

from .versions import check_version

check_version(cutlass.__version__)  # before an import below can fail with no explanation

from cutlass._mlir import ir  # noqa: E402
from cutlass._mlir.dialects import cuda, cute_nvgpu, llvm  # noqa: E402
from cutlass.base_dsl import typing as dsl_typing  # noqa: E402
from cutlass.base_dsl.compiler import LinkLibraries  # noqa: E402
from cutlass.base_dsl.runtime import jit_arg_adapters  # noqa: E402
from cutlass.cutlass_dsl import CuTeDSL  # noqa: E402
from cutlass.cutlass_dsl.cutlass import KernelLauncher  # noqa: E402


class Flattened(NamedTuple):
    addresses: list[int]  # of the value of each host parameter that an argument becomes
    owner: object  # keeps those addresses valid


def flatten(argument: Any) -> Flattened:
    adapter = jit_arg_adapters.JitArgAdapterRegistry.get_registered_adapter(argument)
    adapted = adapter(argument) if adapter else argument
    pointers = list(dsl_typing.get_c_pointers(adapted))
    return Flattened([getattr(p, "value", p) or 0 for p in pointers], (adapted, pointers))


def flatten_as(argument: Any, pointer: object) -> None:
    """Makes an argument flatten to this one pointer."""
    object.__setattr__(argument, "__c_pointers__", lambda: [pointer])


def tracing_methods(scalar: Any) -> dict[str, Callable[..., Any]]:
    """What another object needs in order to be traced as this scalar."""
    return {n: getattr(scalar, n) for n in ("__get_mlir_types__", "__new_from_mlir_values__")}


def is_constexpr(value: Any, parameter: inspect.Parameter, position: int) -> bool:
    facts = (value, parameter.annotation, parameter.name, position, None)
    return bool(jit_arg_adapters.is_argument_constexpr(*facts))


def needs_cast(value: Any, annotation: Any) -> bool:
    return isinstance(annotation, dsl_typing.NumericMeta) and not isinstance(value, annotation)


def cast(value: Any, annotation: Any) -> Any:
    return dsl_typing.cast(value, annotation)


class DeviceCode(NamedTuple):
    cubin: bytes | None
    ptx: str | None


def device_code(compiled: Any) -> DeviceCode:
    """What `cute.compile` made with --keep-cubin and --keep-ptx."""
    cubin, ptx = compiled.__cubin__, compiled.__ptx__
    if isinstance(cubin, str):  # The DSL looked under Thor's new name; CUDA 12 wrote the old one.
        paths = [Path(path.replace(".sm_110", ".sm_101")) for path in (cubin, ptx)]
        if not paths[0].exists():
            return DeviceCode(None, None)
        return DeviceCode(paths[0].read_bytes(), paths[1].read_text())
    return DeviceCode(cubin, ptx)


def host_code(compiled: Any) -> tuple[str, str]:
    """The host side as LLVM IR, and the name of its function."""
    return llvm.translate_module_to_llvmir(compiled.ir_module.operation), compiled.function_name


@contextlib.contextmanager
def kernel_names() -> Iterator[dict[str, str]]:
    """Collects each kernel's qualified name by its symbol, from which it cannot be read back."""
    names: dict[str, str] = {}

    def note(launcher: Any, symbol: str | None) -> None:
        vars(launcher)["symbol"] = symbol
        if symbol:
            names[symbol] = launcher.funcBody.__qualname__

    # Wrapping `launch` instead would put this file in the source locations of the DSL's errors.
    KernelLauncher._launch_name = property(lambda launcher: vars(launcher)["symbol"], note)
    try:
        yield names
    finally:
        del KernelLauncher._launch_name


def watch_linking(note: Callable[[str], object]) -> None:
    """From now on, `note` hears the path of each library that a kernel links."""
    initialise = LinkLibraries.__init__

    def initialise_and_note(option: Any, *args: Any, **kwargs: Any) -> None:
        initialise(option, *args, **kwargs)
        for path in filter(None, option.value.split(",")):
            note(path)

    LinkLibraries.__init__ = initialise_and_note


def read_signatures_with(read: Callable[[Callable[..., Any]], inspect.Signature]) -> None:
    """From now on, `read` evaluates the annotations of what the DSL traces."""
    CuTeDSL._get_signature = lambda _, function: read(function)


def set_carveouts_without_a_gpu() -> None:
    """From now on 4.8 does as 4.9 does: it derives no carveout, and keeps one that is stated."""
    generate = CuTeDSL._generate_kernel_attrs

    def attributes(self: Any, config: Any) -> Any:
        percent, stated = config.preferred_smem_carveout, copy.copy(config)
        stated.preferred_smem_carveout = percent or 0  # With None, it would ask the GPU.
        found = generate(self, stated)
        if percent is not None:  # This replaces two attributes that the runtime always sets.
            key = str(cuda.CUFunctionAttribute.preferred_shared_memory_carveout)
            found["cu_attrs"] = ir.DictAttr.get({key: ir.Attribute.parse(f"{percent} : i32")})
        return found

    if cutlass.__version__.startswith("4.8."):
        CuTeDSL._generate_kernel_attrs = attributes


def traced_major() -> int:
    """The major compute capability of the target that is being traced."""
    return int(CuTeDSL._get_dsl().get_arch_enum().major)


def tma_descriptor_address(atom: Any) -> Any:
    pointer = ir.Type.parse("!cute.ptr<!cute_nvgpu.tma_descriptor_tiled, generic, align<64>>")
    return cute_nvgpu.get_tma_desc_addr(pointer, cute_nvgpu.atom_make_exec_tma(atom._trait.value))
