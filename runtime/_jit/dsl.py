"""Every use of the CuTe DSL's private Python names. To support a new version, start here."""

import contextlib
import copy
import functools
import hashlib
import inspect
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cutlass

from .versions import check_version

check_version(cutlass.__version__)  # before an import below can fail with no explanation

from cutlass import cute  # noqa: E402
from cutlass._mlir import ir  # noqa: E402
from cutlass._mlir.dialects import cuda, cute_nvgpu, llvm  # noqa: E402
from cutlass.base_dsl import compiler  # noqa: E402
from cutlass.base_dsl import typing as dsl_typing  # noqa: E402
from cutlass.base_dsl.compiler import LinkLibraries  # noqa: E402
from cutlass.base_dsl.dsl import BaseDSL  # noqa: E402
from cutlass.base_dsl.runtime import jit_arg_adapters  # noqa: E402
from cutlass.cutlass_dsl import CuTeDSL  # noqa: E402
from cutlass.cutlass_dsl.cutlass import KernelLauncher  # noqa: E402

_IS_OLDEST = cutlass.__version__.startswith("4.8.")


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
def kernel_names(symbol_of: Callable[[str, int], str]) -> Iterator[dict[str, str]]:
    """Names each kernel from its function's name and its number. Collects their qualified names."""
    names: dict[str, str] = {}
    customize = BaseDSL._customize_generated_name

    def rename(owner: Any, default: str, options: Any, unique_suffix: int | None = None) -> Any:
        own = customize(owner, default, options, unique_suffix)
        if unique_suffix is None:  # a host function
            return own
        # The compiler makes other machine code for a kernel whose name lacks this word.
        return symbol_of("cutlass_" * ("cutlass" in own) + owner.funcBody.__name__, unique_suffix)

    def note(launcher: Any, symbol: str | None) -> None:
        vars(launcher)["symbol"] = symbol
        if symbol:
            names[symbol] = launcher.funcBody.__qualname__

    # Wrapping `launch` instead would put this file in the source locations of the DSL's errors.
    KernelLauncher._launch_name = property(lambda launcher: vars(launcher)["symbol"], note)
    BaseDSL._customize_generated_name = rename
    try:
        yield names
    finally:
        BaseDSL._customize_generated_name = customize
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
    """From now on the DSL derives no carveout, and keeps one that is stated, which 4.8 drops."""
    generate = CuTeDSL._generate_kernel_attrs

    def attributes(self: Any, config: Any) -> Any:
        percent, stated = config.preferred_smem_carveout, copy.copy(config)
        stated.preferred_smem_carveout = percent or 0  # With None, it would ask the GPU.
        found = generate(self, stated)
        if percent is None:
            found.pop("cu_attrs", None)
        elif _IS_OLDEST:  # This replaces two attributes that the runtime always sets.
            key = str(cuda.CUFunctionAttribute.preferred_shared_memory_carveout)
            found["cu_attrs"] = ir.DictAttr.get({key: ir.Attribute.parse(f"{percent} : i32")})
        return found

    CuTeDSL._generate_kernel_attrs = attributes


def traced_major() -> int:
    """The major compute capability of the target that is being traced."""
    return int(CuTeDSL._get_dsl().get_arch_enum().major)


def tma_descriptor_address(atom: Any) -> Any:
    pointer = ir.Type.parse("!cute.ptr<!cute_nvgpu.tma_descriptor_tiled, generic, align<64>>")
    return cute_nvgpu.get_tma_desc_addr(pointer, cute_nvgpu.atom_make_exec_tma(atom._trait.value))


# What capture and replay need.

VERSION = f"{cutlass.__version__} cu{cutlass.CUDA_VERSION.major}"
Numeric, SymInt = cutlass.Numeric, cute.SymInt
FakeTensor, Tensor = cute.runtime._FakeTensor, cute.runtime._Tensor
Pointer, FakeStream = cute.runtime._Pointer, cute.runtime._FakeStream
PYTHON_NUMBERS = {bool: cutlass.Boolean, int: cutlass.Int32, float: cutlass.Float32}
# The attributes that the DSL keeps on a function for its own use.
FUNCTION_NOTES = ("_dsl_", "_decorator_", "_preprocess", "_original_code", "__pyir", "set_name_")
INTERCEPTED = ("CompileCallable._compile", "BaseDSL._func")
_SELECTORS = frozenset(("FrontendNext", "EnableCuteExtCompile", "DisableCuteExtCompile"))
_FILE_OPTIONS = ("KeepCUBIN", "KeepPTX", "KeepSASS", "DumpDir")
_BUILDERS_OPTIONS = (*_FILE_OPTIONS, "GPUArch", "EnableTVMFFI")
_HOST_RUNTIME = "cutlass.cute.experimental.host_runtime"
_SIZE = re.compile(r"\?(?:\{(?:i(\d+))? ?(?:div=(\d+))?\})?")


def intercept(on_compile: Callable[..., Any], on_call: Callable[..., Any]) -> None:
    """Each handler gets the DSL's own function, and then that function's arguments."""
    real_compile, real_call = compiler.CompileCallable._compile, BaseDSL._func

    def compile_(*args: Any, **kwargs: Any) -> Any:
        return on_compile(real_compile, *args, **kwargs)

    def call(*args: Any, **kwargs: Any) -> Any:
        tracing = ir.Context.current is not None and ir.InsertionPoint.current is not None
        if tracing or kwargs.get("compile_only"):
            return real_call(*args, **kwargs)
        return on_call(real_call, *args, **kwargs)

    compiler.CompileCallable._compile, BaseDSL._func = compile_, call


def decorator_of(function: Any) -> str | None:
    """`jit` or `kernel`, for the function inside one of those decorators."""
    return getattr(function, "_decorator_kind", None)


def is_decorator_wrapper(function: Any) -> bool:
    return bool(function.__code__.co_name == "jit_wrapper" and decorator_of(function))


def decorate(function: Any, decorator: str, preprocess: bool) -> Any:
    return getattr(cute, decorator)(preprocess=preprocess)(function)


def is_preprocessed(function: Any) -> bool:
    return bool(getattr(function, "_preprocess_enabled", True))


def written_code(function: Any) -> Any:
    """Tracing replaces a function's code."""
    own = vars(function).get("_original_code")
    return own if own and "__wrapped__" not in vars(function) else function.__code__


class Options(NamedTuple):
    target: str
    tvm_ffi: bool
    words: list[str]  # for a spec
    selectors: list[str]  # options that only brackets can give
    keeps_files: bool
    unspellable: list[str]
    settings: str  # what the DSL took from the environment


def _dsl_of(function: Any) -> Any:
    BaseDSL._lazy_initialize_dsl(function)
    return function._dsl_object


@functools.lru_cache(maxsize=64)
def _parsed_options(text: str) -> Any:
    return compiler._parse_compile_options_from_str(text)


def read_options(function: Any, compile_callable: Any, text: str | None) -> Options:
    """`compile_callable` is `cute.compile` with its brackets, or None for a direct call."""
    owner = _dsl_of(function)
    bracketed = compile_callable._compile_options if compile_callable else owner.compile_options
    options = _parsed_options(text) if text else bracketed
    changed = {c: o.value for c, o in options.options.items() if o.value != c._default}
    chosen = (c for c, o in bracketed.options.items() if o.value and not c._cli_flag)
    flagless = {c.__name__ for c in (*chosen, *(c for c in changed if not c._cli_flag))}
    unspellable = list(flagless - _SELECTORS)
    changed = {
        c: value for c, value in changed.items() if c.__name__ not in _SELECTORS or c._cli_flag
    }
    if getattr(options, "has_pipeline_options", False) or getattr(options, "_debug_selectors", 0):
        unspellable.append(str(text))
    words = [
        f"--{kind._cli_flag}" if value is True else shlex.join([f"--{kind._cli_flag}", str(value)])
        for kind, value in changed.items()
        if kind.__name__ not in _BUILDERS_OPTIONS and kind is not compiler.PtxasOptions
    ]
    if ptxas := changed.get(compiler.PtxasOptions):
        words.append(shlex.quote("--ptxas-options=" + ptxas.strip("'")))
    settings = getattr(owner.envar, "cache_key_str", str)()
    return Options(
        options.gpu_arch or owner.envar.arch,
        bool(changed.get(compiler.EnableTVMFFI) or owner.envar.enable_tvm_ffi),
        words,
        sorted(flagless & _SELECTORS),
        any(kind.__name__ in _FILE_OPTIONS for kind in changed),
        sorted(unspellable),
        re.sub(r"\b(arch|shared_libs)=[^;]*;", "", settings),
    )


def compile_with(selectors: list[str]) -> Any:
    return cute.compile[tuple(getattr(compiler, name) for name in selectors)]


def _text_of(module: Any) -> str:
    """Without the unused constants in which the DSL leaves the values of a struct's scalars."""
    copy = module.operation.clone(ip=False)
    for function in copy.regions[0].blocks[0].operations:
        if function.operation.name == "func.func" and len(function.regions[0].blocks):
            for step in list(function.regions[0].blocks[0].operations):
                if step.operation.name == "arith.constant" and not list(step.results[0].uses):
                    step.operation.erase()
    # The runtime derives the carveout, so the builder's trace need not have what the JIT's has.
    ignored = r"smem\.max_smem_per_mp = \d+ : i64" + r"|cu_attrs = \{[^}]*\}" * _IS_OLDEST
    return re.sub(f"(?:{ignored}), |, (?:{ignored})", "", str(copy))


@contextlib.contextmanager
def trace_hashes(function: Any) -> Iterator[list[str]]:
    """Collects a hash of each trace's IR and options. Symbols spell out arguments, so they go."""
    hashes: list[str] = []

    def note(owner: Any, module: Any, _: str) -> None:
        text, symbols = _text_of(module), dict[str, int]()
        text = re.sub(
            r'@("[^"\n]*"|[\w$.]+)', lambda m: f"@{symbols.setdefault(m[1], len(symbols))}", text
        )
        for kind, option in owner.compile_options.options.items():
            if kind.__name__ not in _BUILDERS_OPTIONS:
                text += f"{kind.__name__}={str(option.value).strip(chr(39))}\n"
        hashes.append(hashlib.sha256(text.encode()).hexdigest())

    with _dsl_of(function).trace_finalize_hooks(note):
        yield hashes


def is_constexpr_annotation(annotation: Any, name: str = "", position: int = 1) -> bool:
    return bool(jit_arg_adapters.is_arg_annotation_constexpr(annotation, name, position, None))


def from_torch(tensor: Any) -> Any:
    """What the DSL makes of a torch tensor that is given to it as it is."""
    return cute.runtime.from_dlpack(tensor).mark_layout_dynamic()


def as_fake(tensor: Any) -> Any:
    """A tensor of the same type that holds no memory."""
    if type(tensor) is FakeTensor:
        return tensor
    dtype, align, text = tensor.__cache_key__
    shape, strides = (
        tuple(
            SymInt(int(m[1] or 32), divisibility=int(m[2] or 1))
            if (m := _SIZE.fullmatch(size))
            else int(size)
            for size in filter(None, sizes.strip("()").split(","))
        )
        for sizes in text.partition(" o ")[2].split(":")
    )
    return cute.runtime.make_fake_tensor(
        dtype, shape, strides, memspace=tensor.memspace, assumed_align=align
    )


def alignment(value: Any) -> int:
    return int(value._assumed_align or max(value.dtype.width // 8, 1))


def address_space(value: Any) -> str:
    return str(value.memspace.name)


def address_of(pointer: Any) -> int:
    return int(pointer._pointer)


def workspace_query(func_class: Any, kernel: Any) -> str:
    """What `get_aux_func` is asked for, if that is the workspaces of the entry or of a kernel."""
    wanted = "QueryDeviceWorkspaceFunc" if kernel else "QueryWorkspaceRequirementsFunc"
    if f"{func_class.__module__}.{func_class.__name__}" != f"{_HOST_RUNTIME}.{wanted}":
        return ""
    return f"kernel {kernel.__qualname__}" if kernel else "entry"


def allocation_requirement(size: int, align: int) -> Any:
    return sys.modules[_HOST_RUNTIME].AllocationRequirement(size, align)


def is_cluster_probe(owner: Any) -> bool:
    """HardwareInfo compiles an empty kernel, to ask the driver how many of its clusters fit."""
    return type(owner).__module__ == "cutlass.utils.hardware_info"


def hardware_info(ordinal: int) -> Any:
    from cutlass.utils import HardwareInfo

    return HardwareInfo(ordinal)
