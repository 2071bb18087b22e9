"""An application that knows nothing of Cubinet. Each argument is Python for it to run."""

import contextlib
import multiprocessing
import sys
import tempfile

import cutlass
import cutlass.utils
import library
from cuda.bindings.driver import CUstream
from cutlass import cute
from cutlass.cute.runtime import from_dlpack, make_fake_compact_tensor, make_fake_stream, make_ptr


def scale(kernel=None, rounds=2, options="--enable-tvm-ffi", align=16):
    kernel = kernel or library.Scale(1.5, library.capped(30.0))
    size = cute.sym_int(divisibility=4)
    x, out = (make_fake_compact_tensor(cutlass.Float32, (size,), assumed_align=align) for _ in "xo")
    stream = make_fake_stream(use_tvm_ffi_env_stream="tvm" in options)
    pair = library.Pair(cutlass.Float32(0), None)
    return cute.compile(kernel, x, out, pair, rounds, stream, options=options)


def minted():
    return scale(library.minted(64)(), options="--opt-level 2")


def borrowed(array):
    """With a real tensor and a real stream. Gives the function and that tensor."""
    x = from_dlpack(array, assumed_align=4).mark_layout_dynamic()
    kernel, pair = library.Scale(1.0, library.capped(2.0)), library.Pair(cutlass.Float32(1), None)
    return cute.compile(kernel, x, x, pair, 1, CUstream(0)), x


def pointer(address=0):
    return make_ptr(cutlass.Int32, address)


@cute.jit
def fill_twice(first: cute.Pointer, value):
    library.fill(first, value)
    library.fill(first, value + 1)


def in_script():
    return cute.compile(fill_twice, pointer(), 0)


def direct():
    with contextlib.suppress(Exception):  # With no GPU, the DSL cannot launch.
        library.fill(pointer(0x7000), 9)


def counting():
    return cute.compile(library.counting, pointer())


def widths(owner=library.Wider):
    """Inherited classmethods, and element types that a spec has no dtype for."""
    pairs = make_fake_compact_tensor(cutlass.Float4E2M1FNx2, (cute.sym_int(),))
    arguments = pointer(), make_ptr(cutlass.TFloat32, 0), pairs, owner.blocks
    return cute.compile(owner.launch, *arguments)


def clustered():
    """Its driver must be the recording one, which leaves two SMs out of every cluster."""
    info = cutlass.utils.HardwareInfo
    info.__init__, info.get_max_active_clusters = lambda *_: None, lambda _, size: 130 // size
    return cute.compile(library.in_pairs, pointer())


def probe():
    """What `HardwareInfo.get_max_active_clusters` compiles."""
    with tempfile.TemporaryDirectory() as folder:
        info = object.__new__(cutlass.utils.HardwareInfo)
        return cute.compile(info._host_function, options=f"--dump-dir={folder} --keep-cubin")


def in_child(method, function):
    child = multiprocessing.get_context(method).Process(target=function)
    child.start()
    child.join()
    if child.exitcode:
        sys.exit(child.exitcode)


if __name__ == "__main__":
    for statement in sys.argv[1:]:
        exec(statement)
