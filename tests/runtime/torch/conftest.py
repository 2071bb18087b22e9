"""Operators as far as a CPU goes: they launch into the recording driver, or get a CPU body."""

import itertools

import pytest
import torch
import yaml

import runtime
from runtime.torch import register
from tests.runtime.torch.norms import reference
from tests.support.crafted import Crafter
from tests.support.uncompiled import uncompiled_bundle

_numbers = itertools.count()


@pytest.fixture
def namespace():
    return f"cpu_tests_{next(_numbers)}"


@pytest.fixture
def kernels(shipped_bundle, probe_bundle):
    return {**runtime.load(probe_bundle), "rmsnorm": runtime.load(shipped_bundle)["rmsnorm"]}


@pytest.fixture
def on_cpu(kernels):
    """Gives rmsnorm's operator a CPU body that takes only what the real kernel would."""
    libraries = []

    def body(x, weight, out, residual=None, residual_out=None, eps=None, **axes):
        described = [
            None if t is None else runtime.Tensor(t.data_ptr(), t.dtype, t.shape, t.stride())
            for t in (x, weight, out, residual, residual_out)
        ]
        kernels["rmsnorm"].select(**axes).explain(*described, eps, device="sm_90")
        if residual is not None:
            x = residual_out.copy_(x + residual)
        out.copy_(reference(x, weight, eps or 1e-6))

    def functional(x, weight, out=None, residual=None, residual_out=None, eps=None, **axes):
        out, total = x.new_empty(x.shape), None if residual is None else x.new_empty(x.shape)
        body(x, weight, out, residual, total, eps, **axes)
        return out if total is None else (out, total)

    def attach(namespace):
        operator = register(kernels["rmsnorm"], namespace=namespace)
        libraries.append(torch.library.Library(namespace, "IMPL"))
        libraries[-1].impl("rmsnorm", body, "CPU")
        for overload in ("functional", "functional_residual_out"):
            libraries[-1].impl(f"rmsnorm.{overload}", functional, "CPU")
        return operator

    torch._dynamo.reset()
    yield attach
    for library in libraries:
        library._destroy()


@pytest.fixture
def uncompiled(probe_bundle, tmp_path):
    def make(args, more=""):
        dims = "{m: {leading: true}, n: {}, pitch: {}}"
        x = "{input: f32, shape: [m, n], strides: [pitch, 1]}"
        text = f"{{dims: {dims}, args: {{x: {x}, {args}}}, {more}}}"
        folder = uncompiled_bundle(Crafter(probe_bundle), tmp_path / "k", yaml.safe_load(text))
        return runtime.load(folder)["k"]

    return make
