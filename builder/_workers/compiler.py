"""Loads the chosen one of the DSL's compilers into a worker process."""

import ctypes
from types import SimpleNamespace
from typing import Any


def load_compiler(cuda: int) -> None:
    """The DSL has no setting for this. On import it takes its newest compiler that the driver
    supports, so that one question is answered here instead."""
    real = ctypes.CDLL

    def get_version(version: Any) -> int:
        ctypes.cast(version, ctypes.POINTER(ctypes.c_int))[0] = cuda * 1000
        return 0

    def open_library(name: str | None, *args: Any, **kwargs: Any) -> Any:
        if name != "libcuda.so.1":
            return real(name, *args, **kwargs)
        vars(ctypes)["CDLL"] = real
        return SimpleNamespace(cuDriverGetVersion=get_version)

    vars(ctypes)["CDLL"] = open_library
    try:
        from cutlass import CUDA_VERSION
    finally:
        vars(ctypes)["CDLL"] = real
    if CUDA_VERSION.major != cuda:  # The cache would file its cubins under the wrong compiler.
        raise SystemExit(
            f"The DSL's compiler: expected cu{cuda}, but cu{CUDA_VERSION.major} was loaded. "
            "Make sure that no .pth file or sitecustomize imports cutlass when Python starts."
        )
