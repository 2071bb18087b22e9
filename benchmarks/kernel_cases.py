"""What the row benchmarks measure: each row kernel and its peers, on the same tensors."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch.nn import functional

import runtime
from benchmarks.gpu_timing import microseconds, random
from benchmarks.results import OURS, Result

GENERAL, NO_PDL = "general variant", "without PDL"
DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
ROW_KERNELS = [
    *("rmsnorm", "rmsnorm + residual", "layernorm", "layernorm + residual"),
    *("softmax", "cross_entropy"),
]
LARGE_BYTES = 256 << 20
DECODE_ROWS, DECODE_CALLS = range(1, 65), 16

Call = Callable[..., object]


@cache
def _say_once(message: str) -> None:
    print(message)


def _agreed_and_timed(
    calls: dict[str, Call],
    sets: list[dict[str, Any]],
    unchecked: dict[str, Call] | None = None,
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
    return microseconds(cases, len(sets))


def _row_arguments(kernel: str, dtype: Any, m: int, n: int) -> dict[str, Any]:
    x = random(m, n, dtype=dtype)
    if kernel == "cross_entropy":
        labels = torch.randint(n, (m,), device="cuda")
        return {"logits": x, "labels": labels, "loss": torch.empty(m, device="cuda")}
    arguments = {"x": x, "out": torch.empty_like(x)}
    if "norm" in kernel:
        arguments["weight"] = random(n, dtype=dtype)
    if "layernorm" in kernel:
        arguments["bias"] = random(n, dtype=dtype)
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


def large_arguments(kernel: str, dtype: str, n: int) -> dict[str, Any]:
    return _row_arguments(kernel, DTYPES[dtype], _large_count(dtype, n), n)


def _large_count(dtype: str, n: int) -> int:
    return int(-(-LARGE_BYTES // (n * DTYPES[dtype].itemsize)))


def beside_a_copy(calls: dict[str, Call], kernel: str, dtype: str, n: int) -> Result:
    """Adds the time in which a device copy of 256 MiB would move as many bytes."""
    arguments, source = large_arguments(kernel, dtype, n), random(LARGE_BYTES // 2)
    target = torch.empty_like(source)
    times = _agreed_and_timed(calls, [arguments], {"copy": lambda **_: target.copy_(source)})
    times["copy"] *= sum(tensor.nbytes for tensor in arguments.values()) / (2 * LARGE_BYTES)
    return Result(kernel, dtype, (_large_count(dtype, n), n), times)


def _listed_rows(quack: runtime.Bundle) -> Iterator[tuple[str, str, int]]:
    """Each kernel, dtype and width that quack builds."""
    for kernel in ROW_KERNELS:
        for variant in quack[kernel.split()[0]].variants:
            if variant.params.get("fused", False) == ("residual" in kernel):
                yield kernel, variant.params["dtype"], variant.params["n"]


def large_rows(ours: runtime.Bundle, quack: runtime.Bundle) -> Iterator[Result]:
    for kernel, dtype, n in _listed_rows(quack):
        yield beside_a_copy(_row_calls(ours, quack, kernel.split()[0]), kernel, dtype, n)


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
