"""Arguments for rmsnorm on the CPU, and its result."""

import torch

HIDDEN = 2048


def randn(*shape):
    return torch.randn(*shape, dtype=torch.bfloat16)


def reference(x, weight, eps=1e-6):
    return torch.nn.functional.rms_norm(x.float(), (HIDDEN,), weight.float(), eps).to(x.dtype)
