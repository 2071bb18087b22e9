"""Arrays that claim to be on a GPU, for use with the recording driver."""

import ctypes
import functools
import itertools

import runtime

_addresses = itertools.count(1 << 40, 1 << 32)
_keep = []


def raw(dtype, *shape, strides=None, offset=0, device=None):
    """A runtime.Tensor at a fresh address."""
    address = next(_addresses) % (1 << 43) + (1 << 43) + ((device or 0) << 44) + offset
    return runtime.Tensor(address, dtype, shape, strides, device)


@functools.cache
def _gpu_tensor_type():
    import torch

    api = ctypes.pythonapi
    name = b"dlpack_exchange_api"
    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    address = get(("PyCapsule_GetPointer", api))(torch.Tensor.__dlpack_c_exchange_api__, name)
    table = (ctypes.c_void_p * 7)(*(ctypes.c_void_p * 7).from_address(address))
    library = ctypes.CDLL("libcuda.so.1")
    ctypes.c_void_p.in_dll(library, "wrapped_borrow").value = table[5]
    table[5] = ctypes.cast(library.borrow_as_cuda, ctypes.c_void_p)
    table[6] = ctypes.cast(library.give_current_stream, ctypes.c_void_p)
    _keep.extend((table, name))

    class GpuTensor(torch.Tensor):
        __dlpack_c_exchange_api__ = make(("PyCapsule_New", api))(table, name, None)

    return GpuTensor


def on_gpu(tensor):
    """A CPU torch tensor that exports itself through torch's own table, but as cuda:0."""
    return tensor.as_subclass(_gpu_tensor_type())


class ArrayInterface:
    """Has only `__cuda_array_interface__`."""

    def __init__(self, address, typestr, shape, strides=None, read_only=False):
        self.__cuda_array_interface__ = {
            "data": (address, read_only),
            "typestr": typestr,
            "shape": shape,
            "strides": strides,
            "version": 3,
        }


class DLPackOnly:
    """Has only `__dlpack__`. It wraps a NumPy array, and notes the stream that it is asked for."""

    def __init__(self, array, byte_offset=0, versioned=True):
        self.array, self.byte_offset, self.versioned = array, byte_offset, versioned
        self.streams = []

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream=None, **newer):
        if newer and not self.versioned:
            raise TypeError("unexpected keyword")
        self.streams.append(stream)
        capsule = self.array.__dlpack__(**newer)
        get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        name, start = (b"dltensor_versioned", 32) if newer else (b"dltensor", 0)
        tensor = get(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name) + start
        ctypes.c_uint64.from_address(tensor).value -= self.byte_offset
        ctypes.c_int32.from_address(tensor + 8).value = 2
        ctypes.c_uint64.from_address(tensor + 40).value = self.byte_offset
        return capsule
