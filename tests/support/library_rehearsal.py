"""Runs tests/gpu/library_program.py with no GPU. Its kernels compile, and compute nothing.

    python -m tests.support.library_rehearsal DRIVER REPORT [--only WORD]

torch's CPU tensors pass for an H100's. A replayed function launches into the recording driver.
"""

import json
import os
import sys
import types

os.environ |= {"CUTE_DSL_ARCH": "sm_90a", "QUACK_ARCH": "sm_90", "FLASH_ATTENTION_ARCH": "sm_90"}
os.environ["FLASH_ATTENTION_NUM_SMS"] = "132"

import cutlass.utils
import torch
from cutlass import cute

from tests.support.arrays import DLPackOnly, on_gpu
from tests.support.recording_driver import RecordingDriver

H100 = types.SimpleNamespace(
    major=9,
    minor=0,
    multi_processor_count=132,
    shared_memory_per_block_optin=232448,
    L2_cache_size=52428800,
)


def pretend():
    torch.Tensor.is_cuda = True
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    torch.cuda.get_device_properties = lambda device=None: H100
    torch.cuda.current_device = torch.cuda.synchronize = lambda: 0
    custom_op = torch.library.custom_op
    torch.library.custom_op = lambda *args, device_types=None, **rest: custom_op(*args, **rest)
    info = cutlass.utils.HardwareInfo
    info.__init__ = lambda *_, **__: None
    info.get_device_multiprocessor_count = lambda _: 132
    info.get_max_active_clusters = lambda _, cluster_size: 132 // cluster_size
    real = cute.compile

    def compile_for_no_gpu(*args, **kwargs):
        function = real(*args, **kwargs)
        if type(function).__name__ != "Replayed":
            return lambda *_, **__: None
        return lambda *args, **kwargs: function(*moved(args), **moved(kwargs))

    cute.compile = compile_for_no_gpu


def aligned(tensor):
    """An array like it, as aligned as the GPU's are."""
    memory = torch.empty(tensor.untyped_storage().nbytes() + 256, dtype=torch.uint8)
    start = -memory.data_ptr() % 256
    return DLPackOnly(memory[start:].view(tensor.dtype).as_strided(tensor.shape, tensor.stride()))


def moved(value):
    if isinstance(value, torch.Tensor):
        return on_gpu(value)
    if isinstance(value, dict):
        return {name: moved(item) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(map(moved, value))
    return value


def main():
    driver = RecordingDriver(sys.argv.pop(1))
    driver.reset()
    driver.use_device(0)
    pretend()
    from flash_attn.cute import cute_dsl_utils

    from tests.gpu import library_program

    from_dlpack = cute_dsl_utils.from_dlpack
    cute_dsl_utils.from_dlpack = lambda x, **options: from_dlpack(aligned(x), **options)
    library_program.DEVICE = "cpu"
    library_program.main()
    print(json.dumps({"launches": len(driver.launches())}))


if __name__ == "__main__":
    main()
