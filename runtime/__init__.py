"""Launches ahead-of-time CuTe DSL kernels with nothing but the CUDA driver."""

from ._bundle import Bundle, load
from ._device import Device
from ._errors import BundleError, CallError, DeviceError, DriverError, Error
from ._extension import evaluator
from ._family import Variant
from ._kernel import Kernel
from ._packages import load_package
from ._tensor import Tensor

__version__ = "0.1.0"
__all__ = [
    "Bundle",
    "BundleError",
    "CallError",
    "Device",
    "DeviceError",
    "DriverError",
    "Error",
    "Kernel",
    "Tensor",
    "Variant",
    "evaluator",
    "load",
    "load_package",
]
