"""What a torch tensor needs beyond being read: checks, its version, and its allocator's care."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

from .._errors import NeedsCopy, Refusal
from .._formats.dtypes import DType
from .dlpack import LEGACY_STREAM

GRADIENT_REFUSAL = (
    "expected a tensor that autograd does not track, got one that requires grad while grad mode "
    "is on, or has a tangent. No gradient flows through a kernel. Call it under torch.no_grad() "
    "or torch.inference_mode(), or from a torch.autograd.Function that supplies the gradient"
)


def needs_gradient(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    tangent = torch.autograd.forward_ad.unpack_dual(tensor).tangent
    return tangent is not None or bool(torch.is_grad_enabled() and tensor.requires_grad)


def span(tensor: Any) -> int:
    """How many elements lie from its first to its last. torch has no negative strides."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((extent - 1) * stride for extent, stride in steps) if tensor.numel() else 0


def check_memory(tensor: Any) -> None:
    """Refuses what DLPack would export as if it were plain values in live memory."""
    if tensor.is_neg():
        raise NeedsCopy("expected plain values, got a lazily negated view", "its resolve_neg()")
    if not (elements := span(tensor)):
        return
    storage = tensor.untyped_storage()
    needed = (tensor.storage_offset() + elements) * tensor.element_size()
    if (size := storage.nbytes() if storage.data_ptr() else 0) < needed:
        found = f"has shrunk to {size}" if size else "has been freed"
        raise Refusal(
            f"expected {needed} bytes of storage, got a tensor whose storage {found}. Give the "
            "storage its size and its contents back before the call"
        )


def vet(tensor: Any) -> None:
    """Raises if the native launcher should leave this tensor to Python."""
    check_memory(tensor)
    if needs_gradient(tensor):
        raise Refusal(GRADIENT_REFUSAL)


def mark_written(tensor: Any) -> None:
    sys.modules["torch"].autograd.graph.increment_version(tensor)


def empty_on_current_stream() -> Callable[..., Any]:
    """What Inductor allocates with. It takes a third of the time of `torch.empty_strided`."""
    return sys.modules["torch"]._C._dynamo.guards._empty_strided_cuda  # type: ignore[no-any-return]


def in_torchs_terms(
    dtype: DType, shape: Sequence[Any], strides: Sequence[Any]
) -> tuple[tuple[Any, ...], tuple[Any, ...], Any]:
    """A shape, strides and a dtype for `empty_strided`. torch counts fp4 in pairs."""
    if dtype.name == "f4e2m1" and strides and strides[-1] == 1 and shape[-1] % 2 == 0:
        shape, strides = [*shape[:-1], shape[-1] // 2], [*(n // 2 for n in strides[:-1]), 1]
    elif dtype.bits < 8:
        raise Refusal(f"torch has no packed {dtype.name} of the shape {list(shape)}")
    return tuple(shape), tuple(strides), getattr(sys.modules["torch"], dtype.array_name)


def allocate(
    dtype: DType, shape: Sequence[int], strides: Sequence[int], ordinal: int, stream: int
) -> Any:
    cuda = sys.modules["torch"].cuda
    owner = cuda.ExternalStream(stream, ordinal) if stream > LEGACY_STREAM else None
    with cuda.device(ordinal), cuda.stream(owner or cuda.default_stream(ordinal)):
        return empty_on_current_stream()(*in_torchs_terms(dtype, shape, strides))


def record_use(tensor: Any, stream: Any, handle: int, capturing: bool) -> bool:
    """Tells the allocator that `stream` uses the tensor. False if torch cannot be told so."""
    torch = sys.modules["torch"]
    # torch touches the stream again when the tensor is freed, so it must be one that torch never
    # destroys. A stream of another library has its handle for an id.
    if isinstance(stream, torch.Stream) and (stream.stream_id != handle or not handle):
        tensor.record_stream(stream)
    elif capturing:  # Naming any other stream keeps the block from reuse until the capture ends.
        tensor.record_stream(torch.cuda.default_stream(tensor.device))
    else:
        return False
    return True
