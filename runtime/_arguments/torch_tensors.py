"""What a torch tensor needs beyond being read: checks, its version, and its allocator's care."""

import sys
from typing import Any

from .._errors import NeedsCopy, Refusal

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
