"""Builds the peer: our two kernels through NVIDIA's TVM-FFI export. It needs the DSL, and no GPU.

    python benchmarks/export_peer.py build/gpu/peer

The folder gets NVIDIA's runtime library, which is for benchmarks only: never commit or ship it.
"""

import importlib
import json
import lzma
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
RUNTIME_LIBRARY = "libcute_dsl_runtime.so"
HIDDEN = 4096
TVM_FFI = "apache-tvm-ffi==0.1.16"


def export(folder: Path) -> dict[str, float]:
    """Returns what the same kernels cost a JIT, in seconds."""
    os.environ["CUTE_DSL_ARCH"] = "sm_90a"
    for name in ("torch", "tvm_ffi"):  # The first compile would import these, as a server has.
        importlib.import_module(name)
    start = time.perf_counter()
    import cutlass
    from cutlass import cute

    from specs.rmsnorm.kernel import RMSNorm
    from specs.tile_copy.kernel import TileCopy

    seconds = {"import": time.perf_counter() - start}

    def tensor(*shape: Any) -> Any:
        strides = (cute.sym_int64(divisibility=8), 1)[-len(shape) :]
        return cute.runtime.make_fake_tensor(cutlass.BFloat16, shape, strides, assumed_align=16)

    m, n = cute.sym_int(), cute.sym_int()
    stream = cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)
    norm = RMSNorm(threads=256, early_weight=False, form="narrow")

    # Its fastest form: three arguments, as our call has, with the rest fixed.
    @cute.jit
    def rmsnorm(x: Any, weight: Any, out: Any, stream: Any) -> None:
        norm(x, weight, out, None, None, cutlass.Float32(1e-6), stream)

    kernels = {
        "rmsnorm": (rmsnorm, tensor(m, HIDDEN), tensor(HIDDEN), tensor(m, HIDDEN)),
        "tile_copy": (TileCopy(64, 128), tensor(m, n), tensor(m, n)),
    }
    for name, (entry, *tensors) in kernels.items():
        start = time.perf_counter()
        compiled = cute.compile(entry, *tensors, stream, options="--enable-tvm-ffi")
        seconds[name] = time.perf_counter() - start
        compiled.export_to_c(str(folder / f"{name}.o"), function_name=name)
    libraries = [Path(path) for path in cute.runtime.find_runtime_libraries(enable_tvm_ffi=True)]
    for name in kernels:
        flags = [flag for path in libraries for flag in (f"-L{path.parent}", f"-l:{path.name}")]
        command = ["cc", "-shared", "-o", f"{name}.so", f"{name}.o", *flags, "-Wl,-rpath,$ORIGIN"]
        subprocess.run(command, cwd=folder, check=True)
        (folder / f"{name}.o").unlink()
    packed = folder / f"{RUNTIME_LIBRARY}.xz"
    if not packed.exists():
        library = next(path for path in libraries if path.name == RUNTIME_LIBRARY)
        packed.write_bytes(lzma.compress(library.read_bytes(), preset=2))
    return seconds


def unpack(folder: Path, scratch: Path) -> Path:
    """On the GPU machine: makes the peer loadable, with `tvm_ffi` importable from the result."""
    for path in folder.glob("*.so"):
        (scratch / path.name).write_bytes(path.read_bytes())
    packed = (folder / f"{RUNTIME_LIBRARY}.xz").read_bytes()
    (scratch / RUNTIME_LIBRARY).write_bytes(lzma.decompress(packed))
    install = ["install", "--quiet", "--no-index", "--no-deps", "--target", str(scratch)]
    wheels = ["--find-links", str(folder), TVM_FFI]
    subprocess.run([sys.executable, "-m", "pip", *install, *wheels], check=True)
    return scratch


def main() -> None:
    folder = Path(sys.argv[1]).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    sys.path.insert(0, str(ROOT))
    (folder / "jit_seconds.json").write_text(json.dumps(export(folder)))
    download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest", str(folder)]
    python = ["--python-version", sys.argv[2] if len(sys.argv) > 2 else "3.12"]
    subprocess.run([sys.executable, "-m", "pip", *download, *python, TVM_FFI], check=True)


if __name__ == "__main__":
    main()
