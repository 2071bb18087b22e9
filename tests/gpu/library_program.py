"""A program that uses the wrappers of quack and FlashAttention, the bare DSL, and not Cubinet.

    python -m tests.gpu.library_program REPORT [--part I/N] [--only WORD...] [--without WORD]

It writes REPORT.RANK.json: for each case a hash of its results' bits, and how long it took.
"""

import argparse
import functools
import hashlib
import json
import os
import time
import traceback
from pathlib import Path

import cutlass
import quack
import torch
from cuda.bindings.driver import CUstream
from cutlass import cute
from cutlass.cute.runtime import from_dlpack, make_ptr
from flash_attn.cute import flash_attn_func, flash_attn_varlen_func
from quack import gemm_interface
from quack.rmsnorm import layernorm_fwd
from quack.topk import topk

from tests.kernels.probes import real_kernels

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
DEVICE = "cuda"


def normal(*shape, dtype=BF16, grad=False):
    return torch.randn(*shape, dtype=dtype, device=DEVICE).requires_grad_(grad)


def integers(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def first(result):
    return result[0] if isinstance(result, tuple) else result


def with_gradients(function, *inputs):
    def run():
        out = first(function(*inputs))
        tracked = [x for x in inputs if x.requires_grad]
        return out, *torch.autograd.grad(out, tracked, out.detach())

    return run


def rmsnorm(dtype, n):
    x, weight = normal(64, n, dtype=dtype, grad=True), normal(n, dtype=F32, grad=True)
    return with_gradients(quack.rmsnorm, x, weight)


def layernorm(dtype, n):
    return functools.partial(layernorm_fwd, normal(64, n, dtype=dtype), normal(n, dtype=F32))


def softmax(dtype, n):
    return with_gradients(quack.softmax, normal(64, n, dtype=dtype, grad=True))


def cross_entropy(dtype, n):
    labels = integers(range(64), torch.int64)
    return with_gradients(quack.cross_entropy, normal(64, n, dtype=dtype, grad=True), labels)


def top_k(dtype, n):
    return with_gradients(lambda x: topk(x, 8), normal(64, n, dtype=dtype, grad=True))


def gemm(dtype):
    a, b = normal(256, 512, dtype=dtype), normal(512, 384, dtype=dtype)
    return functools.partial(gemm_interface.gemm, a, b, tuned=False)


def gemm_act(activation):
    a, b = normal(256, 512), normal(512, 384)
    return functools.partial(gemm_interface.gemm_act, a, b, activation=activation, tuned=False)


def gemm_dact(activation):
    given = normal(256, 512), normal(512, 384), normal(256, 384)
    return functools.partial(gemm_interface.gemm_dact, *given, activation=activation, tuned=False)


def attention(**options):
    return functools.partial(flash_attn_func, *(normal(2, 256, 4, 64) for _ in "qkv"), **options)


def attention_backward():
    q, k, v = (normal(1, 128, 4, 64, grad=True) for _ in "qkv")
    return with_gradients(functools.partial(flash_attn_func, causal=True), q, k, v)


def attention_varlen():
    q, k, v = (normal(300, 4, 64) for _ in "qkv")
    ends = integers([0, 100, 300])
    lengths = {"cu_seqlens_q": ends, "cu_seqlens_k": ends, "max_seqlen_q": 200, "max_seqlen_k": 200}
    return functools.partial(flash_attn_varlen_func, q, k, v, **lengths)


def attention_paged():
    q, k, v = normal(2, 16, 4, 64), normal(4, 128, 4, 64), normal(4, 128, 4, 64)
    pages = {"page_table": integers([[2, 0], [1, 3]]), "seqused_k": integers([200, 256])}
    return functools.partial(flash_attn_varlen_func, q, k, v, **pages)


def graph():
    x, weight = normal(64, 1024), normal(1024, dtype=F32)
    quack.rmsnorm(x, weight)
    with torch.cuda.graph(recorded := torch.cuda.CUDAGraph()):
        out = quack.rmsnorm(x, weight)
    x.mul_(3).add_(1)
    return lambda: (recorded.replay(), out)


def compiled():
    function = torch.compile(lambda x: quack.softmax(x * 2), fullgraph=True)
    return functools.partial(function, normal(64, 1024))


def current_stream():
    return CUstream(torch.cuda.current_stream().cuda_stream)


def without_tvm_ffi():
    """It also asks for the active clusters while it is traced, and runs on a stream of its own."""
    out, stream = integers([0, 0]), torch.cuda.Stream()
    compile_ = functools.cache(
        lambda: cute.compile(real_kernels.assumed_clusters, from_dlpack(out), 7, current_stream())
    )
    return lambda: (compile_()(from_dlpack(out), CUstream(stream.cuda_stream)), out)[1]


def direct_call():
    out = integers([0, 0])
    return lambda: (real_kernels.served_clusters(from_dlpack(out), 9, current_stream()), out)[1]


def with_workspaces():
    tiles, spaces = normal(2, 32, 32, dtype=F32), normal(2, 1024, dtype=F32)
    table = integers([tile.data_ptr() for tile in tiles], torch.int64)
    given = from_dlpack(table), cutlass.Float32(3), current_stream()
    compile_ = functools.cache(lambda: cute.compile(real_kernels.two_workspaces, *given))
    pointers = [make_ptr(cutlass.Int8, x.data_ptr(), cutlass.AddressSpace.gmem) for x in spaces]
    return lambda: (compile_()(*given, *pointers), table, tiles)[2]


CASES = [
    functools.partial(attention_backward),
    functools.partial(attention),
    functools.partial(attention, causal=True),
    functools.partial(attention, softcap=30.0),
    functools.partial(attention_varlen),
    functools.partial(attention_paged),
    *(functools.partial(gemm, dtype) for dtype in (BF16, F16)),
    *(functools.partial(gemm_act, name) for name in ("relu", "gelu_tanh_approx")),
    functools.partial(gemm_dact, "relu"),
    *(
        functools.partial(case, dtype, n)
        for case in (rmsnorm, softmax, cross_entropy)
        for dtype, n in ((BF16, 1024), (F16, 4096), (F32, 760), (BF16, 8192))
    ),
    *(functools.partial(layernorm, dtype, 2048) for dtype in (BF16, F32)),
    *(functools.partial(top_k, dtype, 256) for dtype in (BF16, F32)),
    functools.partial(graph),
    functools.partial(compiled),
    *map(functools.partial, (without_tvm_ffi, direct_call, with_workspaces)),
]


def name_of(case):
    return "-".join(map(str, (case.func.__name__, *case.args, *case.keywords)))


def bits(results):
    torch.cuda.synchronize()
    tensors = [x for x in (results if isinstance(results, tuple) else [results]) if x is not None]
    data = (
        x.detach().flatten().contiguous().view(torch.uint8).cpu().numpy().tobytes() for x in tensors
    )
    return hashlib.sha256(b"".join(data)).hexdigest()


def timed(run):
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = run()
    return time.perf_counter() - start, result


def measure(case):
    torch.manual_seed(0)
    run = case()
    first_seconds, result = timed(run)
    digest = bits(result)
    repeats = {bits(run()) for _ in range(3)} == {digest}
    return {"bits": digest, "repeats": repeats, "first": first_seconds}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("report")
    parser.add_argument("--part", default="0/1")
    parser.add_argument("--only", nargs="+", default=[""])
    parser.add_argument("--without")
    args = parser.parse_args()
    index, count = map(int, args.part.split("/"))
    normal(8, grad=True).sum().backward()  # So that no case pays for torch's own start.
    report = {}
    for case in CASES[index::count]:
        if any(word in name_of(case) for word in args.only) and args.without != name_of(case):
            try:
                report[name_of(case)] = measure(case)
            except Exception:
                report[name_of(case)] = {"error": traceback.format_exc(limit=-3)}
    Path(f"{args.report}.{os.environ.get('RANK', index)}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main()
