"""What benchmarks/kernels.py measures: each shipped kernel and its peers, on the same tensors."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch.nn import functional

import runtime
from benchmarks.gpu_timing import ROUNDS, microseconds

OURS, GENERAL, NO_PDL = "Cubinet", "general variant", "without PDL"
DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
ROW_KERNELS = [
    *("rmsnorm", "rmsnorm + residual", "layernorm", "layernorm + residual"),
    *("softmax", "cross_entropy"),
]
LARGE_BYTES = 256 << 20
DECODE_ROWS, DECODE_CALLS = range(1, 65), 16
GEMM_ROUNDS = 201  # With nine, a large GEMM's speed differs by up to a fifth between runs.
SQUARE_GEMMS = [(size, size, size) for size in (2048, 4096, 8192)]
SKINNY_GEMMS = [(m, 896, 3584) for m in (1, 2, 4, 8, 16, 64, 128)]
SKINNY_GEMMS += [(m, n, 4096) for n in (4096, 14336) for m in (16, 64, 128)]
SKINNY_GEMMS += [(16, 256, 7168), (16, 64, 16384), (16, 128, 65536)]
GROUPED_GEMMS = [  # groups, M, N, K
    *((8, 16384, 4096, 4096), (8, 4096, 14336, 4096), (32, 4096, 4096, 7168)),
    *((64, 32768, 2048, 2048), (128, 32768, 1536, 2048), (128, 32768, 2048, 768)),
    *((128, 512, 1536, 2048), (128, 32, 1536, 2048)),
]
LAYER_ROWS = (1, 16, 48, 64, 96, 128, 192, 256, 384, 512, 1000, 2048, 4096)
LAYERS = {  # N and K, from the models' public configurations; "/8" is one of eight ranks
    "Llama-3.1-8B qkv": (6144, 4096),
    "Llama-3.1-8B o": (4096, 4096),
    "Llama-3.1-8B gate and up": (28672, 4096),
    "Llama-3.1-8B down": (4096, 14336),
    "Llama-3.1-70B/8 qkv": (1280, 8192),
    "Llama-3.1-70B/8 o": (8192, 1024),
    "Llama-3.1-70B/8 gate and up": (7168, 8192),
    "Llama-3.1-70B/8 down": (8192, 3584),
    "Qwen2.5-7B qkv": (4608, 3584),
    "Qwen2.5-7B o": (3584, 3584),
    "Qwen3-8B gate and up": (24576, 4096),
    "Qwen3-8B down": (4096, 12288),
    "DeepSeek-V3 router": (256, 7168),
    "DeepSeek-V3 q and kv down": (2112, 7168),
    "DeepSeek-V3/8 q up": (3072, 1536),
    "DeepSeek-V3/8 o": (7168, 2048),
    "gpt-oss-120b qkv": (5120, 2880),
    "gpt-oss-120b o": (2880, 4096),
    "gpt-oss-120b/8 qkv": (640, 2880),
    "gpt-oss-120b/8 o": (2880, 512),
}

Call = Callable[..., object]


@dataclass(frozen=True)
class Result:
    kernel: str
    dtype: str
    sizes: tuple[int, ...]
    microseconds: dict[str, float]

    def speed_over(self, peer: str, ours: str = OURS) -> float:
        return self.microseconds[peer] / self.microseconds[ours]


@cache
def _say_once(message: str) -> None:
    print(message)


def _random(*shape: int, dtype: Any = torch.bfloat16) -> Any:
    return torch.randn(*shape, device="cuda", dtype=dtype)


def _agreed_and_timed(
    calls: dict[str, Call],
    sets: list[dict[str, Any]],
    unchecked: dict[str, Call] | None = None,
    rounds: int = ROUNDS,
) -> dict[str, float]:
    """Each of `calls` writes its result to the arguments' output, or returns it.

    The last is the reference. If ours is wrong, nothing is reported; a wrong peer is only named.
    """
    output, reference = sets[0].get("out", sets[0].get("loss")), None
    for name, call in reversed(calls.items()):
        output.fill_(float("nan"))
        returned = call(**sets[0])
        found = (output if returned is None else returned).float()
        reference = found.clone() if reference is None else reference
        error = ((found - reference).norm() / reference.norm()).item()
        if not error <= 0.01:
            shapes = [tuple(tensor.shape) for tensor in sets[0].values()]
            if name != "quack":
                raise SystemExit(f"{name} is off by {error:.3g} at {shapes}")
            dtype = next(iter(sets[0].values())).dtype
            _say_once(f"quack disagrees with torch at width {shapes[0][-1]} in {dtype}")

    def each(call: Call) -> None:
        for arguments in sets:
            call(**arguments)

    cases = {name: partial(each, call) for name, call in (calls | (unchecked or {})).items()}
    return microseconds(cases, len(sets), rounds)


def _row_arguments(kernel: str, dtype: Any, m: int, n: int) -> dict[str, Any]:
    x = _random(m, n, dtype=dtype)
    if kernel == "cross_entropy":
        labels = torch.randint(n, (m,), device="cuda")
        return {"logits": x, "labels": labels, "loss": torch.empty(m, device="cuda")}
    arguments = {"x": x, "out": torch.empty_like(x)}
    if "norm" in kernel:
        arguments["weight"] = _random(n, dtype=dtype)
    if "layernorm" in kernel:
        arguments["bias"] = _random(n, dtype=dtype)
    if "residual" in kernel:
        arguments |= {"residual": torch.randn_like(x), "residual_out": torch.empty_like(x)}
    return arguments


def _in_torch(name: str, **given: Any) -> Any:
    if name == "cross_entropy":
        return functional.cross_entropy(given["logits"], given["labels"], reduction="none")
    x = given["x"] + given["residual"] if "residual" in given else given["x"]
    if name == "softmax":
        return x.softmax(-1)
    if name == "rmsnorm":
        return functional.rms_norm(x, x.shape[1:], given["weight"], 1e-6)
    return functional.layer_norm(x, x.shape[1:], given["weight"], given["bias"])


def _row_calls(ours: runtime.Bundle, quack: runtime.Bundle, name: str) -> dict[str, Call]:
    general = ours[name].select(**{"hidden" if "norm" in name else "width": 0})
    return {
        OURS: ours[name],
        GENERAL: general,
        "quack": quack[name],
        "torch": partial(_in_torch, name),
    }


def _beside_a_copy(calls: dict[str, Call], kernel: str, dtype: str, n: int) -> Result:
    """Adds the time in which a device copy of 256 MiB would move as many bytes."""
    m, source = -(-LARGE_BYTES // (n * DTYPES[dtype].itemsize)), _random(LARGE_BYTES // 2)
    arguments, target = _row_arguments(kernel, DTYPES[dtype], m, n), torch.empty_like(source)
    times = _agreed_and_timed(calls, [arguments], {"copy": lambda **_: target.copy_(source)})
    times["copy"] *= sum(tensor.nbytes for tensor in arguments.values()) / (2 * LARGE_BYTES)
    return Result(kernel, dtype, (m, n), times)


def _listed_rows(quack: runtime.Bundle) -> Iterator[tuple[str, str, int]]:
    """Each kernel, dtype and width that quack builds."""
    for kernel in ROW_KERNELS:
        for variant in quack[kernel.split()[0]].variants:
            if variant.params.get("fused", False) == ("residual" in kernel):
                yield kernel, variant.params["dtype"], variant.params["n"]


def large_rows(ours: runtime.Bundle, quack: runtime.Bundle) -> Iterator[Result]:
    for kernel, dtype, n in _listed_rows(quack):
        yield _beside_a_copy(_row_calls(ours, quack, kernel.split()[0]), kernel, dtype, n)


def unlisted_rows(ours: runtime.Bundle) -> Iterator[Result]:
    """Widths that only a general variant takes, the odd ones element by element."""
    for name in ("rmsnorm", "softmax"):
        calls: dict[str, Call] = {OURS: ours[name], "torch": partial(_in_torch, name)}
        for n in (2880, 4099, 50257, 201088):
            yield _beside_a_copy(calls, name, "bf16", n)


def decode_rows(
    ours: runtime.Bundle, quack: runtime.Bundle, rows: Sequence[int]
) -> Iterator[Result]:
    for kernel, dtype, n in _listed_rows(quack):
        name = kernel.split()[0]
        calls: dict[str, Call] = {NO_PDL: partial(ours[name], options={"pdl": False})}
        calls |= _row_calls(ours, quack, name)
        for m in rows:
            sets = [_row_arguments(kernel, DTYPES[dtype], m, n) for _ in range(DECODE_CALLS)]
            yield Result(kernel, dtype, (m, n), _agreed_and_timed(calls, sets))


def _cublas(a: Any, b: Any, out: Any) -> None:
    torch.mm(a, b.T, out=out)


def gemms(ours: runtime.Bundle) -> Iterator[Result]:
    gemm, workspace = ours["gemm"], torch.zeros(1 << 20, device="cuda")
    for name in ("bf16", "f16"):
        make = partial(_random, dtype=DTYPES[name])
        for m, n, k in SQUARE_GEMMS + SKINNY_GEMMS:
            calls: dict[str, Call] = {OURS: gemm}
            if m <= 128:
                calls[NO_PDL] = partial(gemm, options={"pdl": False})
                calls["early_weight"] = gemm.select(early_weight=True)
            if m <= 16:
                calls["gemm_split_k"] = partial(ours["gemm_split_k"], workspace=workspace)
            calls["cuBLAS"] = _cublas
            count = DECODE_CALLS if m <= 128 else 1
            sets = [{"a": make(m, k), "b": make(n, k), "out": make(m, n)} for _ in range(count)]
            times = _agreed_and_timed(calls, sets, rounds=GEMM_ROUNDS)
            yield Result("gemm", name, (m, n, k), times)


def layers(ours: runtime.Bundle) -> Iterator[Result]:
    """Each call of a graph has weights of its own, so none finds them in L2."""
    for name, (n, k) in LAYERS.items():
        weights = [_random(n, k) for _ in range(min(-(-LARGE_BYTES // (2 * n * k)), DECODE_CALLS))]
        for m in LAYER_ROWS:
            shared = {"a": _random(m, k), "out": _random(m, n)}
            sets = [shared | {"b": weight} for weight in weights]
            times = _agreed_and_timed({OURS: ours["gemm"], "cuBLAS": _cublas}, sets, rounds=51)
            yield Result(name, "bf16", (m, n, k), times)


def _grouped_in_torch(a: Any, b: Any, out: Any, offsets: Any) -> Any:
    return torch._grouped_mm(a, b.mT, offsets)


def grouped_gemms(ours: runtime.Bundle) -> Iterator[Result]:
    kernel = ours["grouped_gemm"]
    for groups, m, n, k in GROUPED_GEMMS:
        lengths = torch.randint(groups, (m,), device="cuda").bincount(minlength=groups)
        arguments = {"a": _random(m, k), "b": _random(groups, n, k), "out": _random(m, n)}
        sets = [arguments | {"offsets": lengths.cumsum(0).int()}]
        shuffled = torch.randperm(m, device="cuda", dtype=torch.int32)
        gathered: dict[str, Call] = {"gathered": partial(kernel, indices=shuffled)}
        calls: dict[str, Call] = {OURS: kernel, "torch": _grouped_in_torch}
        times = _agreed_and_timed(calls, sets, gathered, GEMM_ROUNDS)
        kernel(**sets[0], indices=shuffled)
        expected = _grouped_in_torch(**sets[0] | {"a": arguments["a"][shuffled]}).float()
        if not (arguments["out"] - expected).norm() <= 0.01 * expected.norm():
            raise SystemExit(f"the gathered form disagrees with torch at {(groups, m, n, k)}")
        yield Result("grouped_gemm", "bf16", (groups, m, n, k), times)
