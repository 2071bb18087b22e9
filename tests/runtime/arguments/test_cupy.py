"""CuPy's arrays, as a stand-in for CuPy has them. tests/gpu has the real one."""

import contextlib
import sys
import types

import numpy
import pytest

import runtime
from tests.support.arrays import raw
from tests.support.calls import twice


class Array:
    def __init__(self, shape, dtype, memory=None, strides=None):
        self.shape, self.dtype = shape, numpy.dtype(dtype)
        self.data, self.itemsize = memory or alloc(0), self.dtype.itemsize
        self.strides = strides or numpy.empty(shape, dtype).strides

    def raw(self):
        strides = [step // self.itemsize for step in self.strides]
        return runtime.Tensor(self.data.ptr, self.dtype, self.shape, strides, 0)


def alloc(size):
    return types.SimpleNamespace(ptr=raw("u8").address, device_id=0, size=size, stream=STREAM.ptr)


@contextlib.contextmanager
def using(handle):
    before, STREAM.ptr = STREAM.ptr, handle
    yield
    STREAM.ptr = before


STREAM = types.SimpleNamespace(ptr=55)
CUDA = {"alloc": alloc, "Device": contextlib.nullcontext, "ExternalStream": using}
CUPY = types.SimpleNamespace(
    ndarray=Array,
    dtype=numpy.dtype,
    cuda=types.SimpleNamespace(get_current_stream=lambda _: STREAM, **CUDA),
)


@pytest.fixture
def rmsnorm(shipped, driver, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", CUPY)
    return shipped["rmsnorm"]


def test_arrays_are_read_in_c_and_launch_on_cupys_stream(rmsnorm, evaluator, driver, python_calls):
    x, weight = Array((3, 4096), "f2", strides=(16384, 2)), Array((4096,), "f2")
    arrays = x, weight, Array((3, 4096), "f2")
    expected = twice(driver, rmsnorm, *(array.raw() for array in arrays), stream=55)
    assert twice(driver, rmsnorm, *arrays) == expected
    python_calls.clear()
    with using(66):
        assert [launch.stream for launch in twice(driver, rmsnorm, *arrays)] == [66]
    assert evaluator == "python" or not python_calls
    for odd, words in (
        (Array((3, 4096), "f2", strides=(16385, 2)), "whole 2-byte elements"),
        (Array((3, 4096), ">f2"), "supported dtype"),
        (Array((3, 4096), "c8"), "supported dtype"),
    ):
        with pytest.raises(runtime.CallError, match=f"x: .*{words}"):
            rmsnorm(odd, *arrays[1:])


@pytest.mark.parametrize("stream", [None, 66])
def test_cupy_allocates_on_the_launchs_stream(rmsnorm, driver, stream):
    x, weight = Array((2, 3, 4096), "f2"), Array((4096,), "f2")
    for _ in range(3):
        out = rmsnorm(x, weight, stream=stream, options={"order_streams": False})
        assert (out.shape, out.strides, out.dtype) == (x.shape, x.strides, x.dtype)
        assert (out.data.size, out.data.stream) == (6 * 8192, stream or 55)
        made = driver.launches()
        rmsnorm(x.raw(), weight.raw(), out.raw(), stream=stream or 55)
        assert driver.launches() == made
