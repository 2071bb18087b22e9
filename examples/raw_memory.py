"""Runs rmsnorm on raw device memory, with only the runtime and cuda-bindings, and checks it.

python examples/raw_memory.py             the installed wheel cubinet_kernels
python examples/raw_memory.py artifacts   a bundle's folder
"""

import argparse
import ctypes
import math
import random
import struct
import sys
from typing import Any

from cuda.bindings import driver

import runtime

ROWS, HIDDEN, EPS = 5, 4096, 1e-6
TOLERANCE = 2e-3  # float16 keeps 11 bits


def call(function: Any, *args: Any) -> Any:
    status, *results = function(*args)
    if status:
        sys.exit(f"error: {function.__name__} failed with {status.name}")
    return results[0] if results else None


def halves(values: list[float]) -> bytes:
    return struct.pack(f"{len(values)}e", *values)


def floats(content: bytes) -> list[float]:
    return list(struct.unpack(f"{len(content) // 2}e", content))


def upload(content: bytes, *shape: int) -> runtime.Tensor:
    address = call(driver.cuMemAlloc, len(content))
    host = ctypes.create_string_buffer(content, len(content))
    call(driver.cuMemcpyHtoD, address, ctypes.addressof(host), len(content))
    return runtime.Tensor(int(address), "f16", shape)


def download(tensor: runtime.Tensor) -> bytes:
    host = ctypes.create_string_buffer(2 * math.prod(tensor.shape))
    call(driver.cuMemcpyDtoH, ctypes.addressof(host), tensor.address, len(host))
    return host.raw


def reference(x: list[float], weight: list[float]) -> list[float]:
    out = []
    for start in range(0, len(x), HIDDEN):
        row = x[start : start + HIDDEN]
        scale = 1 / math.sqrt(math.fsum(value * value for value in row) / HIDDEN + EPS)
        out += [value * scale * factor for value, factor in zip(row, weight, strict=True)]
    return out


def main(folder: str | None) -> None:
    bundle = runtime.load(folder) if folder else runtime.load_package("cubinet_kernels")
    bundle.preload()  # This also starts the driver.
    device = call(driver.cuDeviceGet, 0)
    call(driver.cuCtxSetCurrent, call(driver.cuDevicePrimaryCtxRetain, device))
    stream = call(driver.cuStreamCreate, 0)

    generator = random.Random(0)
    x = halves([generator.gauss(0, 1 + i // HIDDEN) for i in range(ROWS * HIDDEN)])
    weight = halves([generator.uniform(0.5, 1.5) for _ in range(HIDDEN)])
    out = upload(halves([math.nan] * ROWS * HIDDEN), ROWS, HIDDEN)

    rmsnorm = bundle["rmsnorm"]
    rmsnorm(upload(x, ROWS, HIDDEN), upload(weight, HIDDEN), out, eps=EPS, stream=int(stream))
    call(driver.cuStreamSynchronize, stream)

    pairs = zip(floats(download(out)), reference(floats(x), floats(weight)), strict=True)
    wrong = sum(not math.isclose(*pair, rel_tol=TOLERANCE, abs_tol=1e-4) for pair in pairs)
    if wrong:
        sys.exit(f"error: {wrong} of {ROWS * HIDDEN} values differ from the reference")
    print(f"rmsnorm matches the reference ({bundle.evaluator} evaluator, {bundle.digest})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Runs rmsnorm on raw device memory.")
    parser.add_argument("bundle", nargs="?", help="a bundle's folder (the wheel cubinet_kernels)")
    try:
        main(parser.parse_args().bundle)
    except runtime.Error as error:
        sys.exit(f"error: {error}")
