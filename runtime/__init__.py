"""Launches ahead-of-time CuTe DSL kernels with nothing but the CUDA driver."""

from ._arguments.tensor import Tensor
from ._bundle import Bundle, load, load_package
from ._errors import BundleError, CallError, DeviceError, DriverError, Error, ReplayError
from ._extension import evaluator
from ._formats.device import Device
from ._interposing import capture, replay
from ._kernel import Kernel
from ._variant import Variant

__version__ = "0.2.0"
__all__ = [
    "Bundle",
    "BundleError",
    "CallError",
    "Device",
    "DeviceError",
    "DriverError",
    "Error",
    "Kernel",
    "ReplayError",
    "Tensor",
    "Variant",
    "capture",
    "evaluator",
    "load",
    "load_package",
    "replay",
]
