"""The row kernels' mathematics under `torch.compile`, for one static shape at a time."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.nn import functional


def _softmax(x: Any) -> Any:
    return x.softmax(-1)


def _cross_entropy(logits: Any, labels: Any) -> Any:
    return functional.cross_entropy(logits.float(), labels, reduction="none")


def _rmsnorm(x: Any, weight: Any, residual: Any = None) -> Any:
    total = x if residual is None else x + residual
    exact = total.float()
    out = (exact * torch.rsqrt(exact.square().mean(-1, keepdim=True) + 1e-6) * weight).to(x.dtype)
    return out if residual is None else (out, total)


def _layernorm(x: Any, weight: Any, bias: Any, residual: Any = None) -> Any:
    total = x if residual is None else x + residual
    out = functional.layer_norm(total, x.shape[1:], weight, bias)
    return out if residual is None else (out, total)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "softmax": _softmax,
    "cross_entropy": _cross_entropy,
    "rmsnorm": _rmsnorm,
    "layernorm": _layernorm,
}
_OUTPUTS = ("out", "residual_out", "loss")


class _NotYetError(Exception):
    pass


class Compiled:
    """Takes our kernel's arguments, but returns new tensors. A graph does not time their making.

    Making it compiles it and runs nothing. Inductor picks among its block sizes by timing them in
    the first call, so that call must wait until the GPU is quiet.
    """

    def __init__(self, name: str, arguments: dict[str, Any]) -> None:
        self._function = torch.compile(
            _FUNCTIONS[name], backend=self._inductor, dynamic=False, fullgraph=True
        )
        self._may_run = False
        with suppress(_NotYetError):
            self(**arguments)
        self._may_run = True

    def _inductor(self, graph: Any, inputs: list[Any]) -> Callable[..., Any]:
        compiled = torch._inductor.compile(graph, inputs, {"compile_threads": 1})

        def run(*given: Any) -> Any:
            if not self._may_run:
                raise _NotYetError
            return compiled(*given)

        return run

    def __call__(self, **arguments: Any) -> Any:
        found = self._function(**{key: arguments[key] for key in arguments if key not in _OUTPUTS})
        return found[0] if isinstance(found, tuple) else found
