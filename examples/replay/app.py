"""An application that compiles a kernel when it starts. It knows nothing of Cubinet."""

import sys

import cutlass
from cutlass import cute
from cutlass.cute.runtime import make_fake_compact_tensor, make_fake_stream

THREADS = 128


class Scale:
    def __init__(self, factor: float) -> None:
        self.factor = factor

    @cute.kernel
    def kernel(self, x: cute.Tensor) -> None:
        index = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
        if index < cute.size(x):
            x[index] = x[index] * self.factor

    @cute.jit
    def __call__(self, x: cute.Tensor, stream) -> None:
        blocks = cute.ceil_div(cute.size(x), THREADS)
        self.kernel(x).launch(grid=[blocks, 1, 1], block=[THREADS, 1, 1], stream=stream)


def main() -> None:
    vector = make_fake_compact_tensor(cutlass.Float32, (cute.sym_int(),))
    stream = make_fake_stream(use_tvm_ffi_env_stream=True)
    scale = cute.compile(Scale(float(sys.argv[1])), vector, stream, options="--enable-tvm-ffi")
    print("ready")
    if "--no-launch" not in sys.argv:
        import torch

        scale(x := torch.ones(4, device="cuda"))
        print(x)


if __name__ == "__main__":
    main()
